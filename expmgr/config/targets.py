"""Checks each ``_target_``, and the keys beside it, before anything is built."""

import inspect
from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any

from expmgr.errors import ConfigError, did_you_mean

_HYDRAS_KEYS = {"_target_", "_partial_", "_recursive_", "_convert_", "_args_"}


def check_targets(key: str, config: Any, supplied: Collection[str] = ()) -> Collection[str]:
    """Raise for a bad ``_target_`` or argument, and return the names of the outermost target's arguments."""
    takes: Collection[str] = ()
    if isinstance(config, Mapping) and "_target_" in config:
        takes = _check_arguments(key, _locate(f"{key}._target_", str(config["_target_"])), config, supplied)
        if config.get("_recursive_") is False:
            return takes
    if isinstance(config, Mapping | list):
        for name, inner in config.items() if isinstance(config, Mapping) else enumerate(config):
            check_targets(f"{key}.{name}", inner)
    return takes


def _locate(key: str, path: str) -> Any:
    found: Any = None
    parts = path.split(".")
    if not all(part.isidentifier() for part in parts):
        raise ConfigError(key, f"{path!r} is not a dotted name. Write it as package.module.Class.")
    for depth, part in enumerate(parts):
        if depth and hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join(parts[: depth + 1])
        try:
            found = import_module(module)
        except ModuleNotFoundError as error:
            if not module.startswith(error.name or module):
                raise ConfigError(key, f"{module} needs {error.name}, which is not installed. Install it.") from None
            if not depth:
                fix = "Install it, or run from the folder that holds it."
                raise ConfigError(key, f"there is no module {module}. {fix}") from None
            hint = did_you_mean(part, dir(found)) or "Check the spelling."
            raise ConfigError(key, f"{'.'.join(parts[:depth])} has no {part}. {hint}") from None
    if not callable(found):
        raise ConfigError(key, f"{path} is not a class or a function. Name one.")
    return found


def _check_arguments(key: str, target: Any, config: Mapping[str, Any], supplied: Collection[str]) -> Collection[str]:
    try:
        parameters = inspect.signature(target).parameters.values()
    except ValueError:  # written in C
        return ()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in config:
            if name not in named and name not in _HYDRAS_KEYS:
                hint = did_you_mean(str(name), named) or f"It takes {', '.join(named) or 'none'}."
                raise ConfigError(f"{key}.{name}", f"{config['_target_']} has no such argument. {hint}")
    if not config.get("_partial_") and "_args_" not in config:
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in config and name not in supplied:
                raise ConfigError(f"{key}.{name}", f"{config['_target_']} needs it. Add +{key}.{name}=...")
    return named
