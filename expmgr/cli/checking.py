"""Checks checkpoints against their digests, while the run's owner may remove one at any time."""

from expmgr.errors import DamagedCheckpointError
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.catalog import CHECKPOINTS, GONE
from expmgr.runs.format.digests import verified_copy
from expmgr.runs.format.manifest import Manifest
from expmgr.runs.history import history


def problem_with(run: RunFolder, manifest: Manifest) -> str | None:
    try:
        with verified_copy(run.storage.child(f"{CHECKPOINTS}/{manifest.name}"), manifest):
            return None
    except DamagedCheckpointError as error:
        return str(error)
    except FileNotFoundError:
        return GONE


def check_all(run: RunFolder) -> dict[str, str | None]:
    """Return what is wrong with each checkpoint, oldest first, or None for a good one."""
    found = {manifest.name: problem_with(run, manifest) for manifest in run.catalog.accepted}
    return without_pruned(run, run.catalog.damaged | found)


def without_pruned(run: RunFolder, problems: dict[str, str | None]) -> dict[str, str | None]:
    """Drop the problems of checkpoints that were pruned while they were being checked, since they are not damaged."""
    if not any(problems.values()):
        return problems
    now = run.reopened()
    pruned = now.pruned_by_command() | history.pruned(now.files)
    return {name: problem for name, problem in problems.items() if not (problem and name in pruned)}
