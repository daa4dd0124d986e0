"""Storage in an S3 bucket, or in any store that speaks its protocol and honours create-only writes."""

import copy
import os
import re
import secrets
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from expmgr.console import Advance
from expmgr.errors import ExpmgrError
from expmgr.storage.base import NO_ROOM
from expmgr.storage.downloads import download_folder
from expmgr.storage.s3_client import Client, Reply
from expmgr.storage.s3_transfer import MARKER, Upload, clear_marked, download, is_signed, new_signature


class Bucket:
    local_path: Path | None = None

    def __init__(self, url: str) -> None:
        name, _, prefix = url.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]{1,255}", name, re.ASCII):  # not shown, since it may hold a password
            raise ExpmgrError(
                "s3:// must be followed by a bucket's name, as in s3://bucket/prefix. "
                "Credentials go in the AWS settings, and a server's address in AWS_ENDPOINT_URL."
            )
        if {".", ".."} & set(prefix.split("/")):
            raise ExpmgrError(f"{url} has a . or .. in it, which S3 does not resolve. Spell the prefix out.")
        self._client = Client(name)
        self._prefix = _as_prefix(prefix)

    @property
    def url(self) -> str:
        return f"s3://{self._client.bucket}/{self._prefix}".removesuffix("/")

    def child(self, key: str) -> "Bucket":
        child = copy.copy(self)
        child._prefix += _as_prefix(key)
        return child

    def parent(self) -> "Bucket":
        parent = copy.copy(self)
        parent._prefix = _as_prefix(self._prefix.removesuffix("/").rpartition("/")[0])
        return parent

    def check_writable(self) -> None:
        next(self._pages("", MaxKeys=1))  # without the right to list, a missing file cannot be told from a refusal
        probe = f".probe.{secrets.token_hex(4)}.expmgr-partial"
        self.create(probe, b"first")
        try:
            self.create(probe, b"second")
        except FileExistsError:
            return
        finally:
            self.delete(probe)
        raise OSError(
            f"the server of {self.url} ignores create-only writes (If-None-Match), which keep two launches from "
            "training one run. Upgrade it, or use a folder."
        )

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
        first = next(self._pages(key, MaxKeys=1)).get("Contents", [])
        return next((int(item["Size"]) for item in first if item["Key"] == self._prefix + key), None)

    def files(self, folder: str, after: str = "") -> dict[str, int]:
        top = self._prefix + _as_prefix(folder)
        # Consoles and some tools store an empty object for each folder.
        objects = self._objects(folder, **{"StartAfter": top + after} if after else {})
        found = ((key, size) for key, size in objects if not (key.endswith("/") or MARKER.fullmatch(key)))
        return {key.removeprefix(top): size for key, size in found}

    def folders(self, folder: str) -> list[str]:
        top = self._prefix + _as_prefix(folder)
        pages = self._pages(_as_prefix(folder), Delimiter="/")
        names = {item["Prefix"][len(top) : -1] for page in pages for item in page.get("CommonPrefixes", [])}
        return sorted(names - {""})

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
        self._client.call("put_object", Key=self._prefix + key, Body=bytearray(data))

    def create(self, key: str, data: bytes) -> None:
        key, signature = self._prefix + key, new_signature()
        try:
            self._client.call("put_object", Key=key, Body=bytearray(data), IfNoneMatch="*", Metadata=signature)
        except FileExistsError:  # which is also what a retry hears if the first try went through
            if not self._client.run(is_signed(self._client, key, signature)):
                raise

    @contextmanager
    def stream(self, key: str, size_hint: int = 0) -> Iterator[Upload]:
        with closing(Upload(self._client, self._prefix + key, size_hint)) as upload:
            yield upload
            upload.finish()

    def open_log(self, folder: str, suffix: str) -> "_Segments":
        return _Segments(self.child(folder), suffix)

    def link_target(self, key: str = "") -> None:
        """A bucket has no links."""

    def delete(self, key: str) -> None:
        self._client.call("delete_object", Key=self._prefix + key)

    def clear_partial(self, folder: str) -> None:
        for key, _ in list(self._objects(folder)):
            if MARKER.fullmatch(key):
                clear_marked(self._client, key)

    def give_up_at(self, deadline: float | None) -> None:
        self._client.give_up_at(deadline)

    def seconds_left(self) -> float:
        return self._client.seconds_left()

    def _objects(self, folder: str, **options: object) -> Iterator[tuple[str, int]]:
        for page in self._pages(_as_prefix(folder), **options):
            yield from ((item["Key"], item["Size"]) for item in page.get("Contents", []))

    def _pages(self, start_of_key: str, **options: object) -> Iterator[Reply]:
        while True:
            page = self._client.call("list_objects_v2", Prefix=self._prefix + start_of_key, **options)
            if "IsTruncated" not in page:
                raise OSError(f"{self.url}: the server's reply is not an S3 listing. Check AWS_ENDPOINT_URL.")
            yield page
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]


class _Segments:
    """Each sync stores what is new as the next object."""

    def __init__(self, folder: Bucket, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._appended: deque[bytes] = deque()
        self._sealed = b""
        self._stored: int | None = None
        self._syncing = threading.RLock()

    def append(self, data: bytes) -> None:
        self._appended.append(data)

    def sync(self) -> None:
        with self._syncing:
            self._store()  # one that failed may have arrived and been read, so it is sent again unchanged
            self._sealed = b"".join([self._appended.popleft() for _ in range(len(self._appended))])
            self._store()

    def close(self) -> None:
        """Nothing is held open."""

    def _store(self) -> None:
        if not self._sealed:
            return
        if self._stored is None:
            numbers = (name.removesuffix(self._suffix) for name in self._folder.files(""))
            self._stored = max((int(number) for number in numbers if number.isdecimal()), default=0)
        self._folder.write(f"{self._stored + 1:06d}{self._suffix}", self._sealed)
        self._stored, self._sealed = self._stored + 1, b""


def _allocate(path: Path, size: int) -> None:
    """A disk that is too small shows now, and not after most of the download."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)


def _as_prefix(folder: str) -> str:
    return "".join(f"{part}/" for part in folder.split("/") if part)
