"""Defines the journal's lines and their types. docs/reference/run-folder.md says what they mean."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from expmgr.runs.format.records import Count, Seconds, Time, checked

Line = dict[str, Any]


class _Line(Struct, kw_only=True):
    time: Time
    step: Count | UnsetType | None = UNSET


class _Metrics(_Line):
    trained: Seconds = 0.0
    x: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | UnsetType = UNSET
    values: dict[str, float | bool] | UnsetType = UNSET


# The further fields of each event, as a name, a type and any default. An event that is not here has none.
_FIELDS: dict[str, list[Any]] = {
    "started": [("resumed_from", str | None, None), ("skipped", dict[str, str], {})],
    "checkpoint": [
        ("name", str),
        ("step", Count),
        ("epoch", Count, 0),
        ("reason", str, "periodic"),
        ("parent", str | None, None),
        ("metrics", dict[str, float], {}),
        ("exact", bool, True),
        ("finite", bool, True),
        ("size", Count, 0),
        ("seconds", Seconds, 0.0),
        ("trained", Seconds, 0.0),
    ],
    "pruned": [("names", list[str])],
    "notice": [("source", str), ("received", Time)],
    "audit": [("checked", Count), ("differs", list[str])],
    "proof": [("verdict", Literal["exact", "close", "differs"])],
    "edited": [("edits", list[str])],
    "inexact": [("reason", str, "the record of why is damaged")],
    "warning": [("message", str)],
    "stalled": [("since", Time), ("seconds", Seconds)],
    "error": [("rank", Count), ("message", str)],
    "in_effect": [("settings", dict[str, Any])],
    "result": [("metrics", dict[str, float])],
    "reported": [("values", dict[Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}$")], float])],
    "ended": [
        ("outcome", Literal["finished", "preempted", "interrupted", "failed", "lost", "pruned"]),
        ("error", str | None, None),
        ("trained", Seconds, 0.0),
    ],
}
_EVENTS = {event: msgspec.defstruct(event, fields, bases=(_Line,)) for event, fields in _FIELDS.items()}


def checked_event(content: Line | None) -> Line | None:
    """Return a line of the events with its defaults filled in, or None if it is damaged."""
    if content and isinstance(name := content.get("event"), str):
        return _with_defaults(content, _EVENTS.get(name, _Line))
    return None


def checked_metrics(content: Line | None) -> Line | None:
    return _with_defaults(content, _Metrics) if content else None


def _with_defaults(content: Line, kind: type[Struct]) -> Line | None:
    if (line := checked(content, kind)) is None:
        return None
    for name in kind.__struct_fields__:
        if name not in content and (default := getattr(line, name)) is not UNSET:
            content[name] = default
    return content
