"""Adapts a Trainer for ``expmgr drill``, which trains a few steps with and without interruptions.

It shortens epochs, redirects the user's loggers and checkpoints to a scratch folder, and traces each batch.
"""

import functools
import os
from typing import Any

from expmgr.frontends.lightning.compat import Callback, Trainer, callbacks_of, fabric_of, is_a, package_of
from expmgr.frontends.lightning.loggers import MuteLogger
from expmgr.frontends.patching import extended
from expmgr.session import DrillOrders, Probe, Session


class Drilled(Callback):
    """Adapts a trainer for the short trial runs of ``expmgr drill``.

    The changes are never undone, since the process exits when the run ends.
    """

    belongs_to_expmgr = True

    def __init__(self, trainer: Trainer, orders: DrillOrders, session: Session) -> None:
        self._folder, self._session = _folder(orders), session
        _shorten(trainer, orders)
        confine_loggers(trainer, orders)

    @property
    def probe(self) -> Probe:
        assert self._session.start.probe
        return self._session.start.probe

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Redirect checkpoint callbacks and profilers to the drill's folder.

        By now the model has added its own, and none has written yet.
        """
        writers: list[Any] = [*callbacks_of(trainer), vars(trainer)["profiler"]]
        for number, writer in enumerate(writers):
            if is_a(writer, "Checkpoint", "Profiler") and getattr(writer, "dirpath", None):
                writer.dirpath = os.path.join(self._folder, f"{type(writer).__name__}-{number}")
                if hasattr(writer, "_fs"):
                    writer._fs = _files(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.probe.batch_begins(trainer.global_step, (trainer.current_epoch, batch_idx), batch)

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        self.probe.before_update(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self.probe.batch_ends(trainer.global_step, {"": pl_module})

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self.probe.in_validation(trainer.global_step)


def confine_loggers(trainer: Trainer, orders: DrillOrders) -> None:
    """Point Lightning's file loggers at the drill's folder, and mute any other, since it may write anywhere."""
    folder = vars(trainer)["_default_root_dir"] = _folder(orders)
    mute = extended(package_of(trainer).loggers.logger.DummyLogger, MuteLogger)

    def confined(logger: Any) -> Any:
        if not is_a(logger, "CSVLogger", "TensorBoardLogger"):
            return mute(folder)
        name = "" if os.path.isabs(logger.name or "") else logger.name
        vars(logger).update(_root_dir=folder, _save_dir=folder, _name=name, _fs=_files(trainer), _experiment=None)
        return logger

    trainer.loggers = [confined(logger) for logger in trainer.loggers]


def confining(plain_init: Any, orders: DrillOrders) -> Any:
    """Wrap ``Trainer.__init__`` so that a new trainer's loggers write only to the drill's folder, or are muted.

    Doing so in ``fit`` would be too late, since scripts often log their hyperparameters before that.
    """

    @functools.wraps(plain_init)
    def init(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        plain_init(trainer, *args, **kwargs)
        confine_loggers(trainer, orders)

    return init


def _folder(orders: DrillOrders) -> str:
    return os.path.join(orders.root, ".files")


def _files(trainer: Trainer) -> Any:
    """Return the local file system, to replace one that a writer has opened for a bucket."""
    return fabric_of(trainer).utilities.cloud_io.get_filesystem(os.sep)


def _shorten(trainer: Trainer, orders: DrillOrders) -> None:
    """Limit the batches in an epoch and in a validation, and validate in every epoch.

    Trainer settings that the user has given to the drill are kept.
    """
    given = {key.removeprefix("trainer.") for key in orders.given}
    if "limit_train_batches" not in given:
        batches = orders.epoch_steps(trainer.max_epochs) * trainer.accumulate_grad_batches
        trainer.limit_train_batches = _at_most(trainer.limit_train_batches, batches)
    if "limit_val_batches" not in given:
        trainer.limit_val_batches = _at_most(trainer.limit_val_batches, orders.validation_batches)
    interval, epoch = trainer.val_check_interval, trainer.limit_train_batches
    if not given & {"val_check_interval", "check_val_every_n_epoch"}:
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
    elif trainer.check_val_every_n_epoch is None:
        return
    if isinstance(interval, int) and isinstance(epoch, int):  # Lightning refuses one that is longer than the epoch
        trainer.val_check_interval = min(interval, max(epoch, 1))


def _at_most(limit: float, batches: int) -> float:
    """Cap a limit at ``batches``. Lightning takes an int for a number of batches, and a float for a fraction."""
    return min(limit, batches) if isinstance(limit, int) or not limit else batches
