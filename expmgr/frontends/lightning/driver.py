"""From the points of Lightning's loops to the step coordinator, and the order in which a resume is put together."""

from collections.abc import Callable
from typing import Any, Self

import torch

from expmgr.data.feed import Loaders
from expmgr.distributed import ddp
from expmgr.engine.core import Engine
from expmgr.engine.forking import Fork
from expmgr.frontends.lightning import progress, support
from expmgr.frontends.lightning.adapter import LightningAdapter
from expmgr.frontends.lightning.audited import subject_of
from expmgr.frontends.lightning.compat import Callback, Trainer
from expmgr.frontends.lightning.restoring import Restorer
from expmgr.runs.format.manifest import Stage


class Driver(Callback):
    """Owns a claimed fit's loaders and its progress through a resume. Called by the loops, and as a callback."""

    belongs_to_expmgr = True
    # Lightning passes over a hook that cannot be called. Calling these empty ones would cost a fast step 1%.
    on_before_zero_grad = on_before_backward = on_after_backward = None  # type: ignore[assignment]

    def __init__(self, trainer: Trainer, engine: Engine, data: Any) -> None:
        self._trainer, self.engine, spec, plan = trainer, engine, engine.spec, engine.plan
        self.inexact = engine.role.inexact
        self.loaders: Loaders | None = None  # None leaves the user's loaders untouched
        if spec.settings.resume.exact:
            self.loaders = Loaders(torch.initial_seed(), engine.group.rank, engine.group.size, engine.data_checks)
        self.adapter = LightningAdapter(trainer, engine, self.loaders)
        self._data = data
        self.adapter.audit.refuse_repeat({"model": trainer.lightning_module}, subject_of(trainer, data))
        self._coordinator = engine.coordinator(self.adapter)
        self.fork = Fork(engine)
        self._restorer = plan.state and Restorer(
            self.adapter, plan.state, spec.settings.resume, name=engine.state_name, fork=self.fork
        )
        self.resuming: Stage | None = None  # the stage of a checkpoint that is loaded and not yet gone on from

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.role.wait_until_written()
        if self.loaders:
            self.loaders.close()

    def load(self) -> dict[str, Any]:
        """The checkpoint for Lightning to restore from, or nothing."""
        if not self._restorer:
            return {}
        checkpoint = self._restorer.load()
        self.resuming = self._restorer.stage
        if checkpoint:
            self._trainer.num_sanity_val_steps = 0
        return checkpoint

    def run(self, loop: Callable[[], None]) -> None:
        if self.engine.plan.attempt is None:
            assert self._restorer
            return self._restorer.restore_finished()
        if not self.loaders:
            self.inexact("resume.exact is false, so the loaders do not keep their place")
        for key in support.settings_by_the_clock(self._trainer):
            self.inexact(f"{key} goes by the clock")
        if not ddp.settle_gradient_buckets(self._trainer.strategy.model, self._trainer.world_size):
            self.inexact(ddp.STATIC_GRAPH_IS_INEXACT)
        if self._restorer:
            self._restorer.prepare()
        loop()
        self._begin_training()
        self.adapter.audit.note_trained(
            {"model": self._trainer.lightning_module}, subject_of(self._trainer, self._data)
        )
        return self._coordinator.training_ended()

    def epoch_starts(self) -> None:
        if self.resuming is None:
            self._begin_training()
        elif self._restorer:
            self._restorer.rewind_to_epoch_start()
        self.adapter.epoch_starts()

    def resume(self) -> bool:
        """Lay the saved state over what the start hooks did. Tell whether the loaders found their place."""
        assert self._restorer
        placed = self._restorer.finish()
        self.resuming = None
        self._begin_training()
        if self.loaders and not placed:
            self.inexact("the checkpoint does not record the loaders' place")
        return placed

    def before_batch(self, window_starts: bool) -> None:
        if self._is_boundary(window_starts):
            self._coordinator.at_boundary(self._trainer.accumulate_grad_batches)
        else:
            self._coordinator.inside_window()

    def before_validation(self, window_ended: bool) -> None:
        batches = sum(progress.validation_batch_counts(self._trainer))
        self._coordinator.before_validation(batches, at_boundary=self._is_boundary(window_ended))

    def after_validation(self, window_ended: bool) -> None:
        self.adapter.validation_metrics |= progress.validation_metric_names(self._trainer)
        self._coordinator.after_validation(at_boundary=self._is_boundary(window_ended))

    def epoch_ends(self) -> None:
        self._coordinator.epoch_ends()

    def epoch_ended(self) -> None:
        monitor = self.engine.spec.settings.checkpoint.keep.monitor
        if monitor not in self.adapter.validation_metrics and monitor in self.adapter.metrics():
            self._coordinator.scored()

    def on_fit_start(self, *_: Any) -> None:
        self.adapter.audit.attributes.note_new_roots()
        if self._restorer:
            self._restorer.note_configuration()

    def on_train_start(self, *_: Any) -> None:
        self.adapter.audit.attributes.note_new_roots()

    def on_train_epoch_start(self, *_: Any) -> None:
        self.adapter.audit.attributes.note_new_roots()  # the loaders may be new

    def on_validation_start(self, *_: Any) -> None:
        self.adapter.audit.attributes.note_new_roots()

    def on_train_batch_start(self, *_: Any) -> None:
        self.adapter.batch_begins()

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._coordinator.before_update()

    def on_train_batch_end(self, *_: Any) -> None:
        self._coordinator.count_step()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._coordinator.before_validation_batch()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Before Lightning's teardown copies the model to the host, which the grace may not last for."""
        self.engine.watchdog.conclude(exception)

    def _is_boundary(self, between_windows: bool) -> bool:
        """Under manual optimization only the step count tells."""
        automatic = self._trainer.lightning_module.automatic_optimization
        return between_windows if automatic else self._coordinator.has_stepped

    def _begin_training(self) -> None:
        if not self.engine.scope.training:
            self.engine.scope.training_begins()
            self.adapter.audit.training_begins(self.adapter.device)
            self._coordinator.training_begins()
