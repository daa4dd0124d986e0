"""Changes a framework's objects from outside, where it has no hook for what a front end needs."""

import inspect
import pkgutil
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from types import CodeType
from typing import Any

from expmgr.errors import ExpmgrError
from expmgr.interpreter.bytecode import assigns_attribute

_users = Counter[tuple[type, str]]()
_methods: dict[tuple[type, str], tuple[Any, Any]] = {}  # each original, and what has replaced it


@cache
def extended(base: type, mixin: type, name: str | None = None) -> Any:
    """Return a subclass of ``base`` whose methods are overridden by those of ``mixin``."""
    kind = type(base)(name or mixin.__name__, (mixin, base), {"__module__": mixin.__module__})
    # A loader's worker that is not forked gets a copy of the whole trainer, if a datamodule's method is its collate_fn.
    ForkingPickler.register(kind, lambda _: (_blank, (base,)))
    return kind


@contextmanager
def recast(instance: object, mixin: type, **attributes: Any) -> Iterator[None]:
    """Add a mixin and some attributes to an object for this block, and remove them afterwards.

    The object's class keeps its name, which the user's own methods may write into a file. A loader's worker gets the
    object without the mixin. A mixin must annotate each attribute that it sets later, so that those are removed too.
    """

    def as_it_was(each: Any) -> Any:
        return _blank, (original,), {name: value for name, value in each.__getstate__().items() if name not in added}

    original: type = instance.__class__
    # Only the names, since the pickler's table would keep the values alive.
    added = attributes.keys() | (inspect.get_annotations(mixin).keys() - vars(instance).keys())
    instance.__class__ = extended(original, mixin, original.__name__)
    ForkingPickler.register(type(instance), as_it_was)
    vars(instance).update(attributes)
    try:
        yield
    finally:
        instance.__class__ = original
        for name in added:
            vars(instance).pop(name, None)


def _blank(kind: type) -> object:
    return object.__new__(kind)


def patch_while_alive(user: object, kind: type, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace the method ``name`` of ``kind`` by ``wrap(method)``, until every ``user`` is garbage-collected.

    Patching the class, and not an instance, keeps trainers picklable.
    """
    key = kind, name
    if key not in _methods:
        original = getattr(kind, name)
        _methods[key] = original, wrap(original)
        setattr(kind, name, _methods[key][1])
    _users[key] += 1
    weakref.finalize(user, _release, key)


def _release(key: tuple[type, str]) -> None:
    _users[key] -= 1
    if not _users[key] and getattr(*key) is _methods[key][1]:  # another library may have wrapped it since
        setattr(*key, _methods.pop(key)[0])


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
