"""Implements ``expmgr rm``."""

import os
import shutil
from contextlib import suppress

import click

from expmgr.cli import publishing, tables
from expmgr.cli.options import confirm, run_argument, runs_command
from expmgr.cli.output import print_json, say, working
from expmgr.errors import ExpmgrError
from expmgr.pins.store import Store
from expmgr.reports import wording
from expmgr.runs import finding
from expmgr.runs.folder import RunFolder, find_folder, readable_folders, run_folders
from expmgr.runs.format.records import RUN_FILE
from expmgr.storage import Storage


@runs_command
@run_argument
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--keep-mlflow", is_flag=True, help="Leave the MLflow run as it is.")
@click.option("--tracking-uri", help="The store that has the run, if not the one it names.")
def rm(name: str, yes: bool, keep_mlflow: bool, tracking_uri: str | None, root: Storage, as_json: bool) -> None:
    """Delete a run's folder and its MLflow run.

    Asks first, and refuses a run that is training.
    """
    from expmgr.tracking.projection import Projection

    run = finding.find(name, root)
    if yes and not finding.is_named_exactly(run, name, root):
        raise ExpmgrError(
            f"Nothing was deleted: with --yes a run must be named exactly, and {name!r} only leads to {run.path}. "
            "Give that folder or its whole id, or leave out --yes to be asked."
        )
    if target := run.storage.link_target():
        if not yes:
            confirm(f"{run.path} is a link to {target}. Delete the link, and keep the run?", "pass --yes")
        run.storage.parent().delete(run.id)
        if as_json:
            print_json({"id": run.id, "bytes": 0, "mlflow_run_id": None, "forks": [], "link_to": target})
        else:
            say(f"Deleted the link {run.path}. The run in {target} stays.")
        return

    refuse_if_live(run)
    others, size = neighbours_of(run, root), sum(run.storage.files("").values())
    forks = [other for other in others if other.origin and other.origin.run_uid == run.record.uid]
    if not (as_json and yes):
        tables.print_removal(run, size, forks, stderr=as_json)
    if not yes:
        confirm(f"Delete {run.label} for good?", "pass --yes")
    refuse_if_live(run := as_it_is_now(run))
    try:
        uri = None if keep_mlflow else tracking_uri or publishing.published_uri(run)
        with working("Removing it from MLflow"):
            copies = [other for other in others if other.stored.uid == run.stored.uid]
            run_id = uri and Projection(run.path, uri).remove(copies)
    except ExpmgrError as error:
        fix = "Run this again once that is put right, or pass --keep-mlflow."
        raise ExpmgrError(f"{run.label} was not deleted: {str(error).rstrip('.')}. {fix}") from None
    refuse_if_live(as_it_is_now(run))
    remove(run, root)
    with suppress(OSError):  # the daily clean-up follows
        Store().forget(run.path, run.stored.uid)
        Store().clean(deleted=run.path)
    if as_json:
        print_json({"id": run.id, "bytes": size, "mlflow_run_id": run_id, "forks": [fork.path for fork in forks]})
    else:
        say(f"Deleted {run.label}, and its MLflow run {run_id}." if run_id else f"Deleted {run.label}.")


def as_it_is_now(shown: RunFolder) -> RunFolder:
    """Read the run again, and raise if the folder is no longer what the user was shown."""
    now = find_folder(shown.storage, shown)
    if now is None or now.stored != shown.stored or len(now.attempts) != len(shown.attempts):
        raise ExpmgrError(f"Nothing was deleted, since {shown.path} has changed meanwhile. Run this again.")
    return now


def refuse_if_live(run: RunFolder) -> None:
    if run.state == "running":
        place = wording.place(run.attempts[-1])
        raise ExpmgrError(f"{run.label} is training on {place}. Stop it first, with `expmgr stop --wait {run.id}`.")


def neighbours_of(run: RunFolder, root: Storage) -> list[RunFolder]:
    """Return the other runs under ``root`` and under the run's own root, leaving out links to the run itself."""
    others: list[RunFolder] = []
    for top in {each.url: each for each in (root, run.storage.parent().parent())}.values():
        with suppress(OSError):
            others += readable_folders(top, run_folders(top), skipping=OSError)
    return [other for other in others if os.path.realpath(other.path) != os.path.realpath(run.path)]


def remove(run: RunFolder, root: Storage) -> None:
    """Delete a run's files. ``run.json`` goes last, so that a removal which is cut short can be repeated."""
    storage = run.storage
    if folder := storage.local_path:  # a link in it is removed, and never followed
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == RUN_FILE):
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        with suppress(OSError):
            folder.rmdir()
            if folder.parent.parent == root.local_path:  # elsewhere the folder around it is the user's
                folder.parent.rmdir()
        return
    storage.clear_partial("")
    for key in sorted(storage.files(""), key=lambda key: key == RUN_FILE):
        storage.delete(key)
