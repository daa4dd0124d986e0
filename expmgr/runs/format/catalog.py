"""Lists what a run's checkpoints folder holds, and removes checkpoints from it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from expmgr.errors import DamagedCheckpointError
from expmgr.runs.format.manifest import MANIFEST_FILE, STATE_FILE, Manifest, parse_name
from expmgr.runs.format.records import ACCEPTS_FILE, attempt_folder, attempt_numbers, read_json
from expmgr.storage import Storage, read_each

CHECKPOINTS = "checkpoints"
GONE = "it is gone"

# What a save leaves that never got as far as a manifest, or whose manifest is damaged.
_DEBRIS = re.compile(r"state\.ckpt(/(__[0-9]+_[0-9]+\.distcp|\.metadata|(meta|rank_[0-9]+)\.pt))?")


@dataclass(frozen=True)
class Catalog:
    """Sorts a run's checkpoints into accepted ones, damaged ones, and debris: leftovers that can be deleted.

    Other runs' checkpoints, and folders that expmgr did not name, are left out.
    """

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
    """List a run's checkpoints as accepted, damaged, or debris that can be deleted.

    ``committed`` names those that the journal saw committed and not pruned. One of these without a manifest is damaged.
    One in ``pruned`` is accepted again if it is back whole, as from a backup. ``built_on`` names those that the run was
    resumed from. They count whatever ``accepts.json`` says, since damage to that file must not turn them into debris.
    Manifests that are ``known`` are not read again.
    """
    fence, accepts = _latest_acceptance(run)
    catalog = Catalog()
    names = _folders(run, pruned)
    attempts = {name: parsed[1] for name in sorted(names | set(committed)) if (parsed := parse_name(name))}
    manifests = {name: manifest for name, manifest in (known or {}).items() if name in names}

    def read(name: str) -> Manifest | FileNotFoundError | DamagedCheckpointError:
        try:
            return read_manifest(run.child(f"{CHECKPOINTS}/{name}"))
        except (FileNotFoundError, DamagedCheckpointError) as error:
            return error

    unknown = [name for name in attempts if name not in manifests]
    found = manifests | dict(zip(unknown, read_each(run, read, unknown), strict=True))
    for name, attempt in attempts.items():
        in_lineage, result = attempt >= fence or name in accepts or name in built_on, found[name]
        if isinstance(result, Manifest):
            if result.run_uid == run_uid and result.name == name:
                if in_lineage or name in pruned:
                    catalog.accepted.append(result)
                else:
                    catalog.debris.append(name)
        elif in_lineage and isinstance(result, DamagedCheckpointError):
            catalog.damaged[name] = str(result)
        elif in_lineage and name in committed:
            # A folder can outlast its files, as on a disk or under Azure's hierarchical namespace.
            has_files = name in names and run.files(f"{CHECKPOINTS}/{name}")
            catalog.damaged[name] = "its manifest is missing" if has_files else GONE
        elif name in names:
            catalog.debris.append(name)
    catalog.accepted.sort(key=lambda manifest: manifest.order)
    return catalog


def read_manifest(checkpoint: Storage) -> Manifest:
    return Manifest.from_bytes(checkpoint.read(MANIFEST_FILE), checkpoint.url)


def remove_checkpoint(run: Storage, name: str, listed: Collection[str] = (), *, written_by_us: bool = False) -> None:
    """Delete a checkpoint: first its manifest, and then the ``listed`` files.

    In that order, a kill leaves only leftover files, and not a checkpoint that looks damaged. If the checkpoint is a
    link, only the link is deleted. If the whole checkpoints folder is a link, nothing behind it is deleted unless
    ``written_by_us`` says that this process wrote it.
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


def _folders(run: Storage, pruned: Collection[str]) -> set[str]:
    """List the checkpoint folders, without the empty ones that a bucket may still show.

    MinIO, for one, lists the folder of every checkpoint ever pruned while it keeps versions. One listing of the files
    then takes the place of a request for each.
    """
    names = set(run.folders(CHECKPOINTS))
    if run.local_path is None and (doubtful := names.intersection(pruned)):
        names -= doubtful - {key.partition("/")[0] for key in run.files(CHECKPOINTS)}
    return names


def _latest_acceptance(run: Storage) -> tuple[int, set[str]]:
    """Return the number of the last attempt that wrote ``accepts.json``, and the earlier checkpoints listed there.

    The list shuts out a checkpoint that a replaced attempt commits late.
    """
    for number in reversed(attempt_numbers(run)):
        record = read_json(run, f"{attempt_folder(number)}/{ACCEPTS_FILE}")
        if record and "checkpoints" in record and all(map(parse_name, record["checkpoints"])):
            return number, set(record["checkpoints"])
    return 0, set()
