"""Lets ``enumerate`` over one of the loop's iterators go on counting where it was."""

import ctypes
import gc
import sys
import traceback
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

PROGRESS_BARS = ("tqdm", "rich.", "fastprogress")
# Their generators hand on each item as it is.
_TRANSPARENT = ("expmgr.frontends", *PROGRESS_BARS)


def advance_enumerates(skipped: int) -> bool:
    """Add to each ``enumerate`` that is waiting for the caller's item. Return False if one cannot be continued.

    An ``enumerate`` cannot be advanced through a progress bar's generator, which is running, so its count is set.
    """
    stack = {id(frame) for frame, _ in traceback.walk_stack(sys._getframe())}  # frames would keep their locals alive
    for counter in [item for item in gc.get_objects() if type(item) is enumerate]:
        inner, count = _arguments_of(counter)
        waiting = [each.gi_frame for each in generators_in(inner) if id(each.gi_frame) in stack]
        if not waiting:
            continue
        field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
        if field.value != count or not waiting[0].f_globals["__name__"].startswith(_TRANSPARENT):
            return False
        field.value += skipped
    return True


def generators_in(iterator: Any) -> Iterator[Any]:
    """Yield the generators that this iterator is, or reads through built-in wrappers."""
    if type(iterator) is GeneratorType:
        yield iterator
    elif type(iterator) in (zip, map, enumerate):
        for inner in _arguments_of(iterator):
            yield from generators_in(inner)


def _arguments_of(iterator: Any) -> Any:
    return iterator.__reduce__()[1]
