"""Decides whether to go on, to save, or to save and leave, at each point of a loop where the ranks can agree."""

import logging
import math
from enum import IntEnum
from functools import partial
from typing import NoReturn

from expmgr.engine import save_policy
from expmgr.engine.activity import Phase
from expmgr.engine.ballot import Ballot, Vote, stride_for
from expmgr.engine.checkpointer import Checkpointer, SaveRequest
from expmgr.engine.checks import Checks
from expmgr.engine.events import Boundary
from expmgr.engine.health import spare_seconds
from expmgr.engine.mark_budget import FIRST_BOUNDARIES, MarkBudget
from expmgr.engine.role import Role
from expmgr.lifecycle.agreement import agree_on_notice
from expmgr.lifecycle.drill_orders import END_NOTICE
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.scope import AttemptScope
from expmgr.platforms.notices import NoticeReceived
from expmgr.runs.format.manifest import Position, Stage
from expmgr.runs.history import cadence
from expmgr.runs.history.cadence import CAUTION
from expmgr.state.capture import CapturedState

log = logging.getLogger(__name__)

# By then the optimizer has its state, and CUDA graphs have usually been captured, which pinning memory would break.
_PIN_AT_BOUNDARY = 16
# A lone process with short steps looks this often at what goes by the clock. Several ranks have their `Ballot`.
_SECONDS_BETWEEN_DECISIONS = 0.05


class Verdict(IntEnum):
    """Names what a rank wants to do next. All ranks follow the highest."""

    GO_ON = 0
    CHECK = 1  # that the weights are finite, which a save does too
    SAVE = 2
    SAVE_BEST = 3
    LEAVE = 4  # at the next boundary
    LEAVE_NOW = 5  # the next boundary would come too late
    FAIL = 6


class StepCoordinator:
    """Decides when to save or leave. A front end reports where training is, with the same calls on every rank."""

    def __init__(
        self, scope: AttemptScope, checkpointer: Checkpointer, checks: Checks, group: Group, role: Role
    ) -> None:
        self._scope, self._checkpointer, self._checks, self._group = scope, checkpointer, checks, group
        self._state, self._training, self._timer = checkpointer.state, checkpointer.state.training, checkpointer.timer
        self._role, self._monitor, self._settings = role, scope.monitor, scope.spec.settings
        self.is_leaving = False  # the notice's checkpoint is committed, and one more step is taken for its proof
        self._first_step = self._previous_step = 0  # where this attempt began, and at the last boundary
        self._boundaries, self._decided_at = 0, -math.inf
        self._ballot, self._agreed, self._marks = Ballot(group), Vote(), MarkBudget()
        self._due = Verdict.GO_ON  # a save that this rank wants, until the others have heard
        self._may_have_scored = self._is_save_requested = False
        self._pinned_step: int | None = None
        self._milestone_step: int | None = None
        self._scored_step: int | None = None  # the step whose weights the monitored metric was last measured on
        self._window = self._window_left = 0  # batches in an optimizer step, and until the next one
        self._validation_polls = 0.0
        self._stuck_at: Position | None = None
        self._noticed_step: int | None = None  # the step that has been saved on a notice
        self._validation_began, self._validation_seconds = 0.0, math.nan
        self._stays_until: float | None = None  # a notice's checkpoint is committed, and its proof is waited for
        self._told_notice = self._told_slow = self._told_no_monitor = self._told_marks = self._told_unsaved = False

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer has stepped since the last boundary. An attempt starts as if one had."""
        return not self._boundaries or self._training.step > self._previous_step

    def training_begins(self, step: int) -> None:
        self._first_step = self._previous_step = step
        self._timer.restart()
        self._timer.activity.beat(Phase.SLOW)
        self._role.training_begins(self._first_step)

    def at_boundary(self, event: Boundary) -> None:
        """Save or leave if that is due. Call it before the first batch of an optimizer step."""
        if self.is_leaving:  # an epoch has ended in between
            return self._leave_if_late()
        position, config, window = Position(self._training.step), self._settings.checkpoint, event.window
        if self._scored_step == position.step and not self.has_stepped:  # an earlier boundary had no score yet
            position = Position(position.step, Stage.SCORED)
        self._timer.batch_starts(trains=True)
        self._boundaries, self._window, self._window_left = self._boundaries + 1, window, window
        self._marks.at_boundary(window * self._timer.usual_seconds)
        # These saves belong to this very step, and every rank can see them coming.
        on_time = self._is_save_requested or save_policy.is_scheduled(config, self._previous_step, position.step)
        on_time |= bool(config.keep.monitor) and (event.may_have_scored or self._may_have_scored)
        self._may_have_scored, verdict = False, Verdict.GO_ON
        if on_time or self._must_decide():
            self._role.record_progress(position.step, self._timer.batch_began)
            self._warn_if_slow()
            self._due, self._decided_at = max(self._due, self._save_due(position)), self._timer.batch_began
            verdict = self._agree(self._due, at_once=on_time)
        # A snapshot that only a crash would use is taken as often as `MarkBudget` allows.
        is_needed = window > 1 and (self._agreed.long_window or config.keep.monitor)
        marks = is_needed or self._boundaries % self._agreed.mark_stride == 0
        if event.refresh and (verdict or marks):
            event.refresh()
        if verdict >= Verdict.LEAVE:
            return self._leave_after_a_step(position)
        if verdict:
            self._due = Verdict.GO_ON
        if verdict is Verdict.CHECK:
            self._checkpointer.check_finite(position.step, self._state.is_finite())
        elif verdict:
            self._checkpointer.save_and_go_on(self._request(position, "best" if verdict > Verdict.SAVE else "periodic"))
        self._previous_step = position.step
        if self._boundaries == _PIN_AT_BOUNDARY:
            self._checkpointer.prepare_buffers()
        if not marks:
            self._go_without_a_mark()
        elif config.enabled and (config.on_crash or window > 1):
            self._marks.spend(partial(self._checkpointer.mark, position))
        return None

    def inside_window(self) -> None:
        """Check for a notice before each batch of an optimizer step except the first."""
        self._note_progress(trains=True)
        self._window_left = max(1, self._window_left - 1)
        if not self.is_leaving and (self._agreed.long_window or self._group.size == 1):
            self._between_boundaries(self._window_left * self._timer.batch_seconds)

    def before_update(self, why: str = "the optimizer had begun to change the weights") -> None:
        """Drop the boundary's snapshot and wait for a save's copy to finish, since the state is about to change."""
        self._state.unmark(why)
        self._wait_for_snapshot()

    def count_step(self) -> None:
        self._role.record_progress(self._training.step, self._timer.trained)

    def before_validation(self, batches: float, *, at_boundary: bool) -> None:
        """If the validation starts at a boundary, save there on a notice, and take a snapshot of that boundary.

        ``batches`` is how often ``before_validation_batch`` will follow on this rank, or infinity if not known.
        """
        self._wait_for_snapshot()
        self._note_progress()
        self._validation_began = self._timer.trained
        if self._group.size > 1:  # ranks can agree only as often as all of them are sure to have a batch
            batches = -self._group.all_reduce_max([-int(batches) if math.isfinite(batches) else 0])[0]
        self._validation_polls = batches
        if self.is_leaving:
            self._leave_if_late(self._rest_of_validation())
        elif at_boundary:
            position = Position(self._training.step, Stage.PREVAL)
            if self._agree(at_once=True) >= Verdict.LEAVE:
                self._save_on_notice(position)
                self._stay_for_the_proof(position, self._rest_of_validation(), saves=2)
            if self._settings.checkpoint.enabled:
                self._checkpointer.mark(position)

    def before_validation_batch(self) -> None:
        self._timer.activity.beat()
        if self._validation_polls > 0:
            self._validation_polls -= 1
            self._timer.batch_starts()
            if self._stays_until is None:
                self._between_boundaries(math.inf, validates=True)
            else:
                self._leave_if_late()

    def after_validation(self, *, at_boundary: bool) -> None:
        self._validation_polls, self._may_have_scored = 0, True
        self._validation_seconds = self._timer.trained - self._validation_began
        self.scored()
        self._warn_if_no_monitor()
        if at_boundary:
            self._state.unmark("the hooks that follow a validation had begun")
        elif self._settings.checkpoint.keep.monitor and not self.is_leaving:
            # By the next boundary these weights will have moved on, so the window's start is saved with their score.
            position = Position(self._training.step, Stage.SCORED)
            is_best = self._group.broadcast(self._is_among_best(position))
            if is_best and (marked := self._checkpointer.capture_marked()):
                self._checkpointer.save_and_go_on(self._request(position, "best"), marked)
            elif is_best and self._settings.checkpoint.enabled and not (self._training.zero or self._told_unsaved):
                self._told_unsaved = True  # an engine is saved as its window goes on
                self._role.warn(
                    f"The best score, at step {position.step}, gets no checkpoint, since it was measured inside an "
                    "accumulation window whose start cannot be saved. Validate after whole optimizer steps."
                )

    def before_unwatched_code(self, seconds: float | None) -> None:
        """Handle a notice at a boundary that is followed by code which cannot be interrupted.

        ``seconds`` is how long that code took when it last ran, or None if that is not known. After a notice, the code
        still runs if it is known to fit in the grace period. If its time is not known, the state is saved first.
        """
        if self.is_leaving:
            return self._leave_if_late(seconds or 0.0)
        position = Position(self._training.step, Stage.PREVAL)
        self._note_progress()
        urgent = seconds is not None and self._is_too_long(seconds)
        verdict = self._agree(urgent=urgent, ahead=seconds or 0.0, at_once=True)
        if verdict is Verdict.LEAVE_NOW:
            self._leave(position)
        if verdict is Verdict.LEAVE and self._group.broadcast(seconds is None):
            self._save_on_notice(position)
        return None

    def save_if_best(self) -> None:
        """Save now if the score is among the best, since the weights will have changed by the next boundary."""
        position = Position(self._training.step, Stage.SCORED)
        is_wanted = self._settings.checkpoint.keep.monitor and not self.is_leaving
        if is_wanted and self._group.broadcast(self._is_among_best(position)):
            self._checkpointer.save_and_go_on(self._request(position, "best"))

    def scored(self) -> None:
        """Note that the monitored metric has just been measured on the current weights."""
        self._scored_step = self._training.step

    def request_save(self, *, pinned: bool, milestone: bool) -> None:
        """Have the next boundary saved. Every rank must ask at the same step."""
        self._is_save_requested = True
        if pinned:
            self._pinned_step = self._training.step
        if milestone:
            self._milestone_step = self._training.step

    def leave_if_saved(self) -> None:
        """Raise ``NoticeReceived`` if the attempt has already saved on a notice.

        Call it after the extra step that records the proof, or when there is no step left to take.
        """
        if self.is_leaving:
            raise NoticeReceived

    def training_ended(self) -> None:
        self.leave_if_saved()
        self._note_progress()
        self._warn_if_no_monitor()
        self._role.record("result", metrics=self._training.metrics())
        if self._group.all_reduce_max([self._checks.has_undelivered])[0]:
            self._checks.deliver(self._group)
        self._checkpointer.raise_if_failed()  # a check may have failed in the last step
        if not self._settings.checkpoint.enabled:  # otherwise the save looks
            self._checkpointer.check_finite(self._training.step, self._state.is_finite())
        self._checkpointer.save_for_certain(self._request(Position(self._training.step, Stage.FINAL), "final"))
        self._role.training_ended()
        self._timer.activity.beat(Phase.OVER)

    def epoch_ends(self) -> None:
        self.before_update("the hooks that end an epoch had begun")
        self._may_have_scored = True
        self._timer.activity.beat(Phase.SLOW)

    def _must_decide(self) -> bool:
        inbox = self._monitor.inbox
        is_routine = self._group.size == 1 and self._boundaries > FIRST_BOUNDARIES
        is_recent = self._timer.batch_began - self._decided_at < _SECONDS_BETWEEN_DECISIONS
        return bool(inbox.notice or inbox.save_requested) or not (is_routine and is_recent)

    def _between_boundaries(self, seconds_to_next: float, *, validates: bool = False) -> None:
        """On a notice, go on if the next boundary comes in time. Otherwise save the last one and leave."""
        position = self._state.marked
        if self._agree(urgent=self._is_too_long(seconds_to_next)) is Verdict.LEAVE_NOW:
            if not self._settings.checkpoint.enabled:
                self._leave(Position(self._training.step))
            if position and position != self._stuck_at:
                if (marked := self._checkpointer.capture_marked()) and validates:
                    self._save_on_notice(position, marked)
                    self._stay_for_the_proof(position, self._rest_of_validation(), saves=2)
                elif marked:
                    self._leave(position, marked)
                self._stuck_at = position

    def _go_without_a_mark(self) -> None:
        stride = self._agreed.mark_stride
        if not self._told_marks and self._group.is_leader:
            self._told_marks = True
            log.info(
                "Being ready to save after a crash costs %.2g ms a step, which is too much for steps this short. It is "
                "done at one step in %d, and a crash in any other goes back to the last checkpoint.",
                1000 * self._marks.seconds,
                stride,
            )
        self._state.unmark(f"steps are so short that only one in {stride} can be rolled back")

    def _vote(self, due: Verdict, urgent: bool) -> Vote:
        own, undelivered, long_window = due, self._checks.has_undelivered, self._window_may_be_too_long()
        if self._monitor.inbox.notice:
            own = Verdict.LEAVE_NOW if urgent else Verdict.LEAVE
        if self._role.failure():
            own = Verdict.FAIL
        is_quiet = not (own or self._due or undelivered or long_window) and self._boundaries > FIRST_BOUNDARIES
        stride = stride_for(self._window * self._timer.batch_seconds) if is_quiet else 0
        return Vote(own, undelivered, long_window, self._marks.stride, -stride)

    def _agree(
        self, due: Verdict = Verdict.GO_ON, *, urgent: bool = False, ahead: float = 0.0, at_once: bool = False
    ) -> Verdict:
        """Agree on a verdict with the other ranks. This is the one collective of an ordinary step.

        ``ahead`` is the seconds of work, besides batches, before the next chance to agree.
        """
        monitor = self._monitor
        ahead += (self._window_left + 1 + self._ballot.delay * self._window) * self._timer.batch_seconds
        monitor.check_deadline(CAUTION * (ahead + self._role.save_seconds))
        self._agreed = self._ballot.cast(partial(self._vote, due, urgent), at_once=at_once)
        if self._agreed.undelivered:
            self._checks.deliver(self._group)
        verdict = Verdict(self._agreed.verdict)
        if verdict is Verdict.FAIL:
            self._checkpointer.raise_if_failed()
        if verdict >= Verdict.LEAVE and not self._told_notice:
            self._told_notice = True
            notice = agree_on_notice(self._group, monitor)
            self._role.record_notice(notice, monitor.kill_time(notice))
        return verdict

    def _is_too_long(self, seconds: float) -> bool:
        return seconds + self._role.save_seconds >= self._monitor.seconds_left() / CAUTION

    def _window_may_be_too_long(self) -> bool:
        """Whether an accumulation window may outlast the grace period. Only then must ranks agree inside it."""
        if self._training.step == self._first_step or self._monitor.inbox.notice:
            return True
        window = self._window * self._timer.batch_seconds
        return window + self._role.save_seconds >= self._monitor.grace_seconds / (2 * CAUTION)

    def _leave(self, position: Position, captured: CapturedState | None = None) -> NoReturn:
        self._save_on_notice(position, captured)
        raise NoticeReceived

    def _leave_after_a_step(self, position: Position) -> None:
        """Save on a notice. Then go on for the step that the proof needs, if every rank has ample time for it."""
        self._save_on_notice(position)
        self._stay_for_the_proof(position, 0.0, saves=1)
        self.is_leaving, self._previous_step = True, position.step
        self._state.unmark("the notice's checkpoint is already saved")
        self._role.hold_records()  # for good, since the resume takes this step again

    def _stay_for_the_proof(self, saved: Position, seconds_before: float, *, saves: int) -> None:
        """Leave now, unless every rank has ample time to take the next step, which records the proof.

        The time must cover ``seconds_before`` of other work, the step itself, and ``saves`` more saves.

        A validation that is allowed to finish is kept: the next boundary is saved too, so that no hook has to run
        twice.
        """
        monitor, notice = self._monitor, self._monitor.inbox.notice
        step = self._window * (self._timer.batch_seconds or self._timer.trained)
        left = min(monitor.seconds_left(), monitor.grace_seconds) - spare_seconds(monitor)
        spare = left / CAUTION - step - saves * self._role.save_seconds
        is_possible = self._checkpointer.unproven == saved.step and not (notice and notice.source == END_NOTICE)
        self._stays_until = self._timer.clock() + spare if is_possible else -math.inf
        self._leave_if_late(seconds_before)

    def _leave_if_late(self, seconds_ahead: float = 0.0) -> None:
        assert self._stays_until is not None
        if self._group.all_reduce_max([self._timer.clock() + seconds_ahead > self._stays_until])[0]:
            raise NoticeReceived

    def _rest_of_validation(self) -> float:
        """Estimate the validation's remaining seconds from the previous one. The first may run until time is short."""
        rest = self._validation_seconds - (self._timer.trained - self._validation_began)
        return rest if rest > 0 else 0.0

    def _save_on_notice(self, position: Position, captured: CapturedState | None = None) -> None:
        self._role.make_way(position, self._monitor.seconds_left())
        self._checkpointer.save_for_certain(self._request(position, "notice"), captured)
        self._noticed_step = position.step
        self._scope.is_saved = True

    def _request(self, position: Position, reason: str) -> SaveRequest:
        milestone = cadence.crosses(self._settings.checkpoint.keep.every_steps, self._previous_step, position.step)
        milestone &= self._noticed_step != position.step  # of a step that is saved twice, the first save is kept
        milestone |= self._milestone_step == position.step
        is_scored, is_pinned = self._scored_step == position.step, self._pinned_step == position.step
        return SaveRequest(position, reason, is_scored, milestone, is_pinned)

    def _save_due(self, position: Position) -> Verdict:
        inbox = self._monitor.inbox
        requested = inbox.save_requested or self._is_save_requested
        inbox.save_requested = self._is_save_requested = False
        otherwise = Verdict.CHECK if self._role.must_look_at_weights() else Verdict.GO_ON
        if not self._settings.checkpoint.enabled:
            return otherwise
        if self._scored_step == position.step and self._is_among_best(position):
            return Verdict.SAVE_BEST
        is_due = self._role.is_save_due(self._previous_step, position.step, self._timer.save_pause)
        return Verdict.SAVE if is_due or requested else otherwise

    def _is_among_best(self, position: Position) -> bool:
        return self._role.is_among_best(lambda: self._checkpointer.draft(self._request(position, "best")))

    def _note_progress(self, *, trains: bool = False) -> None:
        self._timer.batch_starts(trains=trains)
        self.count_step()
        self._warn_if_slow()

    def _wait_for_snapshot(self) -> None:
        if not self._role.snapshot.is_filled:
            with self._timer.paused():
                self._role.snapshot.wait_until_filled()

    def _warn_if_slow(self) -> None:
        batch, save, grace = self._timer.usual_seconds, self._role.save_seconds, self._monitor.grace_seconds
        if self._settings.preemption.enabled and not self._told_slow and batch and batch + save > grace:
            self._told_slow = True
            self._role.warn(
                f"A batch ({batch:.1f} s) and a save ({save:.1f} s) do not fit the grace period of {grace:g} s, so a "
                "notice would lose the steps since the last periodic save. Ask for an earlier signal and set "
                "preemption.grace_seconds to match, or use faster storage."
            )

    def _warn_if_no_monitor(self) -> None:
        monitor = self._settings.checkpoint.keep.monitor
        if self._group.is_leader and monitor and not self._told_no_monitor:
            self._told_no_monitor = True
            if monitor not in (logged := self._training.metrics()):
                names = ", ".join(sorted(logged)) or "none"
                log.warning(
                    "checkpoint.keep.monitor: %r has not been logged so far, so no checkpoint can be chosen as "
                    "the best. Log it, or name one of the metrics that have been logged: %s.",
                    monitor,
                    names,
                )
