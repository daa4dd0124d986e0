"""Refuses the Trainers that expmgr cannot resume, and lists the private names of transformers that it builds on."""

import inspect
import sys
from types import FrameType

import transformers
from transformers import Trainer

from expmgr.errors import ConfigError, ExpmgrError

OLDEST, NEWEST_MAJOR = (4, 57), 5

# To override or to set a name that is gone would do nothing, and raise nothing.
_METHODS = """_inner_training_loop get_batch_samples _maybe_log_save_evaluate _evaluate _save_checkpoint
    _load_best_model _load_rng_state _load_from_checkpoint _load_optimizer_and_scheduler _load_scaler"""
_ATTRIBUTES = "_total_loss_scalar _globalstep_last_logged current_flos"
_LOCALS = {"epochs_trained", "steps_trained_in_current_epoch", "resume_from_checkpoint", "num_update_steps_per_epoch"}


def refuse_unsupported(trainer: Trainer, *, saves: bool) -> None:
    _refuse_unknown_release()
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled:
        raise ConfigError("deepspeed", "keeps the optimizer's state where expmgr cannot save it. Use DDP or FSDP2.")
    if trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) != 2:
        raise ConfigError("fsdp", "FSDP1 flattens the weights, so a resume cannot be checked. Set its version to 2.")
    if trainer.args.auto_find_batch_size:
        problem = "lets each machine's free memory choose the batch size, so a resume would be another run"
        raise ConfigError("auto_find_batch_size", f"{problem}. Turn it off, and set per_device_train_batch_size.")
    if trainer.args.load_best_model_at_end and not saves:
        raise ConfigError("checkpoint.enabled", "is false, so load_best_model_at_end has nothing to load. Drop one.")
    if not hasattr(trainer.callback_handler, "call_event"):
        raise has_its_own_loop(trainer)


def frame_of_the_loop(trainer: Trainer) -> FrameType:
    """Find the running ``_inner_training_loop``, whose local variables say where it starts."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _LOCALS.issubset(frame.f_code.co_varnames):
        frame = frame.f_back
    if frame is None:
        raise has_its_own_loop(trainer)
    return frame


def has_its_own_loop(trainer: Trainer) -> ExpmgrError:
    name = next(kind.__name__ for kind in type(trainer).__mro__ if not kind.__module__.startswith("expmgr.front"))
    return ExpmgrError(f"{name} does not train with the Trainer's own loop, so use manager.loop inside it.")


def _refuse_unknown_release() -> None:
    source, version = inspect.getsource(transformers.trainer), transformers.__version__
    missing = [name for name in _METHODS.split() if not hasattr(Trainer, name)]
    missing += [name for name in _ATTRIBUTES.split() if f"self.{name} = " not in source]
    if not missing:
        variables = set(Trainer._inner_training_loop.__code__.co_varnames)
        missing += sorted(_LOCALS - variables)
        missing += ["tr_loss"] if "tr_loss" not in variables and "self._tr_loss = " not in source else []
    numbers = tuple(map(int, version.split(".")[:2]))
    if missing or numbers < OLDEST or numbers[0] > NEWEST_MAJOR:
        problem = f"lacks {', '.join(missing)}" if missing else "has a loop that expmgr is not tested with"
        raise ExpmgrError(
            f"transformers {version} {problem}, so a resumed run could differ without a word. Install "
            f"{OLDEST[0]}.{OLDEST[1]} or a release of {NEWEST_MAJOR}, or upgrade expmgr."
        )
