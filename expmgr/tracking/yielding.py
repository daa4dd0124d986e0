"""Keeps the import of MLflow, which takes seconds, from slowing a training that uses every core.

A low priority would not do that: torch's threads wait for each other, so whatever delays one delays them all. And a
priority cannot be raised again for the last delivery, which the exit waits for.
"""

import glob
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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

    def update(self, *, may_wait: bool) -> None:
        """Pause imports if the parent is using every core and ``may_wait`` is set, and otherwise let them go on."""
        now, (then, before) = time.monotonic(), self._sample
        if now < self._deadline and now - then >= _SAMPLE_SECONDS:
            self._sample = now, self._parents_seconds()
            cores = (self._sample[1] - before) / (now - then)
            self._is_busy = cores > len(os.sched_getaffinity(0)) - _CORES_NEEDED
        if may_wait and self._is_busy and now < self._deadline:
            self._open.clear()
        else:
            self._open.set()

    def _parents_seconds(self) -> float:
        """Return how long the parent's threads have run or waited for a core, which this process may be holding."""
        nanoseconds = 0
        for thread in glob.glob(f"/proc/{self._parent}/task/*/schedstat"):
            with suppress(OSError):  # it has ended
                nanoseconds += sum(map(int, Path(thread).read_text().split()[:2]))
        return nanoseconds / 1e9
