"""Deleting a run's folder."""

import shutil
from contextlib import suppress

from expmgr.errors import ExpmgrError
from expmgr.reports import wording
from expmgr.runs.folder import RunFolder, find_folder, run_folders
from expmgr.runs.records import RUN_FILE
from expmgr.storage import Storage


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
