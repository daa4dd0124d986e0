"""Checkpoint files are hashed on their way out, and checked on their way back in."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import xxhash

from expmgr.console import Advance, byte_progress
from expmgr.errors import DamagedCheckpointError
from expmgr.runs.manifest import FileDigest, Manifest
from expmgr.storage import Sink, Storage

# Small enough to be still in the processor's cache when it is hashed.
_CHUNK_BYTES = 1 << 20


class HashingSink:
    def __init__(self, sink: Sink, advance: Advance) -> None:
        self._sink, self._advance = sink, advance
        self._hash = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: bytes | memoryview, /) -> None:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _CHUNK_BYTES):
            chunk = view[start : start + _CHUNK_BYTES]
            self._sink.write(chunk)
            self._hash.update(chunk)
            self.size += len(chunk)
            self._advance(len(chunk))

    def digest(self) -> FileDigest:
        return FileDigest(self.size, self._hash.hexdigest())


def digest_file(path: Path, advance: Advance = lambda _: None) -> FileDigest:
    """Reads, and does not map: a failing disk must raise an error, not SIGBUS."""
    hashed, total, buffer = xxhash.xxh3_128(), 0, memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            hashed.update(buffer[:size])
            total += size
            advance(size)
    return FileDigest(total, hashed.hexdigest())


def check_sizes(checkpoint: Storage, manifest: Manifest) -> None:
    sizes = checkpoint.files("")
    for name, expected in manifest.files.items():
        if name not in sizes:
            raise DamagedCheckpointError(f"{name} is missing")
        if sizes[name] != expected.size:
            raise DamagedCheckpointError(f"{name} has {sizes[name]} bytes instead of {expected.size}")


@contextmanager
def verified_copy(checkpoint: Storage, manifest: Manifest) -> Iterator[Path]:
    """A local folder with the checkpoint's files, each found equal to its digest."""
    check_sizes(checkpoint, manifest)
    sizes = {name: file.size for name, file in manifest.files.items()}
    with ExitStack() as stack:
        with byte_progress(f"Fetching {manifest.name}", manifest.size) as advance:
            folder = stack.enter_context(checkpoint.local_copy("", sizes, advance))
        with byte_progress(f"Checking {manifest.name}", manifest.size) as advance:
            if len(sizes) == 1:  # in this thread, where a notice can cut it short
                found = [digest_file(folder / name, advance) for name in sizes]
            else:
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    found = list(pool.map(lambda name: digest_file(folder / name, advance), sizes))
        for (name, expected), digest in zip(manifest.files.items(), found, strict=True):
            if digest != expected:
                raise DamagedCheckpointError(f"{name} does not match its digest")
        yield folder
