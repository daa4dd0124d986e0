"""Changes a framework's objects and running code from outside, where it has no hook for what a front end needs."""

import ctypes
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any


@cache
def extended(base: type, mixin: type) -> Any:
    """Return a subclass of ``base`` whose methods are overridden by those of ``mixin``."""
    return type(base)(mixin.__name__, (mixin, base), {"__module__": mixin.__module__})


@contextmanager
def recast(instance: object, mixin: type, **attributes: Any) -> Iterator[None]:
    """Give an object a mixin and some attributes for this block. Afterwards it is an ordinary one again."""
    original: type = instance.__class__
    instance.__class__ = extended(original, mixin)
    vars(instance).update(attributes)
    try:
        yield
    finally:
        instance.__class__ = original
        for name in attributes:
            del vars(instance)[name]


def assign_locals(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Set local variables of a frame that is running."""
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):  # in a function, that was only a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
