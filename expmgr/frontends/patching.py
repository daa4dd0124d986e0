"""Changes a framework's objects from outside, where it has no hook for what a front end needs."""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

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
