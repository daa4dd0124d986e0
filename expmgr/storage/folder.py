"""Storage in a folder, local or on a network file system."""

import errno
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path

from expmgr.console import Advance
from expmgr.storage.base import Sink
from expmgr.storage.direct_file import BUFFER_BYTES, DirectFile

_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.expmgr-partial")


class Folder:
    def __init__(self, path: Path) -> None:
        self.local_path = Path(os.path.abspath(path))
        self.url = str(self.local_path)

    def child(self, key: str) -> "Folder":
        return Folder(self.local_path / key)

    def check_writable(self) -> None:
        existing = next(path for path in (self.local_path, *self.local_path.parents) if os.path.lexists(path))
        try:
            with tempfile.TemporaryFile(dir=existing):
                pass
        except OSError as error:
            raise OSError(f"no file can be made in {existing} ({error.strerror})") from error

    def read(self, key: str, start: int = 0) -> bytes:
        try:
            with open(f"{self.url}/{key}", "rb") as file:
                file.seek(start)
                return file.read()
        except (NotADirectoryError, IsADirectoryError):
            raise FileNotFoundError(errno.ENOENT, "No such file", f"{self.url}/{key}") from None

    def size(self, key: str) -> int | None:
        path = self.local_path / key
        return path.stat().st_size if path.is_file() else None

    def files(self, folder: str) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for entry in self._entries(folder):
            if entry.is_dir():
                inside = self.files(f"{folder}/{entry.name}")
                sizes |= {f"{entry.name}/{key}": size for key, size in inside.items()}
            elif not _PARTIAL.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def folders(self, folder: str) -> list[str]:
        return sorted(entry.name for entry in self._entries(folder) if entry.is_dir())

    def local_copy(self, folder: str, sizes: Mapping[str, int], advance: Advance) -> AbstractContextManager[Path]:
        return nullcontext(self.local_path / folder)

    def write(self, key: str, data: bytes) -> None:
        with self._publishing(key, os.replace) as file:
            file.write(data)

    def create(self, key: str, data: bytes) -> None:
        with self._publishing(key, _link) as file:
            file.write(data)

    def stream(self, key: str, size_hint: int = 0) -> AbstractContextManager[Sink]:
        return self._publishing(key, os.replace, large=size_hint > BUFFER_BYTES)

    def open_log(self, folder: str, suffix: str) -> "_AppendedFile":
        return _AppendedFile(self.local_path / folder / f"000001{suffix}")

    def delete(self, key: str) -> None:
        (self.local_path / key).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(key).parents[:-1]:
                (self.local_path / parent).rmdir()

    def clear_partial(self, folder: str) -> None:
        for entry in self._entries(folder):
            if entry.is_dir(follow_symlinks=False):
                self.clear_partial(f"{folder}/{entry.name}")
            elif _PARTIAL.fullmatch(entry.name):
                self.delete(f"{folder}/{entry.name}".lstrip("/"))

    def give_up_at(self, deadline: float | None) -> None:
        """Nothing here retries."""

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(f"{self.url}/{folder}") as entries:
                return list(entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    @contextmanager
    def _publishing(self, key: str, publish: Callable[[Path, Path], None], large: bool = False) -> Iterator[Sink]:
        path = self.local_path / key
        partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.expmgr-partial")
        _make_folder(path.parent)
        try:
            with (
                partial.open("xb") as plain,
                closing(DirectFile(plain.fileno())) if large else nullcontext(plain) as file,
            ):
                yield file
                file.flush()
                os.fsync(plain.fileno())
            publish(partial, path)
        finally:
            self.delete(str(partial.relative_to(self.local_path)))
        _sync_folder(path.parent)


class _AppendedFile:
    """Unbuffered, so that a killed process loses nothing."""

    def __init__(self, path: Path) -> None:
        _make_folder(path.parent)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        _sync_folder(path.parent)
        self._unwritten = bytearray()
        self._lock = threading.RLock()

    def append(self, data: bytes) -> None:
        with self._lock, suppress(OSError):  # a full disk is reported by sync
            self._unwritten += data
            self._drain()

    def sync(self) -> None:
        with self._lock:
            self._drain()
        os.fsync(self._descriptor)

    def close(self) -> None:
        with self._lock:
            os.close(self._descriptor)
            self._descriptor = -1

    def _drain(self) -> None:
        while self._unwritten:
            del self._unwritten[: os.write(self._descriptor, self._unwritten)]


def _link(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # SMB and most FUSE mounts have no hard links: reserve the name, then fill it.
        path.touch(exist_ok=False)
        os.replace(partial, path)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
