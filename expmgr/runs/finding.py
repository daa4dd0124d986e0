"""Finds the runs and checkpoints that a name typed by the user refers to."""

import os
import re
from collections.abc import Iterator, Sequence

from expmgr.errors import ExpmgrError
from expmgr.runs.folder import RunFolder, find_folder, open_folder, run_folders
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.records import RUN_FILE
from expmgr.runs.history.history import Checkpoint
from expmgr.storage import Storage, open_storage, read_each

_MOST_LISTED = 10
_SELECTOR = re.compile(r"(.+)@(best|latest|[0-9][0-9_,]{0,20})", re.DOTALL)


def find(wanted: str, root: Storage) -> RunFolder:
    """Open the run that ``wanted`` names: a folder, or an id or the start of one, with or without ``<name>/``."""
    if not wanted.strip():
        raise ExpmgrError("The run's name is empty. `expmgr ls` lists the runs.")
    if "://" in wanted:
        return open_folder(wanted)
    if run := find_folder(open_storage(wanted)):
        return run
    name, _, prefix = wanted.rstrip("/").rpartition("/")
    matches = [
        folder
        for folder in run_folders(root)
        if prefix and name in ("", folder.partition("/")[0]) and folder.partition("/")[2].startswith(prefix)
        if root.size(f"{folder}/{RUN_FILE}") is not None
    ]
    matches = [folder for folder in matches if folder.partition("/")[2] == prefix] or matches
    if not matches:
        raise ExpmgrError(
            f"{wanted!r} is neither a run's folder nor the id of a run in {root.url}. "
            "`expmgr ls` lists the runs, and --root names another root."
        )
    if len(matches) > 1:
        listed = ", ".join(matches[:_MOST_LISTED]) + (", ..." if len(matches) > _MOST_LISTED else "")
        raise ExpmgrError(f"{wanted!r} matches {len(matches)} runs. Name one of them: {listed}")
    return open_folder(root.child(matches[0]).url)


def is_named_exactly(run: RunFolder, wanted: str, root: Storage) -> bool:
    """Tell whether ``wanted``, by which ``find`` found this run, is its whole name and that of no other run."""
    if "://" in wanted or os.path.isabs(wanted):
        return True
    named = [folder for folder in run_folders(root) if wanted.rstrip("/") in (folder, folder.partition("/")[2])]
    places = {root.child(folder).url for folder in named if root.size(f"{folder}/{RUN_FILE}") is not None}
    return places == {run.path} if places else open_storage(wanted).url == run.path


def find_checkpoint(wanted: str, root: Storage) -> tuple[RunFolder, Checkpoint]:
    """Find the checkpoint that ``wanted`` names: ``RUN``, ``RUN@latest``, ``RUN@best`` or ``RUN@STEP``."""
    selected = _SELECTOR.fullmatch(wanted)
    name, which = selected.groups() if selected else (wanted, "latest")
    try:
        run = find(name, root)
    except ExpmgrError as error:
        if "@" in name and not selected:
            raise ExpmgrError(f"{error} After an @ comes best, latest or a step.") from None
        raise
    label, kept = run.label, run.checkpoints
    if not kept:
        raise ExpmgrError(f"Run {label} has no checkpoint. `expmgr show {label}` tells its history.")
    if which == "latest":
        return run, kept[-1]
    if which == "best":
        if best := run.best_checkpoint:
            return run, best
        why = f"none has a value for {run.keep.monitor!r}" if run.keep.monitor else "it has no checkpoint.keep.monitor"
        raise ExpmgrError(f"Run {label} has no best checkpoint, because {why}. Name a step, or @latest.")
    step = int(re.sub("[_,]", "", which))
    if at_step := [checkpoint for checkpoint in kept if checkpoint.step == step]:
        return run, at_step[-1]
    nearest = sorted(sorted({each.step for each in kept}, key=lambda other: abs(other - step))[:_MOST_LISTED])
    raise ExpmgrError(
        f"Run {label} keeps no checkpoint of step {step}. The nearest are of steps {', '.join(map(str, nearest))}. "
        "checkpoint.keep.every_steps keeps more."
    )


def pinned_in(folder: Storage, step: int) -> str | None:
    """Return the location of the checkpoint that this run's front end has pinned at this step, if it is kept."""
    run = find_folder(folder)
    names = [each.name for each in (run.catalog.accepted if run else ()) if each.pinned and each.step == step]
    return f"{folder.url}/{CHECKPOINTS}/{names[-1]}" if names else None


def all_runs(root: Storage, folders: Sequence[str] | None = None) -> Iterator[RunFolder | ExpmgrError]:
    """Yield every run under a root, or those in ``folders``, with its attempts read. A damaged one gives its error."""

    def read(folder: str) -> RunFolder | ExpmgrError | None:
        try:
            if run := find_folder(root.child(folder)):
                _ = run.attempts
        except ExpmgrError as error:
            return error
        except OSError as error:
            return ExpmgrError(f"{root.url}/{folder} cannot be read: {error}")
        return run

    yield from filter(None, read_each(root, read, list(run_folders(root)) if folders is None else folders))
