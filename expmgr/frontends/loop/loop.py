"""``manager.loop``: the iterators through which a script tells expmgr where it stands.

A resume runs the script from its top. The iterators skip what was done, the code that starts the saved epoch runs
again, and as the script asks for its next batch the saved state is laid over whatever that code did.
"""

import gc
import itertools
import logging
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from expmgr.data.feed import END
from expmgr.errors import ExpmgrError
from expmgr.frontends.loop.drilled import Drilled
from expmgr.frontends.loop.logbook import as_numbers
from expmgr.frontends.loop.objects import StatefulObjects
from expmgr.frontends.loop.omissions import Omissions
from expmgr.frontends.loop.passes import Slot, as_the_script_expects
from expmgr.frontends.loop.training import Cursor, LoopTraining
from expmgr.session import Experiment, Session, open_session

log = logging.getLogger(__name__)

_LOCALS_ARE_LOST = (
    "expmgr: This launch has skipped batches that were trained before, so the local variables that they set, such "
    "as the loss or a count, are missing or as they began. If that caused this error, keep them in loop.state, and "
    "give them a default for the checkpoints that lack them. The same command then goes on."
)


class Loop:
    """Owns a script's place in its epochs and batches. ``manager.loop`` makes one.

    ``state`` is a dict for the script's own values, and is saved too. ``batch_index`` is the place of the current batch
    in its epoch, which ``enumerate`` would count from 0 again after a resume.
    """

    def __init__(self, objects: StatefulObjects, session: Session, block: FrameType) -> None:
        self._session, self._training = session, LoopTraining(objects, session, block)
        self._place, self._omissions = self._training.place, Omissions(objects, session.inexact)
        self.state, self.batch_index = self._training.script_values.values, 0
        session.start(self._training)
        session.settle()
        self._finished, self._drilled = session.is_finished, session.probe and Drilled(session.probe, self._training)
        for wrapper in objects.ddp:
            session.settle_ddp(wrapper)
        self._phases, self._calls = itertools.count(), itertools.count()
        self._in_epoch = self._has_ended = False
        self._open_passes = self._steps_outside_passes = 0
        self._pass_ended: float | None = None
        self._between_passes: float | None = None  # seconds that the code between two passes has taken
        self._saved = self._load()  # until the script has come back to where that was saved
        self._done_phases = self._saved.phase if self._saved else -1
        self._is_resumed = self._saved is not None
        self._lacks_locals = self._finished  # the last pass over training batches had none left to yield
        if self._saved is None or self._saved.epoch is None or self._finished:  # no iterator leads back there
            self._done_phases += 1
            self._resume()

    @property
    def global_step(self) -> int:
        """How often ``step`` has been called, in all attempts."""
        return self._place.step

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs of ``range(count)`` that are still to be trained."""
        if self._in_epoch or self._open_passes:
            raise ExpmgrError("loop.epochs was called inside another of the loop's iterators. Use range there.")
        phase, place = next(self._phases), self._place
        if self._finished and place.lengths.get(phase, count) != count:
            raise ExpmgrError(
                f"Run {self._session.spec.label} finished with {place.lengths[phase]} epochs, and the script now asks "
                f"for {count}. Put the number in the manager's identity, so that it names another run."
            )
        if self._finished or phase < self._done_phases:
            return
        place.lengths[phase] = count
        for epoch in range(self._saved.epoch or 0 if self._saved else 0, count):
            with self._epoch(phase, epoch):
                yield epoch
            place.cursor = Cursor(phase, epoch + 1, None, place.cursor.epochs_done + 1)
        self._resume()

    def batches(self, loader: Any, *others: Any) -> Iterator[Any]:
        """The batches of this epoch that are still to be trained. Several loaders give tuples, as ``zip`` does."""
        iterator = self._batches((loader, *others), lambda: this())
        this = weakref.ref(iterator)  # weak, since the generator must end as soon as a `break` drops it
        return iterator

    def steps(self, loader: Any, *others: Any) -> Iterator[Any]:
        """As ``batches``, and calls ``step`` after each batch in which an optimizer has stepped."""
        for batch in self.batches(loader, *others):
            yield batch
            if self._omissions.has_uncounted_step:
                self.step()

    def step(self, **metrics: Any) -> None:
        """Call it after each optimizer step. It logs the metrics, and marks a boundary.

        At that boundary the run may save, or raise ``Preempted``. Inside ``batches`` or ``epochs`` that happens as the
        script asks for the next one, so that the code which follows this call is never skipped.
        """
        if self._finished:
            raise ExpmgrError(
                "This run has finished. Train inside loop.epochs or loop.batches, which then yield nothing."
            )
        if self._open_passes > 1:
            raise ExpmgrError("loop.step was called inside two loop.batches at once. Use loop.batches(first, second).")
        self._resume(astray=True)
        self._omissions.check_step(inside_iterators=self._in_epoch)
        self._place.step += 1
        self._session.before_update("the step had been taken, and the next boundary not reached")
        self._session.stepped()
        self._session.count_step()
        self.log(**metrics)
        if self._drilled:
            self._drilled.stepped()
        if self._open_passes:
            return
        self._steps_outside_passes += 1
        if not self._in_epoch:
            self._place.cursor = self._place.cursor._replace(epoch=None, call=None)
            self._boundary()
        elif self._steps_outside_passes == 2 and self._session.group.is_leader:
            log.warning("Steps outside loop.batches are saved only at the end of their epoch, even after a notice.")

    def log(self, **metrics: Any) -> None:
        """Log values without taking a step, such as a validation's. It need only be called on rank 0.

        After the ``with`` block they are the run's results, and are stored once however often the script is launched.
        """
        if self._has_ended:
            if metrics and self._session.group.is_leader:
                outputs = self._session.outputs
                outputs.record("script", self.global_step, as_numbers(metrics))
                outputs.publish_until_exit()
        elif metrics and not (self._finished or self._saved):
            self._training.logbook.add(self.global_step, metrics)
            if self._session.spec.settings.checkpoint.keep.monitor in metrics:
                self._session.scored()

    def _batches(self, given: Sequence[Any], this: Callable[[], object]) -> Generator[Any, None, None]:
        saved_here = self._saved is not None and self._saved.call is not None
        self._open_passes += 1
        try:
            if self._open_passes > 1:
                source = self._validation(given)
            else:
                source = self._pass(given) if self._in_epoch else self._pass_as_an_epoch(given)
            is_empty = True
            for batch in source:
                is_empty = False
                self._session.beat()
                if saved_here and self._saved is None and self.batch_index and self._session.group.is_leader:
                    _warn_of_counters(this())
                saved_here = False
                yield as_the_script_expects(given, batch)
            self._lacks_locals |= is_empty and self._is_resumed
        finally:
            self._open_passes -= 1

    @contextmanager
    def _epoch(self, phase: int, epoch: int) -> Iterator[None]:
        place, saved = self._place, self._saved
        place.cursor = Cursor(phase, epoch, None, (saved or place.cursor).epochs_done)
        if saved and saved.call is not None:
            self._session.rewind()
        else:
            self._resume()
            if self._steps_outside_passes:
                self._boundary()
        self._session.epoch_starts()
        self._training.groups.epoch_starts()
        self._in_epoch, self._calls, self._steps_outside_passes = True, itertools.count(), 0
        try:
            yield
        finally:
            self._in_epoch = False
        self._resume(astray=True)

    def _pass_as_an_epoch(self, given: Sequence[Any]) -> Iterator[Any]:
        phase, place = next(self._phases), self._place
        if self._finished or phase < self._done_phases:
            if not torch.is_grad_enabled():  # a validation is run again, since the script may need its result
                yield from self._validation(given)
            return
        if self._saved is None:
            slot = self._training.slots[0]
            trained = place.cursor.call is not None and bool(slot.trains)  # only such a pass counts as an epoch
            place.cursor = place.cursor._replace(epochs_done=place.cursor.epochs_done + trained)
            slot.trains = slot.trains if slot.reads(given) else None  # training and validation may take turns here
        with self._epoch(phase, 0):
            yield from self._pass(given)

    def _pass(self, given: Sequence[Any]) -> Iterator[Any]:
        place, call = self._place, next(self._calls)
        slot = self._training.slots[call]
        target = self._saved.call if self._saved else None
        if target is not None and call < target:  # a validation is run again, since the script may need its result
            yield from () if slot.trains else self._validation(given)
            return
        place.cursor = place.cursor._replace(call=call)
        trains = target is not None or (self._training.is_in_training_mode() if slot.trains is None else slot.trains)
        if trains:
            self._training.trains_on(call, given)
            self._session.objects_changed()
        yield from self._read(slot, given, resumed=target is not None, trains=trains)

    def _validation(self, given: Sequence[Any]) -> Iterator[Any]:
        batches = self._training.slots.validation_batches(given, self.global_step)
        return self._drilled.validation(batches) if self._drilled else batches

    def _read(self, slot: Slot, given: Sequence[Any], *, resumed: bool, trains: bool) -> Iterator[Any]:
        training, session, drilled = self._training, self._session, self._drilled
        self._resume()
        feed = slot.open(given, training.epoch, resumed=resumed and self._session.spec.settings.resume.exact)
        slot.trains, first_step = trains, self.global_step
        skipped = trains and session.skip_batches(feed) > 0
        if trains and not session.has_stepped:
            session.save_if_best()
        while not feed.exhausted:
            if drilled and drilled.ends_pass(feed.done, trains=slot.trains, stepped=session.has_stepped):
                break
            feed.next_is_due = True
            if slot.trains and session.has_stepped:
                self._boundary()
            if (batches := feed.next()) is END:
                break
            self.batch_index = feed.done - 1
            if slot.trains:
                self._lacks_locals = False
                training.batch_begins()
            if drilled:
                drilled.batch_begins(self.batch_index, batches, trains=slot.trains)
            yield batches
            if drilled:
                drilled.batch_ends()
            slot.trains = slot.trains or self.global_step > first_step
        slot.trains = resumed or skipped or self.global_step > first_step
        if slot.trains:
            session.before_unwatched_code(self._between_passes)
        if slot.trains and session.has_stepped:
            self._pass_ended = time.monotonic()

    def _boundary(self) -> None:
        if self._pass_ended is not None:
            self._between_passes = max(time.monotonic() - self._pass_ended, self._between_passes or 0.0)
        self._pass_ended, self._steps_outside_passes = None, 0
        self._session.boundary(may_have_scored=True)

    def _resume(self, *, astray: bool = False) -> None:
        """The script is back where it was saved, or is ``astray``: it has got past that place without coming to it."""
        if self._saved:
            self._saved = None
            if astray:
                self._session.inexact("the script did not come back to the loop.batches in which it was saved")
            self._session.restore()
        self._session.begin()

    def _load(self) -> Cursor | None:
        """Load all that the script needs to find its way back, and return the place to go back to, if there is one."""
        if loaded := self._session.loaded:
            (self._training.load_weights if loaded.load == "weights" else self._training.load)(loaded)
        self._session.prepare()
        self._session.describe_launch()
        return self._place.cursor if self._session.loaded else None

    @contextmanager
    def _running(self) -> Iterator[None]:
        training, session = self._training, self._session
        # torch's hooks for all optimizers also reach a wrapper's inner one, where the wrapper itself takes none.
        handed_over = {
            id(inner): training.optimizers[name.partition(".")[0]]
            for name, inner in training.inner_optimizers().items()
        }

        def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if id(optimizer) in handed_over:
                session.before_update()
                if self._drilled:
                    self._drilled.before_update()

        def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            self._omissions.optimizer_stepped(handed_over.get(id(optimizer), optimizer))
            if id(optimizer) in handed_over:
                training.updated(handed_over[id(optimizer)])

        with ExitStack() as stack:
            stack.callback(training.slots.close)
            stack.callback(session.wait_until_written)
            stack.enter_context(register_optimizer_step_pre_hook(before_step))
            stack.enter_context(register_optimizer_step_post_hook(after_step))
            try:
                yield
            except BaseException as error:
                if self._lacks_locals and isinstance(error, Exception) and not isinstance(error, ExpmgrError):
                    error.add_note(_LOCALS_ARE_LOST)
                session.conclude(error)  # while the loaders are still open
                raise
            if self._finished:
                session.restore()  # the code inside the block has run again
            else:
                self._resume(astray=True)
            session.end()
        self._has_ended = True


def _warn_of_counters(batches: object) -> None:
    for user in gc.get_referrers(batches):
        if isinstance(user, enumerate | itertools.islice):
            counter = type(user).__name__
            log.warning(
                "After a resume, %s counts the batches from 0 again. If that matters, use loop.batch_index.", counter
            )


@contextmanager
def open_loop(experiment: Experiment, given: Mapping[str, Any], block: FrameType) -> Iterator[Loop]:
    """Make the ``with`` block in this frame an attempt of the run that ``experiment`` has last named."""
    objects, world_size = StatefulObjects(given), dist.get_world_size() if dist.is_initialized() else 1
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise ExpmgrError("The ranks have not met. Call init_process_group, or fabric.launch, before manager.loop.")
    local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    with open_session(experiment, world_size=world_size, local_rank=local_rank) as session:
        loop = Loop(objects, session, block)
        with loop._running():
            yield loop
