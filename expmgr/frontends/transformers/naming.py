"""Names a run by the ``TrainingArguments`` that decide its result, and takes settings from those that govern saves."""

import dataclasses
import enum
import re
from contextlib import suppress
from typing import Any

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from expmgr.config import plain
from expmgr.config.schema import KeepConfig
from expmgr.config.tree import flatten
from expmgr.errors import ConfigError
from expmgr.frontends.transformers.loaders import ranks_per_replica
from expmgr.session import Experiment, Session

SECTION = "training_arguments"
LIMITS = ("max_steps", "num_train_epochs")
# Paths, logging, saving, devices, and ways to spend less memory. Any other argument decides the result, also one that
# a subclass adds. Ids depend on this pattern, so it may grow only by names that no release has hashed.
_OPERATING = re.compile(
    r"""\w*_dir | do_(train|eval|predict) | run_name | project | report_to | disable_tqdm | debug | log(ging)?_\w+
    | trackio_\w+ | save_\w+ | \w*hub\w* | resume_from_checkpoint | ignore_data_skip | restore_callback_\w+
    | enable_jit_checkpoint | _n_gpu | local_rank | use_cpu | no_cuda | use_mps_device | ddp_\w+ | fsdp\w*
    | parallelism_config | non_blocking | dataloader_(?!drop_last)\w+ | dataset_num_proc | vllm_server_\w+
    | (gradient|activation)_checkpointing\w* | activation_offloading | torch_empty_cache_steps | eval_accumulation_steps
    | skip_memory_metrics | include_(tokens_per_second|num_input_tokens_seen) | device_map | token
    | generation_batch_size""",
    re.VERBOSE,
)


def name_run(experiment: Experiment, trainer: Trainer, resume_from_checkpoint: Any) -> None:
    args, config = trainer.args, experiment.config
    sections = {SECTION: _deciding(args) | {name: getattr(args, name) for name in LIMITS}}
    if resume_from_checkpoint:
        sections |= experiment.fork_from("resume_from_checkpoint", resume_from_checkpoint)
    # A Hydra config has the arguments too, under keys of the app's choosing.
    names = ((key, key.rpartition(".")[2]) for key in flatten(config) if key in experiment.spec.identity)
    operating = [key for key, name in names if _OPERATING.fullmatch(name) and hasattr(args, name)]
    run, checkpoint = config.get("run") or {}, config.get("checkpoint") or {}
    sections["run"] = run | {"ignore": [*run.get("ignore", ()), *operating]}
    sections["checkpoint"] = checkpoint | {"keep": _keep(args, checkpoint.get("keep") or {})}
    spec = experiment.name_run(**sections)
    # Where the ranks split each batch or each tensor, their number is not part of the global batch.
    together = ranks_per_replica(trainer)
    is_plain = not (trainer.accelerator.split_batches or getattr(args, "parallelism_config", None) or together > 1)
    is_plain &= not hasattr(args, "steps_per_generation")  # where a rank's prompts depend on the number of ranks
    accumulation = args.gradient_accumulation_steps if is_plain and spec.settings.resume.exact else None
    no_edits = [*LIMITS, *filter(_OPERATING.fullmatch, (field.name for field in dataclasses.fields(args)))]
    experiment.spec = dataclasses.replace(
        spec,
        counts_may_rise=True,
        accumulation=accumulation,
        ranks_per_replica=together,
        folder_marker=TRAINER_STATE_NAME,
        operating={kind.__name__: no_edits for kind in type(args).__mro__[:-1]},
        deciding=_candidates_for_the_best(args),
    )


def refuse_other_raised_counts(session: Session) -> None:
    """Refuse a resume under an explicit run id if it raises an integer setting other than the training length.

    Raising a limit such as ``max_steps`` extends the run. Any other key that changes from the same old value to the
    same new one is allowed too, since it is taken to be the config's source for that limit.
    """
    changes = session.start.raised_counts
    limits = {(each.old, each.new) for each in changes if each.key in (f"{SECTION}.{name}" for name in LIMITS)}
    if others := [change for change in changes if (change.old, change.new) not in limits]:
        session.checks.refuse_config(others)


def keeps_every_save(experiment: Experiment, args: Any) -> bool:
    """Tell whether every checkpoint that the Trainer asks for must be kept, as no limit on their number applies.

    Either ``save_total_limit`` or ``checkpoint.keep.last`` sets such a limit.
    """
    return "last" not in _keep(args, dict((experiment.config.get("checkpoint") or {}).get("keep") or {}))


def _candidates_for_the_best(args: Any) -> dict[str, Any]:
    """Return ``save_strategy`` and ``save_steps`` under ``load_best_model_at_end``, where they decide the result."""
    if not args.load_best_model_at_end:
        return {}
    strategy = _plain(args.save_strategy)
    return {"save_strategy": strategy, "save_steps": args.save_steps if strategy == "steps" else None}


def _keep(args: Any, given: dict[str, Any]) -> dict[str, Any]:
    defaults, taken = vars(KeepConfig()), {}
    if given.keys() >= defaults.keys():  # Hydra has filled in the rest
        given = {name: value for name, value in given.items() if value != defaults.get(name)}
    if (args.save_total_limit or 0) > 0:
        taken["last"] = args.save_total_limit
    if args.metric_for_best_model and not given.get("monitor"):
        taken["monitor"] = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        taken["mode"] = "max" if args.greater_is_better else "min"
    return taken | given


def _deciding(settings: Any) -> dict[str, Any]:
    """Return a dataclass's fields that decide the result.

    Those at their defaults are left out, as releases add more.
    """
    found = {}
    for field in dataclasses.fields(settings):
        value = _plain(getattr(settings, field.name, None))
        default = field.default_factory() if callable(field.default_factory) else field.default
        default = None if default is dataclasses.MISSING else _plain(default)
        # One that is not set may be None in one release, and False or empty in the next.
        is_unset = default in (None, False, "", [], {}) and (value is False or value in (None, "", [], {}))
        if not (_OPERATING.fullmatch(field.name) or value == default or is_unset):
            found[field.name] = value
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _deciding(value)
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items() if not _OPERATING.fullmatch(str(name))}
    with suppress(ConfigError):
        return plain.values(value)
    is_torchs = type(value).__module__ == "torch"  # a dtype
    return str(value) if is_torchs else getattr(value, "__qualname__", type(value).__qualname__)
