"""What a run's checkpoints folder holds, and how a checkpoint is taken out of it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from expmgr.errors import DamagedCheckpointError
from expmgr.runs.format.manifest import MANIFEST_FILE, STATE_FILE, Manifest, parse_name
from expmgr.runs.format.records import ACCEPTS_FILE, attempt_folder, attempt_numbers, read_json
from expmgr.storage import Storage

CHECKPOINTS = "checkpoints"
GONE = "it is gone"

# What a save leaves that never got as far as a manifest, or whose manifest is damaged.
_DEBRIS = re.compile(r"state\.ckpt(/(__[0-9]+_[0-9]+\.distcp|\.metadata|meta\.pt))?")


@dataclass(frozen=True)
class Catalog:
    """Folders that expmgr did not name, and checkpoints of other runs, are in none of these."""

    accepted: list[Manifest] = field(default_factory=list)  # the lineage, oldest first; digests not yet checked
    damaged: dict[str, str] = field(default_factory=dict)  # once committed, with what is wrong now
    debris: list[str] = field(default_factory=list)  # never committed, half removed, or rejected by a later attempt


def read_catalog(
    run: Storage,
    run_uid: str,
    committed: Collection[str] = (),
    pruned: Collection[str] = (),
    built_on: Collection[str] = (),
    known: Mapping[str, Manifest] | None = None,
) -> Catalog:
    """``committed`` names what the journal saw committed and not pruned: without a manifest, that is damage.

    What was ``pruned`` counts again if it is back whole, as from a backup. What the journal shows the run to be
    ``built_on`` counts whatever ``accepts.json`` says, since damage there must not turn it into debris. Manifests
    that are ``known`` are not read again.
    """
    fence, accepts = _latest_acceptance(run)
    catalog = Catalog()
    names = set(run.folders(CHECKPOINTS))
    for name in sorted(names | set(committed)):
        if (parsed := parse_name(name)) is None:
            continue
        in_lineage = parsed[1] >= fence or name in accepts or name in built_on
        try:
            manifest = (name in names and (known or {}).get(name)) or read_manifest(run.child(f"{CHECKPOINTS}/{name}"))
        except (FileNotFoundError, DamagedCheckpointError) as error:
            missing = "its manifest is missing" if name in names else GONE
            if in_lineage and (name in committed or isinstance(error, DamagedCheckpointError)):
                catalog.damaged[name] = missing if isinstance(error, FileNotFoundError) else str(error)
            elif name in names:
                catalog.debris.append(name)
            continue
        if manifest.run_uid == run_uid and manifest.name == name:
            if in_lineage or name in pruned:
                catalog.accepted.append(manifest)
            else:
                catalog.debris.append(name)
    catalog.accepted.sort(key=lambda manifest: manifest.order)
    return catalog


def read_manifest(checkpoint: Storage) -> Manifest:
    return Manifest.from_bytes(checkpoint.read(MANIFEST_FILE), checkpoint.url)


def remove_checkpoint(run: Storage, name: str, listed: Collection[str] = (), *, written_by_us: bool = False) -> None:
    """Delete the files ``listed`` in a manifest. The manifest goes first, so that a kill leaves debris and not damage.

    Of a checkpoint that was moved away and linked back, only the link goes. Where the whole checkpoints folder is a
    link, nothing behind it is deleted but what this process has itself written there.
    """
    top, folder = run, f"{CHECKPOINTS}/{name}"
    if written_by_us and run.link_target(CHECKPOINTS):
        top, folder = run.child(CHECKPOINTS), name
    if top.link_target(folder):
        top.delete(folder)
        return
    top.delete(f"{folder}/{MANIFEST_FILE}")
    if top.link_target(f"{folder}/{STATE_FILE}"):
        top.delete(f"{folder}/{STATE_FILE}")
        return
    for key in listed or filter(_DEBRIS.fullmatch, top.files(folder)):
        top.delete(f"{folder}/{key}")


def _latest_acceptance(run: Storage) -> tuple[int, set[str]]:
    """An attempt lists the earlier checkpoints that it builds on, which shuts out a stale owner's late commit."""
    for number in reversed(attempt_numbers(run)):
        record = read_json(run, f"{attempt_folder(number)}/{ACCEPTS_FILE}")
        if record and "checkpoints" in record and all(map(parse_name, record["checkpoints"])):
            return number, set(record["checkpoints"])
    return 0, set()
