"""How far a Trainer's learning rate schedules have come."""

import logging

from expmgr.frontends.lightning.compat import Trainer
from expmgr.state.optimizer_settings import ConfiguredSettings

log = logging.getLogger(__name__)


def configured_settings(trainer: Trainer) -> ConfiguredSettings:
    return ConfiguredSettings(trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs])


def steps_so_far(trainer: Trainer, saved: list[int | None], *, in_epoch: bool) -> list[int]:
    """How often each schedule would have stepped, had it been there from the start. ``saved`` is the source's count."""
    configs, epoch_loop = trainer.lr_scheduler_configs, trainer.fit_loop.epoch_loop
    # Lightning steps an epoch's schedule with its last batch, which is before the epoch counts as done.
    epochs = trainer.current_epoch + (in_epoch and epoch_loop._num_ready_batches_reached())
    steps = []
    for index, config in enumerate(configs):
        if config.reduce_on_plateau:  # it goes by scores that are no longer known, and so starts afresh
            steps.append(0)
        elif not trainer.lightning_module.automatic_optimization:  # only the module knows when it steps them
            steps.append((saved[index] or 0) if len(saved) == len(configs) else 0)
        else:
            steps.append((trainer.global_step if config.interval == "step" else epochs) // config.frequency)
    return steps


def lengthen(trainer: Trainer, configured: ConfiguredSettings) -> None:
    """A saved schedule holds the old length, past which it would climb again or fail. Step the new one to here."""
    configs = trainer.lr_scheduler_configs
    steps = [getattr(config.scheduler, "last_epoch", None) for config in configs]
    if not configs:
        return
    if any(config.reduce_on_plateau for config in configs) or None in steps or not configured.has_the_same_groups:
        log.warning("The learning rate schedule cannot be replayed, so it keeps the length that it was saved with.")
    else:
        configured.put_back([done or 0 for done in steps])
