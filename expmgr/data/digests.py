"""Digests that tell whether a dataset, a sampler's memory or a batch is what it was in an earlier attempt."""

import random
import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from expmgr.data.arrays import Array, MappedFiles, dense_parts, hash_sample, hash_whole
from expmgr.data.inspection import reachable
from expmgr.state.randomness import GENERATOR_TYPES, digest_generators

# Of one dataset: the bytes in memory that are hashed whole, and the places at which all its arrays are sampled.
_WHOLE_BYTES = 1 << 30
_PLACES = 256
_SMALL_BYTES = 1 << 14  # no more than a sample of it would page in

_BATCH_WHOLE_BYTES = 64 << 20
_MOST_BATCH_VALUES = 50_000
_MOST_FIELDS = 32
_FOLDER = re.compile(r"^(/|\w+://)\S*/(?=\S*$)")


class Digest(NamedTuple):
    """The hashes of an object's contents: one of samples of all arrays, and one of the arrays read whole.

    An array may be in memory in one attempt and mapped in the next, so only the sample is sure to be comparable.
    """

    sample: str
    covered: str  # which arrays were also hashed whole
    whole: str


class Contents:
    """Digests the arrays that can be reached from ``root``, to compare them between attempts.

    ``memory`` adds the counters and lists that a sampler or stream may carry from one pass to the next. With
    ``generators`` as well, the states of its random generators count too.
    """

    def __init__(self, root: Any, *, skip: Any = None, memory: bool = False, generators: bool = False) -> None:
        self._root, self._skip, self._memory, self._generators = root, skip, memory, generators

    def digest(self) -> Digest:
        sample, covered, whole = xxhash.xxh3_64(), xxhash.xxh3_64(), xxhash.xxh3_64()
        large: list[Array] = []
        for item in reachable([self._root], self._skip):
            if not isinstance(item, torch.Tensor | np.ndarray):
                sample.update(self._remembered(item))
                continue
            for part in dense_parts(item):
                if part.nbytes > _SMALL_BYTES:
                    large.append(part)
                else:
                    sample.update(hash_whole(part))
        files, left = MappedFiles() if large else None, _WHOLE_BYTES
        for number, array in enumerate(large):
            sample.update(hash_sample(array, max(2, _PLACES // len(large))))
            if files and array.nbytes <= left and not files.hold(array):
                left -= array.nbytes
                covered.update(b"%d," % number)
                whole.update(hash_whole(array))
        return Digest(sample.hexdigest(), covered.hexdigest(), whole.hexdigest())

    def match(self, saved: Any, digest: Digest | None = None) -> bool:
        """Whether the contents match a ``saved`` digest. Pass the current ``digest`` if it is already known."""
        if isinstance(saved, int):
            return saved == self._first_format()
        then, now = Digest(*saved), digest or self.digest()
        return then.sample == now.sample and (then.covered != now.covered or then.whole == now.whole)

    def _remembered(self, item: Any) -> bytes:
        """The bytes to hash for an item that may record earlier passes: a counter, a list or a generator."""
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
        """The digest that the checkpoints of expmgr 0.1.0 hold. It must stay as it is."""
        digest = xxhash.xxh3_64()
        for item in reachable([self._root], self._skip, passed_over={"_sampler_list"}):
            is_array = isinstance(item, torch.Tensor | np.ndarray)
            digest.update(_in_first_format(item) if is_array else self._remembered(item))
        return digest.intdigest() >> 1


def digest_batch(batch: Any, path: str = "batch", depth: int = 2) -> dict[str, str]:
    """One digest for each field, by a path such as ``batch.labels`` or ``batch.0``."""
    fields: list[tuple[Any, Any]] = []
    if depth and isinstance(batch, Mapping | list | tuple) and len(batch) <= _MOST_FIELDS:
        if isinstance(batch, Mapping):
            fields = [(key, value) for key, value in batch.items()] if all(map(_is_name, batch)) else []
        elif path == "batch" or not all(isinstance(value, str | bytes | int | float) for value in batch):
            fields = list(enumerate(batch))
    if not fields:
        return {path: digest_value(batch)}
    return {p: d for key, value in fields for p, d in digest_batch(value, f"{path}.{key}", depth - 1).items()}


def digest_value(value: Any) -> str:
    digest = xxhash.xxh3_64()
    for piece in islice(_pieces(value, depth=8), _MOST_BATCH_VALUES):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, depth: int, only_arrays: bool = False) -> Iterator[bytes]:
    """Yield the bytes to hash. In an unknown class only arrays count: other attributes may be ids and handles."""
    children: Any = ()
    yield b","  # so that every value counts toward the bound
    if isinstance(value, torch.Tensor | np.ndarray):
        for part in dense_parts(value):
            yield hash_whole(part) if part.nbytes <= _BATCH_WHOLE_BYTES else hash_sample(part, _PLACES)
        children = value.flat if isinstance(value, np.ndarray) and value.dtype == object else ()
    elif isinstance(value, str | bytes | int | float | np.generic):
        if not only_arrays:  # a file's folder is left out, since data is often copied to each job's own
            text = _FOLDER.sub("", value) if isinstance(value, str) else value
            yield text if isinstance(text, bytes) else ascii(text).encode()
    elif isinstance(value, Mapping):
        children = (value[key] for key in sorted(filter(_is_name, value), key=str))
    elif isinstance(value, list | tuple):
        children = value
    elif not callable(value):
        slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
        held = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
        children, only_arrays = (held[name] for name in sorted(held)), True
    for child in children if depth else ():
        yield from _pieces(child, depth - 1, only_arrays)


def _is_name(key: Any) -> bool:
    return isinstance(key, str | int) or (isinstance(key, tuple) and all(map(_is_name, key)))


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
