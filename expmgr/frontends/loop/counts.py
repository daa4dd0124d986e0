"""Lets ``enumerate`` over one of the loop's iterators go on counting where it was."""

import ctypes
import gc
import inspect
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

# Their generators hand on each item as it is.
_TRANSPARENT = ("expmgr.frontends", "tqdm", "rich", "fastprogress")


def advance_enumerates(skipped: int) -> bool:
    """Add to each ``enumerate`` that is waiting for the caller's item. Return False if one cannot be continued.

    An ``enumerate`` cannot be advanced through a progress bar's generator, which is running, so its count is set.
    """
    stack = {info.frame for info in inspect.stack(0)}
    for counter in [item for item in gc.get_objects() if type(item) is enumerate]:
        inner, count = _arguments_of(counter)
        waiting = [each.gi_frame for each in _generators_in(inner) if each.gi_frame in stack]
        if not waiting:
            continue
        field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
        if field.value != count or not waiting[0].f_globals["__name__"].startswith(_TRANSPARENT):
            return False
        field.value += skipped
    return True


def _generators_in(iterator: Any) -> Iterator[Any]:
    if type(iterator) is GeneratorType:
        yield iterator
    elif type(iterator) in (zip, map, enumerate):
        for inner in _arguments_of(iterator):
            yield from _generators_in(inner)


def _arguments_of(iterator: Any) -> Any:
    return iterator.__reduce__()[1]
