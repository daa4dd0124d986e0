"""Sends requests to one bucket. It retries while there is time, cuts off a stalled one, and explains failures."""

import asyncio
import errno
import random
import re
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import tenacity

from expmgr.storage.base import NO_ROOM, Deadline
from expmgr.storage.buckets.connection import Connection, Request, connection_to, event_loop, provider_class
from expmgr.storage.buckets.provider import Body, Fault

Result = TypeVar("Result")
OnSilence = Callable[[], None] | None

_OUTAGE_SECONDS = 120.0
_FIRST_CONTACT_SECONDS = 5.0  # for an endpoint that has never answered, and for credentials that no longer work
_MIN_TRIES = 3
_BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=2)
_STALL_SECONDS = 20.0
_HURRIED_STALL_SECONDS = 3.0
_WORKING_SECONDS = 900.0  # for a request that the server may be silently working on
_TICK_SECONDS = 0.1

# A proxy's address may hold a password, and a bucket's a signature.
_IN_AN_ADDRESS = re.compile(r"(?<=://)[^/\s]*@|(?<=[?&]sig=)[^&\s]*")


class NoSuchUploadError(OSError):
    """The upload was completed, or its parts were cleared."""


class Client:
    """Sends requests to a bucket. It holds no connection, so it may be forked, pickled and shared by threads.

    A transfer that still moves goes on past the deadline, since the kill may come late or never.
    """

    def __init__(self, scheme: str, bucket: str, deadline: Deadline) -> None:
        self.url, self.bucket, self.kind = f"{scheme}://{bucket}", bucket, provider_class(scheme)
        self._deadline, self._answered = deadline, False

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, event_loop())

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # where a signal handler has raised

    def call(self, key: str, request: Request[Result]) -> Result:
        return self.run(self.request(key, request))

    def put(self, key: str, body: Body, signature: str | None = None) -> None:
        self.run(self.request(key, lambda provider: provider.put(key, body, signature), body))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.call(key, lambda provider: provider.delete(key))

    async def is_signed(self, key: str, signature: str) -> bool:
        return await self.request(key, lambda provider: provider.signature_of(key)) == signature

    async def download(self, key: str, start: int, end: int | None, put: Callable[[bytes, int], object]) -> int:
        """Call ``put(data, offset)`` up to ``end``, and return the offset reached. A retry begins at ``start``."""
        received = Body()

        def take(data: bytes) -> None:
            put(data, start + received.moved)
            received.moved += len(data)

        await self.request(key, lambda provider: provider.get(key, start, end, take), received)
        return start + received.moved

    async def request(
        self, key: str, request: Request[Result], body: Body | None = None, on_silence: OnSilence = None
    ) -> Result:
        """Try a request until it succeeds or is hopeless. ``body`` is rewound for each try, and shows its progress.

        With ``on_silence``, a request that seems stalled is not cut short while there is time. The callback is called
        instead.
        """
        url, body = f"{self.url}/{key}", body or Body()
        connection = connection_to(self.kind, self.bucket)
        if self._deadline.was_missed:
            raise OSError(f"{url}: not tried, since the bucket was failing when the grace period ran out.")
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: self._may_pass(error, connection)),
            wait=self._pause,
            stop=self._is_hopeless,
            reraise=True,
        )
        try:
            async for attempt in retrying:
                with attempt:
                    body.moved = body.seek(0)
                    tries = attempt.retry_state.attempt_number
                    result = await self._unless_stalled(connection.send(request), body, tries, on_silence)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in NO_ROOM:  # on this machine's disk
                raise
            fault = self.kind.fault_of(error)
            self._deadline.was_missed |= fault is Fault.PASSING and self._deadline.seconds_left() <= 0
            raise self._explain(fault, error, url, connection.endpoint) from None
        return result

    def _may_pass(self, error: BaseException, connection: Connection) -> bool:
        """Tell whether to retry. Credentials that have worked may just have expired, so new ones are looked for."""
        fault = self.kind.fault_of(error)
        return fault is Fault.PASSING or (fault in Fault.OF_CREDENTIALS and connection.has_worked)

    async def _unless_stalled(self, work: Awaitable[Result], body: Body, tries: int, on_silence: OnSilence) -> Result:
        """Await a request, or raise if it stalls.

        Socket timeouts would miss a blocked upload, and cannot shrink when a notice comes.
        """
        task = asyncio.ensure_future(work)
        seen, silence = 0, 0.0
        try:
            while not (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                # Counted in ticks, so that time for which this process was suspended is not held against the server.
                seen, silence = body.moved, silence + _TICK_SECONDS if body.moved == seen else 0.0
                if silence > min(
                    _STALL_SECONDS * tries, max(self._deadline.seconds_left() / 3, _HURRIED_STALL_SECONDS)
                ):
                    if on_silence is None or silence > _WORKING_SECONDS or self._deadline.seconds_left() <= 0:
                        raise TimeoutError(f"nothing moved for {silence:.0f} s")
                    on_silence()
        finally:
            task.cancel()
        error = task.exception()
        self._answered = self._answered or error is None or self.kind.fault_of(error) is not Fault.PASSING
        return task.result()

    def _pause(self, state: tenacity.RetryCallState) -> float:
        # tenacity's own jitter draws from the global generator, which would change the training beside it.
        return min(random.SystemRandom().uniform(0, _BACKOFF(state)), max(0, self._deadline.seconds_left()))

    def _is_hopeless(self, state: tenacity.RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        is_outage = self._answered and error and self.kind.fault_of(error) is Fault.PASSING
        allowed = _OUTAGE_SECONDS if is_outage else _FIRST_CONTACT_SECONDS
        tried_enough = state.attempt_number >= _MIN_TRIES and (state.seconds_since_start or 0) >= allowed
        return tried_enough or self._deadline.seconds_left() <= 0

    def _explain(self, fault: Fault, error: Exception, url: str, endpoint: str) -> OSError:
        kind, endpoint = self.kind, _IN_AN_ADDRESS.sub("", endpoint)
        # s3fs puts only the message in its own error, and the code in its cause.
        cause = error.__cause__ if isinstance(error, OSError) and error.__cause__ else error
        said = _IN_AN_ADDRESS.sub("", " ".join(str(cause).split())).rstrip(".") or type(cause).__name__
        match fault:
            case Fault.NO_OBJECT:
                return FileNotFoundError(errno.ENOENT, "No such file", url)
            case Fault.EXISTS:
                return FileExistsError(errno.EEXIST, "File exists", url)
            case Fault.NO_UPLOAD:
                return NoSuchUploadError(
                    f"{url}: the upload was aborted. Unless a later attempt has taken over this run, a lifecycle rule "
                    "of the bucket did that: have it allow more time for incomplete uploads."
                )
            case Fault.NO_ROOM:
                return OSError(errno.ENOSPC, f"The bucket is full ({said})", url)
            case Fault.NO_BUCKET:
                fix = f"Create it, or check its name and {kind.endpoint_setting}."
                return OSError(f"there is no bucket {self.bucket} at {endpoint}. {fix}")
            case Fault.NO_CREDENTIALS:
                return PermissionError(f"no {kind.cloud} credentials were found for {url}. {kind.credentials_hint}")
            case Fault.BAD_CREDENTIALS:
                problem = f"{endpoint} rejects the {kind.cloud} credentials ({said})."
                return PermissionError(f"{problem} {kind.credentials_hint}")
            case Fault.DENIED:
                return PermissionError(f"{url}: {said}. Check the credentials, and what the bucket's policy allows.")
            case Fault.PASSING if self._deadline.seconds_left() <= 0:
                return OSError(f"{url}: {endpoint} was still failing when the grace period ran out ({said}).")
            case Fault.PASSING:
                fix = f"Check the network and {kind.endpoint_setting}."
                return OSError(f"{url}: {endpoint} keeps failing ({said}). {fix}")
        return OSError(f"{url}: {said}. Check the location, {kind.endpoint_setting} and the credentials.")
