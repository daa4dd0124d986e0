"""From what was typed to the runs that it means."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from expmgr.errors import ExpmgrError
from expmgr.platforms import detect_platform
from expmgr.runs.folder import RunFolder, find_folder, open_folder, run_folders
from expmgr.runs.records import RUN_FILE
from expmgr.storage import Storage, open_storage

_BUCKET_READERS = 16
_MOST_LISTED = 10


def open_root(root: str | None) -> Storage:
    return open_storage(root or detect_platform().default_root)


def find(wanted: str, root: Storage) -> RunFolder:
    """``wanted`` is a run's folder, or an id or the start of one, with ``<name>/`` before it or not."""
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


def all_runs(root: Storage) -> Iterator[RunFolder | ExpmgrError]:
    """With their attempts already read. One run that cannot be read does not hide the others."""

    def read(folder: str) -> RunFolder | ExpmgrError | None:
        try:
            if run := find_folder(root.child(folder)):
                _ = run.attempts
        except ExpmgrError as error:
            return error
        except OSError as error:
            return ExpmgrError(f"{root.url}/{folder} cannot be read: {error}")
        return run

    with ThreadPoolExecutor(1 if root.local_path else _BUCKET_READERS) as pool:
        yield from filter(None, pool.map(read, run_folders(root)))
