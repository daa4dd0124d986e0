"""A hand-written loop in a drill: short passes, and calls that tell the probe."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from expmgr.engine.probe import Probe
from expmgr.frontends.loop.adapter import LoopAdapter
from expmgr.frontends.loop.objects import StatefulObjects
from expmgr.lifecycle.drill_orders import VALIDATION_BATCHES

# In a batch's place, where others have the number of their `loop.batches` call.
_NO_PASS = -1


class Drilled:
    """Stands between a loop and the probe."""

    def __init__(self, probe: Probe, adapter: LoopAdapter, objects: StatefulObjects) -> None:
        self._probe, self._adapter = probe, adapter
        self._modules = objects.modules
        for optimizer in objects.optimizers.values():  # for good, since a drill ends the process with the run
            optimizer.register_step_pre_hook(lambda *_: probe.before_update(adapter.step))

    def ends_pass(self, batches_done: int, *, trains: bool, stepped: bool) -> bool:
        """Goes only by what a checkpoint holds, so that a resumed pass ends where an undisturbed one does."""
        adapter = self._adapter
        if not trains:  # before the first step, this may yet turn out to be the training pass
            return adapter.step > 0 and batches_done >= VALIDATION_BATCHES
        steps = self._probe.orders.epoch_steps(adapter.lengths.get(adapter.cursor.phase))
        return stepped and batches_done >= steps and adapter.step % steps == 0

    def batch_begins(self, index: int, batch: Any, *, trains: bool) -> None:
        self.batch_ends()  # one that the script has left with `break`
        if trains:
            place = (self._adapter.epoch, self._adapter.cursor.call or 0, index)
            self._probe.batch_begins(self._adapter.step, place, batch)
        else:
            self._probe.in_validation(self._adapter.step)

    def batch_ends(self) -> None:
        if self._probe.in_batch:
            self._probe.batch_ends(self._adapter.step, self._modules)

    def stepped(self) -> None:
        if not self._probe.in_batch:  # the script gets its data in some way of its own
            before = self._adapter.step - 1
            self._probe.batch_begins(before, (self._adapter.epoch, _NO_PASS, before), None)
        self.batch_ends()

    def validation(self, batches: Iterator[Any]) -> Iterator[Any]:
        """For a pass that keeps no place."""
        for batch in islice(batches, VALIDATION_BATCHES):
            self._probe.in_validation(self._adapter.step)
            yield batch
