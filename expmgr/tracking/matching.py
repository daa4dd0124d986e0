"""Finds the MLflow runs that stand for a run folder and its attempts.

They are found by the run's uid, so a folder that was moved keeps them. Copies of a folder share that uid, and each that
has gone on in its own way gets a branch: MLflow runs of its own.
"""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

import xxhash

from expmgr.runs.folder import RunFolder
from expmgr.tracking.names import run_name
from expmgr.tracking.remote import Remote, search
from expmgr.tracking.views import ATTEMPT_TAG, BRANCH_TAG, GENERATION_TAG, UID_TAG, milliseconds

if TYPE_CHECKING:
    from mlflow import MlflowClient

PARENT = 0  # stands where a child run has its attempt's number

Branch = dict[int, Remote]


def searchable(uid: str) -> str:
    return re.sub(r"\W", "_", uid)


def find_or_create(client: "MlflowClient", experiment: str, run: RunFolder) -> Branch:
    """Find the folder's MLflow runs, and create any that are missing.

    MLflow has no create-only write, so it looks again afterwards. Of duplicates, it keeps the one that every publisher
    would keep.
    """
    starts = {attempt.number: attempt.started for attempt in run.attempts}
    starts = {PARENT: min([run.record.created, *starts.values()])} | starts  # run.json can be made anew
    key, branch = find(client, experiment, run)
    if missing := [number for number in starts if number not in branch]:
        deleted = [old for old in search(client, [experiment], UID_TAG, searchable(run.record.uid)) if old.is_deleted]
        generations = {_number(old): _generation(old) + 1 for old in sorted(deleted, key=_generation)}
        for number in missing:
            name = run_name(run, number or None)
            tags = {UID_TAG: searchable(run.record.uid)}
            tags |= {GENERATION_TAG: str(generations[number])} if number in generations else {}
            tags |= {BRANCH_TAG: key} if key else {}
            tags |= {} if number == PARENT else {ATTEMPT_TAG: str(number), "mlflow.parentRunId": branch[PARENT].id}
            branch[number] = Remote.of(client.create_run(experiment, milliseconds(starts[number]), tags, name))
        now, found = find(client, experiment, run)
        if now != key:
            raise LookupError("a copy of this run was published meanwhile")
        branch |= found
    return branch


def find(client: "MlflowClient", experiment: str, run: RunFolder) -> tuple[str, Branch]:
    """Return the set of MLflow runs (branch) that matches this folder's history, with its key.

    The branch is empty if there is none yet. Duplicate MLflow runs are deleted on the way.
    """
    branches = defaultdict[str, Branch](dict)
    # The oldest twin stays, since it may be one that the user has restored, with a name and notes.
    found = [each for each in search(client, [experiment], UID_TAG, searchable(run.record.uid)) if not each.is_deleted]
    for remote in sorted(found, key=lambda remote: (_generation(remote), remote.id)):
        branch = branches[remote.tags.get(BRANCH_TAG, "")]
        if branch.setdefault(_number(remote), remote).id != remote.id:
            client.delete_run(remote.id)
    partings = {key: _parting(run, branch) for key, branch in branches.items()}
    if fitting := [key for key, parting in partings.items() if parting is None]:
        numbers = {attempt.number for attempt in run.attempts}
        key = max(fitting, key=lambda key: len(numbers & branches[key].keys()))
        return key, branches[key]
    if not partings:
        return "", {}
    last = max(filter(None, partings.values()))
    own = next(attempt for attempt in run.attempts if attempt.number == last)
    return xxhash.xxh32_hexdigest(repr((last, own.started, own.outcome == "finished")).encode()), {}


def is_ahead_of(branch: Branch, run: RunFolder) -> bool:
    """Tell whether a copy of this folder has trained further, in which case this one has nothing to add."""
    return max(branch) > max((attempt.number for attempt in run.attempts), default=PARENT)


def _number(remote: Remote) -> int:
    return int(remote.tags.get(ATTEMPT_TAG, PARENT))


def _generation(remote: Remote) -> int:
    """Return how many deleted runs this one has replaced."""
    return int(remote.tags.get(GENERATION_TAG, 0))


def _parting(run: RunFolder, branch: Branch) -> int | None:
    """Return the number of the first attempt at which the folder and the branch diverge, or None.

    That is an attempt with another start time, or one that finished the run on one side while the other went on.
    """
    for attempt, files in zip(run.attempts, run.files, strict=True):
        if (remote := branch.get(attempt.number)) is None or not files.owner.pid:  # a damaged record tells nothing
            continue
        if remote.start_time != milliseconds(attempt.started):
            return attempt.number
        if attempt.outcome == "finished":  # one that shows as running has only not been brought up to date
            parted = remote.status in ("KILLED", "FAILED") and attempt.number < max(branch)
        else:
            parted = remote.status == "FINISHED" and attempt.number < run.attempts[-1].number
        if parted:
            return attempt.number
    return None
