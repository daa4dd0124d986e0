"""Looks inside other people's objects without running any of their code."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import cache, reduce
from typing import Any, TypeVar

T = TypeVar("T")


def attributes_of(item: object) -> dict[str, Any]:
    """Return an object's own ``vars``, or an empty dict if it has none."""
    with suppress(AttributeError, TypeError):
        if isinstance(attributes := object.__getattribute__(item, "__dict__"), dict):
            return attributes
    return {}


def imported(module: str, name: str) -> Any:
    """Return what a qualified name stands for in a module that is imported already, or else None."""
    with suppress(KeyError, TypeError):
        return reduce(lambda owner, part: vars(owner)[part], name.split("."), sys.modules[module])
    return None


def breadth_first(roots: Iterable[T], children: Callable[[T], Iterable[T]], most: int) -> Iterator[T]:
    """Yield at most this many objects, each once, and nearest first. Numbers and text are skipped."""
    pending, seen = deque(roots), dict[int, T]()
    while pending and len(seen) < most:
        item = pending.popleft()
        if type(item) not in (int, float, bool, str, bytes, type(None)) and id(item) not in seen:
            seen[id(item)] = item
            yield item
            pending.extend(children(item))


class Slots(MutableMapping[str, Any]):
    """Gives an object's ``__slots__`` the form of its ``vars``."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self.owner, name)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self.owner, name)

    def __iter__(self) -> Iterator[str]:
        kind: type = type(self.owner)
        return (name for name in slot_names(kind) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@cache
def slot_names(kind: type) -> list[str]:
    declared = (vars(base).get("__slots__", ()) for base in kind.__mro__)
    return [name for names in declared for name in ([names] if isinstance(names, str) else names) if name[:2] != "__"]
