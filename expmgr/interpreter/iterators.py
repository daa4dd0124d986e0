"""Finds running iterators, reads their positions, and lets an ``enumerate`` go on counting where it was."""

import ctypes
import gc
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import GeneratorType
from typing import Any, TypeVar

T = TypeVar("T")

PROGRESS_BARS = ("tqdm", "rich.", "fastprogress")
# Their generators hand on each item as it is.
_TRANSPARENT = ("expmgr.frontends", *PROGRESS_BARS)
# These keep a count in a C integer, which follows this many pointer-sized fields.
_COUNTS: dict[type, tuple[Any, int]] = {
    enumerate: (ctypes.c_ssize_t, 0),
    itertools.count: (ctypes.c_ssize_t, 0),
    itertools.repeat: (ctypes.c_ssize_t, 1),
    itertools.cycle: (ctypes.c_ssize_t, 2),
    itertools.islice: (ctypes.c_ssize_t, 4),
    type(itertools.tee(())[0]): (ctypes.c_int, 1),
}


def all_of(kind: type[T]) -> list[T]:
    """Return every instance of a class. Only the garbage collector can find the iterator of a ``for``."""
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def advance_enumerates(skipped: int) -> bool:
    """Add ``skipped`` to the count of each ``enumerate`` that wraps the calling generator.

    Return False if one of them cannot be advanced.
    """
    stack = {id(frame) for frame, _ in traceback.walk_stack(sys._getframe())}  # frames would keep their locals alive
    for counter in all_of(enumerate):
        waiting = [each.gi_frame for each in generators_in(counter) if id(each.gi_frame) in stack]
        if waiting and not (waiting[0].f_globals["__name__"].startswith(_TRANSPARENT) and advance(counter, skipped)):
            return False
    return True


def advance(counter: "enumerate[Any]", skipped: int) -> bool:
    """Add to the count in memory, since ``next`` cannot pass through a progress bar's generator, which is running."""
    field = _count_of(counter)
    if is_found := field.value == counter.__reduce__()[1][1]:
        field.value += skipped
    return bool(is_found)


def generators_in(iterator: Any) -> Iterator[Any]:
    """Yield the generators that this iterator is, or reads through built-in wrappers."""
    if type(iterator) is GeneratorType:
        yield iterator
    elif type(iterator) in (zip, map, enumerate):
        for inner in iterator.__reduce__()[1]:
            yield from generators_in(inner)


def place_of(iterator: Any) -> dict[str, Any]:
    """Return values that change as an iterator advances, among which may be the iterators that it reads."""
    if isinstance(iterator, GeneratorType):
        return dict(iterator.gi_frame.f_locals) if iterator.gi_frame else {}
    if hasattr(iterator, "__dict__"):
        return dict(vars(iterator))
    with suppress(TypeError), warnings.catch_warnings(action="ignore"):  # built-ins show their position to pickle
        return {"place": list(iterator.__reduce__()[1:])}
    if sys.version_info < (3, 14) or type(iterator).__module__ != "itertools":
        return {}
    # Those no longer pickle. A tuple of theirs may have empty slots, which only the garbage collector can pass over.
    held = (each for each in gc.get_referents(iterator) if each is not type(iterator))
    contents = [gc.get_referents(each) if type(each) is tuple else [each] for each in held]
    return {"place": [_count_of(iterator).value if type(iterator) in _COUNTS else None, *contents]}


def _count_of(iterator: object) -> Any:
    integer, fields = _COUNTS[type(iterator)]
    return integer.from_address(id(iterator) + object.__basicsize__ + fields * ctypes.sizeof(ctypes.c_void_p))
