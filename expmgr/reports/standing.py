"""Works out how a run stands for a reader, who must be able to tell a refusal from a crash."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from expmgr.runs.folder import RunFolder
from expmgr.runs.format.refusals import Refusal, read_refusals
from expmgr.runs.history import history


class Standing(NamedTuple):
    state: str  # the run's own, or `refused`
    refusal: Refusal | None  # of the newest launch, whether or not that had claimed the run
    unclaimed: list[Refusal]  # all that are no attempts, oldest first


_known = WeakKeyDictionary[RunFolder, Standing]()


def standing(run: RunFolder) -> Standing:
    """Return a run's state as users are shown it, with its refusals. The result is cached for each ``RunFolder``.

    A refusal changes the state only of a run that waits to be resumed. One that is training or has finished stays so.
    """
    if run not in _known:
        _known[run] = _read(run)
    return _known[run]


def _read(run: RunFolder) -> Standing:
    unclaimed, last = read_refusals(run.storage), run.attempts[-1] if run.attempts else None
    newest = [Refusal(last.ended, last.host, last.error or "", last.number)] if last and last.refused else []
    newest += [each for each in unclaimed if each.attempt >= (last.number if last else 0)]
    state = history.state(run.attempts)
    if state not in ("running", "finished", "pruned") and not all(each.was_running for each in newest):
        state = "refused"
    return Standing(state, newest[-1] if newest else None, unclaimed)
