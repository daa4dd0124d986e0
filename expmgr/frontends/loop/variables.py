"""Presents the variables of the ``with`` block and of its helper functions as attributes, for the audit."""

import copy
import inspect
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from operator import itemgetter
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch

from expmgr.interpreter.frames import Frame
from expmgr.interpreter.iterators import PROGRESS_BARS, generators_in

# The name that paths and messages give them, as in variables.best.
ROOT = "variables"
_CONTAINERS = (list, dict, set, deque)


class Variables:
    """Copies the script's live variables, local or global, into ``root``, and writes them back from there."""

    def __init__(self, block: FrameType, saved_elsewhere: Collection[object]) -> None:
        self.root, self._block = SimpleNamespace(), Frame(block)
        self._helpers: dict[str, Frame] = {}  # by the function's name
        self._elsewhere = {id(item): item for item in saved_elsewhere}
        models = (item for item in saved_elsewhere if isinstance(item, torch.nn.Module))
        self._weights = {id(weights) for model in models for weights in model.parameters()}
        self._indirect = self._block.read_by_functions()
        self._ever_live: set[str] = set()
        self._as_read: dict[str, Any] = {}
        self._as_restored: dict[str, Any] = {}
        self._after_training: dict[str, tuple[Any, Any]] | None = None  # each value, and a copy of its content

    @property
    def values(self) -> dict[str, Any]:
        return vars(self.root)

    def take_helpers(self, callers: Iterable[FrameType]) -> None:
        """Include the variables of the helper functions between the block and its ``for`` over the batches."""
        functions = (frame for frame in callers if not frame.f_code.co_flags & inspect.CO_GENERATOR)
        helpers = [Frame(frame) for frame in functions if frame is not self._block.frame and _is_the_scripts(frame)]
        is_lasting = helpers and helpers[0].waits_in_a_for  # otherwise they return before the next batch
        self._helpers = {helper.frame.f_code.co_name: helper for helper in helpers} if is_lasting else {}

    def keep_helpers_among(self, callers: Collection[FrameType]) -> None:
        """Drop the helpers that have returned, since their variables may keep open a pass that they left early."""
        self._helpers = {name: helper for name, helper in self._helpers.items() if helper.frame in callers}

    def read(self, *, loop_goes_on: bool = False) -> None:
        """Copy into ``root`` the variables that the script may read before it next assigns them."""
        live = self._block.live(loop_goes_on=loop_goes_on and not self._helpers)
        self._ever_live |= live
        values = self._look_up(live | self._indirect)
        self._take(values | self._of_helpers(values, loop_goes_on=loop_goes_on) if self._helpers else values)

    @contextmanager
    def restored(self) -> Iterator[list[str]]:
        """Write back to the script whatever is assigned in ``root`` during this context.

        Yield a list, which afterwards holds the names for which the script has no variable.
        """
        self.read()
        yield (homeless := [])
        changed = {name: value for name, value in self.values.items() if value is not self._as_read.get(name, self)}
        self._as_restored |= changed
        for function, frame in {"": self._block, **self._helpers}.items():
            names = ((name.rpartition(":"), value) for name, value in changed.items())
            frame.assign({name: value for (owner, _, name), value in names if owner == function})
        homeless += [name for name in changed if not self._has_a_place_for(name)]
        self.read()

    def restored_numbers(self) -> list[str]:
        numbers = (name for name, value in self._as_restored.items() if isinstance(value, int | float | torch.Tensor))
        return sorted(name for name in numbers if not isinstance(self._as_restored[name], bool))

    def is_among_them(self, function: FunctionType, name: str) -> bool:
        """Tell whether a global or closure variable of a function is one of the block's."""
        code, own = function.__code__, self._block.frame
        if name in code.co_freevars:
            outer = own.f_code.co_qualname
            return name in self._block.locals and code.co_qualname.startswith(f"{outer}.<locals>.")
        return function.__globals__ is own.f_globals and name in self._indirect

    def were_assigned_again(self) -> bool:
        """Tell whether the script has replaced a variable since it was restored, as its set-up does."""
        now = self._look_up(self.values.keys() | self._as_restored.keys())
        return any(value is not self._as_read.get(name, self._as_restored.get(name)) for name, value in now.items())

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """Keep a restore in this block from touching the variables."""
        self._take({})
        yield

    def training_pauses(self, also: Set[str] = frozenset()) -> None:
        """Record the variables as training stops, for the final checkpoint.

        The code that follows may change them, and it runs again when a finished run is launched.
        """
        # A later edit to that code may print a number that nothing reads today.
        numbers = self._look_up(self._block.assigned).items()
        values: dict[str, Any] = {name: value for name, value in numbers if isinstance(value, int | float)}
        values |= self._look_up(self._block.live() | self._indirect | also)
        self._after_training = {
            name: (value, copy.copy(value) if type(value) in _CONTAINERS else None) for name, value in values.items()
        }

    def training_goes_on(self) -> None:
        self._after_training = None

    @contextmanager
    def as_after_training(self) -> Iterator[None]:
        """Have ``root`` hold, for this block, the variables as they were when training last paused."""
        if self._after_training is None:
            self.training_pauses(also=self._ever_live)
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
        self._helpers, self._as_restored, self._after_training = {}, {}, None

    def _has_a_place_for(self, path: str) -> bool:
        function, _, name = path.rpartition(":")
        frame = self._helpers.get(function) if function else self._block
        return bool(frame and (name in frame.locals or name in frame.frame.f_code.co_names or name in self._indirect))

    def _take(self, values: dict[str, Any]) -> None:
        self._as_read = values
        self.values.clear()
        self.values.update(sorted(values.items(), key=itemgetter(0)))

    def _look_up(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name, value in self._block.look_up(names).items() if self._is_state(value)}

    def _of_helpers(self, known: Mapping[str, Any], *, loop_goes_on: bool) -> dict[str, Any]:
        """Return the helpers' live variables, except the objects that the block has passed to them."""
        passed = {id(value) for value in known.values() if hasattr(value, "__dict__")}
        return {
            f"{function}:{name}": value
            for function, helper in self._helpers.items()
            for name, value in helper.look_up(helper.live(loop_goes_on=loop_goes_on) & helper.locals).items()
            if id(value) not in passed and self._is_state(value)
        }

    def _is_state(self, value: Any) -> bool:
        kind = type(value)
        if kind in (list, tuple, dict):
            items = value.values() if kind is dict else value
            return not (items and all(id(item) in self._weights for item in items))  # a list of the model's weights
        # A generator that is running reads from the loop. A copy of the loop's own would keep its pass open.
        for each in generators_in(value) if hasattr(kind, "__next__") else ():
            if each.gi_running or each.gi_code.co_qualname.startswith("Loop."):
                return False
        return not (kind.__module__.startswith(PROGRESS_BARS) or id(value) in self._elsewhere)


def _is_the_scripts(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    return "-packages" not in frame.f_code.co_filename and module not in sys.stdlib_module_names


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(content)
