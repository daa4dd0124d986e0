"""Hashes checkpoint files as they are written, and verifies them before they are loaded."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import xxhash

from expmgr.console import Advance, byte_progress
from expmgr.errors import DamagedCheckpointError
from expmgr.runs.format.manifest import FileDigest, Manifest
from expmgr.runs.format.packs import PACKS
from expmgr.storage import Sink, Storage
from expmgr.storage.nfs import retry_stale

# A file's digest is that of its blocks' digests, so that every core can check a part. This size is part of the format.
BLOCK_BYTES = 32 << 20
# Small enough to be still in the processor's cache when it is hashed.
_CHUNK_BYTES = 1 << 20
# Whatever the number of cores: a disk or a file server is fastest with many reads under way.
_READERS = 16


class HashingSink:
    """Digests the bytes that it passes on to another sink, and reports each chunk to ``advance``."""

    def __init__(self, sink: Sink, advance: Advance) -> None:
        self._sink, self._advance = sink, advance
        self._blocks: list[xxhash.xxh3_128] = []
        self.size = 0

    def write(self, data: bytes | memoryview, /) -> None:
        view = memoryview(data).cast("B")
        while view:
            if self.size % BLOCK_BYTES == 0:
                self._blocks.append(xxhash.xxh3_128())
            chunk = view[: min(_CHUNK_BYTES, BLOCK_BYTES - self.size % BLOCK_BYTES)]
            self._sink.write(chunk)
            self._blocks[-1].update(chunk)
            self.size, view = self.size + len(chunk), view[len(chunk) :]
            self._advance(len(chunk))

    def digest(self) -> FileDigest:
        return _of_blocks(self.size, (block.digest() for block in self._blocks))


def digest_file(path: Path, advance: Advance = lambda _: None) -> FileDigest:
    """Digest a file. It is read and not mapped, so that a failing disk raises an error and not SIGBUS."""

    def digest_block(start: int) -> bytes:
        hashed, buffer = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while length := file.readinto(buffer[: start + BLOCK_BYTES - file.tell()]):
                hashed.update(buffer[:length])
        return hashed.digest()

    size, digests = retry_stale(path.stat).st_size, list[bytes]()
    pool = ThreadPoolExecutor(_READERS)
    try:
        for digest in pool.map(lambda start: retry_stale(lambda: digest_block(start)), range(0, size, BLOCK_BYTES)):
            advance(min(BLOCK_BYTES, size - len(digests) * BLOCK_BYTES))
            digests.append(digest)
    finally:
        pool.shutdown(cancel_futures=True)  # a notice may cut the check short
    return _of_blocks(size, digests)


def _of_blocks(size: int, digests: Iterable[bytes]) -> FileDigest:
    return FileDigest(size, xxhash.xxh3_128_hexdigest(b"".join(digests)))


def check_sizes(checkpoint: Storage, manifest: Manifest) -> None:
    sizes = checkpoint.files("")
    if manifest.packs:
        sizes |= {f"{PACKS}/{name}": size for name, size in checkpoint.parent().parent().files(PACKS).items()}
    for name, expected in (manifest.files | _packs_of(manifest)).items():
        size = sizes[name] if name in sizes else checkpoint.size(name)  # a listing does not follow links
        if size is None:
            raise DamagedCheckpointError(f"{name} is missing")
        if size != expected.size:
            raise DamagedCheckpointError(f"{name} has {size} bytes instead of {expected.size}")


@contextmanager
def verified_copy(checkpoint: Storage, manifest: Manifest) -> Iterator[Path]:
    """Yield a local folder with the checkpoint's files, each verified by its digest.

    Its shared tensor files (packs) are at the same relative paths as in a run folder.
    """
    check_sizes(checkpoint, manifest)
    top, inside = checkpoint, ""
    if manifest.packs:
        top = checkpoint.parent().parent()
        inside = f"{checkpoint.url.removeprefix(top.url).lstrip('/')}/"
    files = {inside + name: file for name, file in manifest.files.items()} | _packs_of(manifest)
    sizes = {key: file.size for key, file in files.items()}
    with ExitStack() as stack:
        with byte_progress(f"Fetching {manifest.name}", sum(sizes.values())) as advance:
            folder = stack.enter_context(top.local_copy("", sizes, advance))
        with byte_progress(f"Checking {manifest.name}", sum(sizes.values())) as advance:
            for key, expected in files.items():
                if digest_file(folder / key, advance) != expected:
                    raise DamagedCheckpointError(f"{key.removeprefix(inside)} does not match its digest")
        yield folder / inside


def _packs_of(manifest: Manifest) -> dict[str, FileDigest]:
    return {f"{PACKS}/{name}": file for name, file in manifest.packs.items()}
