"""From configs and Python arguments to the plain values that can be hashed and stored."""

import argparse
import dataclasses
import enum
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from expmgr.config.checks import explain, unknown_key
from expmgr.config.schema import KEYS_THAT_ARE_NOT_TEXT, TRAINER_DEFAULTS
from expmgr.config.tree import change_leaves
from expmgr.errors import ConfigError


def resolved_and_not(config: DictConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise explain(error) from None
    return values(resolved), cast(dict[str, Any], OmegaConf.to_container(config))


def decoded(config: Mapping[str, Any]) -> dict[str, Any]:
    """``${oc.env:...}`` gives nothing but text. Where one of expmgr's keys takes something else, read it as that."""

    def decode(key: str, value: Any) -> Any:
        if not isinstance(value, str) or key not in KEYS_THAT_ARE_NOT_TEXT:
            return value
        with suppress(OmegaConfBaseException):
            read = OmegaConf.to_container(OmegaConf.create(["${oc.decode:${1}}", value]), resolve=True)
            if isinstance(read, list) and not isinstance(read[0], str):
                return read[0]
        return value

    return change_leaves(config, decode)


def values(given: Any, key: str = "") -> Any:
    if isinstance(given, enum.Enum):
        return given.name
    if isinstance(given, os.PathLike | timedelta):
        return str(given)
    if isinstance(given, argparse.Namespace) or (dataclasses.is_dataclass(given) and not isinstance(given, type)):
        given = vars(given)
    if isinstance(given, Mapping):
        return {name: values(item, f"{key}.{name}".lstrip(".")) for name, item in given.items()}
    if isinstance(given, list | tuple | ListConfig):
        return [values(item, key) for item in given]
    if type(given).__module__ == "numpy":
        return given.tolist()
    if given is None or isinstance(given, str | int | float):
        return given
    raise ConfigError(key, f"a {type(given).__name__} cannot name a run. Use numbers, strings, lists and dicts.")


def trainer_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Objects, such as callbacks and strategies, show nothing that could be hashed and are left out."""
    found = {}
    for name, value in arguments.items():
        if name not in TRAINER_DEFAULTS:
            raise unknown_key(f"trainer.{name}")
        with suppress(ConfigError):
            if (plain := values(value)) != []:
                found[name] = plain
    return found
