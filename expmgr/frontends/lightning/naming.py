"""Names a run that has no config, from the settings of a live trainer and the model and data that it is given."""

import argparse
import enum
import inspect
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from expmgr.config import plain
from expmgr.errors import ConfigError
from expmgr.frontends.lightning import versions
from expmgr.frontends.lightning.compat import Trainer, callbacks_of, is_a
from expmgr.session import Experiment

_READ_AS_THEY_ARE = (
    *("fast_dev_run", "max_epochs", "min_epochs", "max_steps", "min_steps", "overfit_batches", "val_check_interval"),
    *("limit_train_batches", "limit_val_batches", "check_val_every_n_epoch", "accumulate_grad_batches"),
    *("gradient_clip_val", "reload_dataloaders_every_n_epochs"),
)
_MOST_VALUES = 1000
# Of LightningCLI's config. The trainer's part is read from the trainer, and the seed from torch.
_NOT_ARGUMENTS = ("trainer", "config", "ckpt_path", "weights_only", "seed_everything")


def trainer_settings(trainer: Trainer) -> dict[str, Any]:
    """Return the arguments that would build this trainer, as far as they decide the result."""
    settings = {name: getattr(trainer, name, None) for name in _READ_AS_THEY_ARE}
    if (seconds := versions.seconds_between_validations(trainer)) is not None:
        settings["val_check_interval"] = {"seconds": seconds}
    if trainer.max_steps != -1 and trainer.max_epochs == -1:  # what an earlier fit makes of None
        settings["max_epochs"] = None
    connector, clipping = trainer._accelerator_connector, trainer.gradient_clip_algorithm
    timers: list[Any] = [callback for callback in callbacks_of(trainer) if is_a(callback, "Timer")]
    return settings | {
        "precision": None if trainer.precision == "32-true" else trainer.precision,
        "gradient_clip_algorithm": clipping and clipping.value,
        "deterministic": _determinism(),
        "use_distributed_sampler": connector.use_distributed_sampler,
        "sync_batchnorm": connector._layer_sync is not None,
        "max_time": next((timer._duration for timer in timers), None),
    }


def describe_parts(trainer: Trainer, model: object, data: Any) -> dict[str, Any]:
    """Describe the model and the data as sections of a config, in the form that Hydra would build them from."""
    sections = {"model": _describe(model), "data": _describe_data(data) if data is not None else {}}
    for callback in callbacks_of(trainer):
        if is_a(callback, "SaveConfigCallback"):  # it knows the arguments that a class does not keep
            for name, value in _plain(vars(callback)["config"].as_dict()).items():
                if name in sections and isinstance(value, dict):
                    sections[name] |= value.get("init_args") or {} if "class_path" in value else value
                elif name not in _NOT_ARGUMENTS and value is not None:
                    sections.setdefault("cli", {})[name] = value
    return sections


def fork_from(trainer: Trainer, ckpt_path: Any, experiment: Experiment) -> dict[str, Any]:
    """Return the config's ``resume`` section if ``fit`` is given a checkpoint to start from, and else {}."""
    if ckpt_path is None and trainer._checkpoint_connector._user_managed:
        ckpt_path = trainer.ckpt_path
    if not ckpt_path or ckpt_path in ("last", "hpc"):  # Lightning's words for what a run does by itself
        return {}
    return experiment.fork_from("ckpt_path", ckpt_path)


def _determinism() -> bool | str | None:
    if not torch.are_deterministic_algorithms_enabled():
        return None
    return "warn" if torch.is_deterministic_algorithms_warn_only_enabled() else True


def _describe(part: object) -> dict[str, Any]:
    """Describe an object by its saved hyperparameters, and the constructor's arguments that it keeps by name."""
    kept = vars(part) | vars(part).get("_modules", {})
    arguments = {name: kept[name] for name in inspect.signature(type(part).__init__).parameters if name in kept}
    saved = {name: _opened(value) for name, value in dict(getattr(part, "hparams", {})).items()}
    described: dict[str, Any] = _plain(arguments | saved)
    return {"_target_": _name(type(part))} | {k: v for k, v in described.items() if not k.startswith("_")}


def _opened(value: Any) -> Any:
    """Expand a hyperparameter: a config object into its plain fields, and a small tensor into its values."""
    if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) <= _MOST_VALUES:
        return value.tolist()
    if callable(value) or isinstance(value, Mapping | argparse.Namespace | enum.Enum | os.PathLike):
        return value
    fields = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    if not fields:
        return value
    return {"_target_": _name(type(value))} | {k: _opened(v) if is_dataclass(v) else v for k, v in fields.items()}


def _describe_data(data: Any) -> dict[str, Any]:
    if is_a(data, "LightningDataModule"):
        return _describe(data)
    if isinstance(data, Mapping | list | tuple) and len(data) <= 100:
        loaders = data.items() if isinstance(data, Mapping) else enumerate(data)
        return {str(name): _describe_data(loader) for name, loader in loaders}
    return {"_target_": _name(type(getattr(data, "dataset", data))), "batch_size": getattr(data, "batch_size", None)}


def _plain(value: Any) -> Any:
    """Convert a value to plain data. An object becomes its class's name, and a torch module a list of its layers."""
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, partial):
        return {"_target_": _plain(value.func), "_args_": _plain(value.args), **_plain(value.keywords)}
    if isinstance(value, torch.nn.Module):
        return [f"{_name(type(module))}({_sizes(module)})" for module in value.modules()]
    with suppress(ConfigError):
        if getattr(value, "ndim", 0) == 0:
            return plain.values(value)
    return _name(value if hasattr(value, "__qualname__") else type(value))


def _sizes(module: torch.nn.Module) -> str:
    """Describe the sizes of one of torch's own layers. Another's text may hold an address, which varies by launch."""
    return module.extra_repr() if type(module).__module__.startswith("torch.nn.") else ""


def _name(named: Any) -> str:
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}"
