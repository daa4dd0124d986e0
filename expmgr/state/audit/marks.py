"""Keeps a snapshot of attributes at the last boundary, for a later save. A full walk at each step is too slow."""

import array
import copy
from collections import deque
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from expmgr.objects import Slots
from expmgr.state.audit.code_state import Variable
from expmgr.state.audit.describe import FEW_ITEMS, is_a_table
from expmgr.state.audit.walk import Slot
from expmgr.state.randomness import GENERATOR_TYPES
from expmgr.state.trees import copy_together, size_of

_COPIED_BYTES = 1 << 18
_MUTABLE = (list, deque, set, dict, bytearray, array.array, torch.Tensor, np.ndarray, *GENERATOR_TYPES)


class AttributeMarks:
    """Keeps shallow copies of some objects' attributes, and deeper ones of those that have been seen to change."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[MutableMapping[str, Any], set[str]]] = {}
        self._copies: dict[int, dict[str, Any]] = {}
        self._uncopied: list[tuple[Any, int | None]] = []
        self._tensors: dict[int, torch.Tensor] = {}  # copies, by the id of the original
        self.originals: dict[int, int] = {}  # the id of each copied value's original

    def add(self, table: MutableMapping[str, Any], *names: str) -> None:
        self._tables.setdefault(_key(table), (table, set()))[1].update(names)

    def mark(self) -> None:
        self._uncopied, self.originals = [], {}
        values = (table.get(name) for table, names in self._tables.values() for name in names)
        self._tensors = copy_together(v for v in values if type(v) is torch.Tensor and size_of(v) <= _COPIED_BYTES)
        self._copies = {
            key: dict(table) | {name: self._copy(table[name]) for name in names if name in table}
            for key, (table, names) in self._tables.items()
        }

    def knows(self, slot: Slot | None, value: Any, live: dict[int, dict[str, Any]]) -> bool:
        """Tell whether this value is known to be as it was at the snapshot, and not changed in place since.

        Call it inside ``rolled_back``, with the ``live`` attributes that it yields.
        """
        if slot is None or _key(slot.table) not in self._copies:
            return False
        moved = {id(kept) for kept, version in self._uncopied if version is None or version != kept._version}
        if id(value) in moved or (isinstance(value, list) and moved.intersection(map(id, value[:FEW_ITEMS]))):
            return False
        attribute = slot.table[slot.name]
        is_copy = slot.name in self._tables[_key(slot.table)][1]
        return is_copy or not _is_mutable(attribute) or attribute is not live[_key(slot.table)].get(slot.name)

    @contextmanager
    def rolled_back(self) -> Iterator[dict[int, dict[str, Any]]]:
        """Put the attributes back as they were at the snapshot for this block, and yield the live ones."""
        live = {key: dict(self._tables[key][0]) for key in self._copies}
        self._install(self._copies)
        try:
            yield live
        finally:
            self._install(live)

    def _install(self, contents: dict[int, dict[str, Any]]) -> None:
        for key, content in contents.items():
            table = self._tables[key][0]
            for name in table.keys() - content.keys():
                del table[name]
            table.update(content)

    def _copy(self, value: Any) -> Any:
        if not _is_mutable(value) or isinstance(value, torch.nn.Parameter):
            return value
        duplicate: Any
        if isinstance(value, torch.Tensor):
            if size_of(value) > _COPIED_BYTES:
                self._uncopied.append((value, None if value.is_inference() else value._version))
                return value
            duplicate = self._tensors.pop(id(value)) if id(value) in self._tensors else value.detach().clone()
        elif isinstance(value, np.ndarray) and value.nbytes > _COPIED_BYTES:
            self._uncopied.append((value, None))
            return value
        elif isinstance(value, GENERATOR_TYPES):
            duplicate = copy.deepcopy(value)
        else:
            duplicate = copy.copy(value)
            # A list that holds tensors or is long is one that grows, and what is already in it stays as it is.
            if isinstance(value, dict | list) and len(value) <= FEW_ITEMS:
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if isinstance(value, dict) or not isinstance(item, torch.Tensor):
                        duplicate[key] = self._copy(item)
                    elif not item.is_inference():
                        self._uncopied.append((item, item._version))
        self.originals[id(duplicate)] = id(value)
        return duplicate


def _is_mutable(value: object) -> bool:
    return isinstance(value, _MUTABLE) or is_a_table(value)


def _key(table: MutableMapping[str, Any]) -> int:
    """Identify a table by the object behind it, since each walk makes new ``Variable`` and ``Slots`` views."""
    if isinstance(table, Variable):
        return hash((id(table.owner), table.name))
    return id(table.owner if isinstance(table, Slots) else table)
