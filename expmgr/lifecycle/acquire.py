"""Starts an attempt on rank 0: it finds whether the run is new, resuming or finished, claims it, and logs which."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from expmgr.console import count
from expmgr.errors import ConfigError, ExpmgrError
from expmgr.lifecycle import claim, finalize
from expmgr.lifecycle.edits import Edits
from expmgr.lifecycle.group import Group
from expmgr.pins import startup
from expmgr.platforms.base import Platform
from expmgr.platforms.monitor import PreemptionMonitor
from expmgr.platforms.notices import Notice
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.folder import RunFolder, find_folder
from expmgr.runs.format.manifest import Manifest
from expmgr.runs.format.proofs import Proof, first_step_of, proof_of
from expmgr.runs.format.records import Origin, Owner
from expmgr.runs.format.run_record import amend_run_record
from expmgr.runs.history.history import Attempt
from expmgr.runs.identity import resolution
from expmgr.runs.identity.code_diff import record_uncommitted_changes
from expmgr.runs.identity.forks import open_origin
from expmgr.runs.identity.provenance import rounding_changes
from expmgr.runs.identity.spec import RunSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartPlan:
    """Says where this attempt starts, as rank 0 has decided for all ranks."""

    run_uid: str
    attempt: int | None  # None: the run has finished, and only its final state is loaded
    checkpoint: Manifest | None = None  # the run's own
    state: Path | None = None  # this rank's verified copy of the state to load
    earlier: Sequence[Attempt] = ()
    last_save_seconds: float = 0.0
    source: str | None = None  # of a fork: where that state lies, which `RUN@latest` alone would not settle
    departures: Sequence[str] = ()  # why the steps may be rounded in another way than before
    edits: Sequence[str] = ()  # to the code and the command, since the checkpoint was saved
    proof: Proof | None = None  # what this attempt's first step gave before

    @property
    def forks(self) -> bool:
        """Whether the state to load comes from another run."""
        return self.source is not None


def acquire(
    spec: RunSpec,
    seen: RunFolder | None,
    owner: Owner,
    platform: Platform,
    monitor: PreemptionMonitor,
    on_claim: Callable[[ActiveAttempt], None],
    copies: ExitStack,
    group: Group,
) -> StartPlan:
    """Claim the run, and return the plan that says where this attempt starts.

    ``on_claim`` gets the attempt at once, so that whatever goes wrong afterwards can be recorded.

    The plan's local copy of the state lasts as long as ``copies``. ``seen`` is the run as it was last read.
    """
    run = find_folder(spec.storage, seen)
    if run is None and platform.restarted and platform.job_id:
        resolution.refuse_stray_requeue(spec, platform.job_id)
    if run:
        finalize.refuse_forced_restart(run, platform, spec.settings)
    hint = resolution.neighbour_hint(spec) if run is None and not spec.settings.resume.checkpoint else None
    origin, origin_state = _open_origin(spec, run, copies)
    attempt, opened = None, list[claim.ResumePoint]()

    def open_final(final: Manifest) -> None:
        opened.append(claim.open_checkpoint(spec, final, copies, group))

    with monitor.reacting(None):  # a claim is never left half made
        record = run.record if run else claim.ensure_run(spec, origin)
        patience = monitor.grace_seconds
        if number := claim.claim(
            spec, owner, seen=run, patience=patience, check_notice=monitor.check, verify=open_final
        ):
            attempt = ActiveAttempt(spec, record.uid, number, platform.upload_seconds if spec.storage.local_path else 0)
            on_claim(attempt)
            attempt.open(lambda: monitor.inbox.post(Notice("expmgr stop", deliberate=True)))
            if owner.git_commit and not startup.changed:
                record_uncommitted_changes(spec.storage, number, owner.code, save_diff=spec.settings.run.save_diff)
    run = find_folder(spec.storage, run)
    assert run
    if attempt is None:
        return _plan_of_finished(spec, run, opened[-1] if opened else None)
    earlier = [other for other in run.attempts if other.number != number]
    save_seconds = run.saves[-1]["seconds"] if run.saves else 0.0
    edits = Edits(spec, run, owner.world_size)
    point, skipped = claim.choose_resume_point(spec, run, attempt, copies, edits, group)
    step = point.manifest.step if point else (origin.step if origin and origin.load != "weights" else 0)
    attempt.journal.event("started", step=step, resumed_from=point and point.manifest.name, skipped=skipped)
    with suppress(OSError):  # it is only a help to readers
        run.summarize()
    if warning := spec.root.billing_warning(spec.label):
        log.warning("%s", warning)
    plan = StartPlan(record.uid, number, earlier=earlier, last_save_seconds=save_seconds)
    if point:
        _announce_resume(spec, run, attempt, point.manifest)
        plan = replace(plan, checkpoint=point.manifest, state=point.state, proof=proof_of(spec.storage, point.manifest))
    if saved := (point.manifest if point else edits.starts_again_after):
        edits.record(saved, attempt, owner)
        plan = replace(plan, departures=list(_departures(run, owner, saved)), edits=edits.since(saved))
        return plan if point else replace(plan, proof=first_step_of(spec.storage, saved.attempt))
    if origin and origin != run.origin:  # nothing was trained from the one before
        amend_run_record(spec.storage, origin=asdict(origin))
    _announce_start(spec, origin, again=bool(earlier))
    if hint:
        log.warning("%s", hint)
    return replace(plan, state=origin_state, source=origin.path if origin else None)


def announce_finished(run: RunFolder) -> None:
    log.info("Run %s/%s has already finished, at step %d. Set run.tag to run it again.", run.name, run.id, run.step)


def _open_origin(spec: RunSpec, run: RunFolder | None, copies: ExitStack) -> tuple[Origin | None, Path | None]:
    resume = spec.settings.resume
    if resume.checkpoint is None or (run and (run.lineage or resolution.is_finished(spec, run))):
        return None, None
    first = run.origin if run else None
    if run and first and first.checkpoint:  # @latest may mean another by now
        with suppress(ConfigError):
            origin, state = open_origin(first.path, resume.load, spec, copies)
            if origin.digest == first.digest:
                return origin, state
    origin, state = open_origin(resume.checkpoint, resume.load, spec, copies)
    if run and first and first.digest != origin.digest and any(a.last_step != a.first_step for a in run.attempts):
        raise ExpmgrError(
            f"{first.path} has changed since run {spec.label} was started from it. "
            "Put the earlier file back, or set run.tag to start a new run from this one."
        )
    return origin, state


def _plan_of_finished(spec: RunSpec, run: RunFolder, final: claim.ResumePoint | None) -> StartPlan:
    announce_finished(run)
    if final is None or final.manifest.reason != "final":
        raise ExpmgrError(
            f"Run {spec.label} has finished, but has no final checkpoint to load its weights from. "
            "Set run.tag to train it again."
        )
    return StartPlan(run.record.uid, None, final.manifest, state=final.state)


def _announce_start(spec: RunSpec, origin: Origin | None, *, again: bool) -> None:
    source = ""
    if origin:
        source = f", from the weights of {origin.path}" if origin.load == "weights" else f", from {origin.path}"
    if again:
        why = "it has no checkpoint yet" if spec.settings.checkpoint.enabled else "checkpoint.enabled is false"
        log.info("Starting run %s from the beginning%s: %s.", spec.label, source, why)
    else:
        log.info("New run %s in %s%s.", spec.label, spec.root.url, source)


def _announce_resume(spec: RunSpec, run: RunFolder, attempt: ActiveAttempt, checkpoint: Manifest) -> None:
    reached = next((a.last_step for a in reversed(run.attempts) if a.training_started is not None), None) or 0
    lost = f", {count(reached - checkpoint.step, 'step')} lost" if reached > checkpoint.step else ""
    where = f"at step {checkpoint.step} from {checkpoint.name}"
    log.info("Resuming run %s %s (attempt %d%s).", spec.label, where, attempt.number, lost)
    if (changes := resolution.changes_from(spec, run)) and resolution.is_longer(spec, changes):
        log.info("Extending it: %s. It may differ from a run launched at this length.", "; ".join(map(str, changes)))


def _departures(run: RunFolder, owner: Owner, checkpoint: Manifest) -> Iterator[str]:
    for files in run.files:
        if files.number == checkpoint.attempt:
            yield from rounding_changes(files.owner, owner)
    if checkpoint.world_size != owner.world_size:
        yield f"the world size has changed from {checkpoint.world_size} to {owner.world_size}"
