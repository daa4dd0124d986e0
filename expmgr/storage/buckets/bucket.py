"""Provides ``Storage`` in a bucket of any cloud."""

import copy
import json
import os
import re
import secrets
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath

from expmgr.console import Advance
from expmgr.errors import ExpmgrError
from expmgr.storage.base import NO_ROOM, Appended, Deadline, Storage, bytes_of
from expmgr.storage.buckets.client import Client
from expmgr.storage.buckets.connection import Request
from expmgr.storage.buckets.provider import PARTIAL, Body, Page, Provider
from expmgr.storage.buckets.transfer import MARKER, Upload, clear_marked, download, new_signature
from expmgr.storage.downloads import download_folder

_PAGE = 1000
_billing_checked: set[str] = set()  # the roots of this process's launches, of which a sweep has many


class Bucket(Storage):
    is_local = False
    local_path = None

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        name, _, prefix = rest.partition("/")
        if not re.fullmatch(r"[\w.-]{1,255}", name, re.ASCII):  # not shown, since it may hold a password
            raise ExpmgrError(
                f"{scheme}:// must be followed by a bucket's name, as in {scheme}://bucket/prefix. "
                "Credentials and a server's address go in the cloud's own settings."
            )
        if {".", ".."} & set(prefix.split("/")):
            raise ExpmgrError(f"{url} has a . or .. in it, which a bucket does not resolve. Spell the prefix out.")
        if scheme == "s3" and name.endswith(("--x-s3", "--xa-s3")):
            raise ExpmgrError(
                f"{name} is an S3 Express bucket, which lacks the ordered listings that expmgr needs. "
                "Use a general purpose bucket."
            )
        self._deadline = Deadline()
        self._client, self._prefix = Client(scheme, name, self._deadline), _as_prefix(prefix)
        self.url = f"{self._client.url}/{self._prefix}".removesuffix("/")

    def child(self, key: str) -> "Bucket":
        return self._at(self._prefix + _as_prefix(key))

    def parent(self) -> "Bucket":
        return self._at(_as_prefix(self._prefix.removesuffix("/").rpartition("/")[0]))

    def check_writable(self) -> None:
        next(self._pages("", most=1))  # without the right to list, a missing file cannot be told from a refusal
        self.create(probe := _probe_name(), b"first")
        try:
            self.create(probe, b"second")
        except FileExistsError:
            return
        finally:
            self.delete(probe)
        raise OSError(
            f"the server of {self.url} ignores create-only writes, which keep two launches from "
            "training one run. Upgrade it, or use a folder."
        )

    def billing_warning(self, folder: str) -> str | None:
        probe = self._prefix + _as_prefix(folder) + _probe_name()
        return _billing_warning(self._client, self._prefix, probe)

    def read(self, key: str, start: int = 0) -> bytes:
        content = bytearray()

        def put(data: bytes, offset: int) -> None:
            content[offset - start :] = data

        end = self._client.run(self._client.download(self._prefix + key, start, None, put))
        return bytes(content[: end - start])

    def exists(self, key: str) -> bool:
        try:
            self.read(key)  # a tenth of a listing's price
        except FileNotFoundError:
            return False
        return True

    def size(self, key: str) -> int | None:
        # A file sorts before all else that begins with its name. The reply to HEAD would not say what is missing.
        first = next((page.objects for page in self._pages(key, most=1) if page.objects), {})
        return first.get(self._prefix + key)

    def files(self, folder: str, after: str = "") -> dict[str, int]:
        top = self._prefix + _as_prefix(folder)
        # Consoles and some tools store an empty object for each folder.
        objects = self._objects(folder, after and top + after)
        found = ((key, size) for key, size in objects if key > top + after and not key.endswith(("/", PARTIAL)))
        return {key.removeprefix(top): size for key, size in found}

    def folders(self, folder: str) -> list[str]:
        top = self._prefix + _as_prefix(folder)
        pages = self._pages(_as_prefix(folder), delimited=True)
        return sorted({name[len(top) : -1] for page in pages for name in page.folders} - {""})

    @contextmanager
    def local_copy(self, folder: str, sizes: Mapping[str, int], advance: Advance) -> Iterator[Path]:
        with download_folder() as path:
            try:
                for name, size in sizes.items():
                    _allocate(path / name, size)
                self._client.run(download(self._client, self._prefix + _as_prefix(folder), sizes, path, advance))
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                raise OSError(
                    f"{path.parents[1]} has no room for the {sum(sizes.values()):,} bytes of {self.child(folder).url} "
                    f"({error.strerror}). Point TMPDIR at a larger disk."
                ) from error
            yield path

    def write(self, key: str, data: bytes) -> None:
        self._client.put(self._prefix + key, Body(data))

    def create(self, key: str, data: bytes) -> None:
        key, signature = self._prefix + key, new_signature()
        try:
            self._client.put(key, Body(data), signature)
        except FileExistsError:  # which is also what a retry hears if the first try went through
            if not self._client.run(self._client.is_signed(key, signature)):
                raise

    @contextmanager
    def stream(self, key: str, size_hint: int = 0) -> Iterator[Upload]:
        with closing(Upload(self._client, self._prefix + key, size_hint)) as upload:
            yield upload
            upload.finish()

    def open_log(self, folder: str, suffix: str) -> "_Segments":
        return _Segments(self.child(folder), suffix)

    def delete(self, key: str) -> None:
        self._client.delete(self._prefix + key)
        if self._client.kind.keeps_folders:
            for parent in PurePosixPath(key).parents[:-1]:
                if not self._delete_folder(f"{self._prefix}{parent}/"):
                    break

    def clear_partial(self, folder: str) -> None:
        """Remove unfinished uploads and empty folders.

        Each empty folder would cost every later reader a request for its manifest.
        """
        keys = [key for key, _ in self._objects(folder)]
        for key in keys:
            if MARKER.fullmatch(key):
                clear_marked(self._client, key)
            elif key.endswith(PARTIAL):  # a part that arrived after its upload had been cleared
                self._client.delete(key)
        files = (key for key in keys if not key.endswith(("/", PARTIAL)))
        in_use = {f"{parent}/" for key in files for parent in PurePosixPath(key).parents}
        for key in sorted((key for key in keys if key.endswith("/") and key not in in_use), reverse=True):
            self._delete_folder(key)

    def _at(self, prefix: str) -> "Bucket":
        other = copy.copy(self)
        other._prefix, other.url = prefix, f"{self._client.url}/{prefix}".removesuffix("/")
        return other

    def _delete_folder(self, prefix: str) -> bool:
        """Delete the object that marks a folder, and tell whether that worked.

        A failure is harmless: either the folder still holds files, or it costs readers one request.
        """
        with suppress(OSError):
            self._client.call(prefix, lambda provider: provider.delete_folder(prefix))
            return True
        return False

    def _objects(self, folder: str, after: str = "") -> Iterator[tuple[str, int]]:
        for page in self._pages(_as_prefix(folder), after=after):
            yield from page.objects.items()

    def _pages(self, start: str, *, delimited: bool = False, after: str = "", most: int = 0) -> Iterator[Page]:
        """List the keys that begin with ``start``."""
        prefix, most = self._prefix + start, most or _PAGE
        page: Page | None = None

        def following(provider: Provider) -> Awaitable[Page]:
            return provider.page(prefix, page.token if page else None, delimited=delimited, after=after, most=most)

        while page is None or page.token:
            yield (page := self._client.call(prefix, following))


class _Segments:
    """Implements a log in a bucket. Each sync stores what is new as the next numbered object."""

    def __init__(self, folder: Bucket, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._appended: deque[Appended] = deque()
        self._sealed = b""
        self._stored: int | None = None
        self._syncing = threading.RLock()
        self._on_segment: Callable[[int, bytes], None] = lambda number, data: None

    def append(self, data: Appended) -> None:
        self._appended.append(data)

    def sync(self) -> None:
        with self._syncing:
            self._store()  # one that failed may have arrived and been read, so it is sent again unchanged
            self._sealed = b"".join([bytes_of(self._appended.popleft()) for _ in range(len(self._appended))])
            self._store()

    def on_segment(self, stored: Callable[[int, bytes], None]) -> None:
        self._on_segment = stored

    def close(self) -> None:
        """Do nothing, since nothing is held open."""

    def _store(self) -> None:
        if not self._sealed:
            return
        if self._stored is None:
            numbers = (name.removesuffix(self._suffix) for name in self._folder.files(""))
            self._stored = max((int(number) for number in numbers if number.isdecimal()), default=0)
        self._folder.write(f"{self._stored + 1:06d}{self._suffix}", self._sealed)
        self._stored, data, self._sealed = self._stored + 1, self._sealed, b""
        self._on_segment(self._stored, data)


def _allocate(path: Path, size: int) -> None:
    """Create a file at its full size, so that a disk which is too small fails now and not late in the download."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)


def _probe_name() -> str:
    return f".probe.{secrets.token_hex(4)}{PARTIAL}"


def _as_prefix(folder: str) -> str:
    return "".join(f"{part}/" for part in folder.split("/") if part)


def _billing_warning(client: Client, prefix: str, probe: str) -> str | None:
    """Write and delete the object ``probe``, and return a warning if the bucket keeps a billed copy of it.

    This is tried out, since a training job's credentials can seldom read the bucket's settings.
    """

    def is_known(request: Request[bool]) -> bool:
        try:
            return client.call(probe, request)
        except OSError:  # a bucket without the feature may refuse the question
            return False

    if (root := f"{client.url}/{prefix}") in _billing_checked:
        return None
    _billing_checked.add(root)
    try:
        client.put(probe, Body(b"probe"))
        client.delete(probe)
    except OSError:  # the first save reports this
        return None
    if is_known(lambda provider: provider.is_versioned(probe)):
        if is_known(lambda provider: provider.expires_versions(prefix)):
            return None
        return (
            f"{client.url} keeps old versions, so every checkpoint that is deleted there is still billed. Unless it "
            f"has a lifecycle rule for them, add this one: {json.dumps(client.kind.expiry_rule(client.bucket, prefix))}"
        )
    if is_known(lambda provider: provider.is_soft_deleted(probe)):
        return (
            f"{client.url} has soft delete on, so every checkpoint that is deleted there is billed until it expires. "
            f"To turn that off: {client.kind.soft_delete_off.format(url=client.url)}"
        )
    return None
