"""Gets true answers from a network file system, whose client caches handles and the absence of files.

A handle goes stale when another host replaces the file. "No such file" is remembered for up to a minute, or until the
folder is opened again. On a local disk none of this ever waits.
"""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from expmgr.storage.base import Deadline

Result = TypeVar("Result")

_STALE_SECONDS = 5.0
_HIDDEN_SECONDS = 65.0  # longer than a client's default for remembering that a file is absent
_LONGEST_PAUSE = 0.5


class _HiddenError(OSError):
    """A folder lists a file that cannot be opened yet."""


def retry_stale(operation: Callable[[], Result], deadline: Deadline | None = None) -> Result:
    """Retry an operation while its handle is stale. It must start from a path, as a descriptor never recovers."""
    began, pause = time.monotonic(), 0.0
    while True:
        try:
            return operation()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            patience = _HIDDEN_SECONDS if isinstance(error, _HiddenError) else _STALE_SECONDS
            left = min(began + patience - time.monotonic(), (deadline or Deadline()).seconds_left())
            if pause and left < pause:  # one more try is free
                raise
        time.sleep(pause)
        pause = min(2 * pause or 0.01, _LONGEST_PAUSE)


def look_up(path: str, operation: Callable[[str], Result], deadline: Deadline) -> Result:
    """Retry as ``retry_stale`` does, and raise ``FileNotFoundError`` only if the folder's listing agrees."""

    def confirmed() -> Result:
        try:
            return operation(path)
        except FileNotFoundError:
            if _is_there_after_all(os.path.normpath(path)):
                raise _HiddenError(errno.ESTALE, "The file is listed, but cannot be opened", path) from None
            raise

    return retry_stale(confirmed, deadline)


def is_listed(top: Path, key: str) -> bool:
    """Tell whether a file exists from listings alone, which gives the client no absence to cache."""
    for name in key.split("/"):
        with suppress(OSError):
            os.utime(top)  # changing a folder drops its cached listing, even on a mount with nocto
        try:
            if name not in os.listdir(top):
                return False
        except (FileNotFoundError, NotADirectoryError):
            return False
        top /= name
    return True


def _is_there_after_all(path: str) -> bool:
    folder, first_missing = os.path.split(path)
    while not os.path.lexists(folder):
        folder, first_missing = os.path.split(folder)
    try:
        return first_missing in os.listdir(folder) and (os.path.exists(path) or not os.path.islink(path))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
