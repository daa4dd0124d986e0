"""Implements ``Storage`` in a folder, on a local or a network file system."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, TypeVar

from expmgr.console import Advance
from expmgr.storage import nfs
from expmgr.storage.appended_file import AppendedFile
from expmgr.storage.base import Deadline, Sink, Storage
from expmgr.storage.direct_file import BUFFER_BYTES, DirectFile
from expmgr.storage.mounts import check_mount, partial_path, rename_if_absent, sync_folder

Result = TypeVar("Result")
Publish = Callable[[Path, Path], None]

_FIRST_READ_BYTES = 1 << 16
_NORMAL = re.compile(r"(?:/[^/.][^/]*)+")  # a path that abspath, which is slower, would leave as it is
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.expmgr-partial")


class Folder(Storage):
    is_local = True

    def __init__(self, path: str | Path, deadline: Deadline | None = None) -> None:
        self.url = path if isinstance(path, str) and _NORMAL.fullmatch(path) else os.path.abspath(path)
        self._deadline = deadline or Deadline()

    @cached_property
    def local_path(self) -> Path:
        return Path(self.url)

    def child(self, key: str) -> "Folder":
        return Folder(f"{self.url.rstrip('/')}/{key}", self._deadline)

    def parent(self) -> "Folder":
        return Folder(self.local_path.parent, self._deadline)

    def check_writable(self) -> None:
        existing = next(path for path in (self.local_path, *self.local_path.parents) if os.path.lexists(path))
        check_mount(existing, self._deadline)

    def read(self, key: str, start: int = 0) -> bytes:
        def read_from_start(path: str) -> bytes:
            # A file object would make twice as many system calls, which is most of what a small file costs.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                chunks, offset = list[bytes](), start
                while chunk := os.pread(descriptor, max(_FIRST_READ_BYTES, offset - start), offset):
                    chunks.append(chunk)
                    offset += len(chunk)
                return b"".join(chunks)
            finally:
                os.close(descriptor)

        try:
            return self._look_up(key, read_from_start)
        except (NotADirectoryError, IsADirectoryError):
            raise FileNotFoundError(errno.ENOENT, "No such file", f"{self.url}/{key}") from None

    def exists(self, key: str) -> bool:
        return self._retry(lambda: nfs.is_listed(self.local_path, key))

    def size(self, key: str) -> int | None:
        try:
            status = self._look_up(key, os.stat)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def files(self, folder: str, after: str = "") -> dict[str, int]:
        sizes: dict[str, int] = {}
        for entry in self._entries(folder):
            if entry.is_dir(follow_symlinks=False):
                inside = self.files(f"{folder}/{entry.name}")
                sizes |= {f"{entry.name}/{key}": size for key, size in inside.items()}
            elif not (_PARTIAL.fullmatch(entry.name) or (entry.is_symlink() and not os.path.isfile(entry))):
                with suppress(FileNotFoundError):
                    sizes[entry.name] = self._look_up(f"{folder}/{entry.name}", os.stat).st_size
        return {key: size for key, size in sizes.items() if key > after}

    def folders(self, folder: str) -> list[str]:
        return sorted(entry.name for entry in self._entries(folder) if _is_folder(entry))

    def local_copy(self, folder: str, sizes: Mapping[str, int], advance: Advance) -> AbstractContextManager[Path]:
        return nullcontext(self.local_path / folder)

    def write(self, key: str, data: bytes) -> None:
        self._retry(lambda: self._put(key, data, os.replace))

    def create(self, key: str, data: bytes) -> None:
        self._retry(lambda: self._put(key, data, rename_if_absent))

    def stream(self, key: str, size_hint: int = 0) -> AbstractContextManager[Sink]:
        return self._publishing(key, os.replace, large=size_hint > BUFFER_BYTES)

    def open_log(self, folder: str, suffix: str) -> AppendedFile:
        path = self.local_path / folder
        self._retry(lambda: _make_folder(path))
        log = self._retry(lambda: AppendedFile(path / f"000001{suffix}", self._deadline))
        self._retry(lambda: sync_folder(path))
        return log

    def link_target(self, key: str = "") -> str | None:
        path = self.local_path / key
        return os.path.realpath(path) if os.path.islink(path) else None

    def delete(self, key: str) -> None:
        if not any(self.link_target(str(parent)) for parent in Path(key).parents[:-1]):
            self._unlink(key)

    def clear_partial(self, folder: str) -> None:
        for entry in self._entries(folder):
            if entry.is_dir(follow_symlinks=False):
                self.clear_partial(f"{folder}/{entry.name}")
            elif _PARTIAL.fullmatch(entry.name):
                self.delete(f"{folder}/{entry.name}".lstrip("/"))

    def _unlink(self, key: str) -> None:
        self._retry(lambda: (self.local_path / key).unlink(missing_ok=True))
        with suppress(OSError):
            for parent in Path(key).parents[:-1]:
                with suppress(FileNotFoundError):
                    (self.local_path / parent).rmdir()

    def _retry(self, operation: Callable[[], Result]) -> Result:
        return nfs.retry_stale(operation, self._deadline)

    def _look_up(self, key: str, operation: Callable[[str], Result]) -> Result:
        return nfs.look_up(f"{self.url}/{key}", operation, self._deadline)

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        def scan(path: str) -> list[os.DirEntry[str]]:
            with os.scandir(path) as entries:
                return list(entries)

        try:
            return self._look_up(folder, scan)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _put(self, key: str, data: bytes, publish: Publish) -> None:
        with self._publishing(key, publish) as file:
            file.write(data)

    @contextmanager
    def _publishing(self, key: str, publish: Publish, large: bool = False) -> Iterator[Sink]:
        path = self.local_path / key
        partial = partial_path(path)

        def open_partial() -> BinaryIO:
            _make_folder(path.parent)
            return partial.open("wb")

        try:
            with (
                self._retry(open_partial) as plain,
                closing(DirectFile(plain.fileno())) if large else nullcontext(plain) as file,
            ):
                yield file
                file.flush()
                os.fsync(plain.fileno())
            self._retry(lambda: publish(partial, path))
        finally:
            with suppress(OSError):  # it must not hide the write's own outcome, and the next attempt clears it
                self._unlink(str(partial.relative_to(self.local_path)))
        self._retry(lambda: sync_folder(path.parent))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Tell whether an entry is a folder or a link to one. A link that leads to itself is neither."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir()
        sync_folder(path.parent)
