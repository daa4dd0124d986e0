"""One continuous curve for each metric, out of attempts that overlap."""

import math

from expmgr.runs.journal import Line


class FirstValues:
    """Fed a run's metric lines in order, lets each step of each metric through once. Memory is one entry a metric."""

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
