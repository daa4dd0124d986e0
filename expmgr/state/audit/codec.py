"""Converts values to and from forms that ``weights_only=True`` can load, keeping their types."""

import array
import enum
import io
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from expmgr.config.secrets import Secrets
from expmgr.objects import imported
from expmgr.state.audit.describe import is_keyed_by_id, is_plain_key
from expmgr.state.audit.walk import Entry, Rules, is_a_service
from expmgr.state.credentials import is_secret
from expmgr.state.randomness import GENERATOR_TYPES, get_state, set_state
from expmgr.state.safe_pickle import DataUnpickler, UnsafePickleError
from expmgr.state.trees import address_of

_ATOMS = frozenset({bool, float, complex, type(None), torch.dtype})
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_SHARED = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, Dataset, DataLoader)
_DEEPEST = 20
_SECRET: Any = ("secret",)


class NotPlainError(Exception):
    """The value cannot be encoded, since it is an unsupported object or is too large."""


class SecretError(NotPlainError):
    """The value holds a secret."""


class UnsafeError(NotPlainError):
    """The value holds something that would load only under ``resume.trust_pickle``."""


class ObjectPickler:
    """Pickles and unpickles attribute values, storing only a reference to any object that each launch builds itself.

    ``entries`` holds all values that the audit has found, by path.
    """

    def __init__(
        self, entries: Mapping[str, Entry], rules: Rules, changed: Collection[str] = (), made: Collection[str] = ()
    ) -> None:
        """Choose the ``entries`` that a pickle may refer to by path instead of copying.

        The paths in ``made`` are ruled out, since training created them and a new launch lacks them. Those in
        ``changed`` were modified by training, so they are copied too, unless they are parameters.
        """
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
        """The path to store in place of each object that is not copied, by the object's id.

        A class is stored as the path of its first instance.
        """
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


class Encoder:
    """Encodes values within a budget of bytes. What it returns shares no memory with the value."""

    def __init__(
        self,
        secrets: Secrets,
        most_bytes: float,
        *,
        only_words: bool = False,
        objects: ObjectPickler | None = None,
        path: str = "",
        stored: Collection[Hashable] = (),
    ) -> None:
        """Set up the encoding of the value at ``path``.

        With ``objects``, any object inside the value is pickled. ``stored`` holds the addresses of the tensors that the
        checkpoint already has, which are not copied.
        """
        self._secrets, self.bytes_left, self._only_words = secrets, most_bytes, only_words
        self._objects, self._path, self._stored = objects, path, stored
        self.has_left_out_a_secret = False

    def encode(self, value: Any, depth: int = 0) -> Any:
        kind: Any = type(value)
        self._spend(8, depth)
        if kind in _ATOMS or (kind is int and value.bit_length() < 2000):
            return value
        if kind in (bytes, str):
            self._spend(len(value), depth)
            self._refuse_secrets(value)
            return value if kind is str else ("bytes", value.decode("latin-1"))
        if kind is torch.nn.Parameter and depth and self._objects:  # it may be the model's own
            return self._pickled(value, depth)
        if kind in (torch.Tensor, torch.nn.Parameter) and not is_lazy(value):
            return self._tensor(value)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
            self._spend(value.nbytes, depth)
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return "array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape, raw
        if isinstance(value, GENERATOR_TYPES):
            return "generator", self.encode(get_state(value), depth + 1)
        if isinstance(value, enum.Enum):
            return "enum", _name(kind), value.name
        if isinstance(value, dict | set | frozenset) and not all(map(is_plain_key, value)):
            return self._pickled(value, depth)  # in which a parameter that is a key stays the model's own
        if isinstance(value, dict) and is_keyed_by_id(value):
            raise NotPlainError
        if isinstance(value, dict) and (kind in _DICTS.values() or kind is defaultdict):
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return kind.__name__, factory, [self._item(*item, depth + 1) for item in value.items()]
        if kind in _COLLECTIONS.values() or kind is deque or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            items = [self.encode(item, depth + 1) for item in value]
            if hasattr(kind, "_fields"):
                return "namedtuple", _name(kind), list(value._fields), items
            return kind.__name__, getattr(value, "maxlen", None), items
        if _is_record(kind) and _find(name := _name(kind)) is kind:
            return "object", name, self.encode(vars(value), depth + 1)
        return self._pickled(value, depth)

    def _item(self, key: Any, value: Any, depth: int) -> Any:
        """Encode an item of a dict, or only its key if the value is a secret."""
        encoded_key, encoded = self.encode(key, depth + 1), _SECRET
        if not is_secret(key, value, self._secrets):
            with suppress(SecretError):
                encoded = self.encode(value, depth + 1)
        if encoded is _SECRET and self._only_words:
            raise SecretError
        self.has_left_out_a_secret |= encoded is _SECRET
        return "tuple", None, [encoded_key, encoded]

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if address_of(tensor) in self._stored:  # so that it is written once
            return tensor.detach()
        self._spend(tensor.numel() * tensor.element_size(), 0)
        return tensor.detach().clone()

    def _pickled(self, value: Any, depth: int) -> Any:
        """Pickle an object, and check that it loads again.

        Raise ``NotPlainError`` or ``UnsafeError`` if it does not.
        """
        if self._objects is None:
            raise NotPlainError
        try:
            data, tensors = self._objects.dumps(value, self._path, self._tensor, self._refuse_secrets)
            self._spend(len(data), depth)
            self._objects.loads(data, tensors)
        except NotPlainError:
            raise
        except UnsafePickleError as error:
            raise UnsafeError(str(error)) from error
        except Exception as error:  # an object's own code for pickling may raise anything
            raise NotPlainError from error
        return "pickle", torch.frombuffer(bytearray(data), dtype=torch.uint8), tensors

    def _refuse_secrets(self, value: str | bytes | dict[Any, Any]) -> None:
        if isinstance(value, dict):
            if any(is_secret(*item, self._secrets) for item in value.items()):
                raise SecretError
            return
        text = value if isinstance(value, str) else value.decode("latin-1")
        if self._secrets.is_credential(text) or (self._only_words and not self._secrets.is_a_word(text)):
            raise SecretError

    def _spend(self, size: int, depth: int) -> None:
        self.bytes_left -= size
        if self.bytes_left < 0 or depth > _DEEPEST:
            raise NotPlainError


def decode(saved: Any, live: Any = None, objects: ObjectPickler | None = None) -> Any:
    """Rebuild an encoded value.

    ``live`` is the value that it will replace, and supplies what was not stored: secrets, a random generator's object,
    and a ``defaultdict``'s factory.
    """
    if isinstance(saved, torch.Tensor):
        return saved.clone()
    if not isinstance(saved, tuple):
        return saved

    def each(items: list[Any]) -> list[Any]:
        return [decode(item, None, objects) for item in items]

    def pairs(items: list[Any]) -> Iterator[tuple[Any, Any]]:
        own = live if isinstance(live, dict) else {}
        for _, _, (saved_key, item) in items:
            key = decode(saved_key)
            if not (isinstance(item, tuple) and item[:1] == _SECRET):
                inner = own.get(key)
                yield key, decode(item, None if isinstance(inner, GENERATOR_TYPES) else inner, objects)
            elif key in own:
                yield key, own[key]

    match saved:
        case "array" | "scalar" as form, dtype, shape, raw:
            values = np.frombuffer(raw.numpy().tobytes(), dtype).reshape(shape).copy()
            return values if form == "array" else values[()]
        case "bytes", text:
            return text.encode("latin-1")
        case "pickle", data, tensors if objects:
            with suppress(pickle.UnpicklingError):
                return objects.loads(data.numpy().tobytes(), each(tensors))
        case "object", name, attributes if (kind := _find(name)) and _is_record(kind):
            record = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
            vars(record).update(decode(attributes, getattr(live, "__dict__", None), objects))
            return record
        case "generator", state if isinstance(live, GENERATOR_TYPES):
            return _GeneratorState(decode(state))
        case "enum", name, member if issubclass(kind := _find(name) or object, enum.Enum):
            return kind[member]
        case "namedtuple", name, fields, items:
            return _namedtuple(name, fields)._make(each(items))
        case "defaultdict", factory, items if isinstance(live, defaultdict) or factory in _FACTORIES:
            return defaultdict(getattr(live, "default_factory", None) or _FACTORIES[factory], pairs(items))
        case "deque", maxlen, items:
            return deque(each(items), maxlen)
        case form, _, items if form in _DICTS:
            return _DICTS[form](dict(pairs(items)))
        case form, _, items if form in _COLLECTIONS:
            return _COLLECTIONS[form](each(items))
    raise NotPlainError


def fill(live: Any, value: Any, *, in_place: bool) -> bool:
    """Copy a decoded value into the live object, which others may hold too. Return False if it must be assigned."""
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
    elif isinstance(live, dict):  # through its base, since a subclass may refuse to change
        base: Any = OrderedDict if isinstance(live, OrderedDict) else dict
        base.clear(live)
        for key, item in value.items():
            base.__setitem__(live, key, item)
        getattr(live, "__dict__", {}).update(getattr(value, "__dict__", {}))
    elif isinstance(live, list | deque | set):
        live.clear()
        live.update(value) if isinstance(live, set) else live.extend(value)
    elif isinstance(live, array.array):
        live[:] = value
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
    """Tell whether an instance is no more than its attributes, so that it can be made without running its code.

    Only dataclasses, distributions and the user's own count: a checkpoint must not put a library's objects together.
    """
    if issubclass(kind, Dataset | torch.nn.Module | dict | list):  # data is never copied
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
    """Find a class by name, only in modules that are already imported, so that a checkpoint cannot run code."""
    found = imported(*name.partition(":")[::2])
    return found if isinstance(found, type) else None


def _namedtuple(name: str, fields: list[str]) -> Any:
    kind = _find(name)
    if kind and issubclass(kind, tuple) and list(getattr(kind, "_fields", ())) == fields:
        return kind
    return namedtuple(name.rpartition(".")[2].rpartition(":")[2], fields)  # one that was made inside a function
