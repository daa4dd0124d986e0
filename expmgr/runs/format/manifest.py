"""Defines a checkpoint's name and its manifest. Writing the manifest is what commits the checkpoint."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import xxhash

from expmgr.errors import DamagedCheckpointError
from expmgr.runs.format.packs import is_pack_name
from expmgr.runs.format.records import FORMAT_VERSION, Count, Time, check_format, checked, encode, parse_object

MANIFEST_FILE = "manifest.json"
STATE_FILE = "state.ckpt"

_NAME = re.compile(r"step-([0-9]{9,})-a([0-9]{4,})(?:-(preval|scored|final))?")


class Stage(IntEnum):
    """Tells where, between one optimizer step and the next, a state was taken."""

    PREVAL = 0  # the step's validation is still to run
    READY = 1  # ready for the next batch
    SCORED = 2  # as READY, with the metrics of a validation inside the following accumulation window
    FINAL = 3


class Position(NamedTuple):
    step: int
    stage: Stage = Stage.READY


def checkpoint_name(position: Position, attempt: int) -> str:
    suffix = "" if position.stage is Stage.READY else f"-{position.stage.name.lower()}"
    return f"step-{position.step:09d}-a{attempt:04d}{suffix}"


def parse_name(name: str) -> tuple[Position, int] | None:
    """Return the position and the attempt, or None for a folder that expmgr did not name."""
    match = _NAME.fullmatch(name)
    return (Position(int(match[1]), Stage[(match[3] or "ready").upper()]), int(match[2])) if match else None


@dataclass(frozen=True)
class FileDigest:
    size: Count
    digest: str


@dataclass(frozen=True)
class Manifest:
    run_uid: str
    step: Count
    attempt: Count
    stage: str = "ready"
    epoch: int = 0
    reason: str = "periodic"
    parent: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    scored: bool = False  # the metrics were measured on these very weights
    milestone: bool = False
    pinned: bool = False  # the front end will load it again
    world_size: int = 1
    replicas: int | None = None  # the ranks, counting those that read the same batches as one
    configured_ranks: int | None = None  # those for which the accumulation was configured, where they are others
    global_batch: int | None = None  # in samples, where the script chooses it and expmgr has counted them
    exact: bool = True
    finite: bool = True  # no value that training keeps finite has become NaN or infinite
    created: Time = 0.0
    files: dict[str, FileDigest] = field(default_factory=dict)
    packs: dict[str, FileDigest] = field(default_factory=dict)  # an incremental one's shared files
    frontend: str | None = None  # not recorded before format 3
    layout: Literal["whole", "incremental", "sharded"] = "whole"
    format: int = FORMAT_VERSION

    @property
    def position(self) -> Position:
        return Position(self.step, Stage[self.stage.upper()])

    @property
    def name(self) -> str:
        return checkpoint_name(self.position, self.attempt)

    @property
    def order(self) -> tuple[int, Position]:
        """The sort key. The attempt comes first, since one that fell back to an older step is still the newest."""
        return self.attempt, self.position

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def to_bytes(self) -> bytes:
        content = {key: value for key, value in asdict(self).items() if value or key != "packs"}
        return encode(content | {"checksum": _checksum(content)})

    @classmethod
    def from_bytes(cls, data: bytes, location: str) -> "Manifest":
        content = parse_object(data) or {}
        if content.pop("checksum", None) != _checksum(content) or not isinstance(content.get("format"), int):
            raise DamagedCheckpointError("its manifest is garbled")
        check_format(content["format"], location)
        manifest = checked(content, cls)
        if not (manifest and manifest.stage.upper() in Stage.__members__ and all(map(is_pack_name, manifest.packs))):
            raise DamagedCheckpointError("its manifest is garbled")
        if any(".." in name.split("/") or name.split("/")[0] != STATE_FILE for name in manifest.files):
            raise DamagedCheckpointError("its manifest names files outside the checkpoint")
        if "layout" in content:
            return manifest
        is_sharded = bool(manifest.files) and STATE_FILE not in manifest.files
        return replace(manifest, layout="incremental" if manifest.packs else "sharded" if is_sharded else "whole")


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
