"""Pickles the objects among the changed values, with references to those that every launch builds for itself."""

import io
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from expmgr.state.audit.walk import Entry, Rules, is_a_service
from expmgr.state.safe_pickle import DataUnpickler

_SHARED = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, Dataset, DataLoader)


class ObjectPickler:
    """Pickles and unpickles objects among the ``entries`` of one walk."""

    def __init__(
        self, entries: Mapping[str, Entry], rules: Rules, changed: Collection[str] = (), made: Collection[str] = ()
    ) -> None:
        """``changed`` lists the paths that training has changed, and ``made`` those that a launch does not build."""
        self._entries, self._rules, self._changed = entries, rules, changed
        self._built = {path: entry.value for path, entry in entries.items() if path not in made}

    def dumps(self, value: object, path: str, encode: Callable[[Any], Any], check: Callable[[Any], None]) -> Any:
        """Return the pickle of the value at a path, and the tensors that it refers to.

        The tensors go through ``encode``. ``check`` is called on every string and dict, and may raise.
        """
        file, parts, numbers = io.BytesIO(), list[Any](), dict[int, tuple[int, object]]()

        def refer(item: Any) -> Any:
            if isinstance(item, str | bytes | dict):
                check(item)
            place = self._places.get(id(item))
            if place and (place[0] == "type" or not f"{place[1]}.".startswith(f"{path}.")):
                return place
            if type(item) in (torch.Tensor, torch.nn.Parameter):
                if id(item) not in numbers:
                    numbers[id(item)] = len(parts), item
                    parts.append(encode(item))
                return "tensor", numbers[id(item)][0], item.requires_grad if type(item) is not torch.Tensor else None
            if isinstance(item, torch.Tensor | Iterator | Dataset | DataLoader) or is_a_service(item, self._rules):
                raise pickle.PicklingError(type(item).__name__)
            return None

        pickler = pickle.Pickler(file, protocol=4)
        pickler.persistent_id = refer  # type: ignore[method-assign]
        pickler.dump(value)
        return file.getvalue(), parts

    def loads(self, data: bytes, tensors: list[torch.Tensor]) -> Any:
        made: dict[int, torch.Tensor] = {}

        def look_up(reference: tuple[str, Any, Any]) -> Any:
            form, place, detail = reference
            if form == "tensor":
                tensor = tensors[place]
                return made.setdefault(place, tensor if detail is None else torch.nn.Parameter(tensor, detail))
            found = self._entries[place].value if place in self._entries else None
            if type(found).__qualname__ != detail:
                raise pickle.UnpicklingError(f"{place} is not of type {detail} in this launch")
            return type(found) if form == "type" else found

        file = io.BytesIO(data)
        unpickler = pickle._Unpickler(file) if self._rules.trusts_pickles else DataUnpickler(file, self._held)
        unpickler.persistent_load = look_up  # type: ignore[method-assign, assignment]
        return unpickler.load()

    @cached_property
    def _places(self) -> dict[int, tuple[str, str, str]]:
        """The first path of each object that a pickle refers to, and of an instance of each class."""
        places: dict[int, tuple[str, str, str]] = {}
        for path, value in self._built.items():
            kind = type(value)
            is_shared = isinstance(value, _SHARED) or callable(value) or is_a_service(value, self._rules)
            if is_shared and (path not in self._changed or isinstance(value, torch.nn.Parameter)):
                places.setdefault(id(value), ("object", path, kind.__qualname__))
            if kind.__module__ != "builtins":
                places.setdefault(id(kind), ("type", path, kind.__qualname__))
        return places

    @cached_property
    def _held(self) -> list[object]:
        values = self._built.values()
        return [*filter(callable, values), *set(map(type, values))]
