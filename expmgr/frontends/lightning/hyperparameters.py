"""Saved hyperparameters as plain values without secrets, so that a safe load opens the checkpoint anywhere."""

import argparse
import dataclasses
import enum
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import ListConfig

from expmgr.config.secrets import MASK, Secrets
from expmgr.state.trees import first_unequal_path, leaves_by_path

log = logging.getLogger(__name__)

TYPE_KEYS = ("hparams_type", "datamodule_hparams_type")
KEYS = ("hyper_parameters", "datamodule_hyper_parameters")


class _NotPlainError(Exception):
    pass


def with_plain_values(checkpoint: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    """A resume builds the model from its config, so what has no plain form can be left out."""
    plain = {key: _plain_part(checkpoint[key], secrets) for key in KEYS if key in checkpoint}
    # In place of OmegaConf's class. Given any string, Lightning loads them as a dict with attribute access.
    return checkpoint | plain | {key: "AttributeDict" for key in TYPE_KEYS if key in checkpoint}


def warn_of_objects(owner: Any) -> None:
    """``load_from_checkpoint`` would build another model without a word, from the constructor's defaults."""
    given = dict(getattr(owner, "hparams", {}))
    plain = _plain_part(given, Secrets())
    left_out = [name for name in given if name not in plain]
    changed = [name for name in plain if any(map(_loses_its_class, leaves_by_path(given[name]).values()))]
    parts = [
        f"{verb} {', '.join(names)}"
        for verb, names in (("leave out", left_out), ("keep only the plain values of", changed))
        if names
    ]
    if parts:
        log.warning(
            "Some hyperparameters of %s are objects, so checkpoints %s. Pass those to load_from_checkpoint, or store "
            "them with checkpoint.keep_objects=true and resume.trust_pickle=true.",
            type(owner).__name__,
            " and ".join(parts),
        )


def without_secrets(given: Any, secrets: Secrets) -> Any:
    """For the user's own loggers and checkpoints: only the values that hold a secret are replaced."""
    masked = _plain_part(given, secrets).items()
    changed = {name: value for name, value in masked if first_unequal_path(value, _plain(given[name], None))}
    return dict(given) | changed if changed else given


def _plain_part(given: Mapping[str, Any], secrets: Secrets) -> dict[str, Any]:
    plain = {}
    for name, value in given.items():
        with suppress(_NotPlainError):
            plain[name] = _plain(value, secrets)
    return secrets.mask_config(plain, {})


def _loses_its_class(value: Any) -> bool:
    return isinstance(value, enum.Enum | argparse.Namespace | partial) or dataclasses.is_dataclass(value)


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
