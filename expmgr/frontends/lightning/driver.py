"""Reports the progress of Lightning's loops to the session, as events."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self
from unittest import mock

from expmgr.data.feed import Loaders
from expmgr.frontends.lightning import hyperparameters, own_loggers, progress, support, weight_averaging
from expmgr.frontends.lightning.compat import Callback, Trainer, callbacks_of, datamodule_of, is_a, package_of
from expmgr.frontends.lightning.resizing import Resized
from expmgr.frontends.lightning.training import LightningTraining
from expmgr.session import Session, events
from expmgr.state.training import Stage
from expmgr.state.trees import Tree


class _FinishedBefore(BaseException):
    """Unwinds Lightning's loops when the first step shows that this launch repeats a run that has already finished."""


class Driver(Callback):
    """Connects one Lightning fit to the session: it claims the run, restores it, and reports each step.

    Lightning calls it as a callback, and expmgr's extended loops call it directly.
    """

    belongs_to_expmgr = True
    # Lightning skips a hook that cannot be called. Calling these empty ones would cost a fast step 1%.
    on_train_batch_start = on_before_zero_grad = on_before_backward = on_after_backward = None  # type: ignore[assignment]

    def __init__(self, trainer: Trainer, session: Session, data: Any) -> None:
        self._trainer, self.session, self._held = trainer, session, ExitStack()
        self.resuming: Stage | None = None  # the stage of a checkpoint that is loaded and not yet gone on from
        self._sanity_steps, self._named = trainer.num_sanity_val_steps, session.spec.id
        self._unlogged = self._held.enter_context(ExitStack())  # while the loggers may point at another run
        self._held_logs: list[Callable[[], None]] | None = None  # while a finished run's first step is repeated
        self._is_muted = False  # for the step that is taken only for a proof
        self._has_validated = False  # since the last batch
        self.resized = Resized(trainer, session) if session.ranks.are_resized else None
        if self.resized:
            vars(self)["on_before_backward"] = self.resized.before_backward
            self._held.enter_context(mock.patch.object(trainer, "accumulate_grad_batches", session.ranks.accumulation))
        # Last, so that the accumulation for these ranks counts as built, and not as a callback's change.
        self.training = LightningTraining(trainer, session, data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._trainer.num_sanity_val_steps = self._sanity_steps
        with self._held:
            self.training.place.close()

    @property
    def loaders(self) -> Loaders | None:
        return self.training.place.loaders

    @property
    def resumes_its_settings(self) -> bool:
        """Whether the fit is on its way back to a checkpoint whose settings will then replace the trainer's."""
        loaded = self.session.now.loaded if self.resuming not in (None, Stage.FINAL) else None
        return loaded is not None and self.training.settings.are_restored_from(loaded)

    def start(self) -> Tree:
        """Claim the run and return the checkpoint for Lightning to restore, or {} if the run cannot be chosen yet."""
        self.session.open(self.training)
        if self.session.start.is_claimed:
            return self._open_run()
        self.training.place.open()
        self._trainer.num_sanity_val_steps = 0
        self._unlogged.enter_context(own_loggers.without_hyperparameters(self._trainer))
        return {}

    def run(self, loop: Callable[[], None]) -> None:
        session, trainer = self.session, self._trainer
        if not session.start.is_claimed:
            self._settle()
        if not session.start.is_finished:
            for key in support.settings_by_the_clock(trainer):
                session.checks.inexact(f"{key} goes by the clock, so the step at which it acts can vary")
        session.at(events.StateLoaded())
        if not session.start.is_finished:
            progress.ask_for_loaders(trainer)
            session.at(events.DataBuilt())
            try:
                loop()
            except _FinishedBefore:
                self._load_the_finished_run()
        if session.start.is_finished:  # the code after fit finds the metrics, attributes and generators that it would
            session.restore()
        session.close()

    def epoch_starts(self) -> None:
        if self.resuming is None:
            self.session.at(events.TrainingBegins())
        elif self._trainer.current_epoch > 0:  # only the first epoch's hooks saw the weights as they were built
            self.training.connector.load_deferred_weights()
        self.session.at(events.EpochStarts())
        if self.resuming is not None:
            weight_averaging.build_schedule_again(self._trainer)

    def resume(self) -> bool:
        """Restore the saved state, overwriting what the start hooks did.

        Return whether the loaders' position was restored.
        """
        self.session.restore()
        self.resuming = None
        self.session.at(events.TrainingBegins())
        return self.training.place.is_restored

    def before_batch(self, window_starts: bool) -> None:
        has_validated, self._has_validated = self._has_validated, False
        if not self._is_boundary(window_starts):
            if has_validated and self.training.zero:  # which has no snapshot of the boundary, but saves its gradients
                self.session.at(events.WindowGoesOn())
            return self.session.at(events.InsideWindow())
        self.session.at(events.Boundary(self._trainer.accumulate_grad_batches))
        if self.session.now.is_leaving and not self._is_muted:  # this step must not replace files, or be logged twice
            self._is_muted = True
            self._held.enter_context(own_loggers.held_back(self._trainer))
            callbacks = callbacks_of(self._trainer)
            self._held.callback(callbacks.__setitem__, slice(None), [each for each in callbacks if each is not self])
            callbacks[:] = [callback for callback in callbacks if not is_a(callback, "Checkpoint")]
        return None

    def before_validation(self, window_ended: bool) -> None:
        batches = sum(progress.validation_batch_counts(self._trainer))
        self.session.at(events.ValidationBegins(batches, at_boundary=self._is_boundary(window_ended)))

    def after_validation(self, window_ended: bool) -> None:
        self.training.logged.note_validation()
        self._has_validated = True
        self.session.at(events.ValidationEnds(at_boundary=self._is_boundary(window_ended)))

    def epoch_ended(self) -> None:
        monitor = self.session.spec.settings.checkpoint.keep.monitor
        if monitor not in self.training.logged.validation_metrics and monitor in self.training.metrics():
            self.session.at(events.Scored())

    def on_fit_start(self, *_: Any) -> None:
        self.session.at(events.OptimizersBuilt())

    def on_train_epoch_start(self, *_: Any) -> None:
        self.session.at(events.NewObjects())  # the loaders may be new

    def on_validation_start(self, *_: Any) -> None:
        self.session.at(events.NewObjects())

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.session.at(events.UpdateBegins())

    def on_train_batch_end(self, *_: Any) -> None:
        self.session.at(events.Updated())
        if self._held_logs is not None and self.session.start.is_claimed:
            held, self._held_logs = self._held_logs, None
            self._point_loggers_at_the_run()
            if self.session.start.is_finished:
                raise _FinishedBefore
            self._note_objects()
            for log in held:
                log()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self.session.at(events.ValidationBatch())

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Record the error before Lightning's teardown copies the model to the host, which may outlast the grace."""
        self.session.close(exception)

    def _open_run(self) -> Tree:
        session, trainer = self.session, self._trainer
        self.training.place.open()
        if session.start.has_earlier_attempts:
            self._held.enter_context(own_loggers.without_repeats(trainer))
        if session.start.is_claimed and not session.start.is_finished:
            self._note_objects()
        checkpoint = self.training.connector.first_checkpoint()
        self.resuming = session.now.loaded.stage if session.now.loaded else None
        trainer.num_sanity_val_steps = 0 if checkpoint else self._sanity_steps
        return checkpoint

    def _settle(self) -> None:
        """Build the loaders to choose the run, then do the restore and the sanity check that had to wait for that."""
        session, trainer, package = self.session, self._trainer, package_of(self._trainer)
        progress.ask_for_loaders(trainer)
        session.at(events.DataBuilt())
        progress.drop_loaders(trainer)
        if session.start.is_claimed:
            self._point_loggers_at_the_run()
        else:
            self._held_logs = self._unlogged.enter_context(own_loggers.held_back(trainer))
        if checkpoint := self._open_run():
            self.training.connector.load_late(checkpoint)
        with package.utilities.seed.isolate_rng():
            trainer._run_sanity_check()

    def _point_loggers_at_the_run(self) -> None:
        self._unlogged.close()
        if self.session.spec.id != self._named:
            own_loggers.move(self._trainer, self._named, self.session.experiment)
        if getattr(self._trainer, "enable_autolog_hparams", True):
            package_of(self._trainer).loggers.utilities._log_hyperparams(self._trainer)

    def _load_the_finished_run(self) -> None:
        trainer = self._trainer
        if bar := trainer.progress_bar_callback:
            bar.on_train_end(trainer, trainer.lightning_module)
        trainer.lightning_module.zero_grad()
        progress.drop_loaders(trainer)
        self.training.connector.load_late(self._open_run())
        self.session.at(events.StateLoaded())

    def _note_objects(self) -> None:
        config = self.session.spec.settings.checkpoint
        if self.session.ranks.group.is_leader and config.enabled and not config.keep_objects:
            for owner in (self._trainer.lightning_module, datamodule_of(self._trainer)):
                hyperparameters.warn_of_objects(owner)

    def _is_boundary(self, between_windows: bool) -> bool:
        """Tell whether this is a boundary. Under manual optimization only the step count tells."""
        return between_windows if self.training.module.automatic_optimization else self.session.now.has_stepped
