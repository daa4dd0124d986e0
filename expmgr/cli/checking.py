"""Implements ``expmgr verify``. The run's owner may remove a checkpoint while it is being checked."""

from expmgr.cli.options import exit_unless, run_argument, runs_command
from expmgr.cli.output import print_json, print_table, say
from expmgr.errors import DamagedCheckpointError
from expmgr.runs import finding
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.catalog import CHECKPOINTS, GONE
from expmgr.runs.format.digests import verified_copy
from expmgr.runs.format.manifest import Manifest
from expmgr.runs.history import history
from expmgr.storage import Storage


@runs_command
@run_argument
def verify(name: str, root: Storage, as_json: bool) -> None:
    """Check every checkpoint against its digests.

    Exits with 1 if any is damaged.
    """
    run = finding.find(name, root)
    problems = check_all(run)
    good = [checkpoint for checkpoint, problem in problems.items() if problem is None]
    ok = len(good) == len(problems)
    if as_json:
        checkpoints = [{"name": key, "ok": not problem, "problem": problem} for key, problem in problems.items()]
        print_json({"id": run.id, "ok": ok, "resume_from": good[-1] if good else None, "checkpoints": checkpoints})
    elif problems:
        rows = [(key, "damaged" if problem else "good", problem or "") for key, problem in sorted(problems.items())]
        print_table(("CHECKPOINT", "RESULT", "PROBLEM"), rows)
        none = "None is good. Restore one, or set run.tag to start anew."
        say(f"The newest good one is {good[-1]}." if good else none)
    else:
        say(f"{run.label} has no checkpoints.")
    exit_unless(ok)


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
