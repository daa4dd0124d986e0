"""Reads stored JSON as its declared types. A record that does not fit them is damaged as a whole."""

import json
from typing import Annotated, Any, TypeVar

import msgspec

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
# A time plus a duration is still in a year that can be printed.
Time = Annotated[float, msgspec.Meta(ge=0, le=2**36)]
Seconds = Time


def parse_object(data: bytes) -> dict[str, Any] | None:
    """Return the JSON object in ``data``, or None."""
    try:
        try:
            content = msgspec.json.decode(data)
        except (msgspec.DecodeError, ValueError):  # only Python's slower parser takes NaN, which a metric may be
            content = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def checked(content: object, kind: type[T]) -> T | None:
    """Return ``content`` as a ``kind``, or None if it does not fit. Unknown fields are skipped."""
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, ValueError, OverflowError):
        return None
