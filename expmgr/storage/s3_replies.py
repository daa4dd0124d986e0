"""Seeing a reply's bytes as they arrive, where botocore shows only the whole reply."""

from contextvars import ContextVar
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession


class ReplyMeter:
    """Counts what the requests of one task have received."""

    def __init__(self) -> None:
        self.bodies: list[Any] = []

    def received(self) -> int:
        return sum(1 + body.total_bytes for body in self.bodies)  # the headers count too


current_meter: ContextVar[ReplyMeter] = ContextVar("current_meter")


class MeteredSession(AIOHTTPSession):  # type: ignore[misc]
    async def send(self, request: Any) -> Any:
        request.stream_output = True  # return with the headers; the caller reads the body
        response = await super().send(request)
        if meter := current_meter.get(None):
            meter.bodies.append(response.raw.content)
        return response
