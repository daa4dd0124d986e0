"""Presents the variables of the frame that holds the ``with`` block as attributes, which the audit saves."""

import copy
import ctypes
import inspect
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import torch

from expmgr.frontends.loop.liveness import liveness_of, outer_names

# The name that paths and messages give them, as in variables.best.
ROOT = "variables"
_CONTAINERS = (list, dict, set, deque)


class Variables:
    """Copies the script's live variables, local or global, into ``root``, and writes them back from there."""

    def __init__(self, frame: FrameType, saved_elsewhere: Collection[object]) -> None:
        code = frame.f_code
        self.root, self._frame, self._liveness = SimpleNamespace(), frame, liveness_of(code)
        self._locals = frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
        self._is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
        self._elsewhere = {id(item): item for item in saved_elsewhere}
        self._indirect = self._read_by_functions()
        self._names: dict[tuple[int, bool], list[str]] = {}  # by the place in the code
        self._as_read: dict[str, Any] = {}
        self._as_restored: dict[str, Any] = {}
        self._after_training: dict[str, tuple[Any, Any]] | None = None  # each value, and a copy of its content

    @property
    def values(self) -> dict[str, Any]:
        return vars(self.root)

    def read(self, *, loop_goes_on: bool = False) -> None:
        """Take the variables that the script may read before it next assigns them."""
        place = self._frame.f_lasti, loop_goes_on
        if place not in self._names:
            self._names[place] = sorted(self._liveness.after(place[0], loop_goes_on=loop_goes_on) | self._indirect)
        self._take(self._look_up(self._names[place]))

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the script each variable that the block assigns in ``root``."""
        self.read()
        yield
        changed = {name: value for name, value in self.values.items() if value is not self._as_read.get(name, self)}
        self._as_restored |= changed
        self._assign(changed)
        self.read()

    def were_assigned_again(self) -> bool:
        """Tell whether the script has replaced a variable since it was restored, as its set-up does."""
        now = self._look_up(self.values.keys() | self._as_restored.keys())
        return any(value is not self._as_read.get(name, self._as_restored.get(name)) for name, value in now.items())

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """Keep a restore in this block from touching the variables."""
        self._take({})
        yield

    def training_pauses(self) -> None:
        """Note the variables for the final checkpoint, since the code that follows runs again on a finished run."""
        self.read()
        # A later edit to that code may print a number that nothing reads today.
        numbers = self._look_up(self._liveness.assigned).items()
        values = self.values | {name: value for name, value in numbers if isinstance(value, int | float)}
        self._after_training = {
            name: (value, copy.copy(value) if type(value) in _CONTAINERS else None) for name, value in values.items()
        }

    def training_goes_on(self) -> None:
        self._after_training = None

    @contextmanager
    def as_after_training(self) -> Iterator[None]:
        """Have ``root`` hold, for this block, the variables as they were when training last paused."""
        if self._after_training is None:
            self._names[self._frame.f_lasti, False] = sorted(self._indirect.union(*self._names.values()))
            self.training_pauses()
        assert self._after_training is not None
        self._take({name: value for name, (value, _) in self._after_training.items()})
        containers = [
            (value, then, copy.copy(value)) for value, then in self._after_training.values() if then is not None
        ]
        for value, then, _ in containers:
            _refill(value, then)
        try:
            yield
        finally:
            for value, _, now in containers:
                _refill(value, now)

    def release(self) -> None:
        self._take({})
        self._as_restored, self._after_training = {}, None

    def _take(self, values: dict[str, Any]) -> None:
        self._as_read = values
        self.values.clear()
        self.values.update(values)

    def _look_up(self, names: Collection[str]) -> dict[str, Any]:
        own, module = self._frame.f_locals, self._frame.f_globals
        tables = (
            (name, own if name in own or (self._is_function and name in self._locals) else module) for name in names
        )
        found = {name: table[name] for name, table in tables if name in table and self._is_state(table[name])}
        if self._is_function and isinstance(own, dict):  # before Python 3.13 this copy would keep activations alive
            for name in self._liveness.assigned:
                own.pop(name, None)
        return found

    def _is_state(self, value: Any) -> bool:
        kind = type(value)
        if kind in (list, tuple, dict):
            value = next(iter(value.values() if kind is dict else value), None)
            return not isinstance(value, torch.nn.Parameter)  # a list of the model's weights
        if kind is GeneratorType:
            # One that is running reads from the loop, and the loop's own find their place themselves.
            return not (value.gi_running or value.gi_code.co_qualname.startswith("Loop."))
        return kind is not ModuleType and id(value) not in self._elsewhere

    def _assign(self, values: dict[str, Any]) -> None:
        frame, own = self._frame, self._frame.f_locals
        for name, value in values.items():
            (frame.f_globals if self._is_function and name not in self._locals else own)[name] = value
        if self._is_function and isinstance(own, dict):  # before Python 3.13 it is only a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def _read_by_functions(self) -> frozenset[str]:
        """Find the globals that the script's functions and classes read, as far as the frame's code leads to them."""
        module, found = self._frame.f_globals, set[str]()
        pending = [*outer_names(self._frame.f_code), *self._locals]
        values = module | dict(self._frame.f_locals)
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
            stop()
            action()
        return frame.f_trace

    frame.f_trace = watch
    sys.settrace(lambda *_: None)  # which traces no other frame
    try:
        yield
    finally:
        stop()


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(content)
