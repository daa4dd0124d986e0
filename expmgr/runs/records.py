"""The small JSON files of a run folder. docs/run-folder.md describes the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

from expmgr.errors import ExpmgrError
from expmgr.storage import Storage

FORMAT_VERSION = 1
RUN_FILE = "run.json"
OWNER_FILE = "owner.json"
CONFIG_FILE = "config.yaml"
ACCEPTS_FILE = "accepts.json"
HEARTBEAT_FILE = "heartbeat.json"
STOP_FILE = "stop.json"

Record = TypeVar("Record")


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a fork started from. The run's fields are None for a plain Lightning file."""

    path: str
    load: str
    digest: str
    run_name: str | None = None
    run_id: str | None = None
    run_uid: str | None = None
    checkpoint: str | None = None
    step: int | None = None


@dataclass(frozen=True)
class RunRecord:
    name: str
    id: str
    uid: str  # random: tells this run from a deleted or distant one with the same id
    created: float
    identity: dict[str, Any]
    origin: Origin | None = None
    format: int = FORMAT_VERSION


@dataclass(frozen=True)
class Owner:
    """Who launched an attempt, and with what. Whoever creates this file owns the run."""

    started: float
    host: str
    pid: int
    process: str = ""  # see ownership.process_mark
    platform: str = "local"
    job_id: str | None = None
    command: list[str] = field(default_factory=list)
    git_commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    world_size: int = 1
    hardware: str = ""  # as far as it decides how numbers are rounded
    identity: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key, all that is not in the identity
    code: dict[str, str] = field(default_factory=dict)  # module name to digest
    sweep: str | None = None


def attempt_folder(number: int) -> str:
    return f"attempts/{number:04d}"


def attempt_numbers(storage: Storage) -> list[int]:
    return sorted(int(name) for name in storage.folders("attempts") if name.isascii() and name.isdigit())


def encode(record: Any) -> bytes:
    content = record if isinstance(record, dict) else asdict(record)
    return json.dumps(content, indent=1).encode() + b"\n"


def decode(kind: type[Record], content: Mapping[str, Any]) -> Record:
    """Fields that a later release has added are passed over."""
    return kind(**{f.name: content[f.name] for f in fields(kind) if f.name in content})  # type: ignore[arg-type]


def read_json(storage: Storage, key: str) -> dict[str, Any] | None:
    """None where the file is missing or garbled. An error while reading is neither, and is raised."""
    try:
        content = json.loads(storage.read(key))
    except (FileNotFoundError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def read_owner(storage: Storage, number: int) -> Owner | None:
    try:
        return decode(Owner, read_json(storage, f"{attempt_folder(number)}/{OWNER_FILE}") or {})
    except TypeError:
        return None


def read_run_record(storage: Storage) -> RunRecord | None:
    try:
        content = json.loads(storage.read(RUN_FILE))
        check_format(content["format"], storage.url)
        return decode(RunRecord, content | {"origin": content["origin"] and decode(Origin, content["origin"])})
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError):
        raise ExpmgrError(
            f"{storage.url}/{RUN_FILE} is garbled. Delete that one file, and the next launch writes it again."
        ) from None


def check_format(version: int, location: str) -> None:
    if version > FORMAT_VERSION:
        raise ExpmgrError(
            f"{location} is in run folder format {version}, and this expmgr reads up to format {FORMAT_VERSION}. "
            "Upgrade expmgr."
        )
