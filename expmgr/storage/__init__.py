"""The few durable operations that a run folder needs, for a folder and for S3."""

from pathlib import Path

from expmgr.errors import ExpmgrError
from expmgr.storage.base import NO_ROOM, Log, Sink, Storage
from expmgr.storage.folder import Folder

__all__ = ["NO_ROOM", "Log", "Sink", "Storage", "open_storage"]


def open_storage(location: str | Path) -> Storage:
    """Touches nothing: the location need not exist."""
    text = str(location).removeprefix("file://")
    if text.startswith("s3://"):
        from expmgr.storage.s3 import Bucket

        return Bucket(text)
    if "://" in text:
        raise ExpmgrError(f"{text.partition('://')[0]}:// is not supported. Use a folder or s3://bucket/prefix.")
    return Folder(Path(text).expanduser())
