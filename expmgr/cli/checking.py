"""Checkpoints held to their digests, beside an owner that may remove one at any time."""

from expmgr.errors import DamagedCheckpointError
from expmgr.runs import history
from expmgr.runs.catalog import CHECKPOINTS, GONE
from expmgr.runs.digests import verified_copy
from expmgr.runs.manifest import Manifest
from expmgr.runs.run import Run


def problem_with(run: Run, manifest: Manifest) -> str | None:
    try:
        with verified_copy(run._storage.child(f"{CHECKPOINTS}/{manifest.name}"), manifest):
            return None
    except DamagedCheckpointError as error:
        return str(error)
    except FileNotFoundError:
        return GONE


def check_all(run: Run) -> dict[str, str | None]:
    """What is wrong with each checkpoint, oldest first. None for a good one."""
    found = {manifest.name: problem_with(run, manifest) for manifest in run._catalog.accepted}
    return without_pruned(run, run._catalog.damaged | found)


def without_pruned(run: Run, problems: dict[str, str | None]) -> dict[str, str | None]:
    """What was pruned while it was being checked is not damaged."""
    if not any(problems.values()):
        return problems
    now = run._reopened()
    pruned = now._pruned_by_command() | history.pruned(now._files)
    return {name: problem for name, problem in problems.items() if not (problem and name in pruned)}
