"""Reads, samples and hashes tensors and arrays by their values, whatever their layout."""

import bisect
import ctypes
import math
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

Array = torch.Tensor | np.ndarray[Any, Any]
Map = Callable[..., Iterator[Any]]

_BYTES_PER_THREAD, _VALUES_PER_BLOCK = 8 << 20, 1 << 20
_CHUNK_BYTES = 16 << 20
_VALUES_PER_PLACE = 64


def dense_parts(array: Array) -> list[Array]:
    """Return the plain dense arrays that hold an array's values, or none if the values cannot be read."""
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


def sample(array: Any, values: int = 64) -> Any:
    """Return a view of about this many values, spread evenly over every dimension."""
    each = max(2, round(values ** (1 / max(1, sum(size > 1 for size in array.shape)))))
    return array[tuple(slice(None, None, max(1, math.ceil(size / each))) for size in array.shape)]


def hash_bytes(array: Array) -> str:
    """Hash a small array's bytes, without its shape."""
    return xxhash.xxh3_64_hexdigest(_bytes(array))


def hash_whole(array: Array) -> bytes:
    """Hash an array's shape and values. Stored runs hold these hashes, so they must not change."""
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
        array = as_integers(array)
        index = tuple(torch.from_numpy(axis.copy()) for axis in index)
    return repr(tuple(array.shape)).encode() + hash_whole(array[index])


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor's bits as integers of the same width."""
    widths = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.resolve_conj().resolve_neg().view(widths.get(tensor.element_size(), tensor.dtype))


@contextmanager
def host_threads(tensors: Iterable[torch.Tensor]) -> Iterator[Map]:
    """Yield a ``map`` that has as many threads as torch, if these tensors are worth it.

    It is for reading them with NumPy. Torch's own threads wait for each other after every tensor, and so all lose time
    whenever a checkpoint's writer takes one core.
    """
    threads = min(torch.get_num_threads(), sum(each.nbytes for each in tensors if each.is_cpu) // _BYTES_PER_THREAD)
    is_exiting = not threading.main_thread().is_alive()  # and then Python starts no pool
    with ThreadPoolExecutor(threads) if threads > 1 and not is_exiting else nullcontext() as pool:
        yield pool.map if pool else map


def host_blocks(tensor: torch.Tensor, dtype: str, width: int = 1) -> list[np.ndarray[Any, Any]]:
    """View a tensor as NumPy blocks of rows of this width. Return none unless its values lie in order on the host."""
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() and tensor.data_ptr()):
        return []
    rows, step = np.frombuffer(_bytes(tensor), dtype).reshape(-1, width), _VALUES_PER_BLOCK // width
    return [rows[start : start + step] for start in range(0, len(rows), step)]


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


def _bytes(array: Array) -> bytes | memoryview:
    if not array.nbytes:
        return b""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    flat = array.resolve_conj().resolve_neg().cpu().contiguous()
    # Read by address, since going through NumPy would make the tensor's storage unresizable for good.
    buffer: Any = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    buffer.owner = flat
    return memoryview(buffer)
