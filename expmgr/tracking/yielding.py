"""Keeps the seconds that importing MLflow takes away from a training that uses every core.

A low priority does not do that: torch's threads wait for each other, so whatever delays one delays them all.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_LONGEST_WAIT = 30.0
_SAMPLE_SECONDS = 0.2
_CORES_NEEDED = 0.75


class ImportGate:
    """Pauses this process's imports while its parent leaves no core free, for a limited time."""

    def __init__(self, parent: int) -> None:
        self._parent, self._deadline = parent, time.monotonic() + _LONGEST_WAIT
        self._sample = time.monotonic(), self._parents_seconds()
        self._is_busy, self._open = False, threading.Event()
        self._open.set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._deadline = 0.0

    def find_spec(self, *_: object, **__: object) -> None:
        """Wait until the gate is open. Python asks this for every module that it is about to import."""
        self._open.wait()

    def update(self, *, may_wait: bool) -> bool:
        """Open or close the gate, and tell whether it has just closed."""
        now, (then, before) = time.monotonic(), self._sample
        if now < self._deadline and now - then >= _SAMPLE_SECONDS:
            self._sample = now, self._parents_seconds()
            self._is_busy = (self._sample[1] - before) / (now - then) > len(os.sched_getaffinity(0)) - _CORES_NEEDED
        was_open = self._open.is_set()
        if may_wait and self._is_busy and now < self._deadline:
            self._open.clear()
            return was_open
        self._open.set()
        return False

    def _parents_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(psutil.Process(self._parent).cpu_times()[:2])
        return 0.0
