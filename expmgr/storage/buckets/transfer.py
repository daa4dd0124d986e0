"""Moves large objects in parallel parts."""

import asyncio
import errno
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
from expmgr.storage.buckets.client import Client, NoSuchUploadError
from expmgr.storage.buckets.provider import PARTIAL, Body

log = logging.getLogger(__name__)

# Stands beside an upload while it lasts, because MinIO lists unfinished uploads only by their exact key.
MARKER = re.compile(r"(.*/|)\.([^/]+)\.[0-9a-f]{8}\.expmgr-partial", re.DOTALL)

_PART_BYTES = 16 << 20
_LARGEST_PART_BYTES = 5 << 30
_PARALLEL = 8


def part_size(number: int, size_hint: int) -> int:
    """Return the size in bytes of an upload's part with this number.

    S3 allows 10,000 parts. A file of ``size_hint`` bytes fits in half of them, and the last 4,000 grow in case the hint
    was too low.
    """
    doublings = max(0, number - 5601) // 400
    return min(max(_PART_BYTES, size_hint // 5000 + 1) << doublings, _LARGEST_PART_BYTES)


def new_signature() -> str:
    """Return a random token, by which a write whose reply was lost can be told from somebody else's."""
    return secrets.token_hex(16)


class Upload:
    """Uploads an object in parts, a few of which it holds in reused buffers. The object appears in ``finish``."""

    def __init__(self, client: Client, key: str, size_hint: int) -> None:
        self._client, self._key, self._size_hint = client, key, size_hint
        self._signature = new_signature()
        self._marker: str | None = None
        self._id = ""
        self._buffer = Body()
        self._parts: list[Future[str]] = []
        self._in_flight: dict[Future[str], Body] = {}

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
            self._client.put(self._key, self._buffer)
            return
        self._send_part()
        self._client.run(self._complete([part.result() for part in self._parts]))

    def close(self) -> None:
        """Cancel the parts in flight, and abort this file's unfinished uploads, including those of a retry."""
        for part in self._in_flight:
            part.cancel()
        if self._marker:
            with suppress(OSError):  # the marker stays, for the next attempt
                clear_marked(self._client, self._marker)

    async def _complete(self, parts: list[str]) -> None:
        """Have the server join the parts. That can take minutes, in which some send whitespace and others nothing.

        Silence may also be a dead connection. So a silent request stays open, and a second is sent beside it.
        """
        silent = asyncio.Event()

        async def ask() -> None:
            key, upload, signature = self._key, self._id, self._signature
            try:
                await self._client.request(key, lambda p: p.complete(key, upload, parts, signature), None, silent.set)
            except (NoSuchUploadError, FileNotFoundError):  # as a later request hears if an earlier one went through
                with suppress(OSError):
                    if await self._client.is_signed(key, signature):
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
        key, body, number = self._key, self._buffer, len(self._parts) + 1
        if not self._id:
            folder, name = posixpath.split(key)
            self._marker = posixpath.join(folder, f".{name}.{secrets.token_hex(4)}{PARTIAL}")
            self._client.put(self._marker, Body())
            self._id = self._client.call(key, lambda provider: provider.begin_upload(key, self._signature))
        body.truncate()
        part = self._client.start(self._client.request(key, lambda p: p.put_part(key, self._id, number, body), body))
        self._parts.append(part)
        self._in_flight[part] = self._buffer

    def _free_buffer(self) -> Body:
        allowed = max(2, _PARALLEL * _PART_BYTES // part_size(len(self._parts), self._size_hint))
        done, _ = wait(self._in_flight, None if len(self._in_flight) > allowed else 0, FIRST_COMPLETED)
        for part in done:
            part.result()
        if not done:
            return Body()
        buffer = self._in_flight.pop(done.pop())
        buffer.seek(0)
        return buffer


def clear_marked(client: Client, marker: str) -> None:
    """Abort the unfinished uploads of the file that ``marker`` stands for."""
    key = MARKER.sub(r"\1\2", marker)
    try:
        client.call(key, lambda provider: provider.clear_uploads(key))
    except PermissionError as error:
        log.warning("Unfinished uploads cannot be cleared, and are billed until they are: %s", error)
    client.delete(marker)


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

        def store(data: bytes, offset: int) -> None:
            if os.pwrite(file.fileno(), data, offset) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if await client.download(key, start, end, store) != end:
            raise OSError(f"{client.url}/{key} changed its size while it was being read.")
