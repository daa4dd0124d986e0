"""Lets the ranks agree on whether to go on, save or leave, by an all-reduce of each rank's vote.

While steps are short and no rank needs anything, the all-reduce runs in the background.
"""

from collections.abc import Callable
from typing import NamedTuple

from expmgr.lifecycle.group import Group

_LONGEST_SHORT_STEP = 0.25
_SECONDS_BETWEEN_ROUNDS = 0.1
_MOST_STRIDE = 8  # which bounds the delay where steps suddenly slow down


class Vote(NamedTuple):
    """Holds what one rank tells the others. The maximum of each field over all ranks is the agreed vote."""

    verdict: int = 0
    undelivered: int = False  # has something for rank 0's journal
    long_window: int = True  # an accumulation window may outlast the grace
    mark_stride: int = 1
    haste: int = 0  # 0 asks to agree at every call, and -N at every Nth


def stride_for(step_seconds: float) -> int:
    """Return how many ``Ballot.cast`` calls may share one background all-reduce.

    It returns 0 if steps are long enough for a blocking all-reduce at each of them, or if their time is not known.
    """
    if not 0 < step_seconds <= _LONGEST_SHORT_STEP:
        return 0
    return min(max(1, int(_SECONDS_BETWEEN_ROUNDS / step_seconds)), _MOST_STRIDE)


class Ballot:
    """Exchanges the ranks' votes by all-reduce. All ranks must make the same calls.

    A vote sent in the background is read one round later. Its result only switches the ranks to blocking exchanges, so
    they never save or leave on a stale vote.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._standing, self._calls = group, Vote(), 0
        self._sent: Callable[[], list[int]] | None = None

    @property
    def delay(self) -> int:
        """The most ``cast`` calls that can pass before all ranks have heard one rank's vote."""
        return -2 * self._standing.haste

    def cast(self, vote: Callable[[], Vote], *, at_once: bool) -> Vote:
        if self._group.size == 1:
            return vote()
        self._calls += 1
        if self._calls < -self._standing.haste and not at_once:
            return self._standing
        sent, self._sent, self._calls = self._sent, None, 0
        if sent:
            self._stand_on(Vote(*sent()))
        if self._standing.haste and not at_once:
            self._sent = self._group.start_all_reduce_max(vote())
            return self._standing
        agreed = Vote(*self._group.all_reduce_max(vote()))
        self._stand_on(agreed)
        return agreed

    def _stand_on(self, agreed: Vote) -> None:
        self._standing = agreed._replace(verdict=0, undelivered=False)
