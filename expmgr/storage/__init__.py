"""Provides the few durable operations that a run folder needs, in a folder or in a bucket."""

from pathlib import Path

from expmgr.errors import ExpmgrError
from expmgr.storage.base import NO_ROOM, Log, Sink, Storage, read_each
from expmgr.storage.folder import Folder

__all__ = ["NO_ROOM", "Log", "Sink", "Storage", "open_storage", "read_each"]


def open_storage(location: str | Path) -> Storage:
    """Return the storage for a folder or a bucket's URL. Nothing is accessed, so the location need not exist."""
    text = str(location).removeprefix("file://")
    if text.startswith(("s3://", "gs://", "az://")):
        from expmgr.storage.buckets.bucket import Bucket

        return Bucket(text)
    if "://" in text:
        scheme = text.partition("://")[0]
        raise ExpmgrError(f"{scheme}:// is not supported. Use a folder, or a bucket with s3://, gs:// or az://.")
    return Folder(Path(text).expanduser())
