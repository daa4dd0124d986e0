"""Adapts a Trainer for ``expmgr drill``: it shortens epochs and evaluations, and traces each batch."""

from itertools import islice
from typing import Any

from expmgr.frontends.transformers.loaders import Iterated
from expmgr.frontends.transformers.training import TrainerTraining
from expmgr.session import Probe


class Drilled:
    def __init__(self, probe: Probe, trainer: Any, training: TrainerTraining) -> None:
        self._probe, self._trainer, self._training, self._in_window = probe, trainer, training, 0

    def batch_begins(self, batch: Any) -> None:
        place, accumulation = self._training.progress.place, self._trainer.args.gradient_accumulation_steps
        index = (place.windows - 1) * accumulation + self._in_window
        self._probe.batch_begins(self._training.step, (place.epoch, index), batch)

    def before_update(self) -> None:
        self._probe.before_update(self._training.step)

    def batch_ends(self) -> None:
        self._in_window += 1
        self._probe.batch_ends(self._training.step, self._training.modules)

    def step_ends(self) -> None:
        self.batch_ends()
        trainer, self._in_window = self._trainer, 0
        if self._training.progress.place.windows >= self._probe.orders.epoch_steps(trainer.state.num_train_epochs):
            trainer.control.should_epoch_stop = True
            trainer.control.should_evaluate |= trainer.args.eval_strategy == "steps"

    def in_validation(self) -> None:
        self._probe.in_validation(self._training.step)

    def shortened(self, loader: Any) -> Any:
        return Iterated(loader, lambda batches: islice(batches, self._probe.orders.validation_batches))
