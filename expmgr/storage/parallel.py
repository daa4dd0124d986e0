"""Overlaps the many small reads of a bucket, each of which waits for the network."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from expmgr.storage.base import Storage

Item = TypeVar("Item")
Result = TypeVar("Result")

_READERS = 16
# Reads nest, as runs, their attempts and those attempts' segments do. This bounds the threads of all levels together.
_pools = threading.Semaphore(16)


def read_each(storage: Storage, read: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield the results in order. On a disk they are read one by one."""
    if storage.is_local or len(items) < 2 or not _pools.acquire(blocking=False):
        yield from map(read, items)
        return
    try:
        with ThreadPoolExecutor(_READERS) as pool:
            yield from pool.map(read, items)
    finally:
        _pools.release()
