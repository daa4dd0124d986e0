"""Decides which runs ``ls`` lists, in which order, and with which values."""

import math
import operator
import os
import re
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

from expmgr.errors import ExpmgrError, did_you_mean
from expmgr.reports import comparison, report, wording
from expmgr.reports.standing import standing
from expmgr.runs.finding import all_runs
from expmgr.runs.folder import RunFolder, run_folders
from expmgr.storage import Storage

STATES = ("new", "running", "finished", "preempted", "interrupted", "failed", "lost", "refused", "pruned")

_RUNS_AT_ONCE, _MOST_PROCESSES = 50, 8
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Entry:
    """Holds the values that a run is shown, filtered and sorted by, as data that another process can send."""

    def __init__(self, run: RunFolder) -> None:
        self.metrics, self.settings = comparison.latest_metrics(run), run.settings_in_effect
        self.state = standing(run).state  # which, unlike that among the facts, may be `refused`
        self.running = run.attempts[-1] if run.state == "running" else None
        self.facts: dict[str, Any] = report.overview(run) | {
            "attempts": len(run.attempts),
            "monitor": run.keep.monitor,
            "best": comparison.best_score(run),
        }
        self._sweep = run.owner and run.owner.sweep

    @cached_property
    def values(self) -> dict[str, Any]:
        """The values that a filter or a sort key can name.

        A setting is also listed under its short name, as ``lr`` for ``optimizer.lr``.
        """
        short = {key.rpartition(".")[2]: value for key, value in reversed(self.settings.items())}
        return short | self.settings | self.metrics | self.facts | {"sweep": self._sweep}

    def matches(self, key: str, sign: str, wanted: str) -> bool:
        value = self.values.get(key)
        number, wanted_number = _number(value), _number(wanted)
        if sign in _ORDERINGS:
            return number is not None and _ORDERINGS[sign](number, float(wanted))
        texts = [wording.setting(value), *([self.state] if key == "state" else [])]
        is_same = (number is not None and number == wanted_number) or any(fnmatchcase(text, wanted) for text in texts)
        return is_same != (sign == "!=")


def read_entries(root: Storage) -> list[Entry | ExpmgrError]:
    """Read every run under a root. A local root with many runs is read by several processes, as parsing is slow."""
    folders = list(run_folders(root))
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(folders) // (2 * _RUNS_AT_ONCE))
    if root.is_local and processes > 1:
        from multiprocessing import get_context

        shares = [folders[start : start + _RUNS_AT_ONCE] for start in range(0, len(folders), _RUNS_AT_ONCE)]
        # Ctrl-C is left to this process. Where no other can be started, this one reads everything.
        ignoring = signal.SIGINT, signal.SIG_IGN
        with suppress(OSError), get_context("fork").Pool(processes, signal.signal, ignoring) as pool:
            return [entry for share in pool.imap(partial(_entries_of, root), shares) for entry in share]
    return _entries_of(root, folders)


def _entries_of(root: Storage, folders: Sequence[str]) -> list[Entry | ExpmgrError]:
    return [Entry(run) if isinstance(run, RunFolder) else run for run in all_runs(root, folders)]


def select(runs: Sequence[Entry], conditions: Sequence[str], order: str, metrics: Sequence[str]) -> list[Entry]:
    """Filter and sort runs. ``order`` is a key, with a minus for the highest first. Runs without it come last."""
    entries = sorted(runs, key=lambda entry: entry.facts["updated"])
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
