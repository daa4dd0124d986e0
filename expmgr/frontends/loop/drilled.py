"""Adapts a hand-written loop for ``expmgr drill``: it shortens the passes over the data, and traces each batch."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from expmgr.frontends.loop.training import LoopTraining
from expmgr.session import Probe

# In a batch's place, where others have the number of their `loop.batches` call.
_NO_PASS = -1


class Drilled:
    """Traces a loop's batches for ``expmgr drill``, and decides where a shortened pass ends."""

    def __init__(self, probe: Probe, training: LoopTraining) -> None:
        self._probe, self._training = probe, training

    def ends_pass(self, batches_done: int, *, trains: bool, stepped: bool) -> bool:
        """Tell whether to cut the pass here. It uses only saved state, so a resumed pass ends at the same batch."""
        training = self._training
        if not trains:  # before the first step, this may yet turn out to be the training pass
            return training.step > 0 and batches_done >= self._probe.orders.validation_batches
        steps = self._probe.orders.epoch_steps(training.place.lengths.get(training.place.cursor.phase))
        return stepped and batches_done >= steps and training.step % steps == 0

    def batch_begins(self, index: int, batch: Any, *, trains: bool) -> None:
        self.batch_ends()  # one that the script has left with `break`
        if trains:
            place = (self._training.epoch, self._training.place.cursor.call or 0, index)
            self._probe.batch_begins(self._training.step, place, batch)
        else:
            self._probe.in_validation(self._training.step)

    def batch_ends(self) -> None:
        if self._probe.in_batch:
            self._probe.batch_ends(self._training.step, self._training.modules)

    def stepped(self) -> None:
        if not self._probe.in_batch:  # the script gets its data in some way of its own
            before = self._training.step - 1
            self._probe.batch_begins(before, (self._training.epoch, _NO_PASS, before), None)
        self.batch_ends()

    def validation(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the first few batches of a validation pass, whose position is not saved."""
        for batch in islice(batches, self._probe.orders.validation_batches):
            self._probe.in_validation(self._training.step)
            yield batch
