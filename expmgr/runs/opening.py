"""Rank 0's start-up: decide between new, resuming and finished, become the owner, and say so in one line."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

from expmgr.console import count
from expmgr.errors import ExpmgrError
from expmgr.runs import history, resolution, start
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.forks import open_origin
from expmgr.runs.history import Attempt
from expmgr.runs.manifest import Manifest
from expmgr.runs.records import Origin, Owner
from expmgr.runs.run import Run, find_run
from expmgr.runs.spec import RunSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What rank 0 decided, for all ranks."""

    run_uid: str
    attempt: int | None  # None: the run has finished, and only its final weights are loaded
    checkpoint: Manifest | None = None
    forks: bool = False


@dataclass(frozen=True)
class Surroundings:
    """What the opening needs of the platform and the process."""

    patience: float  # for a live owner to leave
    upload_seconds: float
    requeued_job: str | None
    check_notice: Callable[[], None]
    uninterrupted: Callable[[], AbstractContextManager[None]]
    on_stop_request: Callable[[], None]
    on_claim: Callable[[], None]


class Opening:
    def __init__(self, spec: RunSpec, describe_owner: Callable[[], Owner], surroundings: Surroundings) -> None:
        self._spec, self._describe_owner, self._surroundings = spec, describe_owner, surroundings
        # Set as soon as the run is claimed, so that whatever goes wrong afterwards is recorded.
        self.attempt: ActiveAttempt | None = None
        self.earlier: list[Attempt] = []
        self.last_save_seconds = 0.0

    def open(self, copies: ExitStack) -> tuple[Plan, Path | None]:
        """The plan, and a local copy of the state that it starts from, which lasts as long as ``copies``."""
        spec, surroundings, owner = self._spec, self._surroundings, self._describe_owner()
        run = find_run(spec.storage)
        if run is None and surroundings.requeued_job:
            resolution.refuse_stray_requeue(spec, surroundings.requeued_job)
        hint = resolution.neighbour_hint(spec) if run is None else None
        origin, origin_state = self._open_origin(run, copies)
        with surroundings.uninterrupted():
            record = run._record if run else start.ensure_run(spec, origin)
            number = start.claim(
                spec,
                owner,
                patience=surroundings.patience,
                check_notice=surroundings.check_notice,
                is_done=lambda run: start.is_complete(spec, run, thorough=True),
            )
            if number is not None:
                self.attempt = ActiveAttempt(spec, record.uid, number, surroundings.upload_seconds)
                self.attempt.open(surroundings.on_stop_request)
                surroundings.on_claim()
        run = find_run(spec.storage)
        assert run
        if self.attempt is None:
            return self._open_finished(run, owner, copies)
        self.earlier = [attempt for attempt in run.attempts if attempt.number != number]
        saves = [line for files in run._files for line in history.events(files, "checkpoint")]
        self.last_save_seconds = saves[-1]["seconds"] if saves else 0.0
        point, skipped = start.choose_resume_point(spec, run, self.attempt, copies)
        step = point.manifest.step if point else (origin.step if origin and origin.load == "all" else 0)
        self.attempt.journal.event("started", step=step, resumed_from=point and point.manifest.name, skipped=skipped)
        if point:
            self._announce_resume(run, owner, point.manifest)
            return Plan(record.uid, number, point.manifest), point.state
        self._announce_start(origin, hint)
        return Plan(record.uid, number, forks=origin is not None), origin_state

    def _open_origin(self, run: Run | None, copies: ExitStack) -> tuple[Origin | None, Path | None]:
        resume = self._spec.settings.resume
        if resume.checkpoint is None or (run and (run.lineage or resolution.is_finished(self._spec, run))):
            return None, None
        origin, state = open_origin(resume.checkpoint, resume.load, copies)
        if run and run.origin and run.origin.digest != origin.digest:
            raise ExpmgrError(
                f"{origin.path} has changed since run {self._spec.label} was started from it. "
                "Put the earlier file back, or set run.tag to start a new run from this one."
            )
        return origin, state

    def _open_finished(self, run: Run, owner: Owner, copies: ExitStack) -> tuple[Plan, Path]:
        announce_finished(run, owner.code)
        kept = run._catalog.accepted
        if not kept or kept[-1].reason != "final":
            raise ExpmgrError(
                f"Run {self._spec.label} has finished, but has no final checkpoint to load its weights from. "
                "Set run.tag to train it again."
            )
        point = start.open_checkpoint(self._spec, kept[-1], copies)
        return Plan(run._record.uid, None, point.manifest), point.state

    def _announce_start(self, origin: Origin | None, hint: str | None) -> None:
        spec = self._spec
        source = f", from {'the weights of ' * (origin.load == 'weights')}{origin.path}" if origin else ""
        if self.earlier:
            why = "it has no checkpoint yet" if spec.settings.checkpoint.enabled else "checkpoint.enabled is false"
            log.info("Starting run %s from the beginning%s: %s.", spec.label, source, why)
        else:
            log.info("New run %s in %s%s.", spec.label, spec.root.url, source)
        if hint:
            log.warning("%s", hint)

    def _announce_resume(self, run: Run, owner: Owner, checkpoint: Manifest) -> None:
        assert self.attempt
        reached = next((a.last_step for a in reversed(self.earlier) if a.training_started is not None), None) or 0
        lost = f", {count(reached - checkpoint.step, 'step')} lost" if reached > checkpoint.step else ""
        label, number = self._spec.label, self.attempt.number
        log.info(
            "Resuming run %s at step %d from %s (attempt %d%s).", label, checkpoint.step, checkpoint.name, number, lost
        )
        if changes := resolution.changes_from(self._spec, run):
            log.info(
                "Extending it: %s. It may differ from a run launched at this length.", "; ".join(map(str, changes))
            )
        if trained := resolution.last_trained(run):
            if changed := history.changed_code(trained.owner.code, owner.code):
                log.warning("The code has changed since attempt %d: %s.", trained.number, ", ".join(changed))
            if (torch := trained.owner.versions.get("torch")) not in (None, owner.versions.get("torch")):
                self.attempt.inexact(f"torch has changed from {torch} to {owner.versions.get('torch')}")
            if trained.owner.hardware not in ("", owner.hardware):
                self.attempt.inexact(f"the hardware has changed from {trained.owner.hardware} to {owner.hardware}")
        if checkpoint.world_size != owner.world_size:
            self.attempt.inexact(f"the world size has changed from {checkpoint.world_size} to {owner.world_size}")


def announce_finished(run: Run, code: dict[str, str]) -> None:
    log.info("Run %s/%s has already finished, at step %d. Set run.tag to run it again.", run.name, run.id, run.step)
    trained = resolution.last_trained(run)
    if changed := history.changed_code(trained.owner.code if trained else {}, code):
        log.warning("The code has changed since it finished: %s.", ", ".join(changed))
