"""Reads and amends ``run.json``."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from expmgr.errors import DamagedCheckpointError, ExpmgrError
from expmgr.runs.format.catalog import CHECKPOINTS, read_manifest
from expmgr.runs.format.records import RUN_FILE, RunRecord, check_format, checked, encode, parse_object, read_owner
from expmgr.storage import Storage


def read_run_record(storage: Storage) -> RunRecord | None:
    """Return the run's record, or None if there is no such file. A garbled one is rebuilt whole, or refused."""
    try:
        content = parse_object(storage.read(RUN_FILE)) or {}
    except FileNotFoundError:
        return None
    if type(version := content.get("format")) is int:
        check_format(version, storage.url)
    if (record := checked(content, RunRecord) or _from_other_files(storage)) is None:
        raise _damaged(storage, "is garbled")
    return record


def amend_run_record(storage: Storage, **fields: Any) -> None:
    """Set these fields, and leave all others as they are, also those that this release does not know."""
    content = parse_object(storage.read(RUN_FILE)) or {}
    if content | fields != content:
        storage.write(RUN_FILE, encode(content | fields))


def check_uid(storage: Storage, record: RunRecord, committed: Iterable[str]) -> None:
    """Raise if no checkpoint has the uid in ``run.json``, and some have another.

    The checkpoints are trusted, since they have checksums and ``run.json`` has none.
    """
    other = None
    for other in uids_of_checkpoints(storage, sorted(committed)):
        if other == record.uid:
            return
    if other:
        raise _damaged(storage, f"has the uid {record.uid}, and the run's checkpoints have {other}")


def uids_of_checkpoints(storage: Storage, names: list[str]) -> Iterator[str]:
    """Yield the run's uid as each of these checkpoints has it, from the last to the first."""
    for name in reversed(names):
        with suppress(FileNotFoundError, DamagedCheckpointError):
            yield read_manifest(storage.child(f"{CHECKPOINTS}/{name}")).run_uid


def _from_other_files(storage: Storage) -> RunRecord | None:
    """Rebuild the record from the first attempt's identity and a manifest's uid, which a checksum protects."""
    first, uid = read_owner(storage, 1), next(uids_of_checkpoints(storage, storage.folders(CHECKPOINTS)), None)
    *_, name, run_id = storage.url.split("/")
    return RunRecord(name, run_id, uid, first.started, first.identity) if first and uid else None


def _damaged(storage: Storage, problem: str) -> ExpmgrError:
    return ExpmgrError(
        f"{storage.url}/{RUN_FILE} {problem}. Delete that one file and launch the run again: it is written anew, "
        "and the run goes on from its checkpoints."
    )
