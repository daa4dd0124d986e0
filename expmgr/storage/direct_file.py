"""Writing a large file past the page cache.

That takes a fifth of the processor time, which a background save would take from training. It also leaves fsync nothing
to do, and does not push the dataset out of the cache.
"""

import errno
import fcntl
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

BUFFER_BYTES = 16 << 20

_DIRECT = getattr(os, "O_DIRECT", 0)


class DirectFile:
    """Fills one aligned buffer while a thread writes the other."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._filling, self._spare = (memoryview(mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)) for _ in range(2))
        self._filled = 0
        self._writer = ThreadPoolExecutor(1, "expmgr-write")
        self._writing: Future[None] | None = None
        self._direct = False
        with suppress(OSError):  # not every file system offers it
            self._set_direct(True)

    def write(self, data: bytes | memoryview, /) -> None:
        view = memoryview(data)
        while view:
            piece = view[: BUFFER_BYTES - self._filled]
            self._filling[self._filled : self._filled + len(piece)] = piece
            self._filled, view = self._filled + len(piece), view[len(piece) :]
            if self._filled == BUFFER_BYTES:
                self._wait()
                self._writing = self._writer.submit(self._write_out, self._filling)
                self._filling, self._spare, self._filled = self._spare, self._filling, 0

    def flush(self) -> None:
        self._wait()
        aligned = self._filled - self._filled % mmap.PAGESIZE
        self._write_out(self._filling[:aligned])
        self._set_direct(False)
        self._write_out(self._filling[aligned : self._filled])

    def close(self) -> None:
        """After this the descriptor is no longer in use."""
        self._writer.shutdown()

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write_out(self, view: memoryview) -> None:
        while view:
            try:
                view = view[os.write(self._descriptor, view) :]
            except OSError as error:
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._set_direct(False)  # this file system wants another alignment

    def _set_direct(self, direct: bool) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, _DIRECT if direct else 0)
        self._direct = direct
