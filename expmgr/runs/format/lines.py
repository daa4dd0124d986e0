"""The journal's lines and their types. docs/run-folder.md says what they mean."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, Literal

from expmgr.runs.format.shapes import Count, Seconds, Shape, Time, parse_object

Line = dict[str, Any]

_REQUIRED, _OPTIONAL = object(), object()


class _Kind:
    """Each field is a type, and what stands in for a value that is damaged or absent."""

    def __init__(self, **fields: tuple[Any, Any]) -> None:
        fields = {"time": (Time, _REQUIRED), "event": (str, _OPTIONAL), "step": (Count | None, _OPTIONAL)} | fields
        self._shape = Shape({name: kind for name, (kind, _) in fields.items()})
        self._needed = {name: default for name, (_, default) in fields.items() if default is not _OPTIONAL}

    def checked(self, content: Line) -> Line | None:
        line = self._shape.sound_part(content)
        for name in self._needed.keys() - line.keys():
            if self._needed[name] is _REQUIRED:
                return None
            line[name] = copy(self._needed[name])
        return line


_EVENTS = {
    "started": _Kind(resumed_from=(str | None, None), skipped=(dict[str, str], {})),
    "training": _Kind(),
    "checkpoint": _Kind(
        name=(str, _REQUIRED),
        step=(Count, _REQUIRED),
        epoch=(Count, 0),
        reason=(str, "periodic"),
        parent=(str | None, None),
        metrics=(dict[str, float], {}),
        exact=(bool, True),
        finite=(bool, True),
        size=(Count, 0),
        seconds=(Seconds, 0.0),
        trained=(Seconds, 0.0),
    ),
    "pruned": _Kind(names=(list[str], _REQUIRED)),
    "notice": _Kind(source=(str, "unknown"), received=(Time, _REQUIRED)),
    "audit": _Kind(checked=(Count, _REQUIRED), differs=(list[str], _REQUIRED)),
    "inexact": _Kind(reason=(str, "the record of why is damaged")),
    "warning": _Kind(message=(str, _REQUIRED)),
    "stalled": _Kind(since=(Time, _REQUIRED), seconds=(Seconds, 0.0)),
    "progressing": _Kind(),
    "error": _Kind(rank=(Count, _REQUIRED), message=(str, _REQUIRED)),
    "in_effect": _Kind(settings=(dict[str, Any], _REQUIRED)),
    "result": _Kind(metrics=(dict[str, float], {})),
    "ended": _Kind(
        outcome=(Literal["finished", "preempted", "interrupted", "failed", "lost"], _OPTIONAL),
        error=(str | None, None),
        failure=(str | None, _OPTIONAL),
        trained=(Seconds, 0.0),
    ),
}
_UNKNOWN_EVENT = _Kind()
_METRICS = _Kind(trained=(Seconds, 0.0), x=(int, _OPTIONAL), values=(dict[str, float | bool], _OPTIONAL))


def checked_event(content: Line) -> Line | None:
    name = content.get("event")
    return _EVENTS.get(name, _UNKNOWN_EVENT).checked(content) if isinstance(name, str) else None


def checked_metrics(content: Line) -> Line | None:
    return _METRICS.checked(content)


def event_lines(lines: Iterable[bytes]) -> Iterator[Line]:
    return filter(None, map(checked_event, filter(None, map(parse_object, lines))))


def metric_lines(lines: Iterable[bytes]) -> Iterator[Line]:
    return filter(None, map(_METRICS.checked, filter(None, map(parse_object, lines))))
