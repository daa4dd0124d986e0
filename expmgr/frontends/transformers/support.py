"""Refuses the Trainers that expmgr cannot resume, and lists the private names of transformers that it builds on."""

import inspect
import sys
from types import FrameType

import transformers
from transformers import Trainer

from expmgr.errors import ConfigError, ExpmgrError
from expmgr.frontends.releases import missing_names, refuse_unknown_release, release_of

OLDEST, NEWEST = (4, 57), (5,)

# All that this front end overrides, replaces, sets or reads, and that transformers and accelerate do not document.
PRIVATE_NAMES = {
    "transformers.trainer:Trainer": """_inner_training_loop get_train_dataloader get_eval_dataloader get_batch_samples
        training_step log _prepare_inputs _maybe_log_save_evaluate _evaluate store_flos
        _save _save_checkpoint _save_optimizer_and_scheduler _save_rng_state _push_from_checkpoint _get_output_dir
        _load_best_model _load_rng_state _load_from_checkpoint _load_optimizer_and_scheduler _load_scaler
        _total_loss_scalar _globalstep_last_logged current_flos _eval_dataloaders model_wrapped""",
    "transformers.trainer": "PREFIX_CHECKPOINT_DIR save_fsdp_optimizer skip_first_batches shutil",
    "transformers.trainer_callback:CallbackHandler": "call_event callbacks",
    "transformers.trainer_callback:TrainerState": """epoch global_step num_input_tokens_seen total_flos best_metric
        best_global_step best_model_checkpoint log_history stateful_callbacks""",
    "transformers.utils.logging": "_tqdm_active",
    "accelerate.data_loader": "BatchSamplerShard DataLoaderDispatcher DataLoaderShard IterableDatasetShard",
    "accelerate.data_loader:DataLoaderAdapter": "base_dataloader",
}
# The same for what only some releases have: each name, after the local variable or the name that it has replaced.
_RENAMED = {
    "tr_loss": {"transformers.trainer:Trainer": "_tr_loss"},
    "_sorted_checkpoints": {
        "transformers.trainer": "sort_checkpoints",
        "transformers.trainer_utils": "sort_checkpoints shutil",
    },
}
# Releases that lack these need nothing in their place, so they are checked from the first that is known to have them.
_LATER_NAMES = {
    (5, 27): {
        "transformers.trainer:Trainer": "get_resumed_dataloader _initial_global_step _initial_num_input_tokens_seen"
    }
}
_LOCALS = {
    *("epochs_trained", "steps_trained_in_current_epoch", "resume_from_checkpoint", "num_update_steps_per_epoch"),
    *("ignore_keys_for_eval", "trial"),
}


def refuse_unsupported(trainer: Trainer, *, saves: bool) -> None:
    refuse_unknown_release("transformers", transformers.__version__, _missing_names(), OLDEST, NEWEST)
    if trainer.args.auto_find_batch_size:
        problem = "lets each machine's free memory choose the batch size, so a resume would be another run"
        raise ConfigError("auto_find_batch_size", f"{problem}. Turn it off, and set per_device_train_batch_size.")
    if trainer.args.load_best_model_at_end and not saves:
        problem = "is false, as is checkpoint.model_folders, so load_best_model_at_end has nothing to load"
        if trainer.is_deepspeed_enabled:
            problem = "is false, and under DeepSpeed load_best_model_at_end loads the run's own checkpoint"
        raise ConfigError("checkpoint.enabled", f"{problem}. Set it to true.")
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


def _missing_names() -> list[str]:
    if not (missing := missing_names(PRIVATE_NAMES)):
        variables = set(inspect.unwrap(Trainer._inner_training_loop).__code__.co_varnames)
        tables = [names for old, names in _RENAMED.items() if old not in variables and not hasattr(Trainer, old)]
        tables += [names for since, names in _LATER_NAMES.items() if release_of(transformers.__version__) >= since]
        missing = [*sorted(_LOCALS - variables), *(name for names in tables for name in missing_names(names))]
    return [name.removeprefix("Trainer.") for name in missing]
