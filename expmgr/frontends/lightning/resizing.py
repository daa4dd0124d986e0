"""Keeps a Trainer's global batch on another number of ranks, and converts what Lightning counts in batches."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from expmgr.data.feed import BatchFeed
from expmgr.frontends.lightning.compat import Trainer, callbacks_among, package_of
from expmgr.session import Experiment, Session


def offer_accumulation(experiment: Experiment, trainer: Trainer, model: Any = None) -> None:
    """Record in the run's spec how many ranks read the same batches, and the gradient accumulation.

    The accumulation is recorded only if expmgr may change it to keep the global batch on another number of ranks.
    """
    is_scheduled = callbacks_among(trainer, "GradientAccumulationScheduler")
    size = getattr(trainer.strategy, "_tensor_parallel_size", 1)
    together = trainer.num_devices if size == "auto" else int(size)
    experiment.spec = replace(experiment.spec, ranks_per_replica=min(together, trainer.world_size))
    is_ours = getattr(model, "automatic_optimization", True) and experiment.spec.settings.resume.exact
    if is_ours and not (is_scheduled or together > 1):
        experiment.spec = replace(experiment.spec, accumulation=trainer.accumulate_grad_batches)


class Resized:
    """Converts a fit's batch limits and validation points when it runs on another number of ranks than configured."""

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self.batches: int | None = None  # in an epoch, on each of these ranks
        self._real_batches = math.inf  # on all of them. Any beyond these only fill the last turn
        self._ends_unvalidated = False  # an epoch, on the configured ranks

    @contextmanager
    def setting_up_data(self) -> Iterator[None]:
        """Set ``val_check_interval`` to 1.0 while Lightning sets up its loaders in this block.

        Otherwise Lightning would check the interval, which was meant for another number of ranks, against this launch's
        number of batches.
        """
        trainer = self._trainer
        given, trainer.val_check_interval = trainer.val_check_interval, 1.0
        try:
            yield
        finally:
            trainer.val_check_interval = given

    def convert_limits(self, feed: BatchFeed | None) -> None:
        trainer, interval = self._trainer, self._trainer.val_check_interval
        regrouping, length = feed and feed.regrouping, trainer.fit_loop.max_batches
        configured, present = self._session.ranks.configured, trainer.world_size
        if regrouping:
            parse = package_of(trainer).loops.fit_loop._parse_num_batches
            length = parse("train", regrouping.batches_of_a_rank, trainer.limit_train_batches)
            self.batches = trainer.fit_loop.max_batches = regrouping.in_present_batches(length)
            self._real_batches = length * configured
        else:
            length = length * present / configured
            self._refuse("its training loaders cannot be split among them")
        if any(each.interval == "step" and each.frequency != 1 for each in trainer.lr_scheduler_configs):
            self._refuse("a scheduler's frequency, which Lightning counts in batches, would mean other steps")
        if isinstance(interval, int) or (isinstance(interval, float) and math.isfinite(length)):
            every = interval if isinstance(interval, int) else max(1, int(length * interval))
            trainer.val_check_batch = math.ceil(every * configured / present)
            spans_epochs = trainer.check_val_every_n_epoch is None
            self._ends_unvalidated = bool(length % every) and not spans_epochs
            falls_between = every * configured % present and every != length
            if trainer.enable_validation and (falls_between or (spans_epochs and length * configured % present)):
                self._refuse("its validations would fall at other batches")

    def only_seems_to_be_due(self) -> bool:
        """Tell whether the padding batches at an epoch's end have triggered a validation that is not really due."""
        is_last = self._trainer.fit_loop.epoch_loop.batch_idx + 1 == self.batches
        return is_last and self._ends_unvalidated and not self._trainer.should_stop

    def before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if trainer.fit_loop.epoch_loop.batch_idx * trainer.world_size + trainer.global_rank >= self._real_batches:
            loss.register_hook(lambda gradient: gradient * 0)

    def _refuse(self, why: str) -> None:
        if self._session.start.is_claimed and not self._session.start.is_finished:
            self._session.checks.refuse_resize(f"now has another number of ranks, and {why}")
