"""Identifies the trainers that expmgr refuses, and those that it cannot resume exactly."""

from expmgr.errors import ConfigError
from expmgr.frontends.lightning import versions
from expmgr.frontends.lightning.compat import Trainer, callbacks_among, is_a

_FINDERS = ("LearningRateFinder", "BatchSizeFinder")


def refuse_unsupported(trainer: Trainer) -> None:
    versions.refuse_unknown_lightning(trainer)
    if is_a(trainer.strategy.launcher, "_MultiProcessingLauncher"):
        raise ConfigError("trainer.strategy", "ranks that are spawned or forked cannot be resumed. Use ddp.")
    for finder in callbacks_among(trainer, *_FINDERS):
        problem = f"{type(finder).__name__} runs fits of its own, which would be taken for this run's."
        raise ConfigError("callbacks", f"{problem} Use Lightning's Tuner first, and put its result in the config.")


def fix_callbacks(trainer: Trainer) -> None:
    """Give Lightning's SpikeDetection the attribute that it loads its state into, or it could never be resumed."""
    for callback in callbacks_among(trainer, "SpikeDetection"):
        if "running_mean" in (attributes := vars(callback)):
            attributes.setdefault("running", attributes["running_mean"])


def is_tuning(trainer: Trainer) -> bool:
    """Tell whether this fit is the Tuner's, which ends with its search and is not part of any run."""
    return any(finder._early_exit for finder in callbacks_among(trainer, *_FINDERS))


def settings_by_the_clock(trainer: Trainer) -> list[str]:
    timers = callbacks_among(trainer, "Timer")
    settings = {
        "trainer.val_check_interval": versions.seconds_between_validations(trainer) is not None,
        "trainer.max_time": any(timer.time_remaining() is not None for timer in timers),
    }
    return [key for key, by_the_clock in settings.items() if by_the_clock]
