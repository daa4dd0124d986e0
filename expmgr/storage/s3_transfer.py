"""Large objects, moved in parallel parts."""

import asyncio
import errno
import io
import logging
import os
import posixpath
import re
import secrets
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from pathlib import Path

from expmgr.console import Advance
from expmgr.storage.s3_client import Client, NoSuchUploadError, Reply

log = logging.getLogger(__name__)

# Stands beside an upload while it lasts, because MinIO lists unfinished uploads only by their exact key.
MARKER = re.compile(r"(.*/|)\.([^/]+)\.[0-9a-f]{8}\.expmgr-partial", re.DOTALL)

_WRITER = "expmgr-writer"
_PART_BYTES = 16 << 20
_LARGEST_PART_BYTES = 5 << 30
_PARALLEL = 8


def part_size(number: int, size_hint: int) -> int:
    """S3 takes 10,000 parts. The hinted size fits in half of them, and the last 4,000 grow in case it was wrong."""
    doublings = max(0, number - 5601) // 400
    return min(max(_PART_BYTES, size_hint // 5000 + 1) << doublings, _LARGEST_PART_BYTES)


def new_signature() -> dict[str, str]:
    """Metadata that tells a write whose reply was lost from somebody else's."""
    return {_WRITER: secrets.token_hex(16)}


async def is_signed(client: Client, key: str, signature: Mapping[str, str]) -> bool:
    stored = (await client.request("head_object", Key=key))["Metadata"]
    return {name.lower(): value for name, value in stored.items()}.get(_WRITER) == signature[_WRITER]


class Upload:
    """A sink that holds a few parts in memory, in buffers that it reuses. The object appears in ``finish``."""

    def __init__(self, client: Client, key: str, size_hint: int) -> None:
        self._client, self._key, self._size_hint = client, key, size_hint
        self._signature = new_signature()
        self._marker: str | None = None
        self._id: str | None = None
        self._buffer = io.BytesIO()
        self._parts: list[Future[Reply]] = []
        self._in_flight: dict[Future[Reply], io.BytesIO] = {}

    def write(self, data: bytes | memoryview, /) -> None:
        view = memoryview(data).cast("B")
        while view:
            room = part_size(len(self._parts) + 1, self._size_hint) - self._buffer.tell()
            if room:
                self._buffer.write(view[:room])
                view = view[room:]
            else:
                self._send_part()
                self._buffer = self._free_buffer()

    def finish(self) -> None:
        if not self._parts:
            self._client.call("put_object", Key=self._key, Body=self._buffer)
            return
        self._send_part()
        parts = [{"PartNumber": number, "ETag": part.result()["ETag"]} for number, part in enumerate(self._parts, 1)]
        self._client.run(self._complete(parts))

    def close(self) -> None:
        """Leave no parts behind, of this upload or of a second one that a retry has begun."""
        for part in self._in_flight:
            part.cancel()
        if self._marker:
            with suppress(OSError):  # the marker stays, for the next attempt
                clear_marked(self._client, self._marker)

    async def _complete(self, parts: list[Reply]) -> None:
        """Joining the parts can take minutes, in which some servers send whitespace and others nothing.

        Silence may also be a dead connection. So a silent request stays open, and a second is sent beside it.
        """
        silent = asyncio.Event()

        async def ask() -> None:
            upload = {"Key": self._key, "UploadId": self._id, "MultipartUpload": {"Parts": parts}}
            try:
                await self._client.request("complete_multipart_upload", silent.set, **upload)
            except NoSuchUploadError:  # which is also what a later request hears if an earlier one went through
                with suppress(OSError):
                    if await is_signed(self._client, self._key, self._signature):
                        return
                raise

        async def ask_again() -> None:
            await silent.wait()
            await ask()

        first, second = asyncio.ensure_future(ask()), asyncio.ensure_future(ask_again())
        try:
            await asyncio.wait([first, second], return_when=FIRST_COMPLETED)
            if not second.done() or second.exception():
                await first
        finally:
            first.cancel()
            second.cancel()

    def _send_part(self) -> None:
        if self._id is None:
            folder, name = posixpath.split(self._key)
            self._marker = posixpath.join(folder, f".{name}.{secrets.token_hex(4)}.expmgr-partial")
            self._client.call("put_object", Key=self._marker, Body=bytearray())
            self._id = self._client.call("create_multipart_upload", Key=self._key, Metadata=self._signature)["UploadId"]
        self._buffer.truncate()
        place = {"Key": self._key, "UploadId": self._id, "PartNumber": len(self._parts) + 1}
        part = self._client.start(self._client.request("upload_part", Body=self._buffer, **place))
        self._parts.append(part)
        self._in_flight[part] = self._buffer

    def _free_buffer(self) -> io.BytesIO:
        allowed = max(2, _PARALLEL * _PART_BYTES // part_size(len(self._parts), self._size_hint))
        done, _ = wait(self._in_flight, None if len(self._in_flight) > allowed else 0, FIRST_COMPLETED)
        for part in done:
            part.result()
        if not done:
            return io.BytesIO()
        buffer = self._in_flight.pop(done.pop())
        buffer.seek(0)
        return buffer


def clear_marked(client: Client, marker: str) -> None:
    """Abort the unfinished uploads of the file that ``marker`` stands for."""
    key = MARKER.sub(r"\1\2", marker)
    try:
        for upload in client.call("list_multipart_uploads", Prefix=key).get("Uploads", []):
            if upload["Key"] == key:
                with suppress(NoSuchUploadError):
                    client.call("abort_multipart_upload", Key=key, UploadId=upload["UploadId"])
    except PermissionError as error:
        log.warning("Unfinished uploads cannot be cleared, and are billed until they are: %s", error)
    client.call("delete_object", Key=marker)


async def download(client: Client, prefix: str, sizes: Mapping[str, int], folder: Path, advance: Advance) -> None:
    ranges = _ranges(sizes)

    async def fetch_ranges() -> None:
        for name, start, end in ranges:
            await _fetch_range(client, prefix + name, start, end, folder / name)
            advance(end - start)

    workers = [asyncio.ensure_future(fetch_ranges()) for _ in range(_PARALLEL)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


def _ranges(sizes: Mapping[str, int]) -> Iterator[tuple[str, int, int]]:
    for name, size in sizes.items():
        for start in range(0, size, _PART_BYTES):
            yield name, start, min(start + _PART_BYTES, size)


async def _fetch_range(client: Client, key: str, start: int, end: int, path: Path) -> None:
    with path.open("r+b", buffering=0) as file:

        def put(data: bytes, offset: int) -> None:
            if os.pwrite(file.fileno(), data, offset) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if await client.download(key, start, end, put) != end:
            raise OSError(f"s3://{client.bucket}/{key} changed its size while it was being read.")
