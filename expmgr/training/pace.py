"""How long things take in this attempt."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# One slow batch, such as the first, should not set the estimate for good.
_FORGETTING = 0.9


class Pace:
    def __init__(self) -> None:
        self.batch_seconds = 0.0  # on the slow side of recent batches
        self._began, self._paused = time.monotonic(), 0.0
        self._last_batch = 0.0

    @property
    def trained(self) -> float:
        """Seconds since training began, less the pauses for saves."""
        return time.monotonic() - self._began - self._paused

    def batch_starts(self) -> None:
        now = self.trained
        self.batch_seconds, self._last_batch = max(now - self._last_batch, self.batch_seconds * _FORGETTING), now

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._paused += time.monotonic() - began
