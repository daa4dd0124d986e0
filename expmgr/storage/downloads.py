"""Makes temporary folders for checkpoints from a bucket. A kill leaves one behind, and the next download clears it.

A folder's process holds a lock in it, which the kernel drops however that process ends.
"""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

_PREFIX = "expmgr-download"
_LOCK, _FILES = "lock", "files"


@contextmanager
def download_folder() -> Iterator[Path]:
    machine = _machine_names()
    _clear_abandoned(machine)
    folder = Path(tempfile.mkdtemp(prefix="-".join([_PREFIX, *machine, ""])))
    try:
        with (folder / "unlocked").open("wb") as lock:
            with suppress(OSError):  # where locks do not work, the folder is never taken for abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                (folder / "unlocked").rename(folder / _LOCK)
            (folder / _FILES).mkdir()
            yield folder / _FILES
    finally:
        _remove(folder)


def is_download(path: Path) -> bool:
    return _top_of(path) is not None


@contextmanager
def linked_download(path: Path) -> Iterator[Path]:
    """Hard-link the download that holds ``path`` into a temporary folder of this process, and yield the path there."""
    top = _top_of(path)
    assert top
    with download_folder() as folder:
        shutil.copytree(top, folder, copy_function=os.link, dirs_exist_ok=True)
        yield folder / path.relative_to(top)


def _top_of(path: Path) -> Path | None:
    return next((each for each in path.parents if each.name == _FILES and each.parent.name.startswith(_PREFIX)), None)


def _clear_abandoned(machine: list[str]) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}-*"):
        # A TMPDIR may be shared with machines whose locks do not reach this one.
        if set(machine) & set(folder.name.split("-")):
            with suppress(OSError):
                if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
                    with (folder / _LOCK).open("r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(folder)


def _remove(folder: Path) -> None:
    """Remove a download. Its lock goes last, so that a removal which is cut short is taken up again."""
    shutil.rmtree(folder / _FILES, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _machine_names() -> list[str]:
    """Name this machine in two ways, since its host name outlasts a reboot and its boot id outlasts a container."""
    names = [os.fsencode(socket.gethostname())]
    with suppress(OSError):
        names.append(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    return [xxhash.xxh3_64_hexdigest(name) for name in names]
