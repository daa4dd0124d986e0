"""Defines what a resume checks its data against: the batches that came next, and the lengths of earlier epochs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from expmgr.config.schema import ResumeConfig
from expmgr.state.audit import Rules

log = logging.getLogger(__name__)

# Fewer samples may be right by chance, so the stream's state after them is compared too.
SAMPLES_THAT_CONVINCE = 4
AT_ANOTHER_POSITION = "is at another position than it was, as happens with a shuffle buffer"

# A batch's digests by field. Empty where the pass had ended instead.
Fields = dict[str, str]


@dataclass(frozen=True)
class DataChecks:
    """Holds the settings for checking loaders on a resume, and the callbacks that report what is found."""

    config: ResumeConfig
    inexact: Callable[[str], None]  # reports a known reason why the resume is not exact
    mismatch: Callable[[str], None]  # reports a check that failed
    warn: Callable[[str], None]
    rules: Rules  # of the audit
    forks: bool = False  # this attempt starts a fork, whose batches may be meant to differ
    rounds: bool = False  # other hardware or libraries may round what is computed in another way
    is_changed: Callable[[], bool] = bool  # tells whether reading or training has changed the datasets' content
    loaded: set[tuple[type, str]] = field(default_factory=set)  # gets the attributes that datasets fill when read
    refuse_resize: Callable[[str], None] = lambda _: None  # reports that other ranks would get other batches

    def departs(self, reason: str) -> None:
        """Report that the batches will differ from an uninterrupted run's.

        This fails a resume's check, but only marks a fork as inexact.
        """
        (self.inexact if self.forks else self.mismatch)(reason)

    def report_batches(self, name: str, difference: str | None, fix: str, *, is_leader: bool) -> None:
        """Report whether a loader's batches after a resume were the expected ones. ``fix`` is the advice if not."""
        if difference and not self.forks:
            ignoring = ", or list in resume.unchecked a field that may differ" if "values" in difference else ""
            (self.inexact if self.rounds and ignoring else self.mismatch)(f"{name} {difference}. {fix}{ignoring}")
        elif not difference and is_leader:
            log.info("Checked %s: it gives the batch that it gave before.", name)


class Expected(NamedTuple):
    """Holds digests of the batches that followed a save. A resume must find the same ones."""

    seed: int
    done: int  # how many batches of the pass came before these
    batches: Sequence[Fields]
    state_before: Any = None  # a stream's state before these batches
    state_after: str | None = None  # a digest of the stream's state after them

    def difference(self, found: Sequence[Fields], unchecked: Sequence[str]) -> str | None:
        """Describe how the ``found`` batches differ, to complete "The loader...". Return None if they match."""
        for number, (then, now) in enumerate(zip(self.batches, found, strict=False), self.done):
            if then and not now:
                return f"has ended before batch {number} of the epoch"
            if now and not then:
                return f"goes on with batch {number}, where the epoch had ended"
            differing = [
                path
                for path in then | now
                if then.get(path) != now.get(path) and not any(fnmatchcase(path, pattern) for pattern in unchecked)
            ]
            if differing:
                return f"gives other values of {', '.join(differing[:3])} in batch {number} of the epoch than it did"
        return None


def is_short(batches: int, earlier: Sequence[int], *, stated: int | None, remainder: int | None) -> bool:
    """Tell whether a pass had suspiciously few batches, compared with the lengths of the ``earlier`` passes.

    A stream's length may vary, so a shorter pass counts only if the earlier lengths were constant, if it is under half
    the shortest, or if it equals ``remainder``: the batches that were left of a pass when a state was loaded into it.
    ``stated`` is the loader's ``len``.
    """
    if not earlier or batches >= min(earlier):
        return False
    steady = len(set(earlier)) == 1 and (len(earlier) > 1 or earlier[0] == stated)
    return steady or batches == remainder or 2 * batches < min(earlier)
