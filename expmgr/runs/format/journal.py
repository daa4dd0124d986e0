"""An attempt's append-only record, as JSON lines.

Events are few and metrics are many, so they are separate streams: history never reads more of the metrics than
their last line. docs/run-folder.md lists the lines.
"""

import json
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from expmgr.runs.format.lines import Line as Line
from expmgr.runs.format.lines import event_lines, metric_lines
from expmgr.runs.format.records import attempt_folder
from expmgr.storage import Storage

EVENTS, METRICS = "events", "metrics"

_SUFFIX = ".jsonl"
_TAIL_BYTES = 1 << 16
# After this many lines that tell only the step, one a second is enough to count what a kill has cost.
_UNTHROTTLED_STEPS = 1000

_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Journal:
    def __init__(self, run: Storage, attempt: int) -> None:
        self._events = run.open_log(f"{attempt_folder(attempt)}/{EVENTS}", _SUFFIX)
        self._metrics = run.open_log(f"{attempt_folder(attempt)}/{METRICS}", _SUFFIX)
        self._progress_lines, self._progress_time = 0, -math.inf
        self.step: int | None = None
        self.training_seconds = 0.0

    def event(self, kind: str, **details: Any) -> None:
        self._events.append(f"{_to_json({'event': kind, 'time': time.time(), **details})}\n".encode())

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        """``step`` is the logger's x axis, which need not be the optimizer step."""
        self._metrics.append(f'{{{self._progress()},"x":{step},"values":{_to_json(values)}}}\n'.encode())

    def progress(self, step: int, training_seconds: float) -> None:
        moved, self.step, self.training_seconds = step != self.step, step, training_seconds
        if moved and (self._progress_lines < _UNTHROTTLED_STEPS or time.monotonic() - self._progress_time >= 1):
            self._progress_lines, self._progress_time = self._progress_lines + 1, time.monotonic()
            self._metrics.append(f"{{{self._progress()}}}\n".encode())

    def sync(self) -> None:
        self._metrics.sync()
        self._events.sync()

    def close(self) -> None:
        self._metrics.close()
        self._events.close()

    def _progress(self) -> str:
        """Written out by hand, since the JSON encoder would cost a fast step 1%."""
        step = "null" if self.step is None else self.step
        return f'"time":{time.time():.3f},"step":{step},"trained":{self.training_seconds:.3f}'


class JournalReader:
    """Follows one stream of one attempt: each ``read`` yields what is new. Torn and garbled lines are skipped."""

    def __init__(self, run: Storage, attempt: int, stream: str) -> None:
        self._storage = run.child(f"{attempt_folder(attempt)}/{stream}")
        self._decode = event_lines if stream == EVENTS else metric_lines
        self._offsets: dict[str, int] = {}
        self._listed: list[tuple[str, int]] = []
        self._last: tuple[tuple[str, int], Line] | None = None  # the newest segment when asked, and the answer

    def read(self) -> Iterator[Line]:
        names = [name for name, size in self._segments() if size > self._offsets.get(name, 0)]
        for name, data in zip(names, self._fetch(names), strict=True):
            whole = data[: data.rfind(b"\n") + 1]
            yield from self._decode(whole.splitlines())
            self._offsets[name] = self._offsets.get(name, 0) + len(whole)

    def last(self) -> Line | None:
        segments = self._segments()
        if self._last and [self._last[0]] == segments[-1:]:
            return self._last[1]
        for name, size in reversed(segments):
            for start in dict.fromkeys((max(0, size - _TAIL_BYTES), 0)):
                for line in self._decode(self._storage.read(name, start).split(b"\n")[-2::-1]):
                    self._last = segments[-1], line
                    return line
        return None

    def _segments(self) -> list[tuple[str, int]]:
        """In a bucket they never change, and a week makes 40,000, so only those after the last one are listed."""
        last = self._listed[-1][0] if self._listed and self._storage.local_path is None else ""
        if len(last) != len(f"{0:06d}{_SUFFIX}") or last.startswith("999"):  # a longer number would sort before it
            last, self._listed = "", []
        found = [(name, size) for name, size in self._storage.files("", after=last).items() if name.endswith(_SUFFIX)]
        self._listed += sorted(found, key=lambda segment: (len(segment[0]), segment[0]))
        return self._listed

    def _fetch(self, names: list[str]) -> Iterator[bytes]:
        def fetch(name: str) -> bytes:
            return self._storage.read(name, self._offsets.get(name, 0))

        if len(names) < 2:
            yield from map(fetch, names)
        else:  # many small objects in a bucket
            with ThreadPoolExecutor(16) as pool:
                yield from pool.map(fetch, names)
