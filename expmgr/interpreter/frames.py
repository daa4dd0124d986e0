"""Reads and writes the variables of a frame that is running, and changes where it goes on."""

import ctypes
import inspect
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

from expmgr.interpreter.bytecode import liveness_of, outer_names


class Frame:
    """Gives access to a frame's variables by name, whether they are local, in a closure or global."""

    def __init__(self, frame: FrameType) -> None:
        code = frame.f_code
        self.frame, self._liveness = frame, liveness_of(code)
        self.locals = frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
        self.assigned = self._liveness.assigned
        self._is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
        self._live: dict[tuple[int, bool], frozenset[str]] = {}  # by the place in the code

    @property
    def waits_in_a_for(self) -> bool:
        return self._liveness.is_at_a_for(self.frame.f_lasti)

    def live(self, *, loop_goes_on: bool = False) -> frozenset[str]:
        """Return the names that the code may read from here on, before it next assigns them."""
        place = self.frame.f_lasti, loop_goes_on
        if place not in self._live:
            self._live[place] = self._liveness.after(place[0], loop_goes_on=loop_goes_on)
        return self._live[place]

    def look_up(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the values of the named variables, skipping those that are not set."""
        own, module, found = self.frame.f_locals, self.frame.f_globals, {}
        for name in names:
            if name in own:
                found[name] = own[name]
            elif name in module and not (self._is_function and name in self.locals):
                found[name] = module[name]
        if self._is_function and isinstance(own, dict):  # before Python 3.13 this copy would keep activations alive
            for name in self.assigned:
                own.pop(name, None)
        return found

    def assign(self, values: Mapping[str, Any]) -> None:
        outer = {name: value for name, value in values.items() if self._is_function and name not in self.locals}
        self.frame.f_globals.update(outer)
        assign_locals(self.frame, {name: value for name, value in values.items() if name not in outer})

    def read_by_functions(self) -> frozenset[str]:
        """Find the globals that the script's functions and classes read, as far as the frame's code uses those."""
        module, found = self.frame.f_globals, set[str]()
        pending = [*outer_names(self.frame.f_code), *self.locals]
        values = module | dict(self.frame.f_locals)
        while pending:
            value = values.get(pending.pop())
            kinds = (value if isinstance(value, type) else type(value)).__mro__
            own_kinds = (kind for kind in kinds if kind.__module__ == module.get("__name__"))
            for member in (value, *(member for kind in own_kinds for member in vars(kind).values())):
                function = inspect.unwrap(member) if type(member) is FunctionType else None
                if getattr(function, "__globals__", None) is module:
                    new = outer_names(function.__code__).difference(function.__code__.co_freevars) - found  # type: ignore[union-attr]
                    found |= new
                    pending += new
        return frozenset(found)


def assign_locals(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Set local variables of a frame that is running."""
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):  # in a function, that was only a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def raise_in(thread: int, error: type[BaseException]) -> None:
    """Have a thread raise an exception as soon as it runs Python again."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


def shorten_next_range(frame: FrameType, shorten: Callable[[range], range]) -> None:
    """Make the frame's next call of ``range`` return ``shorten(range(...))``.

    This is how a ``for`` is made to start later, since its iterator cannot be reached.
    """

    def once(*arguments: int) -> range:
        del frame.f_globals["range"]
        return shorten(range(*arguments))

    frame.f_globals.setdefault("range", once)


def jump(frame: FrameType, line: int) -> None:
    """Inside an ``on_reaching`` action, make the frame continue at ``line``."""
    with warnings.catch_warnings(action="ignore"):  # that variables which are not set yet are given None
        frame.f_lineno = line  # type: ignore[misc]


def jump_out_of_handler(frame: FrameType, line: int, handled: BaseException | None) -> None:
    """Inside an ``on_reaching`` action, drop the exception that the frame is handling, and continue at ``line``.

    ``handled`` is the exception that was being handled before that one, if any.
    """
    jump(frame, line)
    ctypes.pythonapi.PyErr_SetHandledException(ctypes.py_object(handled))


@contextmanager
def on_reaching(frame: FrameType, lines: Collection[int], action: Callable[[], None]) -> Iterator[None]:
    """Call ``action`` once, just before the frame first runs one of these lines within the block."""
    earlier, earlier_of_frame = sys.gettrace(), frame.f_trace

    def stop() -> None:
        if frame.f_trace is watch:
            frame.f_trace = earlier_of_frame
            sys.settrace(earlier)

    def watch(_: FrameType, event: str, __: Any) -> Any:
        if event == "line" and frame.f_lineno in lines:
            try:
                action()
            finally:
                stop()
                frame.f_locals  # noqa: B018 - before Python 3.13 this copy is written back, so it must be whole
        return frame.f_trace

    frame.f_trace = watch
    sys.settrace(lambda *_: None)  # which traces no other frame
    try:
        yield
    finally:
        stop()
