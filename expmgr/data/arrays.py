"""Hashing tensors and arrays by their values, whatever their layout, without paging in a mapped file."""

import bisect
import math
import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

Array = torch.Tensor | np.ndarray[Any, Any]

_CHUNK_BYTES = 16 << 20
_VALUES_PER_PLACE = 64


def dense_parts(array: Array) -> list[Array]:
    """The plain dense arrays that hold an array's values. Empty if the values cannot be read."""
    if isinstance(array, np.ndarray):
        if array.dtype.names:  # the padding between fields holds anything
            return [part for name in array.dtype.names for part in dense_parts(array[name])]
        return [] if array.dtype.hasobject else [np.asarray(array)]
    if array.is_nested:
        return list(array.unbind())
    if array.is_meta or torch.nn.parameter.is_lazy(array) or hasattr(array, "to_local"):
        return []
    if array.is_quantized:
        return [array.int_repr()]
    if array.layout != torch.strided:
        entries = array.detach().to_sparse().coalesce()
        return [entries.indices(), entries.values()]
    return [array.detach().as_subclass(torch.Tensor)]


def hash_whole(array: Array) -> bytes:
    digest = xxhash.xxh3_64(repr(tuple(array.shape)).encode())
    for chunk in _chunks(array):
        digest.update(_bytes(chunk))
    return digest.digest()


def hash_sample(array: Array, places: int) -> bytes:
    """Hash one short run of values from each of ``places`` equal stretches of the array.

    The offsets are pseudo-random, since an even stride could hit the same column every time.
    """
    size = math.prod(array.shape)
    if size <= places * _VALUES_PER_PLACE:
        return hash_whole(array)
    stretch, chance = size // places, random.Random(size)
    starts = [n * stretch + int(chance.random() * (stretch - _VALUES_PER_PLACE)) for n in range(places)]
    flat = (np.array(starts)[:, None] + np.arange(_VALUES_PER_PLACE)).ravel()
    index: Any = np.unravel_index(flat, tuple(array.shape))
    if isinstance(array, torch.Tensor):  # not every dtype can be indexed, but an integer of its width can
        widths = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        array = array.resolve_conj().resolve_neg().view(widths.get(array.element_size(), array.dtype))
        index = tuple(torch.from_numpy(axis.copy()) for axis in index)
    return repr(tuple(array.shape)).encode() + hash_whole(array[index])


class MappedFiles:
    """Tells by its address whether an array is a view of a file, whichever library has mapped it."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # the start and the end of each mapping
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                addresses, _, _, _, inode, *name = line.split(maxsplit=5)
                if inode != b"0" and name and not name[0].startswith((b"/dev/", b"/memfd:")):  # shared memory
                    self._edges += [int(edge, 16) for edge in addresses.split(b"-")]

    def hold(self, array: Array) -> bool:
        address = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
        return bisect.bisect_right(self._edges, address) % 2 == 1


def _chunks(array: Array) -> Iterator[Array]:
    """Split an array, in index order, into pieces that are small enough to copy."""
    if array.nbytes <= _CHUNK_BYTES or array.ndim == 0:
        yield array
    elif rows := _CHUNK_BYTES * len(array) // array.nbytes:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in range(len(array)):
            yield from _chunks(array[row, ...])


def _bytes(array: Array) -> memoryview | bytes:
    if not array.nbytes:
        return b""
    if isinstance(array, torch.Tensor):
        flat = array.resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
        return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data  # a lone value may have any stride
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
