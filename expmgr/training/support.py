"""The trainers that expmgr refuses, and those that it cannot resume exactly."""

from lightning import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, Timer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from expmgr.errors import ConfigError
from expmgr.training.internals import connectors, progress


def refuse_unsupported(trainer: Trainer) -> None:
    """Asked again within fit, by when the model has added its own callbacks."""
    if connectors.spawns_ranks(trainer):
        raise ConfigError("trainer.strategy", "ranks that are spawned or forked cannot be resumed. Use ddp.")
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy):
        name = type(trainer.strategy).__name__
        raise ConfigError("trainer.strategy", f"{name} is not supported. Use ModelParallelStrategy (FSDP2) or ddp.")
    for callback in connectors.callbacks_of(trainer):
        if isinstance(callback, LearningRateFinder | BatchSizeFinder):
            problem = f"{type(callback).__name__} runs fits of its own, which would be taken for this run's."
            raise ConfigError("callbacks", f"{problem} Use Lightning's Tuner first, and put its result in the config.")


def settings_by_the_clock(trainer: Trainer) -> list[str]:
    timers = [callback for callback in connectors.callbacks_of(trainer) if isinstance(callback, Timer)]
    settings = {
        "trainer.val_check_interval": progress.validates_by_the_clock(trainer),
        "trainer.max_time": any(timer.time_remaining() is not None for timer in timers),
    }
    return [key for key, by_the_clock in settings.items() if by_the_clock]
