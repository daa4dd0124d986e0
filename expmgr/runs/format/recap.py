"""Repeats an attempt's events in one object, so that reading its history takes no request for each checkpoint.

In a bucket every sync adds a segment to the journal. The recap holds the events of the first so many, and tells how
far the metrics had got. It is only a copy: where it is absent or damaged, the segments are read one by one.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass

from expmgr.runs.format.records import Count, write_compressed
from expmgr.storage import Storage

RECAP_FILE = "recap.json.gz"

# It is written anew once readers would have to fetch, or to list, so many segments beyond it.
_EVENT_SEGMENTS, _METRIC_SEGMENTS = 16, 500


@dataclass(frozen=True)
class Recap:
    event_segments: Count = 0
    metric_segments: Count = 0
    events: str = ""  # the lines of those segments


class RecapWriter:
    """Writes the recap. It hears of a segment only once that is stored, so it never gets ahead of the journal."""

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
