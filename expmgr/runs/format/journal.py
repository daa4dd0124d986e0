"""Writes and reads an attempt's journal, an append-only record in JSON lines.

Events are few and metrics are many, so they are separate streams: history never reads more of the metrics than
their last line. docs/reference/run-folder.md lists the lines.

In a bucket every sync adds a segment to each stream. The *recap* repeats the events of the first so many in one object,
and tells how far the metrics had got. Where it is absent or damaged, the segments are read one by one.
"""

import json
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from expmgr.runs.format.lines import Line as Line
from expmgr.runs.format.lines import checked_event, checked_metrics
from expmgr.runs.format.records import Count, attempt_folder, checked, parse_object, read_object, write_compressed
from expmgr.storage import Storage, read_each

EVENTS, METRICS = "events", "metrics"

_SUFFIX = ".jsonl"
_TAIL_BYTES = 1 << 16
# After this many lines that tell only the step, one a second is enough to count what a kill has cost.
_UNTHROTTLED_STEPS = 1000

_to_json = json.JSONEncoder(separators=(",", ":")).encode
RECAP_FILE = "recap.json.gz"

# The recap is written anew once readers would have to fetch, or to list, so many segments beyond it.
_EVENT_SEGMENTS, _METRIC_SEGMENTS = 16, 500


@dataclass(frozen=True)
class Recap:
    event_segments: Count = 0
    metric_segments: Count = 0
    events: str = ""  # the lines of those segments


class Journal:
    def __init__(self, run: Storage, attempt: int) -> None:
        self._events = run.open_log(f"{attempt_folder(attempt)}/{EVENTS}", _SUFFIX)
        self._metrics = run.open_log(f"{attempt_folder(attempt)}/{METRICS}", _SUFFIX)
        self._recap, self._has_ended = RecapWriter(run.child(attempt_folder(attempt))), False
        self._events.on_segment(self._recap.add_events)
        self._metrics.on_segment(self._recap.add_metrics)
        self._progress_lines, self._progress_time = 0, -math.inf
        self.step: int | None = None
        self.training_seconds = 0.0

    def event(self, kind: str, **details: Any) -> None:
        self._events.append(f"{_to_json({'event': kind, 'time': time.time(), **details})}\n".encode())
        self._has_ended |= kind == "ended"

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        """Append metrics. ``step`` is the logger's x axis, which need not be the optimizer step."""
        self._metrics.append(partial(_metrics_line, time.time(), self.step, self.training_seconds, step, {**values}))

    def progress(self, step: int, training_seconds: float) -> None:
        moved, self.step, self.training_seconds = step != self.step, step, training_seconds
        if moved and (self._progress_lines < _UNTHROTTLED_STEPS or time.monotonic() - self._progress_time >= 1):
            self._progress_lines, self._progress_time = self._progress_lines + 1, time.monotonic()
            self._metrics.append(partial(_metrics_line, time.time(), step, training_seconds))

    def sync(self) -> None:
        self._metrics.sync()
        self._events.sync()
        self._recap.write_if_due(has_ended=self._has_ended)

    def close(self) -> None:
        self._metrics.close()
        self._events.close()


def _metrics_line(
    when: float, step: int | None, trained: float, x: int | None = None, values: dict[str, float] | None = None
) -> bytes:
    progress = f'"time":{when:.3f},"step":{"null" if step is None else step},"trained":{trained:.3f}'
    logged = "" if values is None else f',"x":{x},"values":{_to_json(values)}'
    return f"{{{progress}{logged}}}\n".encode()


class JournalReader:
    """Follows one stream of one attempt: each ``read`` yields what is new. Torn and garbled lines are skipped."""

    def __init__(self, run: Storage, attempt: int, stream: str) -> None:
        self._run, self._attempt, self._stream = run, attempt, stream
        self._storage = run.child(f"{attempt_folder(attempt)}/{stream}")
        self._offsets: dict[str, int] = {}
        self._unread: _Listing | None = None
        self._last: tuple[tuple[str, int], Line] | None = None  # the newest segment when asked, and the answer

    def read(self) -> Iterator[Line]:
        if self._unread is None:
            recap = self._recap_of(EVENTS)
            yield from self._decode(recap.events.encode().splitlines())
            self._unread = _Listing(self._storage, recap.event_segments)
        names = [name for name, size in self._unread.segments() if size > self._offsets.get(name, 0)]
        for name, data in zip(names, read_each(self._storage, self._fetch, names), strict=True):
            whole = data[: data.rfind(b"\n") + 1]
            yield from self._decode(whole.splitlines())
            self._offsets[name] = self._offsets.get(name, 0) + len(whole)

    def last(self) -> Line | None:
        if (line := self._last_in(self._newest.segments())) is None and self._newest.skipped:
            self._newest = _Listing(self._storage, 0)
            return self.last()
        return line

    @cached_property
    def _newest(self) -> "_Listing":
        return _Listing(self._storage, max(0, self._recap_of(METRICS).metric_segments - 1))

    def _recap_of(self, stream: str) -> Recap:
        """Read the attempt's recap, if this reader follows that stream. Only a bucket has one."""
        if self._storage.is_local or stream != self._stream:
            return Recap()
        return checked(read_object(self._run, f"{attempt_folder(self._attempt)}/{RECAP_FILE}"), Recap) or Recap()

    def _decode(self, lines: Iterable[bytes]) -> Iterator[Line]:
        return filter(None, map(checked_event if self._stream == EVENTS else checked_metrics, map(parse_object, lines)))

    def _last_in(self, segments: list[tuple[str, int]]) -> Line | None:
        if self._last and [self._last[0]] == segments[-1:]:
            return self._last[1]
        for name, size in reversed(segments):
            for start in dict.fromkeys((max(0, size - _TAIL_BYTES), 0)):
                for line in self._decode(self._storage.read(name, start).split(b"\n")[-2::-1]):
                    self._last = segments[-1], line
                    return line
        return None

    def _fetch(self, name: str) -> bytes:
        return self._storage.read(name, self._offsets.get(name, 0))


class _Listing:
    """Lists the names and sizes of a stream's segments in order, leaving out the first ``skipped``."""

    def __init__(self, storage: Storage, skipped: int) -> None:
        self._storage, self.skipped = storage, skipped
        self._before = f"{skipped:06d}{_SUFFIX}" if skipped else ""
        self._listed: list[tuple[str, int]] = []

    def segments(self) -> list[tuple[str, int]]:
        """List the segments. In a bucket only the new ones are fetched: they never change, and a week makes 40,000."""
        last = self._listed[-1][0] if self._listed else self._before
        # A file grows, and a longer number would sort before the last.
        if self._storage.is_local or len(last) != len(f"000000{_SUFFIX}") or last.startswith("999"):
            self._listed, last = [], ""
        found = self._storage.files("", after=last)
        names = (name for name in found if name.endswith(_SUFFIX) and _order(name) > _order(self._before))
        self._listed += [(name, found[name]) for name in sorted(names, key=_order)]
        return self._listed


def _order(name: str) -> tuple[int, str]:
    return len(name), name


class RecapWriter:
    """Writes the recap: one object that repeats the journal's events so far, to save readers requests.

    It is given a segment only once that is stored, so it never gets ahead of the journal.
    """

    def __init__(self, attempt: Storage) -> None:
        self._attempt, self._written = attempt, Recap()
        self._events: list[bytes] = []
        self._metric_segments = 0
        self._writing = threading.Lock()

    def add_events(self, number: int, data: bytes) -> None:
        if number == len(self._events) + 1:  # or another writer has stored segments that this one has not seen
            self._events.append(data)

    def add_metrics(self, number: int, data: bytes) -> None:
        self._metric_segments = number

    def write_if_due(self, *, has_ended: bool) -> None:
        """Write the recap if enough segments are new. A failure is not raised, since nothing depends on it."""
        if not self._writing.acquire(blocking=False):
            return
        try:
            events, metric_segments = list(self._events), self._metric_segments
            if (
                len(events) - self._written.event_segments >= (2 if has_ended else _EVENT_SEGMENTS)
                or metric_segments - self._written.metric_segments >= _METRIC_SEGMENTS
            ):
                self._written = recap = Recap(len(events), metric_segments, b"".join(events).decode())
                with suppress(OSError):
                    write_compressed(self._attempt, RECAP_FILE, vars(recap))
        finally:
            self._writing.release()
