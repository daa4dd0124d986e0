"""``expmgr rm``."""

import shutil
from contextlib import suppress
from typing import Annotated

import typer

from expmgr.cli import publishing, tables
from expmgr.cli.options import AsJson, Root, RunName, open_root
from expmgr.cli.output import print_json, say, working
from expmgr.errors import ExpmgrError
from expmgr.reports import wording
from expmgr.runs import finding
from expmgr.runs.folder import RunFolder, find_folder, run_folders
from expmgr.runs.records import RUN_FILE
from expmgr.storage import Storage


def rm(
    name: RunName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    keep_mlflow: Annotated[bool, typer.Option("--keep-mlflow", help="Leave the MLflow run as it is.")] = False,
    tracking_uri: Annotated[
        str | None, typer.Option(help="The store that has the run, if not the one it names.")
    ] = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """Delete a run's folder and its MLflow run.

    Asks first, and refuses a run that is training.
    """
    from expmgr.tracking.projection import Projection

    run = finding.find(name, open_root(root))
    refuse_if_live(run)
    label, forks, size = (
        f"{run.name}/{run.id}",
        forks_of(run, open_root(root)),
        sum(run.storage.files("").values()),
    )
    if not (as_json and yes):
        tables.print_removal(run, size, forks, stderr=as_json)
    try:
        agreed = yes or typer.confirm(f"Delete {label} for good?", err=True)
    except typer.Abort:
        raise ExpmgrError("Nothing was deleted. Where nobody can answer, pass --yes.") from None
    if not agreed:
        raise ExpmgrError("Nothing was deleted.")
    refuse_if_live(run := run.reopened())
    try:
        uri = None if keep_mlflow else tracking_uri or publishing.published_uri(run)
        with working("Removing it from MLflow"):
            run_id = uri and Projection(run.path, uri).remove()
    except ExpmgrError as error:
        fix = "Run this again once that is put right, or pass --keep-mlflow."
        raise ExpmgrError(f"{label} was not deleted: {str(error).rstrip('.')}. {fix}") from None
    refuse_if_live(run.reopened())
    remove(run)
    if as_json:
        print_json({"id": run.id, "bytes": size, "mlflow_run_id": run_id, "forks": [fork.path for fork in forks]})
    else:
        say(f"Deleted {label}" + f", and its MLflow run {run_id}" * bool(run_id) + ".")


def refuse_if_live(run: RunFolder) -> None:
    if run.state == "running":
        label, place = f"{run.name}/{run.id}", wording.place(run.attempts[-1])
        raise ExpmgrError(f"{label} is training on {place}. Stop it first, with `expmgr stop --wait {run.id}`.")


def forks_of(run: RunFolder, root: Storage) -> list[RunFolder]:
    """Under this root, and under the run's own."""
    forks = []
    for top in {each.url: each for each in (root, run.storage.parent().parent())}.values():
        with suppress(OSError):
            for folder in run_folders(top):
                with suppress(ExpmgrError, OSError):  # another run's trouble is not this one's
                    other = find_folder(top.child(folder))
                    forks += [other] if other and other.origin and other.origin.run_uid == run.record.uid else []
    return forks


def remove(run: RunFolder) -> None:
    """``run.json`` goes last, so that a removal that was cut short can be found and made again."""
    storage = run.storage
    if folder := storage.local_path:  # a link in it is removed, and never followed
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == RUN_FILE):
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        with suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()
        return
    storage.clear_partial("")
    for key in sorted(storage.files(""), key=lambda key: key == RUN_FILE):
        storage.delete(key)
