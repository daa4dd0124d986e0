"""Loads a pickle whose objects are only data, and refuses one that would run code of its own choosing.

Nothing is imported, and nothing is called but the constructors of the value types listed here. Any other object is made
empty, as its built-in base makes it, and is then given its attributes. A function or a class may be kept as a value
only if the launch's own objects hold it too.
"""

import copyreg
import enum
import pickle
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar, NoReturn

import torch

from expmgr.objects import imported
from expmgr.runs.identity.code import is_users_module

_CONSTRUCTORS = {
    "builtins": "bool int float complex str bytes bytearray list tuple set frozenset dict range slice",
    "collections": "OrderedDict Counter defaultdict deque",
    "_codecs": "encode",
    "array": "array _array_reconstructor",
    "datetime": "date time datetime timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "PosixPath PurePosixPath",
    "types": "SimpleNamespace",
    "argparse": "Namespace",
    "uuid": "UUID",
    "numpy": "ndarray dtype",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "torch": "Size device",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter _rebuild_parameter_with_state",
    "pandas": "DataFrame Series Index RangeIndex MultiIndex DatetimeIndex Categorical CategoricalDtype StringDtype",
    "pandas.arrays": "ArrowStringArray StringArray DatetimeArray",
    "pandas.core.indexes.base": "_new_Index",
    "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
    "pandas.core.internals.managers": "BlockManager SingleBlockManager",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pyarrow.lib": "_restore_array py_buffer type_for_alias chunked_array",
}
_BASES = (OrderedDict, defaultdict, deque, dict, list, set, frozenset, tuple, str, float, int, object)
# With one of these, an object does something as it is loaded or as soon as it stands in for another.
_ACTIVE = ("__setstate__", "__call__")


class UnsafePickleError(pickle.UnpicklingError):
    """The pickle holds something that is not only data. The message names it."""


class _Class:
    """Wraps a class that a pickle names, so that the pickle can make instances of it but not keep it as a value."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


class DataUnpickler(pickle._Unpickler):
    """Loads objects that are only data. ``held`` lists the classes and functions of the launch's own objects."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    memo: dict[int, Any]

    def __init__(self, file: IO[bytes], held: Iterable[object] = (), **options: Any) -> None:
        super().__init__(file, **options)
        self._held, self._made = {id(each): each for each in held}, dict[int, object]()
        self._classes = weakref.WeakSet[_Class]()
        named = (imported(module, name) for module, names in _CONSTRUCTORS.items() for name in names.split())
        self.constructors = {id(each): each for each in named if each is not None}

    def load(self) -> Any:
        try:
            loaded = super().load()
        except (TypeError, AttributeError, ValueError, LookupError) as error:
            raise UnsafePickleError(f"an object that cannot be made without its own code ({error})") from error
        self.memo.clear()
        for kept in self._classes:
            _refuse(kept.kind)
        return loaded

    def find_class(self, module: str, name: str) -> Any:
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        name = {"long": "int", "unicode": "str", "xrange": "range"}.get(name, name) if module == "builtins" else name
        if (found := imported(module, name)) is None:
            raise UnsafePickleError(f"{module}.{name}, which this launch has not imported")
        is_inert = isinstance(found, torch.dtype | torch.layout) or type(found).__name__ in ("NAType", "NaTType")
        if is_inert or id(found) in self._held or id(found) in self.constructors or id(found) in _MAKERS_OF_BLANKS:
            return found
        if not isinstance(found, type):
            _refuse(found)
        self._classes.add(stand_in := _Class(found))
        return stand_in

    def _call(self) -> None:
        arguments, function = self.stack.pop(), self.stack.pop()
        kind = function.kind if isinstance(function, _Class) else function
        if id(function) in self.constructors:
            for given in (each for each in arguments if callable(each) and function is not defaultdict):
                if id(given) not in self.constructors:
                    _refuse(given)
            self._push(function(*arguments))
        elif isinstance(kind, type) and issubclass(kind, enum.Enum) and len(arguments) == 1:
            self.stack.append(next(member for member in kind if member.value == arguments[0]))
        elif function is copyreg._reconstructor and arguments[1:] in ((object, None), (dict, {}), (list, [])):  # type: ignore[attr-defined]
            self._push(self._blank(arguments[0], ()))
        elif isinstance(kind, type) and issubclass(kind, dict | list) and not arguments:
            self._push(self._blank(kind, ()))
        else:
            _refuse(kind)

    def _new(self) -> None:
        arguments, kind = self.stack.pop(), self.stack.pop()
        self._push(kind.__new__(kind, *arguments) if id(kind) in self.constructors else self._blank(kind, arguments))

    def _build(self) -> None:
        if id(target := self.stack[-2]) not in self._made:
            _refuse(target)
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    def _other(self) -> NoReturn:
        raise UnsafePickleError("an object that cannot be made without its own code")

    def _push(self, made: object) -> None:
        self._made[id(made)] = made
        self.stack.append(made)

    def _blank(self, kind: Any, arguments: tuple[Any, ...]) -> object:
        kind = kind.kind if isinstance(kind, _Class) else kind
        if not isinstance(kind, type) or not self._is_only_data(kind):
            _refuse(kind)
        base: Any = next(each for each in _BASES if issubclass(kind, each))
        return base.__new__(kind, *([arguments] if hasattr(kind, "_fields") else arguments))

    def _is_only_data(self, kind: type) -> bool:
        package = kind.__module__.partition(".")[0]
        is_held = id(kind) in self._held
        if hasattr(kind, "__del__") or (
            package in sys.stdlib_module_names and not (is_held and issubclass(kind, dict))
        ):
            return False
        is_known = is_held or is_users_module(kind.__module__) or kind.__module__.startswith("torch.nn.modules.")
        return is_known or not any(name in vars(base) for base in kind.__mro__ for name in _ACTIVE)

    dispatch |= {pickle.REDUCE[0]: _call, pickle.NEWOBJ[0]: _new, pickle.BUILD[0]: _build}
    dispatch |= dict.fromkeys(b"".join((pickle.NEWOBJ_EX, pickle.INST, pickle.OBJ)), _other)
    dispatch |= dict.fromkeys(b"".join((pickle.EXT1, pickle.EXT2, pickle.EXT4)), _other)


_MAKERS_OF_BLANKS = (id(object), id(copyreg._reconstructor))  # type: ignore[attr-defined]


def _refuse(item: Any) -> NoReturn:
    named = item if hasattr(item, "__qualname__") else type(item)
    raise UnsafePickleError(f"{getattr(named, '__module__', '')}.{named.__qualname__}")
