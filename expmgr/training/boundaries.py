"""What happens at each point of the loop where the ranks can agree: go on, save, or save and leave."""

import logging
import math
import time
from enum import IntEnum

from lightning import Trainer

from expmgr.config.schema import Settings
from expmgr.errors import TakenOverError
from expmgr.platforms.lookout import Lookout
from expmgr.platforms.notices import NoticeReceived
from expmgr.runs.manifest import Position, Stage
from expmgr.training.checkpointer import Checkpointer, Leader, Taken
from expmgr.training.internals import progress
from expmgr.training.joining import agree_on_notice
from expmgr.training.ranks import Ranks
from expmgr.training.rollback import CannotRollBackError
from expmgr.training.state import TrainingState

log = logging.getLogger(__name__)

# Estimates are multiplied by this wherever being late would lose the save.
_CAUTION = 1.5


class _Verdict(IntEnum):
    """The highest of the ranks' own is what all do."""

    GO_ON = 0
    SAVE = 1
    SAVE_BEST = 2
    LEAVE = 3  # at the next boundary
    LEAVE_NOW = 4  # from the last boundary
    FAIL = 5


class Boundaries:
    def __init__(
        self,
        state: TrainingState,
        checkpointer: Checkpointer,
        ranks: Ranks,
        lookout: Lookout,
        settings: Settings,
        leader: Leader | None,
    ) -> None:
        self._state, self._checkpointer, self._ranks = state, checkpointer, ranks
        self._lookout, self._settings, self._leader = lookout, settings, leader
        self._trainer: Trainer = state.trainer
        self._rollback, self._pace = checkpointer.rollback, checkpointer.pace
        self._window_left = 0  # batches until the next optimizer step
        self._polls_in_windows = True
        self._validation_polls = 0.0
        self._stuck_at: Position | None = None
        self._first, self._first_step = True, self._trainer.global_step
        self._told_notice = self._told_slow = self._told_no_monitor = False

    def before_batch(self, window_starts: bool) -> None:
        checkpointer, step = self._checkpointer, self._trainer.global_step
        self._note_progress()
        if not self._trainer.lightning_module.automatic_optimization:
            window_starts = self._first or step > checkpointer.previous_step
        self._first = False
        self._window_left = self._trainer.accumulate_grad_batches if window_starts else max(1, self._window_left - 1)
        if not window_starts:
            if self._polls_in_windows:
                self._between_boundaries(self._window_left * self._pace.batch_seconds)
            return
        position = Position(step)
        verdict = self._agree(self._save_due(position))
        if verdict >= _Verdict.LEAVE:
            self._leave(position)
        if verdict:
            checkpointer.save_and_go_on(position, "best" if verdict is _Verdict.SAVE_BEST else "periodic")
            self._warn_if_slow()
        checkpointer.previous_step = step
        if not checkpointer.steps_predictably:
            self._rollback.forget("with manual optimization or LBFGS the weights can move at any time")
        elif self._settings.checkpoint.enabled and (self._settings.checkpoint.on_crash or self._window_left > 1):
            self._rollback.mark(position)

    def batch_begins(self) -> None:
        self._rollback.batch_began = True

    def before_update(self) -> None:
        self._rollback.forget("the optimizer had begun to change the weights")
        self._wait_for_snapshot()

    def before_validation(self, window_ended: bool) -> None:
        self._wait_for_snapshot()
        self._note_progress()
        counts = progress.validation_batch_counts(self._trainer)
        # Ranks can agree only as often as all of them have a batch, which a loader without a length does not tell.
        own = sum(counts) if self._ranks.size == 1 or math.isfinite(sum(counts)) else 0
        self._validation_polls = own if self._ranks.size == 1 else -self._ranks.highest([-int(own)])[0]
        if self._is_boundary(window_ended):
            position = Position(self._trainer.global_step, Stage.PREVAL)
            if self._agree() >= _Verdict.LEAVE:
                self._leave(position)
            if self._settings.checkpoint.enabled:
                self._rollback.mark(position)

    def before_validation_batch(self) -> None:
        if self._validation_polls > 0:
            self._validation_polls -= 1
            self._pace.batch_starts()
            self._between_boundaries(math.inf)

    def after_validation(self, window_ended: bool) -> None:
        self._validation_polls = 0
        self._state.validation_metrics |= progress.validation_metric_names(self._trainer)
        self._checkpointer.scored_step = self._trainer.global_step
        self._warn_if_no_monitor()
        if self._is_boundary(window_ended):
            self._rollback.forget("the hooks that follow a validation had begun")
        elif self._settings.checkpoint.keep.monitor:
            # By the next boundary these weights will have moved on, so the window's start is saved with their score.
            position = Position(self._trainer.global_step, Stage.SCORED)
            if self._ranks.share(self._is_among_best(position)) and (taken := self._checkpointer.take_from_mark()):
                self._checkpointer.save_and_go_on(position, "best", taken)

    def epoch_ends(self) -> None:
        self._wait_for_snapshot()
        self._rollback.forget("the hooks that end an epoch had begun")

    def epoch_ended(self) -> None:
        monitor = self._settings.checkpoint.keep.monitor
        if monitor not in self._state.validation_metrics and monitor in progress.latest_metrics(self._trainer):
            self._checkpointer.scored_step = self._trainer.global_step

    def training_ended(self) -> None:
        self._note_progress()
        self._warn_if_no_monitor()
        if self._leader:
            self._leader.attempt.journal.event("result", metrics=progress.latest_metrics(self._trainer))
        self._checkpointer.save_for_certain(Position(self._trainer.global_step, Stage.FINAL), "final")

    def crashed(self) -> None:
        """Save the last boundary if that is safe, or say why not. Whatever happens, the user's exception goes on."""
        if not (self._leader and self._settings.checkpoint.enabled and self._settings.checkpoint.on_crash):
            return
        self._note_progress()
        try:
            if self._ranks.size > 1:
                raise CannotRollBackError("the other ranks cannot be brought to the same point")
            self._checkpointer.save_after_crash()
        except Exception as problem:
            self._leader.attempt.warn(f"Nothing is saved on this crash, because {problem}.")

    def _is_boundary(self, window_ended: bool) -> bool:
        if self._trainer.lightning_module.automatic_optimization:
            return window_ended
        return self._first or self._trainer.global_step > self._checkpointer.previous_step

    def _between_boundaries(self, seconds_to_next: float) -> None:
        """Wait for the next boundary if it comes in time, and else go back to the last."""
        late = seconds_to_next + self._save_seconds() >= self._seconds_left() / _CAUTION
        position = self._rollback.position
        if self._agree(urgent=late) is _Verdict.LEAVE_NOW:
            if not self._settings.checkpoint.enabled:
                self._leave(Position(self._trainer.global_step))
            if position and position != self._stuck_at:
                if taken := self._checkpointer.take_from_mark():
                    self._leave(position, taken)
                self._stuck_at = position

    def _agree(self, due: _Verdict = _Verdict.GO_ON, *, urgent: bool = False) -> _Verdict:
        lookout, leader, own = self._lookout, self._leader, due
        if leader:
            lookout.check_deadline(
                _CAUTION * ((self._window_left + 1) * self._pace.batch_seconds + self._save_seconds())
            )
        if lookout.inbox.notice:
            own = _Verdict.LEAVE_NOW if urgent else _Verdict.LEAVE
        if leader and (leader.saver.fatal or leader.attempt.taken_over):
            own = _Verdict.FAIL
            try:
                leader.attempt.check_still_owner()
            except TakenOverError as error:
                leader.saver.fatal = error
        agreed, polls = self._ranks.highest([own, self._window_may_be_too_long()])
        verdict, self._polls_in_windows = _Verdict(agreed), bool(polls)
        if verdict is _Verdict.FAIL:
            self._checkpointer.raise_if_fatal()
        if verdict >= _Verdict.LEAVE and not self._told_notice:
            self._told_notice = True
            notice = agree_on_notice(self._ranks, lookout)
            if leader:
                leader.attempt.note_notice(notice.source, notice.received)
                leader.attempt.storage.give_up_at(lookout.kill_time(notice))
        return verdict

    def _window_may_be_too_long(self) -> bool:
        """If not, ranks need not wait for each other inside it, which accumulation is meant to spare them."""
        if self._ranks.size == 1 or self._trainer.global_step == self._first_step or self._lookout.inbox.notice:
            return True
        window = self._trainer.accumulate_grad_batches * self._pace.batch_seconds
        return window + self._save_seconds() >= self._lookout.grace_seconds / (2 * _CAUTION)

    def _leave(self, position: Position, taken: Taken | None = None) -> None:
        if self._leader:
            self._leader.saver.make_way(position, self._seconds_left())
        self._checkpointer.save_for_certain(position, "notice", taken)
        raise NoticeReceived

    def _save_due(self, position: Position) -> _Verdict:
        inbox = self._lookout.inbox
        requested, inbox.save_requested = inbox.save_requested, False
        if not self._settings.checkpoint.enabled:
            return _Verdict.GO_ON
        if self._checkpointer.scored_step == position.step and self._is_among_best(position):
            return _Verdict.SAVE_BEST
        due = self._leader and self._leader.schedule.is_due(self._checkpointer.previous_step, position.step)
        return _Verdict.SAVE if due or requested else _Verdict.GO_ON

    def _is_among_best(self, position: Position) -> bool:
        return bool(self._leader and self._leader.schedule.is_among_best(self._checkpointer.draft(position, "best")))

    def _note_progress(self) -> None:
        self._pace.batch_starts()
        self.count_step()

    def count_step(self) -> None:
        if self._leader:
            self._leader.attempt.journal.progress(self._trainer.global_step, self._pace.trained)

    def _wait_for_snapshot(self) -> None:
        if self._leader:
            with self._pace.paused():
                self._leader.saver.wait_until_copied()

    def _save_seconds(self) -> float:
        return self._leader.saver.seconds if self._leader else 0.0

    def _seconds_left(self) -> float:
        notice = self._lookout.inbox.notice
        kill_time = notice and self._lookout.kill_time(notice)
        return kill_time - time.time() if kill_time else math.inf

    def _warn_if_slow(self) -> None:
        batch, save, grace = self._pace.batch_seconds, self._save_seconds(), self._lookout.grace_seconds
        if self._leader and self._settings.preemption.enabled and not self._told_slow and batch + save > grace:
            self._told_slow = True
            self._leader.attempt.warn(
                f"A batch ({batch:.1f} s) and a save ({save:.1f} s) do not fit the grace period of {grace:g} s, so a "
                "notice would lose the steps since the last periodic save. Ask for an earlier signal and set "
                "preemption.grace_seconds to match, or use faster storage."
            )

    def _warn_if_no_monitor(self) -> None:
        monitor = self._settings.checkpoint.keep.monitor
        if self._leader and monitor and not self._told_no_monitor:
            self._told_no_monitor = True
            if monitor not in (logged := progress.latest_metrics(self._trainer)):
                names = ", ".join(sorted(logged)) or "none"
                log.warning("checkpoint.keep.monitor: %r has not been logged so far. These have: %s.", monitor, names)
