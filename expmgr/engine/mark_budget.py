"""Decides how often to take a snapshot of a boundary's small state, so that this costs little of training's time."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

_SHARE = 0.025
_RESERVED = 60e-6  # seconds of that share, for the other work at a boundary, which weighs on a short step
_SHORTEST_STEP = 0.004  # a quicker step gets the budget of this one, which is what a GPU's host sees
# This many boundaries get a snapshot whatever it costs: the cost must be measured, and most crashes come early.
FIRST_BOUNDARIES = 32
_FIRST_COSTLY_BOUNDARIES = 8  # or this many, where a snapshot costs more than a short step


class MarkBudget:
    """Measures the cost of the last few snapshots, and sets ``stride``: take one at every ``stride``-th boundary."""

    def __init__(self, clock: Callable[[], float] = time.thread_time) -> None:
        self._clock = clock  # not the wall's, which also runs while another process has the core
        self._costs: deque[float] = deque(maxlen=9)
        self._boundaries = 0
        self.seconds = 0.0  # the median cost of a snapshot
        self.stride = 1  # this rank can afford a snapshot at one boundary in this many

    def spend(self, mark: Callable[[], None]) -> None:
        began = self._clock()
        mark()
        self._costs.append(self._clock() - began)

    def at_boundary(self, step_seconds: float) -> None:
        self._boundaries += 1
        is_costly = self._boundaries == _FIRST_COSTLY_BOUNDARIES and min(self._costs, default=0.0) > _SHORTEST_STEP
        if is_costly or (self._boundaries % FIRST_BOUNDARIES == 0 and self._costs):
            self.seconds = statistics.median(self._costs)
            self.stride = max(1, math.ceil(self.seconds / (_SHARE * max(step_seconds, _SHORTEST_STEP) - _RESERVED)))
