"""Defines the small JSON files of a run folder. docs/reference/run-folder.md describes the format.

Each is read as its declared types, and one that does not fit them is damaged as a whole.
"""

import gzip
import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, TypedDict, TypeVar

import msgspec

from expmgr.errors import ConfigError, ExpmgrError
from expmgr.storage import Storage

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
# A time plus a duration is still in a year that can be printed.
Time = Annotated[float, msgspec.Meta(ge=0, le=2**36)]
Seconds = Time
FORMAT_VERSION = 3
RUN_FILE = "run.json"
ATTEMPTS = "attempts"
OWNER_FILE = "owner.json"
CONFIG_FILE = "config.yaml"
ACCEPTS_FILE = "accepts.json"
HEARTBEAT_FILE = "heartbeat.json"
STOP_FILE = "stop.json"
LAUNCH_FILE = "launch.json"
PROOFS_FILE = "proofs.json"
FIRST_STEP_FILE = "first_step.json"

_ATTEMPT_NAME = re.compile(r"(?!0000)[0-9]{4}|[1-9][0-9]{4,8}")
# The settings of an earlier attempt that are acted on. The others are only shown.
_SettingsRead = TypedDict(
    "_SettingsRead",
    {
        "run.ignore": list[str],
        "mlflow.tracking_uri": str | None,
        "mlflow.experiment": str | None,
        "checkpoint.keep.last": Annotated[int, msgspec.Meta(ge=1)],
        "checkpoint.keep.best": Count,
        "checkpoint.keep.monitor": str | None,
        "checkpoint.keep.mode": Literal["min", "max"],
        "checkpoint.keep.every_steps": Count | None,
    },
    total=False,
)


class SmallFile(TypedDict, total=False):
    """Declares the fields of heartbeat.json, stop.json, accepts.json and a prune's record."""

    time: Time
    checkpoints: list[str]
    names: list[str]


@dataclass(frozen=True)
class Origin:
    """Names the checkpoint that a fork started from. The run's fields are None for a plain Lightning file."""

    path: str
    load: str
    digest: str
    run_name: str | None = None
    run_id: str | None = None
    run_uid: str | None = None
    checkpoint: str | None = None
    step: Count | None = None
    changed: list[str] = field(default_factory=list)  # the keys of the fork's identity that differ from its source's


@dataclass(frozen=True)
class RunRecord:
    name: str
    id: str
    # It is random, and tells this run from a deleted or distant one with the same id.
    uid: Annotated[str, msgspec.Meta(min_length=1)]
    created: Time
    identity: dict[str, Any]
    origin: Origin | None = None
    format: int = FORMAT_VERSION


@dataclass(frozen=True)
class Owner:
    """Records who launched an attempt, and with what. Whoever creates this file owns the run."""

    started: Time
    host: str
    pid: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
    process: str = ""  # see ownership.process_mark
    platform: str = "local"
    job_id: str | None = None
    command: list[str] = field(default_factory=list)
    git_commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    world_size: Count = 1
    hardware: str = ""  # as far as it decides how numbers are rounded
    processor: str = ""  # the CPU's model, where that trains
    identity: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key, all that is not in the identity
    code: dict[str, str] = field(default_factory=dict)  # module name to digest
    inputs: str = ""  # see provenance.describe_inputs
    sweep: str | None = None
    swept: dict[str, str] = field(default_factory=dict)  # this job's values of the keys that its sweep varies


def attempt_folder(number: int) -> str:
    return f"{ATTEMPTS}/{number:04d}"


def attempt_numbers(storage: Storage) -> list[int]:
    return sorted(int(name) for name in storage.folders(ATTEMPTS) if _ATTEMPT_NAME.fullmatch(name))


def encode(record: Any) -> bytes:
    content = record if isinstance(record, dict) else asdict(record)
    return json.dumps(content, indent=1).encode() + b"\n"


def parse_object(data: bytes) -> dict[str, Any] | None:
    """Return the JSON object in ``data``, or None."""
    try:
        try:
            content = msgspec.json.decode(data)
        except (msgspec.DecodeError, ValueError):  # only Python's slower parser takes NaN, which a metric may be
            content = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def checked(content: object, kind: type[T]) -> T | None:
    """Return ``content`` as a ``kind``, or None if it does not fit. Unknown fields are skipped."""
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, ValueError, OverflowError):
        return None


def read_json(storage: Storage, key: str) -> SmallFile | None:
    """Read a small file, or return None if it is missing or damaged. An error while reading is raised."""
    return checked(read_object(storage, key), SmallFile)


def read_owner(storage: Storage, number: int) -> Owner | None:
    return owner_from(read_object(storage, f"{attempt_folder(number)}/{OWNER_FILE}") or {})


def owner_from(content: dict[str, Any]) -> Owner | None:
    owner = checked(content, Owner)
    return owner if owner and checked(owner.settings, _SettingsRead) is not None else None


def read_config(storage: Storage, number: int) -> dict[str, Any] | None:
    """Read an attempt's config, which is needed only to stand in for a damaged ``owner.json``."""
    import yaml

    from expmgr.config.limits import check_yaml

    try:
        text = storage.read(f"{attempt_folder(number)}/{CONFIG_FILE}").decode()
        check_yaml(text, CONFIG_FILE)
        return parse_object(json.dumps(yaml.safe_load(text)).encode())
    # PyYAML lets the errors of a value that does not fit its tag through.
    except (FileNotFoundError, ConfigError, yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError):
        return None


def sound_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored settings that later attempts use, or an empty dict if any of them has the wrong type."""
    return dict(checked(settings, _SettingsRead) or {})


def read_object(storage: Storage, key: str) -> dict[str, Any] | None:
    """Read a JSON object, or return None if it is missing or damaged. A ``.gz`` file is decompressed first."""
    try:
        data = storage.read(key)
        return parse_object(gzip.decompress(data) if key.endswith(".gz") else data)
    except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError):
        return None


def write_compressed(storage: Storage, key: str, content: dict[str, Any]) -> None:
    storage.write(key, gzip.compress(json.dumps(content).encode(), compresslevel=1))


def check_format(version: int, location: str) -> None:
    if version > FORMAT_VERSION:
        raise ExpmgrError(
            f"{location} is in run folder format {version}, and this expmgr reads up to format {FORMAT_VERSION}. "
            "Upgrade expmgr."
        )
