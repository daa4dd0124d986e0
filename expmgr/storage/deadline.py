"""The end of the grace period, which bounds every wait for a storage."""

import math
import time


class Deadline:
    """Any thread may move it. It is kept on the monotonic clock, so setting the machine's clock does not."""

    def __init__(self) -> None:
        self._given: float | None = None
        self._end = math.inf

    def move_to(self, when: float | None) -> None:
        """``when`` is a ``time.time()``."""
        if when != self._given:
            self._given, self._end = when, math.inf if when is None else time.monotonic() + when - time.time()

    def seconds_left(self) -> float:
        return self._end - time.monotonic()
