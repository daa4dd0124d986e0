"""How long things take in this attempt."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# One slow batch, such as the first, should not set the estimate for good.
_FORGETTING = 0.9


class StepTimer:
    """Owns the time spent training, and an estimate of the next batch's."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.restart()

    def restart(self) -> None:
        self.batch_seconds = 0.0  # on the slow side of recent batches
        self.paused_seconds = self._last_batch = 0.0
        self._began = self._clock()

    @property
    def trained(self) -> float:
        """Seconds since training began, less the pauses for saves."""
        return self._clock() - self._began - self.paused_seconds

    def batch_starts(self) -> None:
        now = self.trained
        self.batch_seconds, self._last_batch = max(now - self._last_batch, self.batch_seconds * _FORGETTING), now

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            self.paused_seconds += self._clock() - began
