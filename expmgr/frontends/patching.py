"""Changes a framework's objects from outside, where it has no hook for what a front end needs."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

from expmgr.interpreter.bytecode import assigns_attribute


@cache
def extended(base: type, mixin: type, name: str | None = None) -> Any:
    """Return a subclass of ``base`` whose methods are overridden by those of ``mixin``."""
    kind = type(base)(name or mixin.__name__, (mixin, base), {"__module__": mixin.__module__})
    # A loader's worker that is not forked gets a copy of the whole trainer, if a datamodule's method is its collate_fn.
    ForkingPickler.register(kind, lambda _: (_blank, (base,)))
    return kind


@contextmanager
def recast(instance: object, mixin: type, **attributes: Any) -> Iterator[None]:
    """Give an object a mixin and some attributes for this block. Afterwards it is an ordinary one again.

    Its class keeps its name, which the user's own methods may write into a file. A loader's worker gets the ordinary
    object.
    """

    def as_it_was(each: Any) -> Any:
        return _blank, (original,), {name: value for name, value in each.__getstate__().items() if name not in added}

    original: type = instance.__class__
    added = set(attributes)  # and not their values, which the pickler's table would keep alive
    instance.__class__ = extended(original, mixin, original.__name__)
    ForkingPickler.register(type(instance), as_it_was)
    vars(instance).update(attributes)
    try:
        yield
    finally:
        instance.__class__ = original
        for name in attributes:
            del vars(instance)[name]


def _blank(kind: type) -> object:
    return object.__new__(kind)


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
    if inspect.isfunction(owner):
        return assigns_attribute(inspect.unwrap(owner).__code__, name)
    if not isinstance(owner, type):
        return hasattr(owner, name)
    tables = [vars(base) for base in owner.__mro__]
    if any(name in vars(base) or name in inspect.get_annotations(base) for base in owner.__mro__):
        return True
    members = (getattr(member, "fset", member) for table in tables for member in table.values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any(assigns_attribute(function.__code__, name) for function in functions if inspect.isfunction(function))
