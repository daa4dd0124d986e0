"""After a kill some steps are trained again, and the journal has what they gave the first time."""

import math
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from expmgr.runs.format.journal import METRICS, JournalReader, Line
from expmgr.runs.format.manifest import Manifest
from expmgr.runs.format.records import read_owner
from expmgr.runs.history.history import Attempt
from expmgr.runs.identity.ids import LIMITS
from expmgr.storage import Storage

_MOST_BYTES, _MOST_ATTEMPTS = 8 << 20, 4

# Only the name tells a loss from a throughput. A list of losses can miss one; a list of timers would cry wolf.
_LOSS = re.compile(r"\b(\w*loss\w*|nll|b?ce|xent|entropy|r?mse|mae|elbo|ppl|perplexity|objective)\b")
_CLOCK = re.compile(
    r"\b(\w*time|timer|timing|s|ms|us|ns|secs?|seconds?|minutes?|hours?|speed|throughput|latency|duration|elapsed|"
    r"mem|memory)\b"
)

Key = tuple[int, str]  # a step of the curve, and a metric


class ReplayCheck:
    """Owns the first values of the steps after ``start``, and compares the second ones as they are logged."""

    def __init__(self, start: int, journals: Iterable[Sequence[Line]], monitor: str | None) -> None:
        """``journals`` hold the metric lines of earlier attempts. Where they overlap, the first one's values stand."""
        self.start, self.last, self.matched = start, start, 0
        self._first: dict[Key, deque[float]] = {}
        for lines in journals:
            found: dict[Key, deque[float]] = {}
            for line in lines:
                values, x = line.get("values"), line.get("x")
                if isinstance(values, dict) and isinstance(x, int):
                    for name in (n for n, v in values.items() if isinstance(v, int | float) and is_loss(n, monitor)):
                        found.setdefault((x, name), deque()).append(values[name])
                        self.last = max(self.last, line["step"])
            self._first = found | self._first

    @property
    def remaining(self) -> int:
        return len(self._first)

    def compare(self, values: Mapping[str, float], x: int, step: int) -> str | None:
        """What differs, if anything. ``step`` counts optimizer steps, and ``x`` is the logger's own axis."""
        if step <= self.start:  # what was logged at that step may have come before the save or after it
            return None
        for name, value in values.items():
            if (firsts := self._first.get((x, name))) is None:
                continue
            first = firsts.popleft()
            if not firsts:
                del self._first[x, name]
            if first != value and not (math.isnan(first) and math.isnan(value)):
                return (
                    f"step {x} is the first to differ when trained again: {name} was {first!r} and is now {value!r}. "
                    "`expmgr drill` tells whether the resume loses state or training is not deterministic"
                )
            self.matched += 1
        if step > self.last:
            self._first.clear()
        return None


def open_replay_check(
    run: Storage, attempt: int, checkpoint: Manifest, earlier: Sequence[Attempt], monitor: str | None
) -> ReplayCheck | None:
    """None where no steps are to be trained again as they were before."""
    reached, further = checkpoint.step, []
    for other in earlier:
        went_on_from_it = other.number == checkpoint.attempt or other.resumed_from == checkpoint.name
        if went_on_from_it and (other.last_step or 0) > reached and _trains_alike(run, other.number, attempt):
            reached = other.last_step or 0
            further.append(other.number)
    journals = (JournalReader(run, n, METRICS).after(checkpoint.step, _MOST_BYTES) for n in further[:_MOST_ATTEMPTS])
    return ReplayCheck(checkpoint.step, journals, monitor) if further else None


@lru_cache(1024)
def is_loss(name: str, monitor: str | None) -> bool:
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return bool(name == monitor or _LOSS.search(words)) and not _CLOCK.search(words)


def _trains_alike(run: Storage, one: int, other: int) -> bool:
    """An extension and a resize were asked for, and are known to change the numbers."""
    first, second = read_owner(run, one), read_owner(run, other)
    if not (first and second) or first.world_size != second.world_size:
        return False
    return all(first.identity.get(key) == second.identity.get(key) for key in LIMITS)
