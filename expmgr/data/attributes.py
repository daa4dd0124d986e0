"""Copies a dataset's attributes shallowly, to see what a call has changed in it and to undo that."""

import copy
import operator
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from expmgr.data.inspection import is_stateful
from expmgr.objects import breadth_first
from expmgr.state.arrays import dense_parts, hash_whole
from expmgr.state.randomness import GENERATOR_TYPES, get_state, set_state

_MOST_PARTS = 2_000
_MOST_FOLLOWED = 200  # of a container's items
_MOST_COPIED_ITEMS = 100_000
_MOST_COPIED_BYTES = 1 << 16
_NUMBERS = (int, float, np.number, type(None))
_ABSENT: Any = object()


class Change(NamedTuple):
    """Holds one attribute's value before and after an assignment. ``attributes`` is its object's ``vars``."""

    attributes: dict[str, Any]
    name: str
    before: Any
    after: Any

    def stands(self) -> bool:
        return _is_same(self.attributes.get(self.name, _ABSENT), self.after)

    def undo(self) -> None:
        self._set(self.before)

    def redo(self) -> None:
        self._set(self.after)

    def _set(self, value: Any) -> None:
        if value is _ABSENT:
            self.attributes.pop(self.name, None)
        else:
            self.attributes[self.name] = value


class Attributes:
    """Keeps a shallow copy of a dataset's attributes, containers, small arrays and random generators.

    It follows only the objects that the dataset is made of. A connection or a model that it holds is left alone.
    """

    def __init__(self, root: Any) -> None:
        self._objects: list[tuple[type, dict[str, Any], dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        deque(breadth_first([root], partial(self._copy, package=_package(root)), _MOST_PARTS), maxlen=0)

    def loaded(self) -> set[tuple[type, str]]:
        """Return the (class, name) of each attribute that a lazy load or a cache has filled since the copy was made.

        The other attributes that were assigned on the same object are included, such as an ``is_loaded`` flag.
        """
        filled = {id(live) for live, then in self._containers if _has_gained_data(live, then)}
        changes, found = self.changes(), set[tuple[type, str]]()
        for kind, live, then in self._objects:
            names = {name for name, value in live.items() if id(value) in filled or _is_filled(then.get(name), value)}
            if names:
                names |= {change.name for change in changes if change.attributes is live}
            found |= {(kind, name) for name in names}
        return found

    def changes(self) -> list[Change]:
        """List the attributes that have been assigned other values since the copy was made."""
        found = (
            Change(live, name, then.get(name, _ABSENT), live.get(name, _ABSENT))
            for _, live, then in self._objects
            for name in then | live
        )
        return [change for change in found if not _is_same(change.before, change.after)]

    def restore(self) -> None:
        for change in self.changes():
            change.undo()
        for live, then in self._containers:
            if len(live) != len(then) or not all(map(operator.is_, _members(live), _members(then))):
                live.clear()
                (live.extend if isinstance(live, list | deque) else live.update)(then)
        for live, then in self._arrays:
            if live.shape == then.shape and hash_whole(live) != hash_whole(then):
                live[...] = then
        for generator, state in self._generators:
            set_state(generator, state)

    def _copy(self, item: Any, package: str) -> Iterator[Any]:
        """Keep a copy of one item, and yield the objects inside it."""
        if isinstance(item, dict | list | deque | set | tuple):
            if not isinstance(item, tuple) and len(item) <= _MOST_COPIED_ITEMS:
                self._containers.append((item, dict(item) if isinstance(item, dict) else list(item)))
            yield from islice(item.values() if isinstance(item, dict) else item, _MOST_FOLLOWED)
        elif isinstance(item, torch.Tensor | np.ndarray):
            if _is_small_and_private(item):
                self._arrays += [(part, copy.deepcopy(part)) for part in dense_parts(item)]
        elif isinstance(item, GENERATOR_TYPES):
            if item is not torch.default_generator and not isinstance(item, random.SystemRandom):
                self._generators.append((item, get_state(item)))
        elif _is_part(item, package):
            self._objects.append((type(item), vars(item), dict(vars(item))))
            yield from vars(item).values()


def _is_part(item: Any, package: str) -> bool:
    if type(getattr(item, "__dict__", None)) is not dict or isinstance(item, torch.nn.Module):
        return False
    holds_data = hasattr(type(item), "__iter__") or hasattr(type(item), "__getitem__")
    return holds_data or is_stateful(type(item)) or is_dataclass(item) or _package(item) == package


def _is_filled(before: Any, now: Any) -> bool:
    was_empty = before is None or (isinstance(before, dict | list | tuple | str) and not before)
    return was_empty and now is not before and not isinstance(now, (*_NUMBERS, *GENERATOR_TYPES))


def _has_gained_data(live: Any, then: Any) -> bool:
    """Tell whether a container holds new items other than numbers, which would be counts and not data."""
    known = set(map(id, then.values() if isinstance(then, dict) else then))
    items = live.values() if isinstance(live, dict) else live
    return any(id(item) not in known and not isinstance(item, _NUMBERS) for item in items)


def _is_small_and_private(array: "torch.Tensor | np.ndarray[Any, Any]") -> bool:
    """Tell whether to copy an array. A shared or mapped one is not copied, as other processes may write to it."""
    if isinstance(array, np.ndarray):
        return array.flags.owndata and array.nbytes <= _MOST_COPIED_BYTES
    plain = type(array) is torch.Tensor and array.is_cpu and array.layout == torch.strided and not array.is_nested
    return plain and array.untyped_storage().nbytes() <= _MOST_COPIED_BYTES and not array.is_shared()


def _package(item: Any) -> str:
    return str(type(item).__module__).partition(".")[0]


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_same(left: Any, right: Any) -> bool:
    return left is right or (type(left) is type(right) and type(left) in (int, float, str) and left == right)
