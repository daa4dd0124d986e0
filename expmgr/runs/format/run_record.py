"""``run.json`` as read. All that a resume needs of it is also in other files, which stand in for what is damaged."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from expmgr.errors import DamagedCheckpointError, ExpmgrError
from expmgr.runs.format.catalog import CHECKPOINTS, read_manifest
from expmgr.runs.format.records import (
    FORMAT_VERSION,
    RUN_FILE,
    RunRecord,
    attempt_numbers,
    check_format,
    encode,
    read_owner,
)
from expmgr.runs.format.shapes import build, parse_object, shape_of
from expmgr.storage import Storage

_UID = re.compile(r"[0-9a-f]{32}")
# Two random uids agree in two digits on average, and in this many once in 10^11 pairs.
_DIGITS_OF_A_TWIN = 16


def read_run_record(storage: Storage) -> RunRecord | None:
    try:
        content = parse_object(storage.read(RUN_FILE)) or {}
    except FileNotFoundError:
        return None
    sound = {name: value for name, value in shape_of(RunRecord).sound_part(content).items() if value != ""}
    check_format(sound.get("format", FORMAT_VERSION), storage.url)
    stored = {name: content[name] for name in sound}
    record: RunRecord | None = build(RunRecord, stored) or build(RunRecord, _told_by_other_files(storage) | stored)
    if record is None:
        raise ExpmgrError(
            f"{storage.url}/{RUN_FILE} is garbled. Delete that one file, and the next launch writes it again."
        )
    return record


def amend_run_record(storage: Storage, **fields: Any) -> None:
    """For the run's owner. All else in the record stays as it is, also what this release does not know."""
    content = parse_object(storage.read(RUN_FILE)) or {}
    if content | fields != content:
        storage.write(RUN_FILE, encode(content | fields))


def with_confirmed_uid(storage: Storage, record: RunRecord) -> RunRecord:
    """A manifest has a checksum and ``run.json`` has none, and one changed digit would disown every checkpoint."""
    uid = uid_of_checkpoints(storage)
    if uid is None:
        return record
    alike = sum(ours == theirs for ours, theirs in zip(record.uid, uid, strict=False)) >= _DIGITS_OF_A_TWIN
    return replace(record, uid=uid) if alike or not _UID.fullmatch(record.uid) else record


def uid_of_checkpoints(storage: Storage) -> str | None:
    for name in reversed(storage.folders(CHECKPOINTS)):
        with suppress(FileNotFoundError, DamagedCheckpointError):
            return read_manifest(storage.child(f"{CHECKPOINTS}/{name}")).run_uid
    return None


def _told_by_other_files(storage: Storage) -> dict[str, Any]:
    first = next(filter(None, (read_owner(storage, number) for number in attempt_numbers(storage))), None)
    folder, _, run_id = storage.url.rpartition("/")
    return {
        "name": folder.rpartition("/")[2],
        "id": run_id,
        "uid": uid_of_checkpoints(storage),
        "created": first.started if first else 0.0,
        "identity": first.identity if first else {},
    }
