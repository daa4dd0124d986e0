"""Decides which runs ``ls`` lists, in which order, and with which values."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from expmgr.errors import ExpmgrError, did_you_mean
from expmgr.reports import comparison, report, wording
from expmgr.reports.standing import standing
from expmgr.runs.folder import RunFolder

STATES = ("new", "running", "finished", "preempted", "interrupted", "failed", "lost", "refused", "pruned")

_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Entry:
    """A run with all the values that it can be filtered and sorted by."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self.metrics, self.best = run, comparison.latest_metrics(run), comparison.best_score(run)
        self.facts = report.overview(run) | {
            "attempts": len(run.attempts),
            "monitor": run.keep.monitor,
            "best": self.best,
        }
        settings = run.settings_in_effect
        short = {key.rpartition(".")[2]: value for key, value in reversed(settings.items())}
        self.values = short | settings | self.metrics | self.facts | {"sweep": run.owner and run.owner.sweep}

    def matches(self, key: str, sign: str, wanted: str) -> bool:
        value = self.values.get(key)
        number, wanted_number = _number(value), _number(wanted)
        if sign in _ORDERINGS:
            return number is not None and _ORDERINGS[sign](number, float(wanted))
        texts = [wording.setting(value), *([standing(self.run).state] if key == "state" else [])]
        is_same = (number is not None and number == wanted_number) or any(fnmatchcase(text, wanted) for text in texts)
        return is_same != (sign == "!=")


def select(runs: Sequence[RunFolder], conditions: Sequence[str], order: str, metrics: Sequence[str]) -> list[Entry]:
    """Filter and sort runs. ``order`` is a key, with a minus for the highest first. Runs without it come last."""
    entries = [Entry(run) for run in sorted(runs, key=lambda run: run.updated)]
    parsed, key = [_parsed(condition) for condition in conditions], order.removeprefix("-")
    known = {name for entry in entries for name in entry.values}
    for name in (key, *metrics, *(name for name, _, _ in parsed)):
        if entries and name not in known:
            hint = did_you_mean(name, known) or "`expmgr ls --json` shows what they have."
            raise ExpmgrError(f"No run has a metric or a setting named {name!r}. {hint}")
    entries = [entry for entry in entries if all(entry.matches(*condition) for condition in parsed)]
    valued = [entry for entry in entries if (value := entry.values.get(key)) is not None and value == value]
    valued.sort(key=_ordered_by(key), reverse=order.startswith("-"))
    chosen = set(valued)
    return valued + [entry for entry in entries if entry not in chosen]


def _parsed(condition: str) -> tuple[str, str, str]:
    match = _CONDITION.fullmatch(condition)
    if not match or (match[2] in _ORDERINGS and _number(match[3]) is None):
        raise ExpmgrError(f"--where {condition!r} is not a condition. Write it like model.lr=1e-3 or 'val_loss<0.5'.")
    if match[1] == "state" and "*" not in match[3] and match[3] not in STATES:
        raise ExpmgrError(f"No run can be in the state {match[3]!r}. The states are {', '.join(STATES)}.")
    return match[1], match[2], match[3]


def _ordered_by(key: str) -> Callable[[Entry], tuple[float, str]]:
    def place(entry: Entry) -> tuple[float, str]:
        value = entry.values[key]
        return (value, "") if isinstance(value, int | float) else (math.inf, wording.setting(value))

    return place


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None
