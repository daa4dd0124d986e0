"""Defines the few requests that a cloud has to answer. Retries, deadlines and parallel transfers are built on them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Flag, auto
from typing import Any, ClassVar, NamedTuple

import aiohttp

Put = Callable[[bytes], object]  # takes the next piece of a download

CHUNK_BYTES = 1 << 20
# Ends the names of what an upload keeps beside its object while it lasts.
PARTIAL = ".expmgr-partial"
# The key of the metadata that tells a write whose reply was lost from somebody else's.
WRITER = "expmgr_writer"


class Fault(Flag):
    """Names what a failed request means, whichever cloud has failed it."""

    PASSING = auto()  # the network or the server, so it is tried again
    NO_OBJECT = auto()
    EXISTS = auto()
    NO_UPLOAD = auto()
    NO_BUCKET = auto()
    NO_ROOM = auto()
    NO_CREDENTIALS = auto()
    BAD_CREDENTIALS = auto()
    DENIED = auto()
    OTHER = auto()
    OF_CREDENTIALS = NO_CREDENTIALS | BAD_CREDENTIALS


class Page(NamedTuple):
    objects: dict[str, int]  # sizes by key; one that stands for a folder ends in a slash
    folders: list[str]  # each with its whole prefix and a closing slash
    token: str | None  # for the next page, if there is one


class Body(io.BytesIO):
    """Holds a request's bytes, and counts how many have been read. It is used again, so closing it does nothing."""

    moved = 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.moved += len(data)
        return data

    def close(self) -> None:
        pass


class Provider(ABC):
    """Sends one try of each request to one bucket.

    The file system brings the user's settings, the credentials and the connections. Its own methods are not used, since
    they upload a stream one part at a time, take a missing bucket for a missing file, and retry past any deadline.
    gcsfs's retries also draw from the generator that training uses.
    """

    cloud: ClassVar[str]
    variables: ClassVar[tuple[str, ...]]  # the beginnings of the environment's variables that the file system reads
    endpoint_setting: ClassVar[str]
    credentials_hint: ClassVar[str]
    soft_delete_off: ClassVar[str]  # the command, in which {url} stands for the bucket
    keeps_folders: ClassVar[bool] = False  # whether a write may make folders that outlast their files
    endpoint: str

    @abstractmethod
    def __init__(self, bucket: str, **options: Any) -> None:
        """Make the file system with these options. This may block, as while it looks for credentials."""

    @abstractmethod
    async def page(self, prefix: str, token: str | None, *, delimited: bool, after: str, most: int) -> Page:
        """List in the order of the keys. ``after`` is only a hint, so keys up to it may be given too."""

    @abstractmethod
    async def get(self, key: str, start: int, end: int | None, put: Put) -> None: ...

    @abstractmethod
    async def put(self, key: str, body: Body, signature: str | None) -> None:
        """Write an object. With a ``signature``, write it only if no object has this key."""

    @abstractmethod
    async def signature_of(self, key: str) -> str | None: ...

    @abstractmethod
    async def delete(self, key: str) -> None: ...

    async def delete_folder(self, prefix: str) -> None:
        """Delete the object that stands for a folder, and nothing inside it."""
        await self.delete(prefix)

    async def begin_upload(self, key: str, signature: str) -> str:
        """Return the id under which an object's parts are sent."""
        return signature[:8]

    @abstractmethod
    async def put_part(self, key: str, upload: str, number: int, body: Body) -> str:
        """Upload one part, numbered from 1, and return the id to pass to ``complete`` for it."""

    @abstractmethod
    async def complete(self, key: str, upload: str, parts: list[str], signature: str) -> None: ...

    @abstractmethod
    async def clear_uploads(self, key: str) -> None:
        """Remove the parts of all this object's uploads. The object itself stays, if it is there."""

    @abstractmethod
    async def is_versioned(self, deleted: str) -> bool:
        """Tell whether an object that was just deleted is kept as an old version."""

    async def is_soft_deleted(self, deleted: str) -> bool:
        """Tell whether an object that was just deleted is kept for a while, so that it can be restored."""
        return False

    async def expires_versions(self, prefix: str) -> bool:
        """Tell whether a lifecycle rule is known to delete the old versions of everything under this prefix."""
        return False

    @staticmethod
    @abstractmethod
    def expiry_rule(bucket: str, prefix: str) -> dict[str, Any]:
        """Return a lifecycle rule that deletes old versions under a prefix, in the form that the cloud's tools take."""

    @abstractmethod
    async def close(self) -> None: ...

    @classmethod
    @abstractmethod
    def fault_of(cls, error: BaseException) -> Fault: ...


def usual_fault(error: BaseException, status: int | None) -> Fault:
    """Classify a failure by the statuses and errors that all clouds have in common."""
    if status is None:
        return Fault.PASSING if isinstance(error, aiohttp.ClientError | ConnectionError | TimeoutError) else Fault.OTHER
    if status in (408, 429, 500, 502, 503, 504):
        return Fault.PASSING
    return {401: Fault.BAD_CREDENTIALS, 403: Fault.DENIED, 412: Fault.EXISTS}.get(status, Fault.OTHER)
