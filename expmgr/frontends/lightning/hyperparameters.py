"""Saved hyperparameters as plain values without secrets, so that a safe load opens the checkpoint anywhere."""

import argparse
import dataclasses
import enum
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import ListConfig

from expmgr.config.secrets import MASK, Secrets
from expmgr.state.trees import first_unequal_path

TYPE_KEYS = ("hparams_type", "datamodule_hparams_type")
KEYS = ("hyper_parameters", "datamodule_hyper_parameters")


class _NotPlainError(Exception):
    pass


def plain_hyperparameters(given: Mapping[str, Any], secrets: Secrets, dropped: Callable[[str], None]) -> dict[str, Any]:
    """A resume builds the model from its config, so what has no plain form can be left out."""
    plain = {}
    for name, value in given.items():
        try:
            plain[name] = _plain(value, secrets)
        except _NotPlainError:
            dropped(name)
    return secrets.mask_config(plain, {})


def without_secrets(given: Any, secrets: Secrets) -> Any:
    """For the user's own loggers and checkpoints: only the values that hold a secret are replaced."""
    masked = plain_hyperparameters(given, secrets, lambda _: None).items()
    changed = {name: value for name, value in masked if first_unequal_path(value, _plain(given[name], None))}
    return dict(given) | changed if changed else given


def _plain(value: Any, secrets: Secrets | None) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | os.PathLike):
        if secrets is None:
            return str(value)
        return MASK if str(value) in secrets.values else secrets.scrub(str(value))
    if value is None or isinstance(value, bool | int | float | bytes | torch.Tensor | torch.dtype | torch.device):
        return value
    if isinstance(value, argparse.Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple | ListConfig):
        return (tuple if isinstance(value, tuple) else list)(_plain(item, secrets) for item in value)
    if isinstance(value, partial) and hasattr(value.func, "__qualname__"):
        # As the config spells it. Hydra's instantiate turns it back.
        target = {"_target_": f"{value.func.__module__}.{value.func.__qualname__}", "_partial_": True}
        return target | _plain(value.keywords | ({"_args_": list(value.args)} if value.args else {}), secrets)
    raise _NotPlainError
