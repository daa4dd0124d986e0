"""Checks at start-up that a framework is a tested release, and has the private names that a front end relies on."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any

from expmgr.errors import ExpmgrError
from expmgr.interpreter.bytecode import assigns_attribute


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def refuse_unknown_release(
    project: str, version: str, missing: Sequence[str], oldest: tuple[int, ...], newest: tuple[int, ...]
) -> None:
    """Raise if a framework has ``missing`` names, or is not a tested release. A ``newest`` of (5,) takes any 5.x."""
    if missing or release_of(version) < oldest or release_of(version)[: len(newest)] > newest:
        problem = f"lacks {', '.join(missing)}" if missing else "has a loop that expmgr is not tested with"
        first, last = (".".join(map(str, (*each, "x")[:2])) for each in (oldest, newest))
        raise ExpmgrError(
            f"{project} {version} {problem}, so a resumed run could silently differ. Install a release from {first} "
            f"to {last}, or upgrade expmgr."
        )


def missing_names(owners: Mapping[str, str]) -> list[str]:
    """List the names that a framework lacks. ``owners`` gives those expected of each ``module`` or ``module:Class``.

    To override or to set a name that is gone does nothing and raises nothing, so each front end checks its own list at
    start-up. A class has a name if it defines or declares it, or if one of its methods assigns it. A function
    in the place of a class has the attributes that it assigns.
    """
    missing = []
    for path, names in owners.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing.append(path.rpartition(":")[2])
            continue
        missing += [f"{path.rpartition(':')[2]}.{name}" for name in names.split() if not _has(owner, name)]
    return missing


def _has(owner: Any, name: str) -> bool:
    if inspect.ismodule(owner):
        return hasattr(owner, name)
    definitions = owner.__mro__ if isinstance(owner, type) else [owner]
    if any(name in vars(each) or name in inspect.get_annotations(each) for each in definitions):
        return True
    return any(assigns_attribute(code, name) for each in definitions for code in _as_installed(each))


def _as_installed(definition: Any) -> list[CodeType]:
    """Return the code of a class or function from its module's file, since a script may have wrapped the live one."""
    return [code for code in _defined_in(definition.__module__) if code.co_name == definition.__name__]


@cache
def _defined_in(module: str) -> list[CodeType]:
    with suppress(KeyError, AttributeError, ImportError):  # a module that is built in, or frozen, has no such file
        loader: Any = sys.modules[module].__loader__
        return [each for each in loader.get_code(module).co_consts if isinstance(each, CodeType)]
    return []
