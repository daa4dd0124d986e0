"""Implements ``manager.loop``: the iterators through which a script tells expmgr where it stands.

A resume runs the script from its top. The iterators skip what was done, and the code that starts the saved epoch runs
again. As the script asks for its next batch, the saved state is restored over whatever that code did.
"""

import itertools
import logging
import os
import sys
import time
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from expmgr.data.feed import END, BatchFeed
from expmgr.errors import ExpmgrError
from expmgr.frontends.loop import extension
from expmgr.frontends.loop.drilled import Drilled
from expmgr.frontends.loop.forms import Forms, FreeLoop
from expmgr.frontends.loop.global_batch import GlobalBatch
from expmgr.frontends.loop.logbook import as_numbers
from expmgr.frontends.loop.objects import StatefulObjects
from expmgr.frontends.loop.omissions import Omissions
from expmgr.frontends.loop.parts import Cursor
from expmgr.frontends.loop.passes import Slot
from expmgr.frontends.loop.read_ahead import ReadAhead, is_behind_a_generator
from expmgr.frontends.loop.training import LoopTraining
from expmgr.frontends.loop.updates import Updates
from expmgr.interpreter.frames import Frame, jump, jump_out_of_handler, on_reaching, shorten_next_range
from expmgr.interpreter.iterators import advance_enumerates
from expmgr.interpreter.selftest import FOR_A_LOOP
from expmgr.session import Experiment, Session, events, open_session

log = logging.getLogger(__name__)
T = TypeVar("T")

_VARIABLE_IS_UNSET = (
    "expmgr: This launch has skipped batches that were trained before, and the checkpoint lacks a variable that they "
    "set: it is from an earlier release, or the value cannot be saved. If that caused this error, give the variable a "
    "value before the with block. The same command then goes on."
)


class _LeaveTheBlock(BaseException):
    """Ends the ``with`` block early, when all that remains of it is the training loop of a finished run."""


class Loop:
    """Tracks a script's position in its epochs and batches. ``manager.loop`` makes one.

    ``state`` is a dict for values that the script's variables do not hold, and is saved too. ``batch_index`` is the
    index of the current batch in its epoch.
    """

    def __init__(self, objects: StatefulObjects, session: Session, block: FrameType) -> None:
        self._session, self._training = session, LoopTraining(objects, session, block)
        self._place, self._variables = self._training.place, self._training.frame
        self._omissions = Omissions(self._training, session.checks.inexact)
        self._updates = Updates(self._training, session)
        self.state, self.batch_index = self._training.script_values.values, 0
        self._forms, self._block = Forms(block), block
        self._global_batch, self._is_last_batch = GlobalBatch(self._training, session), False
        self._owes_a_step = False  # the script has left `steps` with a `break` after an update
        self._is_behind_a_generator = self._has_first_weights = False
        self._slot: Slot | None = None  # of the last pass that trained
        self._waiting = ExitStack()  # for the script to reach a line
        self._has_checked_counts, self._handled = False, sys.exception()
        session.open(self._training)
        session.at(events.DataBuilt())
        self._is_on_trial = not session.start.is_claimed
        self._iterators = weakref.WeakSet[Generator[Any, None, None]]()
        self._phase_lines: list[int] = []  # the block's line as each phase began
        self._calls = itertools.count()
        self._in_epoch = self._has_ended = self._has_checked_a_step = False
        self._open_passes = self._steps_outside_passes = 0
        self._pass_ended: float | None = None
        self._between_passes: float | None = None  # seconds that the code between two passes has taken
        self._problem: str | None = None  # why the pass that is open could not be resumed, should it train
        self._saved: Cursor | None = None  # until the script has come back there
        self._load()

    @property
    def global_step(self) -> int:
        """How often ``step`` has been called, in all attempts."""
        return self._place.step + self._owes_a_step

    def epochs(self, count: int) -> Iterator[int]:
        """Yield the epochs of ``range(count)`` that are still to be trained."""
        return self._tracked(self._epochs(count))

    def _epochs(self, count: int) -> Generator[int, None, None]:
        self._refuse_after_the_block("loop.epochs")
        self._release_helpers()
        self._load_weights()
        if self._in_epoch or self._open_passes:
            raise ExpmgrError("loop.epochs was called inside another of the loop's iterators. Use range there.")
        phase, place, session = self._next_phase(), self._place, self._session
        was = place.lengths.get(phase)
        is_last = phase == place.cursor.phase
        if (
            self._finished
            and was not in (None, count)
            and extension.check_longer(session, was, count, is_last_phase=is_last)
        ):
            self._training.is_longer = True
            session.at(events.Extended())
            self._load()
        if self._finished:
            self._restore_again()
            return
        if self._saved and was is None and self._saved.phase >= phase and self._saved.call is not None:
            self._adopt_plain_epochs(phase)
        if phase < self._done_phases:
            return
        if self._saved:
            self._has_checked_counts = True
            extension.check_raised_counts(session, [was], count)
        place.lengths[phase] = count
        first = self._saved.epoch or 0 if self._saved else 0
        for epoch in range(first, count):
            if epoch == first > 0:
                self._continue_counts(first)
            with self._epoch(phase, epoch):
                try:
                    yield epoch
                except GeneratorExit:  # the script has left with `break`
                    self._variables.training_pauses()
                    raise
            place.cursor = Cursor(phase, epoch + 1, None, place.cursor.epochs_done + 1)
        self._resume()
        self._variables.training_pauses()

    def batches(self, loader: Any, *others: Any) -> Iterator[Any]:
        """Yield the batches of this epoch that are still to be trained.

        Several loaders give tuples, as ``zip`` does.
        """
        return self._tracked(self._batches((loader, *others), self._forms.lines_of_callers()))

    def steps(self, loader: Any, *others: Any) -> Iterator[Any]:
        """Yield batches as ``batches`` does, and call ``step`` after each one in which the weights were updated."""
        return self._steps(self.batches(loader, *others))

    def step(self, **metrics: Any) -> None:
        """Call it after each optimizer step. It logs the metrics, and marks a boundary.

        At that boundary the run may save, or raise ``Preempted``. Inside ``batches`` or ``epochs`` that happens as the
        script asks for the next one, so that the code which follows this call is never skipped.
        """
        self._refuse_after_the_block("loop.step")
        if self._finished:
            raise ExpmgrError(
                "This run has finished. Train inside loop.epochs or loop.batches, which then yield nothing."
            )
        if self._open_passes > 1:
            raise ExpmgrError("loop.step was called inside two loop.batches at once. Use loop.batches(first, second).")
        if not (self._in_epoch or self._has_checked_a_step):
            self._has_checked_a_step, self._problem = True, self._forms.problem_of_step()
        self._refuse_problem()
        self._resume(astray=True)
        if self._training.zero and not self._training.zero.has_stepped:
            raise ExpmgrError(
                "loop.step was called while the DeepSpeed engine was still accumulating gradients, and had taken "
                "no step. Use loop.steps, or call loop.step only when engine.global_steps has risen."
            )
        self._owes_a_step = False  # this is that one
        self._variables.training_goes_on()
        self._count_step(metrics, inside_iterators=self._in_epoch)
        if self._open_passes:
            return
        self._steps_outside_passes += 1
        if not self._in_epoch:
            self._place.cursor = self._place.cursor._replace(epoch=None, call=None)
            self._boundary_of_a_free_loop()
        elif self._steps_outside_passes == 2 and self._session.ranks.group.is_leader:
            log.warning("Steps outside loop.batches are saved only at the end of their epoch, even after a notice.")

    def _count_owed_step(self) -> None:
        if self._owes_a_step and self._session.now.is_training:
            self._owes_a_step = False
            self._count_step({}, inside_iterators=True)

    def _count_step(self, metrics: Mapping[str, Any], *, inside_iterators: bool) -> None:
        stepped, self._updates.stepped = self._updates.stepped, []
        self._training.sees_updates = bool(stepped)
        self._omissions.check_step(stepped, inside_iterators=inside_iterators)
        if self._slot:
            self._slot.stepped()
        if self._session.now.checks_this_step:
            self._variables.read()
        self._global_batch.step_ends(may_be_short=self._is_last_batch)
        self._place.step += 1
        if self._training.zero:
            self._training.zero.count_step()
        self._session.at(events.UpdateBegins("the optimizer had stepped, and the rest of the step had not finished"))
        self._session.at(events.Updated())
        if self._is_on_trial:
            self._end_trial()
        self._training.totals.settle()
        self._session.at(events.StepEnds())
        self.log(**metrics)
        if self._drilled:
            self._drilled.stepped()

    def log(self, **metrics: Any) -> None:
        """Log values without taking a step, such as a validation's. It need only be called on rank 0.

        After the ``with`` block they are the run's results, and are stored once however often the script is launched.
        """
        if self._has_ended:
            if metrics and self._session.ranks.group.is_leader:
                outputs = self._session.outputs
                outputs.record("script", self.global_step, as_numbers(metrics))
                outputs.publish_until_exit()
        elif metrics and not (self._finished or self._saved):
            self._count_owed_step()
            self._training.logbook.add(self.global_step, metrics)
            if self._session.spec.settings.checkpoint.keep.monitor in metrics:
                self._session.at(events.Scored())

    def _steps(self, batches: Iterator[Any]) -> Iterator[Any]:
        is_first = True
        for batch in batches:
            if is_first:
                self._updates.pass_begins()
            is_first = False
            try:
                yield batch
            except GeneratorExit:  # in which nothing can be raised to the script, so the step is counted later
                self._owes_a_step = not self._finished and bool(self._updates.stepped)
                raise
            if self._updates.has_stepped():
                self.step()

    def _batches(self, given: Sequence[Any], made_at: Mapping[FrameType, int]) -> Generator[Any, None, None]:
        self._training.note_data(given)
        self._release_helpers()
        self._count_owed_step()
        self._open_passes += 1
        try:
            is_being_left = self._session.start.is_finished and not self._finished  # as by `_LeaveTheBlock`
            if self._open_passes > 1 or is_being_left or self._session.now.is_closed:
                source = self._validation(given)
            else:
                self._problem = self._forms.problem_of_pass(made_at, in_epochs=self._in_epoch)
                self._variables.take_helpers(self._forms.lines_of_callers())
                self._is_behind_a_generator = is_behind_a_generator(self._forms.lines_of_callers(), self._block)
                source = self._pass(given) if self._in_epoch else self._pass_as_an_epoch(given)
            made_at, is_empty = {}, True  # the frames must not be kept alive
            for batch in source:
                is_empty = False
                self._session.at(events.Alive())
                yield batch
            self._may_lack_variables |= is_empty and self._is_resumed
        finally:
            self._open_passes -= 1
            if not self._open_passes:
                self._problem = None
                self._variables.take_helpers(())

    def _tracked(self, iterator: Generator[T, None, None]) -> Iterator[T]:
        if self._is_on_trial:
            self._iterators.add(iterator)
        return iterator

    def _next_phase(self) -> int:
        self._phase_lines.append(self._block.f_lineno)
        return len(self._phase_lines) - 1

    def _end_trial(self) -> None:
        """Act on the first step, which has decided whether this launch is a new run or repeats a finished one.

        A new run goes on. For a finished one, this raises ``_LeaveTheBlock`` to leave the script's loops.
        """
        self._is_on_trial = False
        if not self._session.start.is_finished:
            return
        self._waiting.close()
        if (lines := self._forms.way_back()) is not None:
            again = partial(self._run_again_as_finished, lines.statement, self._handled)
            self._waiting.enter_context(on_reaching(self._block, lines.handler, again))
        raise _LeaveTheBlock

    def _run_again_as_finished(self, line: int, handled: BaseException | None) -> None:
        """Catch ``_LeaveTheBlock`` at the ``with``, and jump back to the statement that it interrupted.

        That statement then runs with the finished run's state loaded, so it trains nothing.
        """
        self._phase_lines = [each for each in self._phase_lines if each < line]
        if (free_loop := self._forms.free_loop) and free_loop.breaks and line in free_loop.lines:
            if free_loop.next_line is None:  # nothing but that loop is left of the block
                return
            line = free_loop.next_line
        jump_out_of_handler(self._block, line, handled)
        self._load_finished()
        if free_loop and line == free_loop.lines.start:
            self._continue_range(free_loop)

    def _load_finished(self) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self._place.lengths.clear()
        self._owes_a_step, self._slot = False, None
        self._training.slots.forget()
        self._load()
        self._resume()

    def _release_helpers(self) -> None:
        if self._open_passes:
            self._variables.keep_helpers_among(self._forms.lines_of_callers())

    def _refuse_after_the_block(self, call: str) -> None:
        if self._session.now.is_closed:
            raise ExpmgrError(f"{call} was called after the with block, where the run has ended. Move it inside.")

    def _refuse_problem(self) -> None:
        if self._problem:
            raise ExpmgrError(self._problem)

    def _continue_counts(self, skipped: int) -> None:
        if not advance_enumerates(skipped):
            fix = "Use loop.batch_index, or put enumerate directly around the loop's iterator"
            self._session.checks.mismatch(
                "the script calls enumerate on its own generator that wraps the loop's batches, "
                f"so the index would count from 0 again in the middle of the epoch. {fix}"
            )

    def _adopt_plain_epochs(self, phase: int) -> None:
        """Convert a position that was saved before the script was changed to use ``loop.epochs``.

        With a plain ``for epoch in range(...)``, each ``loop.batches`` call counted as a phase of its own. The position
        becomes an epoch of ``phase``.
        """
        assert self._saved
        epoch = self._saved.epochs_done - sum(self._place.lengths.values())
        self._saved, self._done_phases = self._saved._replace(phase=phase, epoch=epoch), phase

    @contextmanager
    def _epoch(self, phase: int, epoch: int) -> Iterator[None]:
        place, saved = self._place, self._saved
        place.cursor = Cursor(phase, epoch, None, (saved or place.cursor).epochs_done)
        if saved and saved.call is not None:
            with self._variables.restored():
                self._session.at(events.EpochStarts())
        else:
            self._resume()
            if self._steps_outside_passes:
                self._boundary()
            self._session.at(events.EpochStarts())
        self._training.groups.epoch_starts()
        self._in_epoch, self._calls, self._steps_outside_passes = True, itertools.count(), 0
        if not self._training.slots.are_settled:
            self._training.rollouts.epoch_starts(self._variables.values.values())
        try:
            yield
            self._count_owed_step()
        finally:
            self._in_epoch = False
            self._training.rollouts.epoch_ends()
        self._release_helpers()
        self._resume(astray=True)

    def _pass_as_an_epoch(self, given: Sequence[Any]) -> Iterator[Any]:
        phase, place = self._next_phase(), self._place
        if torch.is_grad_enabled() or phase >= self._done_phases:
            self._load_weights()
        if self._finished or phase < self._done_phases:
            if not torch.is_grad_enabled():  # a validation is run again, since the script may need its result
                yield from self._validation(given)
            elif self._saved or self._finished:
                self._refuse_problem()
            if self._finished:
                self._restore_again()
            return
        if self._saved is None:
            slot = self._training.slots[0]
            trained = place.cursor.call is not None and bool(slot.trains)  # only such a pass counts as an epoch
            place.cursor = place.cursor._replace(epochs_done=place.cursor.epochs_done + trained)
            slot.trains = slot.trains if slot.reads(given) else None  # training and validation may take turns here
        with self._epoch(phase, 0):
            yield from self._pass(given)
        self._variables.training_pauses()

    def _pass(self, given: Sequence[Any]) -> Iterator[Any]:
        place, call = self._place, next(self._calls)
        slot = self._training.slots[call]
        target = self._saved.call if self._saved else None
        if target is not None and call < target:  # a validation is run again, since the script may need its result
            return iter(()) if slot.trains else self._validation(given)
        place.cursor = place.cursor._replace(call=call)
        trains = target is not None or (self._training.is_in_training_mode() if slot.trains is None else slot.trains)
        if trains:
            self._training.rollouts.pass_begins(call, given, is_resumed=target is not None)
            self._training.trains_on(call, given)
            self._variables.read()
            self._session.at(events.NewObjects())
        return self._read(slot, given, resumed=target is not None, trains=trains)

    def _validation(self, given: Sequence[Any]) -> Iterator[Any]:
        batches = self._training.slots.validation_batches(given, self.global_step)
        return self._drilled.validation(batches) if self._drilled else batches

    def _read(self, slot: Slot, given: Sequence[Any], *, resumed: bool, trains: bool) -> Iterator[Any]:
        training, session = self._training, self._session
        self._resume()
        feed = slot.open(given, training.epoch, resumed=resumed and self._session.spec.settings.resume.exact)
        slot.trains, first_step, self._slot = trains, self.global_step, slot if trains else None
        slot.ahead = (slot.ahead or ReadAhead()) if trains and self._is_behind_a_generator else None
        if slot.ahead:
            slot.ahead.pass_begins()
        skipped = trains and session.skip(feed) > 0
        if trains and not session.now.has_stepped:
            session.at(events.WindowGoesOn())
        with slot.wrappers.being_read():
            yield from self._read_batches(slot, feed)
        slot.trains = resumed or skipped or self.global_step > first_step
        if slot.trains and not (slot.ahead and not slot.ahead.is_known):
            self._variables.read()
            session.at(events.UnwatchedCode(self._between_passes))
        if slot.trains and session.now.has_stepped:
            self._pass_ended = time.monotonic()

    def _read_batches(self, slot: Slot, feed: BatchFeed) -> Iterator[Any]:
        training, session, drilled = self._training, self._session, self._drilled
        first_step, first_batch = self.global_step, feed.done
        # Reading the variables at each of many short steps is slow, so the session says when it needs them.
        boundary = events.Boundary(may_have_scored=True, refresh=partial(self._variables.read, loop_goes_on=True))
        while not feed.exhausted:
            if drilled and drilled.ends_pass(feed.done, trains=bool(slot.trains), stepped=session.now.has_stepped):
                break
            feed.next_is_due = True
            if slot.trains and session.now.has_stepped and not (slot.ahead and not slot.ahead.is_known):
                self._report_boundary(boundary)
            slot.batch_is_due()
            if (batches := feed.next()) is END:
                break
            self.batch_index = feed.done - 1
            if self.batch_index == first_batch > 0:
                self._continue_counts(first_batch)
            if slot.trains:
                self._may_lack_variables = False
                training.batch_begins()
                self._global_batch.batch_begins(slot.wrappers.inner)
                self._is_last_batch = feed.exhausted
            if drilled:
                drilled.batch_begins(self.batch_index, batches, trains=bool(slot.trains))
            yield slot.wrappers.as_the_script_expects(batches, is_last=feed.exhausted)
            if drilled:
                drilled.batch_ends()
            slot.trains = slot.trains or self.global_step > first_step

    def _boundary(self) -> None:
        self._variables.read()
        self._report_boundary(events.Boundary(may_have_scored=True))

    def _report_boundary(self, boundary: events.Boundary) -> None:
        if self._pass_ended is not None:
            self._between_passes = max(time.monotonic() - self._pass_ended, self._between_passes or 0.0)
        self._pass_ended, self._steps_outside_passes = None, 0
        self._session.at(boundary)

    def _boundary_of_a_free_loop(self) -> None:
        """Report a boundary in a plain loop that calls ``loop.step`` itself.

        If more code follows the step in the loop's body, the boundary is put off until the next iteration starts.
        """
        self._waiting.close()
        self._note_count(is_done=True)
        if line := self._forms.saves_at(self._block):
            self._waiting.enter_context(on_reaching(self._block, [line], self._boundary_at_a_bodys_start))
        else:
            self._boundary()

    def _boundary_at_a_bodys_start(self) -> None:
        self._note_count(is_done=False)
        self._boundary()

    def _note_count(self, *, is_done: bool) -> None:
        if (loop := self._forms.free_loop) and loop.counter and self._block.f_lineno in loop.lines:
            value = Frame(self._block).look_up([loop.counter]).get(loop.counter)
            self._training.count.reached = (value, is_done) if type(value) is int else None

    def _resume(self, *, astray: bool = False) -> None:
        """Restore the state, now that the script is back at the saved position, and begin training.

        ``astray`` means that the script has got past that position without reaching it, which fails the resume's check.
        """
        if self._session.now.is_training:
            return
        self._training.limits = self._forms.limits()
        if self._saved:
            if not self._has_checked_counts:
                lengths = [self.global_step, self._saved.epochs_done + 1]
                extension.check_raised_counts(self._session, lengths, None, self._training.limits)
            self._saved = None
            if astray:
                self._session.checks.mismatch(
                    "the script did not come back to the point in its loops at which the checkpoint was saved. "
                    "Have it call loop.epochs and loop.batches in the same order as before"
                )
            self._restore()
        self._variables.read()
        self._session.at(events.TrainingBegins())

    def _restore(self) -> None:
        loaded, self._has_first_weights = self._session.now.loaded, False
        with self._variables.restored() as homeless:
            self._session.restore()
        if loaded and not (loaded.is_finished or loaded.forks or loaded.extends):
            fix = "Give it its old name, or list it in resume.unchecked"
            self._session.checks.mismatch(
                *(f"variables.{name} was saved, and the script has no such variable. {fix}" for name in homeless)
            )

    def _load_weights(self) -> None:
        if self._has_first_weights and (loaded := self._session.now.loaded):
            self._has_first_weights = False
            self._training.load_weights(loaded)

    def _restore_again(self) -> None:
        """Restore a finished run's variables again, if the block's set-up code has reassigned them since."""
        if self._session.now.loaded and self._variables.were_assigned_again():
            self._restore()

    def _load(self) -> None:
        """Load what the script needs in order to reach the saved position, and note that position, if there is one."""
        session, training = self._session, self._training
        self._finished = session.start.is_finished
        self._drilled = Drilled(session.start.probe, training) if session.start.probe else None
        if loaded := session.now.loaded:
            # The block's set-up is to see the weights that it saw in the first launch.
            is_its_own = not (loaded.is_finished or session.spec.settings.resume.checkpoint or self._phase_lines)
            self._has_first_weights = is_its_own and training.index.is_materialised()
            if loaded.load == "weights":
                training.load_weights(loaded)
            else:
                training.load(loaded, with_weights=not self._has_first_weights)
            self._global_batch.load(loaded)
            if loaded.load is None:
                for name in training.found.schedulers.keys() - loaded.checkpoint.keys():
                    session.checks.inexact(f"the checkpoint has no state of {name}", is_expected=True)
        session.at(events.StateLoaded())
        self._saved = self._place.cursor if session.now.loaded else None
        self._done_phases = self._saved.phase if self._saved else -1
        self._is_resumed = self._saved is not None
        self._may_lack_variables = self._finished  # the last pass over training batches had none left to yield

    def _enter(self) -> None:
        """Restore the state now, unless ``loop.epochs`` or ``loop.batches`` will do so at the saved position.

        If set-up code precedes the script's own loop, the restore waits until that loop starts.
        """
        if self._saved and self._saved.epoch is not None and not self._finished:
            return
        self._done_phases += 1
        free_loop = self._forms.free_loop
        if self._finished or not (free_loop and free_loop.has_set_up):
            self._resume()
        if free_loop and (self._is_resumed or free_loop.has_set_up):
            self._waiting.enter_context(on_reaching(self._block, free_loop.lines, partial(self._go_on_in, free_loop)))

    def _go_on_in(self, free_loop: FreeLoop) -> None:
        """Make a loop of the script's own continue where it was.

        For a finished run, a loop that only a ``break`` ends is skipped, since it would take one step too many.
        """
        self._restore_again() if self._finished else self._resume()
        if not (self._finished and free_loop.breaks):
            self._continue_range(free_loop)
        elif free_loop.next_line:
            jump(self._block, free_loop.next_line)
        else:
            raise _LeaveTheBlock

    def _continue_range(self, free_loop: FreeLoop) -> None:
        if free_loop.counter and self._training.count.reached:
            shorten_next_range(self._block, self._training.count.rest_of)

    @contextmanager
    def _running(self) -> Iterator[None]:
        training, session = self._training, self._session
        with ExitStack() as stack:
            stack.callback(self._variables.release)
            stack.callback(training.slots.close)
            stack.enter_context(self._updates.watched())
            self._enter()
            try:
                with self._waiting, suppress(_LeaveTheBlock):
                    yield
                    self._count_owed_step()
                if session.start.is_finished and not self._finished:  # there was no way back into the block
                    asked = dict(self._place.lengths)
                    self._load_finished()
                    for phase, was in self._place.lengths.items():
                        if asked.get(phase, was) != was:
                            extension.check_longer(session, was, asked[phase], is_last_phase=False)
            except BaseException as error:
                if self._may_lack_variables and isinstance(error, Exception) and not isinstance(error, ExpmgrError):
                    error.add_note(_VARIABLE_IS_UNSET)
                session.close(error)  # while the loaders are still open
                raise
            if self._finished and session.now.loaded:
                with self._variables.left_alone():
                    session.restore()  # the code inside the block has run again
            elif not self._finished:
                self._resume(astray=True)
                self._training.totals.settle()
            with self._variables.as_after_training():
                session.close()
        self._has_ended = True


@contextmanager
def open_loop(experiment: Experiment, given: Mapping[str, Any], block: FrameType) -> Iterator[Loop]:
    """Make the ``with`` block in this frame an attempt of the run that ``experiment`` has last named."""
    objects, world_size = StatefulObjects(given), dist.get_world_size() if dist.is_initialized() else 1
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise ExpmgrError(
            "WORLD_SIZE is above 1, but torch.distributed is not initialized. "
            "Call init_process_group, or fabric.launch, before manager.loop."
        )
    local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    experiment.spec = replace(experiment.spec, ranks_per_replica=len(objects.peers) or 1)
    with open_session(experiment, world_size=world_size, local_rank=local_rank, needs=FOR_A_LOOP) as session:
        loop = Loop(objects, session, block)
        with loop._running():
            yield loop
