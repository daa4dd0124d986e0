"""Digests values on the host, and checksums large tensors on the device where they are."""

import pickle
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash

from expmgr.state.arrays import Map, as_integers, dense_parts, hash_sample, hash_whole, host_blocks, host_threads
from expmgr.state.trees import map_leaves, tensors_in

_WHOLE_BYTES, _PLACES = 64 << 20, 256  # a larger array is sampled at this many places
_MOST_VALUES = 50_000
_FOLDER = re.compile(r"^(/|\w+://)\S*/(?=\S*$)")
# A prime, so that no usual row length puts the rows of a matrix in step with the columns that are summed.
_COLUMNS = 2039


def checksums(tensors: Sequence[torch.Tensor]) -> list[str]:
    """Checksum each tensor's dtype, shape and bits in one pass, with one transfer from each device.

    A tensor is folded into a few thousand integer sums where it lies. Integer sums do not depend on their order, so
    the result is the same on any device and with any number of threads.
    """
    digests = [xxhash.xxh3_64(f"{tensor.dtype}{tuple(tensor.shape)}".encode()) for tensor in tensors]
    by_device = defaultdict[torch.device, list[tuple[Any, torch.Tensor]]](list)
    parts = [(digest, part) for digest, tensor in zip(digests, tensors, strict=True) for part in local_values(tensor)]
    with host_threads(part for _, part in parts) as mapping:
        begun = [(digest, _folded(part, mapping)) for digest, part in parts]
        for digest, piece in ((digest, piece) for digest, pieces in begun for piece in pieces):
            by_device[piece.device].append((digest, piece))
    for pieces in by_device.values():
        data, start = torch.cat([piece for _, piece in pieces]).cpu().numpy(), 0
        for digest, piece in pieces:
            digest.update(data[start : start + piece.numel()].data)
            start += piece.numel()
    return [digest.hexdigest() for digest in digests]


def checksum_each(trees: Mapping[Any, Any]) -> dict[Any, str]:
    """Checksum each of several trees of tensors and plain values."""
    tensors = tensors_in(dict(trees))
    sums = dict(zip(map(id, tensors), checksums(tensors), strict=True))

    def summed(leaf: Any) -> Any:
        return sums.get(id(leaf)) if torch.is_tensor(leaf) else pickle.dumps(leaf)

    return {name: xxhash.xxh3_64_hexdigest(repr(map_leaves(tree, summed)).encode()) for name, tree in trees.items()}


def are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Tell whether two tensors have the same dtype, shape and bits, wherever each of them is."""
    parts = [*local_values(one), *local_values(other)]
    if len(parts) == 2 and len({(each.dtype, each.shape) for each in (one, other, *parts)}) == 1:
        ours, theirs = (host_blocks(part, f"u{min(part.element_size(), 8)}") for part in parts)
        if ours and theirs:  # comparing them is quicker than summing both
            with host_threads(parts) as mapping:
                return all(mapping(np.array_equal, ours, theirs))
    return len(set(checksums([one, other]))) == 1


def local_values(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the dense tensors that hold this rank's values, also of a sharded, sparse or quantized tensor."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        inner = (getattr(tensor, name) for name in flatten()[0])
        return [part for each in inner if torch.is_tensor(each) for part in local_values(each)]
    parts = (part for part in dense_parts(tensor) if isinstance(part, torch.Tensor))
    return [part if part.is_cpu or part.is_cuda else part.cpu() for part in parts]


def _folded(tensor: torch.Tensor, mapping: Map) -> Iterator[torch.Tensor]:
    words = as_integers(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    size = words.numel()
    words = words if size > 1 and words.stride() == (1,) else words.clone(memory_format=torch.contiguous_format)
    summed = size - size % _COLUMNS
    sums = _column_sums(words[:summed].view(-1, _COLUMNS), mapping) if summed else ()
    return (piece.view(torch.uint8) for piece in chain(sums, [words[summed:]] if size > summed else ()))


def _column_sums(rows: torch.Tensor, mapping: Map) -> Iterable[torch.Tensor]:
    """Start to sum the columns, in threads where possible. Return an iterable that waits for the one tensor of sums."""
    if not (blocks := host_blocks(rows, f"u{rows.element_size()}", _COLUMNS)):
        return [rows.sum(0, dtype=rows.dtype)]
    add_up = partial(np.add.reduce, dtype=blocks[0].dtype)  # which is twice as fast as torch's sum
    return (torch.from_numpy(add_up(list(sums)).view(np.uint8)) for sums in [mapping(add_up, blocks)])


def digest_value(value: Any) -> str:
    """Digest a batch or any other value on the host. Stored runs hold these digests, so they must not change."""
    digest = xxhash.xxh3_64()
    for piece in islice(_pieces(value, depth=8), _MOST_VALUES):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, depth: int, only_arrays: bool = False) -> Iterator[bytes]:
    """Yield the bytes to hash. In an unknown class only arrays count: other attributes may be ids and handles."""
    children: Any = ()
    yield b","  # so that every value counts toward the bound
    if isinstance(value, torch.Tensor | np.ndarray):
        for part in dense_parts(value):
            yield hash_whole(part) if part.nbytes <= _WHOLE_BYTES else hash_sample(part, _PLACES)
        children = value.flat if isinstance(value, np.ndarray) and value.dtype == object else ()
    elif isinstance(value, str | bytes | int | float | np.generic):
        if not only_arrays:  # a file's folder is left out, since data is often copied to each job's own
            text = _FOLDER.sub("", value) if isinstance(value, str) else value
            yield text if isinstance(text, bytes) else ascii(text).encode()
    elif isinstance(value, Mapping):
        children = (value[key] for key in sorted(filter(is_name, value), key=str))
    elif isinstance(value, list | tuple):
        children = value
    elif not callable(value):
        slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
        held = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
        children, only_arrays = (held[name] for name in sorted(held)), True
    if depth:
        for child in children:
            yield from _pieces(child, depth - 1, only_arrays)


def is_name(key: Any) -> bool:
    return isinstance(key, str | int) or (isinstance(key, tuple) and all(map(is_name, key)))
