"""Stored JSON held to its declared types, so that no reader has to doubt what it is given."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

# Far more than a config may have, and far less than overflows the stack of whatever prints it.
_DEEPEST = 100
_NESTED = frozenset((dict, list))
_UNFIT: Any = object()

Fitter = Callable[[Any], Any]  # gives the value as declared, or _UNFIT


@dataclass(frozen=True)
class Between:
    low: float
    high: float


Count = Annotated[int, Between(0, 2**63 - 1)]
# A time plus a duration is still in a year that can be printed.
Time = Annotated[float, Between(0, 2**36)]
Seconds = Time


def parse_object(data: bytes) -> dict[str, Any] | None:
    """None for anything but a JSON object."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


class Shape:
    """The types of an object's fields. A field that is not declared may be any JSON."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        self._fitters = {name: _fitter(kind) for name, kind in declared.items()}

    def sound_part(self, content: Mapping[str, Any], *, only_declared: bool = False) -> dict[str, Any]:
        """Without the fields, and the entries of their dicts, that are not as declared."""
        sound = dict(content)
        for name in self._fitters.keys() & content.keys() if only_declared else content:
            value = content[name]
            if (fitter := self._fitters.get(name)) or type(value) in _NESTED:
                if (fit := (fitter or _any)(value)) is _UNFIT:
                    del sound[name]
                else:
                    sound[name] = fit
        return sound


@cache
def shape_of(record: type) -> Shape:
    """Of a dataclass or a ``TypedDict``."""
    return Shape(get_type_hints(record, include_extras=True))


def build(record: type, content: Mapping[str, Any]) -> Any:
    """A dataclass from the sound fields that it knows. None if one is lacking that has no default."""
    known = record.__dataclass_fields__  # type: ignore[attr-defined]
    try:
        return record(**{name: value for name, value in shape_of(record).sound_part(content).items() if name in known})
    except TypeError:
        return None


def _fitter(kind: Any) -> Fitter:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return _any
    if kind in (str, bool, NoneType):
        return lambda value: value if type(value) is kind else _UNFIT
    if kind is int:
        return _integer
    if kind is float:
        return lambda value: value if type(value) is float else _integer(value)
    if origin is Literal:
        return lambda value: value if value in arguments else _UNFIT
    if origin is Annotated:
        number, low, high = _fitter(arguments[0]), arguments[1].low, arguments[1].high
        return lambda value: value if number(value) is not _UNFIT and low <= value <= high else _UNFIT
    if origin in (Union, UnionType):
        return _either([_fitter(choice) for choice in arguments])
    if origin is list:
        item = _fitter(arguments[0])
        return lambda value: value if type(value) is list and _UNFIT not in map(item, value) else _UNFIT
    if origin is dict and arguments[1] is Any:
        return _of_dict(_any)
    if origin is dict:
        entry = _fitter(arguments[1])
        return _of_dict(lambda value: {key: fit for key, one in value.items() if (fit := entry(one)) is not _UNFIT})
    if isinstance(kind, type) and is_dataclass(kind):
        return _of_dict(lambda value: build(kind, value) or _UNFIT)
    raise TypeError(f"{kind} cannot be stored as JSON")


def _either(choices: list[Fitter]) -> Fitter:
    def fit(value: Any) -> Any:
        for choice in choices:
            if (fitted := choice(value)) is not _UNFIT:
                return fitted
        return _UNFIT

    return fit


def _of_dict(fit: Fitter) -> Fitter:
    return lambda value: fit(value) if type(value) is dict else _UNFIT


def _integer(value: Any) -> Any:
    return value if type(value) is int and -(2**63) <= value < 2**63 else _UNFIT


def _any(value: Any, depth: int = 0) -> Any:
    if type(value) not in _NESTED:
        return value
    items = value.values() if type(value) is dict else value
    inner = (_any(item, depth + 1) for item in items if type(item) in _NESTED)
    return _UNFIT if depth == _DEEPEST or _UNFIT in inner else value
