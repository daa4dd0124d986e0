"""Requests to one bucket: retried while there is time, cut short when they stall, and failing in plain words."""

import asyncio
import errno
import io
import random
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import aiohttp
import tenacity
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from expmgr.storage.deadline import Deadline
from expmgr.storage.s3_connection import Exchange, connection

Reply = dict[str, Any]
Result = TypeVar("Result")
OnSilence = Callable[[], None] | None

_OUTAGE_SECONDS = 120.0
_FIRST_CONTACT_SECONDS = 5.0  # an endpoint that has never answered is more likely misspelt than down
_MIN_TRIES = 3
_BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=2)
_STALL_SECONDS = 20.0
_HURRIED_STALL_SECONDS = 3.0
_WORKING_SECONDS = 900.0  # for a request that the server may be silently working on
_TICK_SECONDS = 0.1

_BROKEN_TRANSFER = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ResponseParserError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)
_TRY_AGAIN_CODES = {"RequestTimeout", "SlowDown", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"}
_NO_ROOM_CODES = {"QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull"}
_BAD_CREDENTIALS_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_CREDENTIALS_HINT = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role."


class NoSuchUploadError(OSError):
    """The multipart upload was completed or aborted."""


class Client:
    """Holds no connection itself, so it may be forked, pickled and shared by threads."""

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self._deadline = Deadline()
        self._answered = self._gave_up = False

    def give_up_at(self, deadline: float | None) -> None:
        """Past the deadline a transfer that still moves goes on, since the kill may come late or never."""
        self._deadline.move_to(deadline)
        self._gave_up = self._gave_up and self.seconds_left() <= 0

    def seconds_left(self) -> float:
        return self._deadline.seconds_left()

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, connection().loop)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # where a signal handler has raised

    def call(self, operation: str, **arguments: Any) -> Reply:
        return self.run(self.request(operation, **arguments))

    async def request(self, operation: str, on_silence: OnSilence = None, /, **arguments: Any) -> Reply:
        """A ``Body`` is a ``bytearray``, or a ``BytesIO`` that is sent from its start.

        With ``on_silence``, a request that seems stalled is not cut short while there is time, and that is called.
        """
        return (await self._persist(operation, arguments, on_silence=on_silence))[0]

    async def download(self, key: str, start: int, end: int | None, put: Callable[[bytes, int], object]) -> int:
        """Call ``put(data, offset)`` up to ``end``, and return the offset reached. A retry begins at ``start``."""
        span = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if start or end else {}
        _, exchange = await self._persist("get_object", {"Key": key, **span}, lambda data, at: put(data, start + at))
        return start + exchange.received

    async def _persist(
        self,
        operation: str,
        arguments: dict[str, Any],
        put: Callable[[bytes, int], object] | None = None,
        on_silence: OnSilence = None,
    ) -> tuple[Reply, Exchange]:
        url = f"s3://{self.bucket}/{arguments.get('Key', arguments.get('Prefix', ''))}"
        if self._gave_up:
            raise OSError(f"{url}: the bucket was failing when the grace period ran out.")
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=self._pause,
            stop=self._is_hopeless,
            reraise=True,
        )
        try:
            async for attempt in retrying:
                with attempt:
                    if isinstance(body := arguments.get("Body"), io.BytesIO):
                        body.seek(0)
                    exchange, tries = Exchange(put), attempt.retry_state.attempt_number
                    work = connection().request(exchange, operation, {"Bucket": self.bucket, **arguments})
                    reply = await self._unless_stalled(work, exchange, tries, on_silence)
        except (boto.BotoCoreError, boto.ClientError, ValueError, *_BROKEN_TRANSFER) as error:
            self._gave_up = self._gave_up or (_is_transient(error) and self.seconds_left() <= 0)
            raise self._explain(error, url, exchange.endpoint) from error
        return reply, exchange

    async def _unless_stalled(
        self, work: Awaitable[Result], exchange: Exchange, tries: int, on_silence: OnSilence
    ) -> Result:
        """Socket timeouts would miss a blocked upload, and cannot shrink when a notice comes."""
        task = asyncio.ensure_future(work)
        seen, silence = 0, 0.0
        try:
            while not (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                # Counted in ticks, so that time for which this process was suspended is not held against the server.
                seen, silence = exchange.moved, silence + _TICK_SECONDS if exchange.moved == seen else 0.0
                if silence > min(_STALL_SECONDS * tries, max(self.seconds_left() / 3, _HURRIED_STALL_SECONDS)):
                    if on_silence is None or silence > _WORKING_SECONDS or self.seconds_left() <= 0:
                        raise TimeoutError(f"nothing moved for {silence:.0f} s")
                    on_silence()
        finally:
            task.cancel()
        self._answered = self._answered or isinstance(task.exception(), boto.ClientError | None)
        return task.result()

    def _pause(self, state: tenacity.RetryCallState) -> float:
        # tenacity's own jitter draws from the global generator, which would change the training beside it.
        return min(random.SystemRandom().uniform(0, _BACKOFF(state)), max(0, self.seconds_left()))

    def _is_hopeless(self, state: tenacity.RetryCallState) -> bool:
        allowed = _OUTAGE_SECONDS if self._answered else _FIRST_CONTACT_SECONDS
        tried_enough = state.attempt_number >= _MIN_TRIES and (state.seconds_since_start or 0) >= allowed
        return tried_enough or self.seconds_left() <= 0

    def _explain(self, error: Exception, url: str, endpoint: str) -> OSError:
        code, status = _code_and_status(error)
        if code == "NoSuchKey":
            return FileNotFoundError(errno.ENOENT, "No such file", url)
        if code == "PreconditionFailed":
            return FileExistsError(errno.EEXIST, "File exists", url)
        if code == "NoSuchUpload":
            return NoSuchUploadError(f"{url}: the upload was aborted, by a later attempt or by a rule of the bucket.")
        if code in _NO_ROOM_CODES:
            return OSError(errno.ENOSPC, f"The bucket is full ({code})", url)
        if code == "NoSuchBucket":
            return OSError(
                f"there is no bucket {self.bucket} at {endpoint}. Create it, or check its name and AWS_ENDPOINT_URL."
            )
        if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
            return PermissionError(f"no AWS credentials were found for {url}. {_CREDENTIALS_HINT}")
        if code in _BAD_CREDENTIALS_CODES:
            return PermissionError(f"{endpoint} rejects the AWS credentials ({code}). {_CREDENTIALS_HINT}")
        if status == 403:
            return PermissionError(f"{url}: {error}. Check the credentials, and what the bucket's policy allows them.")
        if _is_transient(error) and self.seconds_left() <= 0:
            return OSError(f"{url}: {endpoint} was still failing when the grace period ran out ({error}).")
        if _is_transient(error):
            return OSError(f"{url}: {endpoint} keeps failing ({error}). Check the network and AWS_ENDPOINT_URL.")
        return OSError(f"{url}: {' '.join(str(error).split())}. Check the location, AWS_ENDPOINT_URL and AWS_PROFILE.")


def _is_transient(error: BaseException) -> bool:
    code, status = _code_and_status(error)
    return isinstance(error, _BROKEN_TRANSFER) or code in _TRY_AGAIN_CODES or status in (408, 429, 500, 502, 503, 504)


def _code_and_status(error: BaseException) -> tuple[str | None, int | None]:
    reply = error.response if isinstance(error, boto.ClientError) else {}
    return reply.get("Error", {}).get("Code"), reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
