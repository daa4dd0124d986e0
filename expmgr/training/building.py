"""Objects from configs, with a short message where a config is wrong."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from omegaconf import DictConfig, OmegaConf

from expmgr.config.schema import TRAINER_DEFAULTS
from expmgr.config.targets import check_targets
from expmgr.console import count
from expmgr.errors import ConfigError
from expmgr.training.progress_bar import DefaultBar
from expmgr.training.support import refuse_unsupported


def build(key: str, config: Any, kind: type, **defaults: Any) -> Any:
    """``defaults`` are for arguments that the target takes and the config leaves out."""
    if not isinstance(config, DictConfig) or "_target_" not in config:
        raise ConfigError(f"{key}._target_", f"is not set. Name a {kind.__name__} class there.")
    takes = check_targets(key, OmegaConf.to_container(config, resolve=True), supplied=defaults)
    built = _instantiate(config, **{k: v for k, v in defaults.items() if k in takes and config.get(k) is None})
    if not isinstance(built, kind):
        raise ConfigError(f"{key}._target_", f"{config._target_} does not give a lightning {kind.__name__}. Name one.")
    return built


def build_trainer(config: DictConfig, arguments: Mapping[str, Any], files: str | None) -> Trainer:
    """``files`` is the run's folder for loggers and callbacks, where the run is on this machine."""
    section = config.get("trainer") or {}
    options = {}
    for name in section:
        if name != "_target_" and repr(value := section[name]) != repr(TRAINER_DEFAULTS[name]):
            if OmegaConf.is_config(value):
                check_targets(f"trainer.{name}", OmegaConf.to_container(value, resolve=True))
                value = _instantiate(value, _convert_="all")
            options[name] = value
    options |= arguments
    root = options.setdefault("default_root_dir", files) or "."
    callbacks = _listed(options.get("callbacks")) + _build_each(config, "callbacks", Callback)
    loggers = _listed(options.get("logger")) + _build_each(config, "loggers", Logger, save_dir=root)
    options |= {"callbacks": callbacks, "logger": loggers or options.get("logger") is True}
    if not options.get("barebones"):
        # Bars and tables are for terminals; a log file gets expmgr's plain lines.
        wanted = {
            "enable_checkpointing": Checkpoint,
            "enable_progress_bar": ProgressBar,
            "enable_model_summary": ModelSummary,
        }
        for name, kind in wanted.items():
            shown = name != "enable_checkpointing" and sys.stdout.isatty()
            options.setdefault(name, shown or any(isinstance(callback, kind) for callback in callbacks))
        if options["enable_progress_bar"] and not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks.append(DefaultBar())
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise ConfigError("trainer", str(error)) from None
    refuse_unsupported(trainer)
    return trainer


def describe_hardware(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} CPU with {count(torch.get_num_threads(), 'thread')}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _build_each(config: DictConfig, section: str, kind: type, **defaults: Any) -> list[Any]:
    entries = (config.get(section) or {}).items()
    return [build(f"{section}.{name!s}", entry, kind, **defaults) for name, entry in entries if entry is not None]


def _listed(value: Any) -> list[Any]:
    return (
        [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list | tuple) else [value]
    )


def _instantiate(config: Any, **arguments: Any) -> Any:
    try:
        return instantiate(config, **arguments)
    except InstantiationException as error:  # the constructor's own traceback is the one that helps
        raise error.__cause__ or error from None
