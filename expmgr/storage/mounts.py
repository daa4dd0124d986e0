"""Checks that a mounted file system can do what a run folder needs.

A bucket that is mounted as a folder passes any trial on one machine, so it is recognized in the mount table. It uploads
a file some time after ``fsync``, or remembers for a minute that a file is absent, so a committed checkpoint can be lost
and two machines can both own a run.
"""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from expmgr.storage.base import NO_ROOM, Deadline
from expmgr.storage.nfs import retry_stale

_MOUNT_TABLE = Path("/proc/self/mountinfo")
# The scheme of each program's buckets, by the name under which it mounts them.
_SCHEMES = {"gcsfuse": "gs", "s3fs": "s3", "mountpoint-s3": "s3", "blobfuse": "az", "blobfuse2": "az"}
# GKE mounts gcsfuse without its name. These are the fixed numbers of blocks and of files that it reports.
_GCSFUSE_CAPACITY = (1 << 33, 1 << 50)


def partial_path(path: Path) -> Path:
    """Return a temporary name for a file that is still being written. Listings leave it out."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.expmgr-partial")


def rename_if_absent(partial: Path, path: Path) -> None:
    """Rename a file unless the target exists: all but one caller get ``FileExistsError``. ``partial`` may remain."""
    try:
        os.link(partial, path)
    except FileExistsError:
        if partial.stat().st_nlink < 2:  # NFS says this too when it repeats a request whose reply was lost
            raise
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # SMB and most FUSE mounts have no hard links: reserve the name, then fill it.
        path.touch(exist_ok=False)
        os.replace(partial, path)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def check_mount(folder: Path, deadline: Deadline) -> None:
    """Try each operation that a run folder relies on. A full disk passes, since a finished run needs no room."""
    retry_stale(lambda: refuse_mounted_bucket(folder), deadline)
    try:
        retry_stale(lambda: _probe(folder), deadline)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise


def _probe(folder: Path) -> None:
    first, second, target = (partial_path(folder / "probe") for _ in range(3))

    def needs(ability: str) -> AbstractContextManager[None]:
        return _explained(
            f"the file system of {folder} cannot {ability} ({{}}), so it cannot hold a run. "
            "If it is a mounted bucket, name the bucket itself, as s3://bucket/prefix"
        )

    try:
        with _explained(f"no file can be made in {folder} ({{}})"):
            second.write_bytes(b"second")
        with needs("append to a file"), first.open("ab", buffering=0) as file:
            file.write(b"fir")
            os.fsync(file.fileno())
            file.write(b"st")
        with needs("rename or link a file"):
            rename_if_absent(first, target)
        with needs("create a file only if it is absent"), suppress(FileExistsError):
            rename_if_absent(second, target)
            raise OSError("a second writer was let in")
        with needs("read a file that was just written"):
            _expect(target, b"first")
        with needs("rename a file over another"):
            os.replace(second, target)
            _expect(target, b"second")
        with needs("remove a file"):
            target.unlink()
    finally:
        for path in (first, second, target):
            with suppress(OSError):
                path.unlink()


def _expect(path: Path, content: bytes) -> None:
    if path.read_bytes() != content:
        raise OSError("it has other content")


@contextmanager
def _explained(message: str) -> Iterator[None]:
    """Re-raise an ``OSError`` in this block with ``message``, whose last ``{}`` stands for the cause."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ESTALE, *NO_ROOM):  # these say nothing of what the mount can do
            raise
        before, _, after = message.rpartition("{}")
        raise OSError(f"{before}{error.strerror or error}{after}") from error


class _Mount(NamedTuple):
    point: Path
    inside: str  # the folder of the file system that appears there, which is "/" unless this is a bind mount
    type: str
    source: str


def refuse_mounted_bucket(folder: Path) -> None:
    """Raise an ``OSError`` that gives the bucket's address, if this existing folder is in one."""
    folder = folder.resolve()
    if (mount := _mount_of(folder)) is None or (program := _program_of(mount)) is None:
        return
    point, inside = mount.point, mount.inside
    # Only gcsfuse tells which bucket it has mounted.
    bucket = mount.source if program == "gcsfuse" else "BUCKET"
    if bucket == program:  # it has mounted them all, each as a folder
        if inside == "/" and folder != point:
            point /= folder.relative_to(point).parts[0]
            inside += point.name
        bucket, inside = inside.lstrip("/") or "BUCKET", ""
    address = f"{_SCHEMES[program]}://{bucket}{inside}".rstrip("/")
    raise OSError(
        f"{point} is a bucket that {program} has mounted, where a saved checkpoint can be lost and two launches can "
        f"own one run. Its runs go on if you name the bucket itself: write {address} in place of {point}, and add "
        "the prefix if only a part of the bucket is mounted"
    )


def _mount_of(folder: Path) -> _Mount | None:
    try:
        lines = _MOUNT_TABLE.read_bytes().splitlines()
    except OSError:  # not Linux
        return None
    device, found = folder.stat().st_dev, None
    for line in lines:
        before, _, after = line.partition(b" - ")
        number, inside, point = map(_unescaped, before.split(b" ")[2:5])
        if number == f"{os.major(device)}:{os.minor(device)}" and folder.is_relative_to(point):
            found = _Mount(Path(point), inside, *map(_unescaped, after.split(b" ")[:2]))  # a later one lies on top
    return found


def _program_of(mount: _Mount) -> str | None:
    family, _, subtype = mount.type.partition(".")
    if family != "fuse":
        return None
    if (name := subtype or mount.source) in _SCHEMES:
        return name
    capacity = os.statvfs(mount.point)
    return "gcsfuse" if not subtype and (capacity.f_blocks, capacity.f_files) == _GCSFUSE_CAPACITY else None


def _unescaped(field: bytes) -> str:
    """Decode a field of the mount table, which spells a space, a tab, a newline and a backslash in octal."""
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))
