"""Creates a run, claims an attempt of it, and chooses the checkpoint that the attempt starts from."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from expmgr.errors import DamagedCheckpointError, Diverged, ExpmgrError
from expmgr.lifecycle.downloading import fetch_shards, is_fetched_together
from expmgr.lifecycle.edits import Edits
from expmgr.lifecycle.group import Group
from expmgr.runs import ownership
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.folder import RunFolder, find_folder
from expmgr.runs.format.catalog import CHECKPOINTS, GONE
from expmgr.runs.format.digests import check_sizes, verified_copy
from expmgr.runs.format.manifest import STATE_FILE, Manifest
from expmgr.runs.format.records import RUN_FILE, Origin, Owner, RunRecord, attempt_folder, encode
from expmgr.runs.format.run_record import read_run_record, uids_of_checkpoints
from expmgr.runs.identity import resolution
from expmgr.runs.identity.spec import RunSpec

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class ResumePoint:
    manifest: Manifest
    state: Path  # a verified local copy


def ensure_run(spec: RunSpec, origin: Origin | None) -> RunRecord:
    """Create the run's record unless it exists, and return it. Of several launches at once, only one creates it."""
    # Where only run.json was lost, the checkpoints still know which run they belong to.
    uid = next(uids_of_checkpoints(spec.storage, spec.storage.folders(CHECKPOINTS)), spec.fresh_uid)
    with suppress(FileExistsError):
        spec.storage.create(RUN_FILE, encode(RunRecord(spec.name, spec.id, uid, time.time(), spec.identity, origin)))
    if (record := read_run_record(spec.storage)) is None:
        raise ExpmgrError(f"{spec.storage.url}/{RUN_FILE} is in the way, and is not a file. Move it away.")
    return record


def claim(
    spec: RunSpec,
    owner: Owner,
    *,
    seen: RunFolder | None = None,
    patience: float,
    check_notice: Callable[[], None],
    verify: Callable[[Manifest], object] | None = None,
) -> int | None:
    """Become the run's owner and return the attempt's number, or return None if the run turns out to be finished."""
    refused: dict[int, float] = {}  # since when, by the attempt's number
    while True:
        number = ownership.wait_until_free(spec.storage, patience, check_notice)
        run = seen = find_folder(spec.storage, seen)
        assert run
        if run.attempts or refused:  # another launch may have changed the run while this one waited
            resolution.check_launch(spec, run, owner.world_size)
            if is_complete(spec, run, thorough=True, verify=verify):
                return None
        if ownership.try_claim(spec.storage, number, owner):
            return number
        if time.monotonic() - refused.setdefault(number, time.monotonic()) > patience:  # no winner has appeared
            raise ExpmgrError(f"{spec.storage.url}/{attempt_folder(number)} is in the way of an attempt. Move it away.")
        check_notice()
        time.sleep(_RETRY_SECONDS)


def is_complete(
    spec: RunSpec, run: RunFolder, *, thorough: bool, verify: Callable[[Manifest], object] | None = None
) -> bool:
    """Tell whether the run is finished with nothing to train again. A damaged final checkpoint must be made anew.

    Unless ``thorough``, a checkpoint in a bucket is checked by size: a download costs too much for a skipped job.
    ``verify`` checks it instead, for a caller that goes on to load it.
    """
    if not resolution.is_finished(spec, run):
        return False
    catalog = run.catalog
    if not catalog.accepted:  # never saved, or cleared away to free the disk
        return all(problem == GONE for problem in catalog.damaged.values())
    final = catalog.accepted[-1]
    if not final.finite and spec.settings.checkpoint.on_nan == "stop":
        raise Diverged(
            f"Run {spec.label} ended at step {final.step} with weights that are not finite. Fix the cause and set "
            "run.tag for a new run, or set checkpoint.on_nan=warn to load them all the same."
        )
    trained = resolution.last_trained(run)
    if final.reason != "final" and not (trained and trained.owner.settings.get("checkpoint.enabled") is False):
        return False
    checkpoint = spec.storage.child(f"{CHECKPOINTS}/{final.name}")
    try:
        if verify:
            verify(final)
        elif checkpoint.local_path or thorough:
            with verified_copy(checkpoint, final):
                pass
        else:
            check_sizes(checkpoint, final)
    except DamagedCheckpointError:
        return False
    return True


def choose_resume_point(
    spec: RunSpec,
    run: RunFolder,
    attempt: ActiveAttempt,
    copies: ExitStack,
    edits: Edits | None = None,
    group: Group | None = None,
) -> tuple[ResumePoint | None, dict[str, str]]:
    """Return the newest good checkpoint that this launch may resume from, and the problem of each damaged one.

    ``run`` was opened after the claim.
    """
    catalog = run.catalog
    damaged, point, unproven = dict(catalog.damaged), None, list[Manifest]()
    finite_only = spec.settings.checkpoint.on_nan == "stop" and any(each.finite for each in catalog.accepted)
    for manifest in reversed(catalog.accepted):
        if finite_only and not manifest.finite:
            damaged[manifest.name] = "its weights are not finite, and checkpoint.on_nan is stop"
            continue
        if edits and not edits.allow(manifest):
            unproven.append(manifest)
            continue
        try:
            point = open_checkpoint(spec, manifest, copies, group)
            break
        except DamagedCheckpointError as error:
            damaged[manifest.name] = str(error)
    if point is None and edits and unproven:
        edits.start_again_or_refuse(unproven[0])
    elif point is None and (damaged or run.lineage):
        listed = "".join(f"\n  {name}: {problem}" for name, problem in sorted(damaged.items()))
        raise ExpmgrError(
            f"Run {spec.label} has had checkpoints and none is good, so it cannot go on:{listed}\n"
            f"Restore one to {spec.storage.url}/{CHECKPOINTS}, or set run.tag to start again as a new run."
        )
    for name, problem in sorted(damaged.items()):
        log.warning("Skipping checkpoint %s: %s.", name, problem)
    whole = {manifest.name for manifest in catalog.accepted if manifest.milestone and not manifest.finite}
    attempt.accept(run, damaged.keys() - whole)  # a milestone is kept for good, also where it is no place to go on from
    return point, damaged


def open_checkpoint(spec: RunSpec, manifest: Manifest, copies: ExitStack, group: Group | None = None) -> ResumePoint:
    """Fetch and verify a checkpoint. The other ranks of ``group``, which wait for the plan, help to download shards."""
    if group and is_fetched_together(spec, manifest, group):
        return ResumePoint(manifest, fetch_shards(spec, group.broadcast(manifest), group, copies))
    folder = copies.enter_context(verified_copy(spec.storage.child(f"{CHECKPOINTS}/{manifest.name}"), manifest))
    return ResumePoint(manifest, folder / STATE_FILE)
