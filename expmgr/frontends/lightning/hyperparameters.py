"""Stores hyperparameters in a checkpoint without their secrets, and so that a resume need not unpickle objects."""

import argparse
import dataclasses
import enum
import logging
import os
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig

from expmgr.checkpoints.pickled import Pickled
from expmgr.config.schema import Settings
from expmgr.config.secrets import MASK, Secrets
from expmgr.state.trees import address_of, first_unequal_path, leaves_by_path, tensors_in

log = logging.getLogger(__name__)

TYPE_KEYS = ("hparams_type", "datamodule_hparams_type")
KEYS = ("hyper_parameters", "datamodule_hyper_parameters")


_SCALARS = (bool, int, float, str, bytes, type(None), torch.Tensor, torch.dtype, torch.device)


class _NotPlainError(Exception):
    pass


class StoredHyperparameters:
    """Stores one fit's hyperparameters. Objects are pickled at each save, since training may change them."""

    def __init__(self, module: Any, settings: Settings, secrets: Secrets) -> None:
        self._module, self._settings, self._secrets = module, settings, secrets
        self._unstorable: set[str] = set()

    def put_into(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint with its hyperparameters replaced by copies that have no secrets and load safely."""
        given = {key: dict(checkpoint[key]) for key in KEYS if key in checkpoint}
        stored = {key: plain_part(values, self._secrets) for key, values in given.items()}
        if self._settings.checkpoint.keep_objects:
            self._add_objects(stored, given, checkpoint["state_dict"])
        # In place of OmegaConf's class. Given any string, Lightning loads them as a dict with attribute access.
        return checkpoint | stored | {key: "AttributeDict" for key in TYPE_KEYS if key in checkpoint}

    def _add_objects(self, stored: dict[str, Any], given: dict[str, Any], weights: Mapping[str, Any]) -> None:
        # Lightning has dropped what it cannot pickle, and the constructor's default must not take its place.
        for name, value in vars(self._module).get("_hparams_initial", {}).items():
            if name not in self._module.hparams:
                given.setdefault(KEYS[0], {})[name] = value
        # Configs and paths alone are not worth a file that a safe load refuses.
        needs_pickle = any(_holds_objects(values) for values in given.values()) or self._settings.resume.trust_pickle
        for key, values in given.items():
            for name, value in values.items():
                if self._secrets.hides_attribute(str(name), is_text=False) and isinstance(
                    value, Mapping | list | tuple
                ):
                    stored[key][name] = stored[key].get(name, MASK)
                elif needs_pickle and _holds_objects(value, (*_SCALARS, np.generic), (dict, list, tuple)):
                    stored.setdefault(key, {})[name] = self._pickled(name, value, weights)
                elif isinstance(value, DictConfig | ListConfig):
                    stored[key][name] = _with_attributes(stored[key][name])

    def _pickled(self, name: str, value: Any, weights: Mapping[str, Any]) -> Pickled | str:
        advice = f"pass {name}=... to load_from_checkpoint"
        if name not in self._unstorable:
            try:
                return Pickled.of(value, self._secrets, set(map(address_of, tensors_in(weights))) - {None})
            except Exception as error:  # pickling runs the object's own code
                log.warning("The hyperparameter %s cannot be stored (%s), so %s.", name, error, advice)
                self._unstorable.add(name)
        return f"<not stored: {advice}>"


def warn_of_objects(owner: Any) -> None:
    """Warn of hyperparameters that are objects and so are not stored in full.

    ``load_from_checkpoint`` would silently build another model from the constructor's defaults.
    """
    given = dict(getattr(owner, "hparams", {}))
    plain = plain_part(given, Secrets())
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
            "them with checkpoint.keep_objects=true.",
            type(owner).__name__,
            " and ".join(parts),
        )


def without_secrets(given: Any, secrets: Secrets) -> Any:
    """Mask the hyperparameters for the user's own loggers and checkpoints. Only values with a secret are replaced."""
    masked = plain_part(given, secrets).items()
    changed = {name: value for name, value in masked if first_unequal_path(value, _plain(given[name], None))}
    return dict(given) | changed if changed else given


def plain_part(given: Mapping[str, Any], secrets: Secrets) -> dict[str, Any]:
    plain = {}
    for name, value in given.items():
        with suppress(_NotPlainError):
            plain[name] = _plain(value, secrets)
    return secrets.mask_config(plain, {})


def _holds_objects(
    value: Any,
    scalars: tuple[type, ...] = (*_SCALARS, np.generic, PurePath),
    containers: tuple[type, ...] = (dict, list, tuple, DictConfig, ListConfig),
) -> bool:
    """Tell whether a value is or holds anything but these scalars and containers."""
    if type(value) in containers:
        items = [*value, *value.values()] if isinstance(value, Mapping) else value
        return any(_holds_objects(item, scalars, containers) for item in items)
    return isinstance(value, enum.Enum) or not isinstance(value, scalars)


def _with_attributes(value: Any) -> Any:
    """Let ``config.lr`` work on a plain copy of a config. A safe load keeps the attributes of an ``OrderedDict``."""
    if isinstance(value, list):
        return [_with_attributes(item) for item in value]
    if not isinstance(value, dict):
        return value
    config = OrderedDict((key, _with_attributes(item)) for key, item in value.items())
    vars(config).update(
        (key, item) for key, item in config.items() if isinstance(key, str) and not hasattr(config, key)
    )
    return config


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
        return MASK if str(value) in secrets.values else secrets.mask_value(str(value))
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
