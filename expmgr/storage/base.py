"""Defines what the rest of expmgr may ask of a storage, which is nothing that a bucket cannot do."""

import errno
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, TypeVar

from expmgr.console import Advance

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
Item = TypeVar("Item")
Result = TypeVar("Result")

_READERS = 16
# Reads nest, as runs, their attempts and those attempts' segments do. This bounds the threads of all levels together.
_pools = threading.Semaphore(16)


class Deadline:
    """Holds the end of the grace period, which bounds every wait for a storage, and which any thread may move.

    It uses the monotonic clock, so setting the time does not move it.
    """

    def __init__(self) -> None:
        self._given: float | None = None
        self._end = math.inf
        self.was_missed = False  # the storage was still failing when it passed

    def move_to(self, when: float | None) -> None:
        """Set the deadline to ``when``, which is a ``time.time()``, or remove it if that is None."""
        if when != self._given:
            self._given, self._end = when, math.inf if when is None else time.monotonic() + when - time.time()
        self.was_missed &= self.seconds_left() <= 0

    def seconds_left(self) -> float:
        return self._end - time.monotonic()


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> object:
        """Write some bytes. The caller may reuse ``data`` as soon as this returns."""


Appended = bytes | Callable[[], bytes]


def bytes_of(data: Appended) -> bytes:
    return data() if callable(data) else data


class Log(Protocol):
    """Appends to the segments ``000001<suffix>``, ``000002<suffix>`` and so on. Any thread may use it."""

    def append(self, data: Appended) -> None:
        """Append data without waiting for a slow storage. One call's data is not split between segments.

        A function is called for its data later, on the thread that writes. That spares a short step the formatting.
        """

    def sync(self) -> None:
        """Make all that was appended durable. After an error the data is kept for the next call."""

    def on_segment(self, stored: Callable[[int, bytes], None]) -> None:
        """Have ``sync`` call ``stored(number, content)`` for each segment that it completes.

        Only a bucket has such segments.
        """

    def close(self) -> None:
        """Release resources, without syncing."""


class Storage(Protocol):
    """Holds a tree of files under one location. Keys are relative, with ``/`` between their parts.

    ``FileNotFoundError`` and empty listings mean that the storage answered and has no such thing. Every other
    failure is another ``OSError``, so that an outage is never taken for a run without checkpoints.
    """

    url: str  # the absolute location, which `open_storage` accepts
    is_local: bool  # whether it has a `local_path`. Making that takes longer than reading a small file
    _deadline: Deadline

    @property
    def local_path(self) -> Path | None: ...

    def child(self, key: str) -> "Storage": ...

    def parent(self) -> "Storage": ...

    def check_writable(self) -> None:
        """Unless a run can be kept here, raise an ``OSError`` whose text a user can act on. Leaves nothing behind."""

    def billing_warning(self, folder: str) -> str | None:
        """Return a warning if this storage keeps billing for deleted files.

        It finds out by deleting a test file in ``folder``. Only a process's first call for a location returns one.
        """
        return None

    def read(self, key: str, start: int = 0) -> bytes:
        """Read a file from byte ``start``, which is 0 or below its size, to its end."""

    def exists(self, key: str) -> bool:
        """Tell whether a small file exists, bypassing any cache, since another machine may have just made it."""

    def size(self, key: str) -> int | None:
        """Return a file's size, or None if there is no such file."""

    def files(self, folder: str, after: str = "") -> dict[str, int]:
        """Return the size of every file at any depth, by its key relative to ``folder``. ``""`` is the top.

        Only keys that sort ``after`` that one are given. A link to a folder is neither listed nor followed.
        """

    def folders(self, folder: str) -> list[str]:
        """Return the sorted names of the folders directly inside ``folder``."""

    def local_copy(self, folder: str, sizes: Mapping[str, int], advance: Advance) -> AbstractContextManager[Path]:
        """Provide a local folder that holds the named files of ``folder``, for reading only."""

    def write(self, key: str, data: bytes) -> None:
        """Create or replace a small file, atomically and durably."""

    def create(self, key: str, data: bytes) -> None:
        """Write a file only if it is absent: all but one caller get ``FileExistsError``. ``data`` must not be empty."""

    def stream(self, key: str, size_hint: int = 0) -> AbstractContextManager[Sink]:
        """Write a large file. It appears, whole and durable, only if the block ends without an exception."""

    def open_log(self, folder: str, suffix: str) -> Log: ...

    def link_target(self, key: str = "") -> str | None:
        """Return where a symbolic link leads, or None if ``key`` is not a link."""
        return None

    def delete(self, key: str) -> None:
        """Remove a file or a link, if it is there, and the folders that this leaves empty.

        A link among the key's folders is never followed: what lies behind it stays.
        """

    def clear_partial(self, folder: str) -> None:
        """Remove what killed writers left of files that never appeared."""

    def give_up_at(self, deadline: float | None) -> None:
        """End every retry and wait, even one under way, at ``deadline``, which is a ``time.time()``.

        It applies to all child storages too.
        """
        self._deadline.move_to(deadline)

    def seconds_left(self) -> float:
        """Return the seconds until the deadline that ``give_up_at`` has set, or infinity."""
        return self._deadline.seconds_left()


def read_each(storage: Storage, read: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield the results in order. A bucket's reads overlap, since each waits for the network."""
    if storage.is_local or len(items) < 2 or not _pools.acquire(blocking=False):
        yield from map(read, items)
        return
    try:
        with ThreadPoolExecutor(_READERS) as pool:
            yield from pool.map(read, items)
    finally:
        _pools.release()
