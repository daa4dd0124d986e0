"""Tells how many batches a prefetcher of the script has taken from ``loop.batches`` that no step has trained on yet.

A prefetcher takes more batches before a pass's first step than between two later steps. The difference is how many it
holds.
"""

import inspect
from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from types import FrameType

from expmgr.interpreter.frames import Frame
from expmgr.interpreter.iterators import PROGRESS_BARS
from expmgr.state.trees import Tree

_MOST_AHEAD = 64


def is_behind_a_generator(callers: Iterable[FrameType], block: FrameType) -> bool:
    """Tell whether the script reads the batches through a generator of its own, whose variables cannot be saved."""
    scripts = [each for each in callers if not each.f_globals.get("__name__", "").startswith(PROGRESS_BARS)]
    generators = list(
        takewhile(lambda each: each.f_code.co_flags & inspect.CO_GENERATOR and each is not block, scripts)
    )
    readers = scripts[len(generators) :]
    # What the script takes with `next` lies in its own variables, which are saved.
    return bool(generators and readers) and Frame(readers[0]).waits_in_a_for


class ReadAhead:
    """Counts one loader's batches and steps across passes, and keeps its position before each recent batch."""

    def __init__(self) -> None:
        self._window: int | None = None  # the batches of a step, or 0 if that varies
        self.pass_begins()

    def pass_begins(self) -> None:
        self._places, self._taken, self._steps, self._taken_by_last_step = deque[Tree](maxlen=_MOST_AHEAD), 0, 0, 0

    def batch_is_taken(self, place_before: Tree) -> None:
        self._places.append(place_before)
        self._taken += 1

    def stepped(self, *, is_exhausted: bool) -> None:
        since, self._taken_by_last_step = self._taken - self._taken_by_last_step, self._taken
        self._steps += 1
        if self._steps > 1 and not is_exhausted:
            self._window = since if self._window in (None, since) else 0

    @property
    def is_known(self) -> bool:
        """Whether the number of prefetched batches is known, so that a save can record the true position.

        Until the second step, prefetching cannot be told from gradient accumulation.
        """
        return self._window is not None or self._taken <= self._steps

    @property
    def place(self) -> Tree | None:
        """The loader's position before the first batch that has been taken and not trained on, if there is one."""
        ahead = self._taken - self._steps * self._window if self._window else 0
        return self._places[-ahead] if 0 < ahead <= len(self._places) else None
