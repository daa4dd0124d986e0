"""Appends to a log file from a thread of its own, so that a slow or hung disk does not hold up a step."""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from expmgr.storage.base import Appended, Deadline, bytes_of
from expmgr.storage.nfs import retry_stale

# A disk that keeps up is given a moment to take each line, so that a kill loses none. These bound what that may cost.
_LONGEST_WAIT = 0.05
_SHARE_OF_TIME = 0.005
_MOST_CREDIT = 0.25
# After the first few, lines that come quicker than this are written together: waking the thread costs a fast step 2%.
_FIRST_LINES, _GATHERING_SECONDS = 64, 0.05


class AppendedFile:
    def __init__(self, path: Path, deadline: Deadline) -> None:
        self._path, self._deadline, self._pid = path, deadline, os.getpid()
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._appended: deque[Appended] = deque()
        # Kept until it is durable, because what was written through a handle that goes stale may be lost.
        self._unsynced, self._written = bytearray(), 0
        self._synced_size, self._stale = os.fstat(self._descriptor).st_size, False
        self._writing, self._syncing = threading.RLock(), threading.RLock()
        # A lock is released once it is served. True asks for a write in a moment, and False ends the thread.
        self._requests: SimpleQueue[threading.Lock | bool] = SimpleQueue()
        self._lines, self._last_line, self._gathering = 0, 0.0, False
        self._last_request = threading.Lock()
        self._credit, self._credited = _MOST_CREDIT, time.monotonic()
        self._thread = threading.Thread(target=self._serve, name="expmgr-journal", daemon=True)
        self._thread.start()

    def append(self, data: Appended) -> None:
        if os.getpid() != self._pid:  # a forked loader worker logs too, and has no thread
            with suppress(OSError):
                os.write(self._descriptor, bytes_of(data))
            return
        self._appended.append(data)
        self._lines, before, self._last_line = self._lines + 1, self._last_line, time.monotonic()
        if self._lines > _FIRST_LINES and self._last_line - before < _GATHERING_SECONDS:
            if not self._gathering:
                self._gathering = True
                self._requests.put(True)
            return
        keeps_up, request = not self._last_request.locked(), threading.Lock()
        request.acquire()
        self._requests.put(request)
        self._last_request = request
        if keeps_up:
            self._give_a_moment(request)

    def sync(self) -> None:
        with self._syncing:
            retry_stale(self._sync, self._deadline)

    def on_segment(self, stored: Callable[[int, bytes], None]) -> None:
        """Do nothing, since a file is a single segment that is never complete."""

    def close(self) -> None:
        self._requests.put(False)
        with self._syncing, self._writing:
            with suppress(OSError):
                self._write_out()
            descriptor, self._descriptor, self._stale = self._descriptor, -1, False
            with suppress(OSError):  # NFS repeats here what sync has reported
                os.close(descriptor)
        self._thread.join()

    def _give_a_moment(self, request: threading.Lock) -> None:
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._credited) * _SHARE_OF_TIME, _MOST_CREDIT)
        self._credited = now
        if self._credit > 0:
            if request.acquire(timeout=_LONGEST_WAIT):
                request.release()
            self._credit -= time.monotonic() - now

    def _serve(self) -> None:
        while request := self._requests.get():
            if request is True:
                with suppress(Empty):
                    request = self._requests.get(timeout=_GATHERING_SECONDS)
                self._gathering = False
            if request is False:
                return
            with suppress(OSError):  # a full disk is reported by sync
                self._write_out()
            if request is not True:
                request.release()

    def _sync(self) -> None:
        with self._writing:
            self._write_out()
            descriptor, length = self._descriptor, self._written
        with self._noting_staleness():
            os.fsync(descriptor)
        with self._writing:
            if self._stale or descriptor != self._descriptor:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(self._path))
            del self._unsynced[:length]
            self._written, self._synced_size = self._written - length, self._synced_size + length

    def _write_out(self) -> None:
        with self._writing, self._noting_staleness():
            if self._stale:
                self._reopen()
            while self._appended:
                self._unsynced += bytes_of(self._appended.popleft())
            while self._written < len(self._unsynced):
                self._written += os.write(self._descriptor, self._unsynced[self._written :])

    def _reopen(self) -> None:
        """Reopen the file after its handle has gone stale. A file that was deleted is not created again."""
        stale, self._descriptor = self._descriptor, os.open(self._path, os.O_WRONLY | os.O_APPEND)
        with suppress(OSError):
            os.close(stale)
        arrived = os.fstat(self._descriptor).st_size - self._synced_size
        self._written, self._stale = max(0, min(arrived, self._written)), False

    @contextmanager
    def _noting_staleness(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._stale = self._stale or error.errno == errno.ESTALE
            raise
