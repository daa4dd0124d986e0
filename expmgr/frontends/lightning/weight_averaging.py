"""Makes the last epoch of Lightning's ``StochasticWeightAveraging`` resumable.

For a model with batch normalization, that callback adds an epoch without backward passes, to measure the statistics of
the averaged weights. Lightning cannot resume there by itself.
"""

from typing import Any
from unittest import mock

from expmgr.frontends.lightning.compat import Trainer, callbacks_among


def reuses_gradients(trainer: Trainer) -> bool:
    """Tell whether the gradients that the last update has left are applied again, as they are in the added epoch."""
    position = trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
    return any(position >= (callback.swa_end, True) for callback in _adding_an_epoch(trainer))


def build_schedule_again(trainer: Trainer) -> None:
    """On a resume in the added epoch, have the callback build its schedule, which it does only in earlier epochs.

    Starting the previous epoch again adds nothing to the average, since the callback's saved state says that it has.
    """
    for callback in _adding_an_epoch(trainer):
        if trainer.current_epoch > callback.swa_end and callback._scheduler_state is not None:
            with mock.patch.object(trainer.fit_loop.epoch_progress.current, "completed", callback.swa_end):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)


def _adding_an_epoch(trainer: Trainer) -> list[Any]:
    return [each for each in callbacks_among(trainer, "StochasticWeightAveraging") if each._model_contains_batch_norm]
