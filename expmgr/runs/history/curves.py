"""Builds one continuous curve for each metric out of attempts that overlap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from expmgr.runs.format.journal import Line
from expmgr.runs.history.history import Attempt


class Discarded(NamedTuple):
    """Names steps that an attempt lost and no later one repeated exactly. The curves keep the lost values."""

    attempt: int
    first_step: int
    last_step: int


def discarded_values(attempts: Sequence[Attempt]) -> list[Discarded]:
    found, departures = [], list[int]()  # the steps at which the inexact attempts behind this one began
    for index, attempt in enumerate(attempts):
        if attempt.first_step is None or attempt.last_step is None or not _has_trained(attempt):
            continue
        departures = [step for step in departures if step < attempt.first_step]
        departures += [attempt.first_step] if attempt.inexact else []
        if not attempt.steps_lost:
            continue
        # Its values stand from where earlier attempts had got to, and are foreign from where an inexact one went on.
        earlier = max((other.last_step or 0 for other in attempts[:index]), default=0)
        later = [other for other in attempts[index + 1 :] if _has_trained(other)]
        inexact = [other.first_step or 0 for other in later if other.inexact]
        # They are foreign too from where it departed itself, if the run has gone back to before that.
        restart = min((other.first_step or 0 for other in later), default=attempt.last_step)
        inexact += [step for step in departures if step >= restart]
        if (start := max(earlier, min(inexact, default=attempt.last_step))) < attempt.last_step:
            found.append(Discarded(attempt.number, start + 1, attempt.last_step))
    return found


def _has_trained(attempt: Attempt) -> bool:
    return attempt.last_step != attempt.first_step and not attempt.refused


class FirstValues:
    """Lets each step of each metric through once, given a run's metric lines in order. It keeps no history of them."""

    def __init__(self) -> None:
        self._attempt = 0
        self._earlier: dict[str, float] = {}  # the highest step of any earlier attempt
        self._highest: dict[str, float] = {}
        self._last: dict[str, int] = {}

    def admit(self, attempt: int, line: Line) -> dict[str, float]:
        if attempt != self._attempt:
            self._attempt, self._earlier = attempt, dict(self._highest)
        step, values = line.get("x"), line.get("values")
        if not isinstance(step, int) or not isinstance(values, dict):
            return {}
        admitted = {}
        for name, value in values.items():
            if not isinstance(value, int | float):
                continue
            if step > self._earlier.get(name, -math.inf) and step != self._last.get(name):
                admitted[name] = value
                self._last[name] = step
                self._highest[name] = max(step, self._highest.get(name, step))
        return admitted
