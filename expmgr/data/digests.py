"""Computes digests that tell whether a dataset, a sampler's state or a batch is as it was in an earlier attempt."""

import math
import os
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, SubsetRandomSampler

from expmgr.data.inspection import reachable, stated_length
from expmgr.objects import attributes_of
from expmgr.state.arrays import Array, MappedFiles, dense_parts, hash_sample, hash_whole, sample
from expmgr.state.digests import digest_value, is_name
from expmgr.state.randomness import GENERATOR_TYPES, digest_generators

# Of one dataset: the bytes in memory that are hashed whole, and the places at which all its arrays are sampled.
_WHOLE_BYTES = 1 << 30
_PLACES = 256
_SMALL_BYTES = 1 << 14  # no more than a sample of it would page in

_MOST_FIELDS = 32
_OUTLINED_VALUES, _MOST_LISTED = 64, 10_000
_ROUNDING = 0.01  # of the largest value, which is more than bfloat16 rounds by
_MOST_FILES, _FILE_BYTES = 16, 1 << 20
_ARROW_CACHES = "datasets.table"  # whose files differ each time they are written, and whose rows are read instead

# A digest of all that is not a float, and a few of the floats.
Outline = tuple[str, list[float]]


class Digest(NamedTuple):
    """Holds the hashes of an object's contents: one of samples of all arrays, and one of the arrays read whole.

    An array may be in memory in one attempt and mapped in the next, so only the sample is sure to be comparable.
    """

    sample: str
    covered: str  # which arrays were also hashed whole
    whole: str

    def matches(self, other: "Digest") -> bool:
        return self.sample == other.sample and (self.covered != other.covered or self.whole == other.whole)


class Contents:
    """Digests the arrays that can be reached from ``root``, to compare them between attempts.

    ``memory`` adds the counters and lists that a sampler or stream may carry from one pass to the next. With
    ``generators`` as well, the states of its random generators count too.
    """

    def __init__(self, root: Any, *, skip: Any = None, memory: bool = False, generators: bool = False) -> None:
        self._root, self._skip, self._memory, self._generators = root, skip, memory, generators

    def digest(self) -> Digest:
        sampled, covered, whole = xxhash.xxh3_64(), xxhash.xxh3_64(), xxhash.xxh3_64()
        large: list[Array] = []
        for item in reachable([self._root], self._skip):
            if not isinstance(item, torch.Tensor | np.ndarray):
                sampled.update(self._remembered(item))
                continue
            for part in dense_parts(item):
                if part.nbytes > _SMALL_BYTES:
                    large.append(part)
                else:
                    sampled.update(hash_whole(part))
        files, left = MappedFiles() if large else None, _WHOLE_BYTES
        for number, array in enumerate(large):
            sampled.update(hash_sample(array, max(2, _PLACES // len(large))))
            if files and array.nbytes <= left and not files.hold(array):
                left -= array.nbytes
                covered.update(b"%d," % number)
                whole.update(hash_whole(array))
        return Digest(sampled.hexdigest(), covered.hexdigest(), whole.hexdigest())

    def outline(self) -> Outline:
        """Return a digest of the integers and names, and a few floats, which can be compared within a tolerance."""
        exact, floats = xxhash.xxh3_64(), list[float]()
        for item in reachable([self._root], self._skip):
            if isinstance(item, torch.Tensor | np.ndarray):
                for part in dense_parts(item):
                    if not (part.is_floating_point() if isinstance(part, torch.Tensor) else part.dtype.kind == "f"):
                        exact.update(hash_sample(part, 2))
                    elif len(floats) < _OUTLINED_VALUES:
                        floats += sample(part, 16).flatten().tolist()
            if isinstance(item, list | tuple | range):
                exact.update(_listed(item))
        return exact.hexdigest(), floats

    def match(self, saved: Any, digest: Digest | None = None) -> bool:
        """Tell whether the contents match a ``saved`` digest. Pass the current ``digest`` if it is already known."""
        if isinstance(saved, int):
            return saved == self._first_format()
        return Digest(*saved).matches(digest or self.digest())

    def _remembered(self, item: Any) -> bytes:
        """Return the bytes to hash for what may carry state between passes: a counter, a list or a generator."""
        if not self._memory:
            return b""
        if isinstance(item, int | np.integer):
            return repr(item).encode()
        if isinstance(item, list | deque):
            return repr([value for value in item if isinstance(value, int | str | np.integer)]).encode()
        if self._generators and isinstance(item, GENERATOR_TYPES) and not isinstance(item, random.SystemRandom):
            return repr(digest_generators([item])).encode()
        return b""

    def _first_format(self) -> int:
        """Compute the digest that the checkpoints of expmgr 0.1.0 hold. It must not change."""
        digest = xxhash.xxh3_64()
        for item in reachable([self._root], self._skip, ignored={"_sampler_list"}):
            is_array = isinstance(item, torch.Tensor | np.ndarray)
            digest.update(_in_first_format(item) if is_array else self._remembered(item))
        return digest.intdigest() >> 1


def differ_only_by_rounding(one: Outline | None, other: Outline | None) -> bool:
    """Tell whether two outlines differ only by rounding. A missing one, from an earlier release, counts as a match."""
    if one is None or other is None:
        return True
    scale = max((abs(value) for value in one[1] if math.isfinite(value)), default=0.0)
    is_alike = one[0] == other[0] and len(one[1]) == len(other[1])
    return is_alike and np.allclose(one[1], other[1], rtol=0, atol=_ROUNDING * scale, equal_nan=True)


def describe_data(data: Any) -> dict[str, Any]:
    """Describe a loader, a dataset or an array without reading a sample, to tell it from another launch's."""
    dataset: Any = data.dataset if isinstance(data, DataLoader) else data
    contents = Contents(dataset)
    described: dict[str, Any] = {"content": contents.digest(), "outline": contents.outline()}
    if (size := stated_length(dataset)) is not None:
        described["size"] = size
    if isinstance(data, DataLoader):
        described["batch size"] = data.batch_size or getattr(data.batch_sampler, "batch_size", None)
        subsets = (item for item in reachable([data.sampler], dataset) if isinstance(item, SubsetRandomSampler))
        described["subset"] = [Contents(list(subset.indices)).outline()[0] for subset in subsets]
    # A dataset may keep no more than the name of its file.
    holders = (item for item in reachable([dataset]) if type(item).__module__ != _ARROW_CACHES)
    held = (value for item in holders for value in attributes_of(item).values())
    files = [value for value in held if isinstance(value, str | Path) and os.path.isfile(value)]
    described["files"] = [_digest_of_file(file) for file in files[:_MOST_FILES]]
    return described


def data_differences(then: Mapping[str, Any], now: Mapping[str, Any], *, rounds: bool) -> Iterator[str]:
    """Yield what differs between two results of ``describe_data``."""
    for what in ("size", "batch size"):
        if then.get(what) != now.get(what):
            yield f"{what}: {then.get(what)} -> {now.get(what)}"
    is_same = Digest(*then["content"]).matches(Digest(*now["content"])) and then["outline"][0] == now["outline"][0]
    is_same |= rounds and differ_only_by_rounding(then["outline"], now["outline"])
    if not is_same or any(then.get(what) != now.get(what) for what in ("subset", "files")):
        yield "content"


def _listed(items: Sequence[Any]) -> bytes:
    """Return the bytes that stand for a list of indices, labels or file names."""
    if not items or not isinstance(items[0], int | str | Path | np.integer):
        return b""
    picked = items[:: max(1, len(items) // _MOST_LISTED)]
    plain = (item for item in picked if isinstance(item, int | str | Path | np.integer))
    return ascii([len(items), *(str(item).rpartition("/")[2] for item in plain)]).encode()


def _digest_of_file(path: str | Path) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return f"{os.path.getsize(path)} {xxhash.xxh3_64_hexdigest(file.read(_FILE_BYTES))}"
    return ""


def digest_batch(batch: Any, path: str = "batch", depth: int = 2) -> dict[str, str]:
    """Return one digest for each field of a batch, by a path such as ``batch.labels`` or ``batch.0``."""
    fields: list[tuple[Any, Any]] = []
    if depth and isinstance(batch, Mapping | list | tuple) and len(batch) <= _MOST_FIELDS:
        if isinstance(batch, Mapping):
            fields = [(key, value) for key, value in batch.items()] if all(map(is_name, batch)) else []
        elif path == "batch" or not all(isinstance(value, str | bytes | int | float) for value in batch):
            fields = list(enumerate(batch))
    if not fields:
        return {path: digest_value(batch)}
    return {p: d for key, value in fields for p, d in digest_batch(value, f"{path}.{key}", depth - 1).items()}


def _in_first_format(array: Array) -> bytes:
    shape, most_bytes, samples = repr(tuple(array.shape)).encode(), 64 << 20, 256
    if isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_meta or array.is_quantized or not array.is_contiguous():
            return shape
        flat = array.detach().reshape(-1)
        if flat.nbytes > most_bytes:
            flat = flat[:: len(flat) // samples].contiguous()
        return shape + xxhash.xxh3_64_digest(flat.cpu().view(torch.uint8).numpy().data)
    if array.dtype.hasobject:
        return shape
    values = array.flat[:: max(1, array.size // samples)] if array.nbytes > most_bytes else array
    return shape + xxhash.xxh3_64_digest(values.tobytes())
