"""Runs one ``trainer.fit`` under expmgr. ``manager.fit`` and the callbacks both come through here."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from expmgr.frontends.lightning import children, evaluation, loggers, loops, own_loggers, resizing, support
from expmgr.frontends.lightning.compat import (
    Callback,
    LightningModule,
    SignalConnector,
    Trainer,
    callbacks_among,
    callbacks_of,
    fabric_of,
    is_a,
    package_of,
)
from expmgr.frontends.lightning.drilled import Drilled
from expmgr.frontends.lightning.driver import Driver
from expmgr.frontends.lightning.hyperparameters import without_secrets
from expmgr.frontends.lightning.restoring import RunCheckpoints
from expmgr.frontends.patching import extended, recast
from expmgr.session import Experiment, open_session


class FitArguments(NamedTuple):
    model: Any
    train_dataloaders: Any = None
    val_dataloaders: Any = None
    datamodule: Any = None
    ckpt_path: Any = None

    @property
    def data(self) -> Any:
        return self.train_dataloaders if self.datamodule is None else self.datamodule


def is_managed(trainer: Trainer) -> bool:
    """Tell whether the trainer is inside ``managed_fit``."""
    return isinstance(trainer._checkpoint_connector, RunCheckpoints)


@contextmanager
def managed_fit(experiment: Experiment, trainer: Trainer, arguments: FitArguments) -> Iterator[None]:
    """Make the ``trainer.fit`` inside the block an attempt of the run that ``experiment`` has last named."""
    support.refuse_unsupported(trainer)
    resizing.offer_accumulation(experiment, trainer, arguments.model)
    spec, pl, data = experiment.spec, package_of(trainer), arguments.data
    mask = partial(without_secrets, secrets=spec.secrets)
    ranks: dict[str, Any] = {"world_size": trainer.world_size, "local_rank": trainer.local_rank}
    with open_session(experiment, **ranks, launcher=children) as session, ExitStack() as stack:

        def start() -> dict[str, Any]:
            """Start the session, now that the ranks have met and the model is whole, and return the checkpoint."""
            support.refuse_unsupported(trainer)  # the model has added its own callbacks by now
            support.fix_callbacks(trainer)
            driver: Driver = stack.enter_context(extended(pl.Callback, Driver)(trainer, session, data))
            stack.enter_context(loops.driven(trainer, driver))
            stack.enter_context(_first_callback(trainer, driver))
            return driver.start()

        connector = trainer._checkpoint_connector
        stack.enter_context(recast(connector, RunCheckpoints, session=session, start=start, mask=mask))
        stack.enter_context(recast(trainer._signal_connector, _NoSignals))
        if type(trainer.strategy.launcher) is pl.strategies.launchers._SubprocessScriptLauncher:
            stack.enter_context(recast(trainer.strategy.launcher, children.Launcher))
        if callbacks_among(trainer, "SaveConfigCallback"):
            stack.enter_context(_first_callback(trainer, extended(pl.Callback, KeepSavedConfig)(experiment)))
        if experiment.drill:
            drilled = extended(pl.Callback, Drilled)(trainer, experiment.drill, session)
            stack.enter_context(_first_callback(trainer, drilled))
        own_loggers.keep_in_one_place(trainer, experiment)
        stack.enter_context(loggers.journaled(trainer, session.outputs)).record = session.log
        model = getattr(arguments.model, "_orig_mod", arguments.model)  # inside `torch.compile`
        for owner in (model, data if is_a(data, "LightningDataModule") else None):
            if logged := getattr(owner, "_hparams_initial", None):  # the copy that loggers are given
                stack.enter_context(mock.patch.object(owner, "_hparams_initial", mask(logged)))
        try:
            yield
        except SystemExit as error:
            # With preemption off Ctrl-C reaches Lightning, which turns it into status 1.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise
    evaluation.record_results(trainer, experiment, fitted=session.outputs)


@contextmanager
def _first_callback(trainer: Trainer, callback: Callback) -> Iterator[None]:
    """Put a callback first in the trainer's list for this block, so that it hears of an update before any other."""
    callbacks_of(trainer).insert(0, callback)
    try:
        yield
    finally:
        callbacks_of(trainer)[:] = [other for other in callbacks_of(trainer) if other is not callback]


class _NoSignals(SignalConnector):
    """Turns off Lightning's signal handlers, which save in mid-step, requeue, and hang if one rank is signalled."""

    def register_signal_handlers(self) -> None:
        pass


class KeepSavedConfig(Callback):
    """Lets LightningCLI start on a relaunch, which it otherwise refuses because its config file is already there.

    It keeps the file that an earlier launch of this run has saved. Any other file there is still refused.
    """

    belongs_to_expmgr = True

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for saver in callbacks_among(trainer, "SaveConfigCallback"):
            if saver.save_to_log_dir and not saver.overwrite and not saver.already_saved:
                path = os.path.join(str(trainer.log_dir), saver.config_filename)  # a collective
                is_ours = trainer.is_global_zero and self._is_ours(path, saver, trainer)
                saver.already_saved = trainer.strategy.broadcast(is_ours)

    def _is_ours(self, path: str, saver: Any, trainer: Trainer) -> bool:
        files = fabric_of(trainer).utilities.cloud_io.get_filesystem(path)
        if not files.isfile(path):
            return False
        # The last is for a launch that ended between saving the file and claiming the run.
        return (
            self._experiment.spec.id in path.split("/")
            or self._experiment.stored_uid() is not None
            or saver.parser.dump(saver.config, skip_none=False) == files.read_text(path)
        )
