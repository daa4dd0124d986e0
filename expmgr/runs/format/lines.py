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


class _Started(_Line):
    resumed_from: str | None = None
    skipped: dict[str, str] = {}


class _Checkpoint(_Line):
    name: str
    step: Count
    epoch: Count = 0
    reason: str = "periodic"
    parent: str | None = None
    metrics: dict[str, float] = {}
    exact: bool = True
    finite: bool = True
    size: Count = 0
    seconds: Seconds = 0.0
    trained: Seconds = 0.0


class _Pruned(_Line):
    names: list[str]


class _Notice(_Line):
    source: str
    received: Time


class _Audit(_Line):
    checked: Count
    differs: list[str]


class _Proof(_Line):
    verdict: Literal["exact", "close", "differs"]


class _Edited(_Line):
    edits: list[str]


class _Inexact(_Line):
    reason: str = "the record of why is damaged"


class _Warning(_Line):
    message: str


class _Stalled(_Line):
    since: Time
    seconds: Seconds


class _Error(_Line):
    rank: Count
    message: str


class _InEffect(_Line):
    settings: dict[str, Any]


class _Result(_Line):
    metrics: dict[str, float]


class _Reported(_Line):
    values: dict[Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}$")], float]


class _Ended(_Line):
    outcome: Literal["finished", "preempted", "interrupted", "failed", "lost", "pruned"]
    error: str | None = None
    trained: Seconds = 0.0


_EVENTS: dict[str, type[_Line]] = {
    "started": _Started,
    "checkpoint": _Checkpoint,
    "pruned": _Pruned,
    "notice": _Notice,
    "audit": _Audit,
    "proof": _Proof,
    "edited": _Edited,
    "inexact": _Inexact,
    "warning": _Warning,
    "stalled": _Stalled,
    "error": _Error,
    "in_effect": _InEffect,
    "result": _Result,
    "reported": _Reported,
    "ended": _Ended,
}


def checked_event(content: Line | None) -> Line | None:
    """Return a line of the events with its defaults filled in, or None if it is damaged."""
    if content and isinstance(name := content.get("event"), str):
        return _with_defaults(content, _EVENTS.get(name, _Line))
    return None


def checked_metrics(content: Line | None) -> Line | None:
    return _with_defaults(content, _Metrics) if content else None


def _with_defaults(content: Line, kind: type[_Line]) -> Line | None:
    if (line := checked(content, kind)) is None:
        return None
    for name in kind.__struct_fields__:
        if name not in content and (default := getattr(line, name)) is not UNSET:
            content[name] = default
    return content
