"""Runs one ``trainer.fit`` under expmgr. ``manager.fit`` and the callbacks both come through here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from expmgr.frontends.lightning import children, connectors, evaluation, loggers, loops, own_loggers, resizing, support
from expmgr.frontends.lightning.compat import Callback, Trainer, callbacks_of, is_a, package_of
from expmgr.frontends.lightning.drilled import Drilled
from expmgr.frontends.lightning.driver import Driver
from expmgr.frontends.lightning.hyperparameters import without_secrets
from expmgr.frontends.lightning.saved_config import KeepSavedConfig
from expmgr.frontends.patching import extended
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
    return isinstance(trainer._checkpoint_connector, connectors.RunCheckpoints)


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

        stack.enter_context(connectors.connected(trainer, start, mask))
        if any(is_a(callback, "SaveConfigCallback") for callback in callbacks_of(trainer)):
            stack.enter_context(_first_callback(trainer, extended(pl.Callback, KeepSavedConfig)(experiment)))
        if experiment.drill:
            drilled = extended(pl.Callback, Drilled)(trainer, experiment.drill, session)
            stack.enter_context(_first_callback(trainer, drilled))
        own_loggers.keep_in_one_place(trainer, experiment)
        stack.enter_context(loggers.journaled(trainer, session.outputs)).record = session.log
        for owner in (arguments.model, data if is_a(data, "LightningDataModule") else None):
            stack.enter_context(loggers.logged_hyperparameters(owner, mask))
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
