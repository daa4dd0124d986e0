"""What only rank 0 does: it keeps the journal, decides on saves, and commits them."""

import logging
import math
import shlex
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from expmgr.checkpoints.files import UnsafeStateError, check_loadable, unusual_parts
from expmgr.checkpoints.writer import CheckpointWriter, Write
from expmgr.config.schema import Settings
from expmgr.console import count
from expmgr.engine import save_policy
from expmgr.engine.role import Role
from expmgr.errors import Diverged, ExpmgrError, MismatchError, TakenOverError
from expmgr.lifecycle.acquire import StartPlan
from expmgr.platforms.notices import Notice
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.manifest import STATE_FILE, Manifest, Position
from expmgr.runs.format.records import FORMAT_WITH_PACKS
from expmgr.runs.history import cadence
from expmgr.runs.history.replay import ReplayCheck, is_loss, open_replay_check

log = logging.getLogger(__name__)


class Leader(Role):
    """Rank 0, which owns the attempt's journal and its checkpoint writer."""

    def __init__(self, attempt: ActiveAttempt, plan: StartPlan, settings: Settings) -> None:
        super().__init__(settings)
        self._attempt, self._plan = attempt, plan
        self._writer = CheckpointWriter(attempt, plan.checkpoint, plan.state, plan.last_save_seconds)
        self._began = time.monotonic()
        self._first_position = Position(0)
        self._checked_kinds: set[type] = set()
        self._unloadable: ExpmgrError | None = None
        self._replay = self._open_replay_check()
        self._refusal: MismatchError | None = None
        self._loss_is_finite, self._must_look = True, False
        self._interval_chosen_for: float | None = None
        self._interval = self._announced_interval = 0.0

    @property
    def save_seconds(self) -> float:
        return self._writer.seconds

    @property
    def is_exact(self) -> bool:
        return not self._attempt.inexact_reasons

    @property
    def is_copying(self) -> bool:
        return self._writer.is_copying

    def failure(self) -> ExpmgrError | None:
        if self._attempt.taken_over:
            try:
                self._attempt.check_still_owner()
            except TakenOverError as error:
                return error
        return self._refusal or self._unloadable or self._writer.fatal

    def warn(self, message: str) -> None:
        self._attempt.warn(message)

    def inexact(self, reason: str) -> None:
        self._told.add(reason)
        self._attempt.inexact(reason)

    def inexact_on_rank(self, rank: int, reason: str) -> None:
        if reason not in self._told:  # what all ranks find is said once
            self._told.add(reason)
            self._attempt.inexact(f"on rank {rank}, {reason}")

    def diverged(self, step: int) -> ExpmgrError | None:
        found = f"The weights are not finite at step {step}."
        back = "No finite checkpoint is kept."
        if finite := [manifest for manifest in self._attempt.kept if manifest.finite]:
            path = f"{self._attempt.storage.url}/{CHECKPOINTS}/{finite[-1].name}/{STATE_FILE}"
            back = (
                f"The newest finite checkpoint, of step {finite[-1].step}, is kept. To go back to it in a new run, "
                f"fix the cause and launch with {shlex.quote(f'resume.checkpoint={path}')}"
            )
        if self._settings.checkpoint.on_nan == "stop":
            return Diverged(f"{found} checkpoint.on_nan is stop, so they are not saved. {back}")
        if self._writer.newest is None or self._writer.newest.finite:
            self.warn(f"{found} {back}")
        return None

    def training_begins(self, step: int) -> None:
        self._began, self._first_position = time.monotonic(), Position(step)
        self._attempt.journal.event("training", step=step)
        self._attempt.journal.progress(step, 0.0)

    def record_progress(self, step: int, trained: float) -> None:
        self._attempt.journal.progress(step, trained)

    def record_metrics(self, values: Mapping[str, float], step: int | None) -> None:
        journal = self._attempt.journal
        if journal.step is not None and values:  # what a start hook logs as it runs again on a resume is not new
            x = journal.step if step is None else step
            journal.metrics(values, x)
            if self._settings.checkpoint.on_nan == "stop":
                self._note_losses(values)
            if self._replay:
                self._check_replayed(self._replay, values, x, journal.step)

    def record_notice(self, notice: Notice, kill_time: float | None) -> None:
        self._attempt.note_notice(notice.source, notice.received)
        self._attempt.storage.give_up_at(kill_time)

    def record_audit(self, checked: int, differs: list[str]) -> None:
        self._attempt.journal.event("audit", checked=checked, differs=differs)

    def record_result(self, metrics: Mapping[str, float]) -> None:
        self._attempt.journal.event("result", metrics=metrics)

    def record_in_effect(self, settings: Mapping[str, Any]) -> None:
        self._attempt.journal.event("in_effect", settings=settings)

    def training_ended(self) -> None:
        self.has_ended = self._attempt.trained_to_the_end = True

    def is_save_due(self, previous_step: int, step: int, pause: float | None) -> bool:
        writer = self._writer
        if self._must_look:
            self._must_look = False
            return True
        has_checkpoint, saving = bool(self._attempt.kept), writer.in_flight is not None
        waited = time.monotonic() - max(writer.last_try, self._began)
        interval = self._seconds_between_saves(pause) if has_checkpoint and not saving else None
        context = save_policy.SaveContext(
            previous_step, step, has_checkpoint, saving, writer.failures, waited, interval
        )
        return save_policy.is_due(self._settings.checkpoint, context)

    def is_among_best(self, candidate: Callable[[], Manifest]) -> bool:
        in_flight = self._writer.in_flight  # read first: it moves to `kept` as it is committed
        rivals = filter(None, (*self._attempt.contenders, in_flight))
        return save_policy.is_among_best(self._settings.checkpoint.keep, rivals, candidate())

    def needs(self, position: Position) -> bool:
        self._writer.wait()
        if self._writer.newest:
            return position > self._writer.newest.position
        # A fork saves where it starts, and from then on can do without its source.
        return position >= self._first_position if self._plan.forks else position > self._first_position

    def make_way(self, position: Position, seconds_left: float) -> None:
        self._writer.make_way(position, seconds_left)

    def write(self, draft: Manifest, checkpoint: dict[str, Any], trained: float, late: Collection[str] | None) -> None:
        if self._may_write(draft, checkpoint):
            first = not self._attempt.kept and draft.reason == "periodic"  # a storage that fails should show at once
            if self._settings.checkpoint.incremental and not self._is_for_users(draft):
                draft = replace(draft, format=FORMAT_WITH_PACKS)
            self._writer.write(draft, checkpoint, trained, None if first else late)

    def write_together(
        self, draft: Manifest, rest: dict[str, Any], trained: float, write: Write, *, background: bool = False
    ) -> None:
        self._may_write(draft, rest)  # the other ranks are already writing
        (self._writer.commit_in_background if background else self._writer.commit)(draft, trained, write)

    def wait_until_copied(self) -> None:
        self._writer.wait_until_copied()

    def wait_until_written(self) -> None:
        self._writer.wait()

    def _is_for_users(self, draft: Manifest) -> bool:
        """Such a checkpoint is opened by other programs, and so must be one whole file."""
        return draft.milestone or draft.reason in ("best", "final") or self.is_among_best(lambda: draft)

    def _may_write(self, draft: Manifest, checkpoint: dict[str, Any]) -> bool:
        """Whether it can be saved at all. One that a safe load refuses is written, and never passed off as good."""
        parts, trust = unusual_parts(checkpoint), self._settings.resume.trust_pickle
        kinds = set(map(type, parts))
        try:
            if parts and not (trust and kinds <= self._checked_kinds):
                check_loadable(parts, trust_pickle=trust)
        except UnsafeStateError as error:
            # Training that is well under way goes on: its checkpoints load once the setting is made.
            if draft.reason == "notice" or (not self._attempt.kept and draft.reason != "final"):
                self._unloadable = error
            elif not kinds <= self._checked_kinds:
                self.warn(str(error))
        except ExpmgrError as error:
            self._unloadable = error
            return False
        self._checked_kinds |= kinds
        return True

    def _note_losses(self, values: Mapping[str, float]) -> None:
        """A loss that turns NaN brings a save, which looks at the weights. It is on the host already, unlike them."""
        if losses := [value for name, value in values.items() if is_loss(name, self._settings.checkpoint.keep.monitor)]:
            was_finite, self._loss_is_finite = self._loss_is_finite, all(map(math.isfinite, losses))
            self._must_look |= was_finite and not self._loss_is_finite

    def _open_replay_check(self) -> ReplayCheck | None:
        attempt, plan, monitor = self._attempt, self._plan, self._settings.checkpoint.keep.monitor
        if plan.checkpoint is None:
            return None
        try:
            check = open_replay_check(attempt.storage, attempt.number, plan.checkpoint, plan.earlier, monitor)
        except OSError as error:
            self.warn(f"The steps that are trained again go unchecked, since their journal cannot be read: {error}")
            return None
        if check and not check.remaining:
            log.info("The steps that are trained again go unchecked, since no loss was logged in them.")
            return None
        return check

    def _check_replayed(self, replay: ReplayCheck, values: Mapping[str, float], x: int, step: int) -> None:
        if difference := replay.compare(values, x, step):
            self._replay = None
            try:
                self.mismatch(difference)
            except MismatchError as refusal:  # only rank 0 is here, and the ranks must leave together
                self._refusal = refusal
        elif not replay.remaining:
            self._replay = None
            if replay.matched:
                message = "Checked the steps trained again, up to step %d: the loss matches in %s."
                log.info(message, replay.last, count(replay.matched, "logged value"))

    def _seconds_between_saves(self, pause: float | None) -> float | None:
        if (configured := self._settings.checkpoint.every_seconds) != "auto":
            return None if configured is None else float(configured)
        if self._interval_chosen_for != (cost := self._writer.seconds if pause is None else pause):
            self._interval_chosen_for = cost
            between_losses = cadence.seconds_between_losses(self._plan.earlier, time.monotonic() - self._began)
            self._interval = cadence.young_daly_interval(cost, between_losses)
            if abs(self._interval - self._announced_interval) > self._announced_interval / 2:
                self._announced_interval = self._interval
                message = (
                    "Saving every %.0f s, for saves that pause training for %.2f s and an attempt lost every %.0f min."
                )
                log.info(message, self._interval, cost, between_losses / 60)
        return self._interval
