"""Reads from the journals the metric samples that MLflow does not have yet."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from expmgr.runs.format.journal import METRICS, JournalReader
from expmgr.runs.format.results import Result, distinct_values
from expmgr.runs.history.curves import FirstValues
from expmgr.storage import Storage
from expmgr.tracking.limits import fit_key
from expmgr.tracking.views import Sample, milliseconds

_fit_key = lru_cache(maxsize=1 << 16)(fit_key)


def result_samples(results: list[Result]) -> list[Sample]:
    return [Sample(fit_key(name), value, milliseconds(r.time), r.step) for name, value, r in distinct_values(results)]


class UnsentMetrics:
    """Reads from a run's journals the metrics that MLflow does not have yet.

    It reads each line once and never returns to an earlier attempt, so make a new instance after a failed delivery.
    """

    def __init__(self, run: Storage, sent_through: int = 0, delivered: Mapping[str, int] | None = None) -> None:
        """Prepare to read the run's metrics, skipping the attempts numbered up to ``sent_through``.

        ``delivered`` holds each metric's highest step in MLflow. If attempts are skipped, no step up to that one is
        sent, since they may have logged it already.
        """
        self._sent_through, self._floor = sent_through, dict(delivered or {}) if sent_through > 0 else {}
        self._run, self._first = run, FirstValues()
        self._attempt = 0
        self._reader = JournalReader(run, 0, METRICS)
        self._highest: dict[str, int] = {}

    def read(self, attempts: Iterable[int], delivered: Mapping[str, int]) -> Iterator[Sample]:
        """Yield the samples that are still to be sent. ``delivered`` holds each key's highest step in MLflow.

        That, and no position in the journal, says what is left to send: a machine that dies can take lines with it
        that MLflow already has, and their steps must not be sent again when they are trained again.
        """
        for number in attempts:
            if number <= self._sent_through:
                continue
            if number > self._attempt:
                self._attempt, self._reader = number, JournalReader(self._run, number, METRICS)
            if number < self._attempt:
                continue
            for line in self._reader.read():
                for name, value in self._first.admit(number, line).items():
                    key, step = _fit_key(name), int(line["x"])
                    if not self._floor.get(key, -(2**63) - 1) < step < 2**63:
                        continue
                    highest = self._highest[key] = max(step, self._highest.get(key, step))
                    # The highest step says nothing about a user's own x axis where that runs backwards.
                    if step < highest or key not in delivered or step > delivered[key]:
                        yield Sample(key, float(value), milliseconds(line["time"]), step)
