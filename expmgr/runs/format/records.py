"""The small JSON files of a run folder. docs/run-folder.md describes the format."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any, Literal, TypeVar

import yaml

from expmgr.config.limits import check_yaml
from expmgr.errors import ConfigError, ExpmgrError
from expmgr.runs.format.shapes import Between, Count, Shape, Time, build, parse_object
from expmgr.storage import Storage

FORMAT_VERSION = 1
FORMAT_WITH_PACKS = 2  # only for a run that has had an incremental checkpoint
RUN_FILE = "run.json"
ATTEMPTS = "attempts"
OWNER_FILE = "owner.json"
CONFIG_FILE = "config.yaml"
ACCEPTS_FILE = "accepts.json"
HEARTBEAT_FILE = "heartbeat.json"
STOP_FILE = "stop.json"

Record = TypeVar("Record")

_ATTEMPT_NAME = re.compile(r"(?!0000)[0-9]{4}|[1-9][0-9]{4,8}")
# The fields of heartbeat.json, stop.json, accepts.json and a prune's record.
_SMALL_FILES = Shape({"time": Time, "checkpoints": list[str], "names": list[str]})
# The settings of an earlier attempt that are acted on. The others are only shown.
_SETTINGS_READ = Shape(
    {
        "run.ignore": list[str],
        "mlflow.tracking_uri": str | None,
        "mlflow.experiment": str | None,
        "checkpoint.keep.last": Annotated[int, Between(1, 2**63)],
        "checkpoint.keep.best": Count,
        "checkpoint.keep.monitor": str | None,
        "checkpoint.keep.mode": Literal["min", "max"],
        "checkpoint.keep.every_steps": Count | None,
    }
)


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
    step: Count | None = None


@dataclass(frozen=True)
class RunRecord:
    name: str
    id: str
    uid: str  # random: tells this run from a deleted or distant one with the same id
    created: Time
    identity: dict[str, Any]
    origin: Origin | None = None
    format: int = FORMAT_VERSION


@dataclass(frozen=True)
class Owner:
    """Who launched an attempt, and with what. Whoever creates this file owns the run."""

    started: Time
    host: str
    pid: Annotated[int, Between(0, 2**31 - 1)]
    process: str = ""  # see ownership.process_mark
    platform: str = "local"
    job_id: str | None = None
    command: list[str] = field(default_factory=list)
    git_commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    world_size: Count = 1
    hardware: str = ""  # as far as it decides how numbers are rounded
    identity: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key, all that is not in the identity
    code: dict[str, str] = field(default_factory=dict)  # module name to digest
    sweep: str | None = None
    swept: dict[str, str] = field(default_factory=dict)  # this job's values of the keys that its sweep varies


def attempt_folder(number: int) -> str:
    return f"{ATTEMPTS}/{number:04d}"


def attempt_numbers(storage: Storage) -> list[int]:
    return sorted(int(name) for name in storage.folders(ATTEMPTS) if _ATTEMPT_NAME.fullmatch(name))


def encode(record: Any) -> bytes:
    content = record if isinstance(record, dict) else asdict(record)
    return json.dumps(content, indent=1).encode() + b"\n"


def decode(kind: type[Record], content: Mapping[str, Any]) -> Record:
    """For content that a digest vouches for. Fields that a later release has added are passed over."""
    return kind(**{f.name: content[f.name] for f in fields(kind) if f.name in content})  # type: ignore[arg-type]


def read_json(storage: Storage, key: str) -> dict[str, Any] | None:
    """The sound fields. None where the file is missing or garbled. An error while reading is neither, and is raised."""
    content = read_object(storage, key)
    return None if content is None else _SMALL_FILES.sound_part(content)


def read_owner(storage: Storage, number: int) -> Owner | None:
    return owner_from(read_object(storage, f"{attempt_folder(number)}/{OWNER_FILE}") or {})


def owner_from(content: dict[str, Any]) -> Owner | None:
    owner: Owner | None = build(Owner, content)
    return owner and replace(owner, settings=sound_settings(owner.settings))


def read_config(storage: Storage, number: int) -> dict[str, Any] | None:
    """An attempt's config, which is read only to stand in for a damaged ``owner.json``."""
    try:
        text = storage.read(f"{attempt_folder(number)}/{CONFIG_FILE}").decode()
        check_yaml(text, CONFIG_FILE)
        return parse_object(json.dumps(yaml.safe_load(text)).encode())
    # PyYAML lets the errors of a value that does not fit its tag through.
    except (FileNotFoundError, ConfigError, yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError):
        return None


def sound_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return _SETTINGS_READ.sound_part(settings, only_declared=True)


def read_object(storage: Storage, key: str) -> dict[str, Any] | None:
    try:
        return parse_object(storage.read(key))
    except FileNotFoundError:
        return None


def check_format(version: int, location: str) -> None:
    if version > FORMAT_WITH_PACKS:
        raise ExpmgrError(
            f"{location} is in run folder format {version}, and this expmgr reads up to format {FORMAT_WITH_PACKS}. "
            "Upgrade expmgr."
        )
