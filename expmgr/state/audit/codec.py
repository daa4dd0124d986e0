"""Converts plain values to and from the forms that a safe load takes, with their types kept."""

import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from expmgr.config.secrets import Secrets
from expmgr.state.audit.describe import is_keyed_by_id, is_plain_key
from expmgr.state.randomness import GENERATOR_TYPES, get_state, set_state

_ATOMS = frozenset({bool, float, complex, type(None), torch.dtype})
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_DEEPEST = 20


class NotPlainError(Exception):
    """The value is an object, or too large."""


class SecretError(NotPlainError):
    """The value holds a secret."""


class Encoder:
    """Encodes values within a budget of bytes. What it returns shares no memory with the value."""

    def __init__(self, secrets: Secrets, most_bytes: float, *, only_words: bool = False) -> None:
        self._secrets, self.bytes_left, self._only_words = secrets, most_bytes, only_words

    def encode(self, value: Any, depth: int = 0) -> Any:
        kind: Any = type(value)
        self._spend(8, depth)
        if kind in _ATOMS or (kind is int and value.bit_length() < 2000):
            return value
        if kind in (bytes, str):
            self._spend(len(value), depth)
            text = value if kind is str else value.decode("latin-1")
            if self._secrets.is_credential(text) or (self._only_words and not self._secrets.is_a_word(text)):
                raise SecretError
            return text if kind is str else ("bytes", text)
        if kind in (torch.Tensor, torch.nn.Parameter) and not is_lazy(value):
            self._spend(value.numel() * value.element_size(), depth)
            return value.detach().clone()
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
            self._spend(value.nbytes, depth)
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return "array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape, raw
        if isinstance(value, GENERATOR_TYPES):
            return "generator", self.encode(get_state(value), depth + 1)
        if isinstance(value, enum.Enum):
            return "enum", _name(kind), value.name
        if isinstance(value, dict | set | frozenset) and not all(map(is_plain_key, value)):
            raise NotPlainError  # a copy of a parameter would not find its entry
        if isinstance(value, dict) and is_keyed_by_id(value):
            raise NotPlainError
        if isinstance(value, dict) and (kind in _DICTS.values() or kind is defaultdict):
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return kind.__name__, factory, [self.encode(item, depth + 1) for item in value.items()]
        if kind in _COLLECTIONS.values() or kind is deque or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            items = [self.encode(item, depth + 1) for item in value]
            if hasattr(kind, "_fields"):
                return "namedtuple", _name(kind), list(value._fields), items
            return kind.__name__, getattr(value, "maxlen", None), items
        if _is_record(kind) and _find(name := _name(kind)) is kind:
            return "object", name, self.encode(vars(value), depth + 1)
        raise NotPlainError

    def _spend(self, size: int, depth: int) -> None:
        self.bytes_left -= size
        if self.bytes_left < 0 or depth > _DEEPEST:
            raise NotPlainError


def decode(saved: Any, live: Any = None) -> Any:
    """Rebuild an encoded value. ``live``, the value that it replaces, supplies a generator's kind or a dict factory."""
    if isinstance(saved, torch.Tensor):
        return saved.clone()
    if not isinstance(saved, tuple):
        return saved
    match saved:
        case "array" | "scalar" as form, dtype, shape, raw:
            array = np.frombuffer(raw.numpy().tobytes(), dtype).reshape(shape).copy()
            return array if form == "array" else array[()]
        case "bytes", text:
            return text.encode("latin-1")
        case "object", name, attributes if (kind := _find(name)) and _is_record(kind):
            record = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            vars(record).update(decode(attributes))
            return record
        case "generator", state if isinstance(live, GENERATOR_TYPES):
            return _GeneratorState(decode(state))
        case "enum", name, member if issubclass(kind := _find(name) or object, enum.Enum):
            return kind[member]
        case "namedtuple", name, fields, items:
            return _namedtuple(name, fields)._make(map(decode, items))
        case "defaultdict", factory, items if isinstance(live, defaultdict) or factory in _FACTORIES:
            return defaultdict(getattr(live, "default_factory", None) or _FACTORIES[factory], map(decode, items))
        case "deque", maxlen, items:
            return deque(map(decode, items), maxlen)
        case form, _, items if form in _DICTS:
            return _DICTS[form](dict(map(decode, items)))
        case form, _, items if form in _COLLECTIONS:
            return _COLLECTIONS[form]([decode(item) for item in items])
    raise NotPlainError


def fill(live: Any, value: Any, *, in_place: bool) -> bool:
    """Put a decoded value into the live object, which others may hold too. False: it must be assigned instead."""
    if isinstance(value, _GeneratorState):
        set_state(live, value.state)
    elif isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
        in_place = isinstance(live, torch.nn.Parameter) or (in_place and not live.is_inference())
        if not (in_place and live.layout == value.layout == torch.strided and _are_alike(live, value)):
            return False
        live.detach().copy_(value)
    elif not in_place or type(live) is not type(value):
        return False
    elif isinstance(live, np.ndarray) and live.flags.writeable and _are_alike(live, value):
        live[...] = value
    elif isinstance(live, list | deque | set | dict):
        live.clear()
        live.extend(value) if isinstance(live, list | deque) else live.update(value)
    else:
        return False
    return True


class _GeneratorState:
    """A decoded state that ``fill`` sets on the live random generator."""

    def __init__(self, state: Any) -> None:
        self.state = state


def _are_alike(one: Any, other: Any) -> bool:
    return bool(one.shape == other.shape and one.dtype == other.dtype)


@cache
def _is_record(kind: type) -> bool:
    """A class that is no more than its attributes, so that one can be made without running any of its code.

    Only dataclasses, distributions and the user's own count: a checkpoint must not put a library's objects together.
    """
    if issubclass(kind, torch.utils.data.Dataset):  # data is never copied into a checkpoint
        return False
    if kind is SimpleNamespace or issubclass(kind, torch.distributions.Distribution):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_installed = kind.__module__.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
    special = ("__new__", "__del__", "__slots__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    is_simple = not any(name in vars(base) for base in kind.__mro__[:-1] for name in special)
    return is_simple and (not is_installed or is_dataclass(kind))


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find(name: str) -> type | None:
    """The class of this name, looked up only in modules already imported, so that a checkpoint cannot run code."""
    module, _, qualified = name.partition(":")
    with suppress(KeyError):
        found = reduce(lambda owner, part: vars(owner)[part], qualified.split("."), sys.modules[module])
        return found if isinstance(found, type) else None
    return None


def _namedtuple(name: str, fields: list[str]) -> Any:
    kind = _find(name)
    if kind and issubclass(kind, tuple) and list(getattr(kind, "_fields", ())) == fields:
        return kind
    return namedtuple(name.rpartition(".")[2].rpartition(":")[2], fields)  # one that was made inside a function
