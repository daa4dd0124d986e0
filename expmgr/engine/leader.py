"""Does rank 0's share of the work: it keeps the journal, decides on saves, and commits them."""

import logging
import math
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from expmgr.checkpoints.files import UnsafeStateError, check_loadable, unusual_parts
from expmgr.checkpoints.snapshot import AtRest
from expmgr.checkpoints.writer import CheckpointWriter, Write
from expmgr.config.schema import Settings
from expmgr.engine import save_policy
from expmgr.engine.role import Role
from expmgr.errors import Diverged, ExpmgrError, TakenOverError
from expmgr.lifecycle.acquire import StartPlan
from expmgr.platforms.notices import Notice
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.manifest import STATE_FILE, Manifest, Position
from expmgr.runs.format.proofs import Proof
from expmgr.runs.history import cadence

log = logging.getLogger(__name__)


class Leader(Role):
    """Acts for rank 0, which owns the attempt's journal and its checkpoint writer."""

    def __init__(self, attempt: ActiveAttempt, plan: StartPlan, settings: Settings, objects: Sequence[object]) -> None:
        super().__init__()
        self._objects = objects  # as they are before training, like those of a resume
        self._attempt, self._plan, self._settings = attempt, plan, settings
        self._writer = CheckpointWriter(attempt, plan.checkpoint, plan.state, plan.last_save_seconds)
        self.snapshot, self._began = self._writer.snapshot, time.monotonic()
        self._first_position = Position(0)
        self._checked_kinds: set[type] = set()
        self._unloadable: ExpmgrError | None = None
        self._held: list[Callable[[], None]] | None = None
        self._not_finite: set[str] = set()  # the metrics whose last value was not
        self._must_look = False
        self._interval_chosen_for: float | None = None
        self._interval = self._announced_interval = 0.0

    @property
    def save_seconds(self) -> float:
        return self._writer.seconds

    @property
    def is_exact(self) -> bool:
        return not self._attempt.inexact_reasons

    def failure(self) -> ExpmgrError | None:
        if self._attempt.taken_over:
            try:
                self._attempt.check_still_owner()
            except TakenOverError as error:
                return error
        return self._unloadable or self._writer.fatal

    def warn(self, message: str) -> None:
        self._attempt.warn(message)

    def diverged(self, step: int) -> ExpmgrError | None:
        self._writer.wait()  # the save that is under way may be the newest finite one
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
        if self._held is None:
            self._attempt.journal.progress(step, trained)
        else:
            self._held.append(partial(self.record_progress, step, trained))

    def record_metrics(self, values: Mapping[str, float], step: int | None) -> None:
        journal = self._attempt.journal
        if self._held is not None:
            self._held.append(partial(self.record_metrics, values, step))
        elif journal.step is not None and values:  # what a start hook logs as it runs again on a resume is not new
            journal.metrics(values, journal.step if step is None else step)
            # A value that turns NaN brings a look at the weights. It is on the host already, unlike them.
            for name, value in values.items():
                if math.isfinite(value):
                    self._not_finite.discard(name)
                elif name not in self._not_finite:
                    self._not_finite.add(name)
                    self._must_look = self._settings.checkpoint.on_nan == "stop"

    def record_notice(self, notice: Notice, kill_time: float | None) -> None:
        self._attempt.note_notice(notice.source, notice.received)
        self._attempt.storage.give_up_at(kill_time)

    def record(self, event: str, **details: Any) -> None:
        self._attempt.journal.event(event, **details)

    def store(self, name: str, content: dict[str, Any]) -> None:
        self._writer.afterwards(partial(self._attempt.store, name, content))

    def store_proof(self, step: int, proof: Proof) -> None:
        self._writer.afterwards(partial(self._attempt.store_proof, step, proof))

    def hold_records(self) -> None:
        self._held = []

    def release_records(self) -> None:
        held, self._held = self._held, None
        for write in held or ():
            write()

    def must_look_at_weights(self) -> bool:
        must_look, self._must_look = self._must_look, False
        return must_look

    def training_ended(self) -> None:
        self.has_ended = self._attempt.trained_to_the_end = True

    def is_save_due(self, previous_step: int, step: int, pause: float | None) -> bool:
        writer = self._writer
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

    def write(self, draft: Manifest, checkpoint: dict[str, Any], trained: float, at_rest: AtRest | None) -> None:
        if self._may_write(draft, checkpoint):
            first = not self._attempt.kept and draft.reason == "periodic"  # a storage that fails should show at once
            if self._settings.checkpoint.incremental and not self._is_for_users(draft):
                draft = replace(draft, layout="incremental")
            self._writer.write(draft, checkpoint, trained, None if first else at_rest)

    def write_together(
        self, draft: Manifest, rest: dict[str, Any], trained: float, write: Write, *, background: bool = False
    ) -> None:
        self._may_write(draft, rest)  # the other ranks are already writing
        (self._writer.commit_in_background if background else self._writer.commit)(draft, trained, write)

    def wait_until_written(self) -> None:
        self._writer.wait()

    def _is_for_users(self, draft: Manifest) -> bool:
        """Tell whether this is a milestone, best or final checkpoint.

        Other programs open those, so each is one file.
        """
        return draft.milestone or draft.reason in ("best", "final") or self.is_among_best(lambda: draft)

    def _may_write(self, draft: Manifest, checkpoint: dict[str, Any]) -> bool:
        """Tell whether the checkpoint can be written at all.

        One that only ``resume.trust_pickle`` could load is still written, but with a warning or an error.
        """
        parts, trust = unusual_parts(checkpoint), self._settings.resume.trust_pickle
        kinds = set(map(type, parts))
        try:
            if parts and not (trust and kinds <= self._checked_kinds):
                check_loadable(parts, trust_pickle=trust, objects=self._objects)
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
                    "Saving every %.0f s, given that a save pauses training for %.2f s, "
                    "and assuming an attempt lost every %.0f min."
                )
                log.info(message, self._interval, cost, between_losses / 60)
        return self._interval
