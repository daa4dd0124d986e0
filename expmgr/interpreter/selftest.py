"""Tries each of this package's capabilities on a small example, before a launch relies on it."""

import _thread
import gc
import itertools
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from expmgr.interpreter import bytecode, frames, iterators


class Check(NamedTuple):
    """Names a capability, in words that follow "expmgr cannot", and gives the function that tries it."""

    capability: str
    works: Callable[[], bool]


_failures: dict[Check, str | None] = {}


def problem(checks: tuple[Check, ...]) -> str | None:
    """Return why this interpreter is refused, or None if it passes these checks. Each runs once in a process."""
    if new := [check for check in checks if check not in _failures]:
        # A thread that `threading` has not started has no trace function, so a debugger's or coverage's is left alone.
        (done := _thread.allocate_lock()).acquire()
        _thread.start_new_thread(_run, (new, done))
        done.acquire()
    if failed := [*filter(None, (_failures[check] for check in checks))]:
        python = f"{platform.python_implementation()} {platform.python_version()}"
        return f"On {python}, expmgr cannot {' or '.join(failed)}. Use CPython 3.11 to 3.14, or upgrade expmgr."
    return None


def _run(checks: list[Check], done: _thread.LockType) -> None:
    for check in checks:
        try:
            _failures[check] = None if check.works() else check.capability
        except BaseException as error:
            _failures[check] = f"{check.capability} ({error!r})"
    done.release()


def _reads_names() -> bool:
    def example(owner: Any) -> None:
        global _failures
        owner.written = _failures = sys.read  # type: ignore[attr-defined]

    code = example.__code__
    attributes = [name for name in ("written", "read") if bytecode.assigns_attribute(code, name)]
    _, used, assigned = bytecode.names_in(code)
    return attributes == ["written"] and used == ("_failures", "sys") and assigned == {"_failures"}


def _sees_iterators_move() -> bool:
    cycle = itertools.cycle("abc")
    list(itertools.islice(cycle, 4))  # from its second round on, only a count changes

    def place(item: Any) -> Any:
        if isinstance(item, Iterator):
            return place([*iterators.place_of(item).values()])
        return [*map(place, item)] if isinstance(item, list | tuple) else item

    def moves(iterator: Iterator[Any]) -> bool:
        before, again, _ = place(iterator), place(iterator), next(iterator)
        return bool(before == again != place(iterator))

    counts = itertools.count(), itertools.repeat(0, 2), itertools.islice(itertools.repeat(0), 2)
    return all(map(moves, (iter([0, 0]), cycle, *counts)))


def _raises_in_a_thread() -> bool:
    with suppress(InterruptedError):
        frames.raise_in(_thread.get_ident(), InterruptedError)
        return False
    return True


def _writes_locals() -> bool:
    plain = shared = 0
    frames.assign_locals(sys._getframe(), {"plain": 1, "shared": 2, "unset": 3})
    unset: int
    return (plain, (lambda: shared)(), unset) == (1, 2, 3)  # noqa: F821


def _finds_live_variables() -> bool:
    def example(items: Any, total: int, item: int, after: int) -> int:
        for item in items:
            total = total + item
        return after

    def items() -> Iterator[int]:
        frame = frames.Frame(sys._getframe(1))
        seen.extend([frame.waits_in_a_for, frame.live(loop_goes_on=True), frame.assigned])
        yield from ()

    seen: list[object] = []
    example(items(), 0, 0, 0)
    return seen == [True, {"total", "after"}, {"item", "total"}]


def _advances_enumerate() -> bool:
    counter = enumerate(iter("ab"), 12345)
    return gc.is_tracked(counter) and iterators.advance(counter, 5) and next(counter) == (12350, "a")


def _jumps() -> bool:
    """Check that a frame can leave a ``with`` block by an exception and jump back into it.

    A relaunch of a finished run does that after its first step.
    """
    frame, visits = sys._getframe(), list[int]()
    with ExitStack() as waiting, suppress(LookupError):
        visits.append(frame.f_lineno)
        if len(visits) == 1:
            go_back = partial(frames.jump_out_of_handler, frame, visits[0], None)
            waiting.enter_context(frames.on_reaching(frame, [visits[0] - 1], go_back))
            raise LookupError
    return len(visits) == 2 and sys.exception() is None


FOR_ANY_LAUNCH = (
    Check("tell which names a function uses", _reads_names),
    Check("tell whether an iterator has moved", _sees_iterators_move),
    Check("halt a thread that is stuck", _raises_in_a_thread),
)
FOR_THE_TRAINER = (*FOR_ANY_LAUNCH, Check("restore a function's local variables", _writes_locals))
FOR_A_LOOP = (
    *FOR_THE_TRAINER,
    Check("tell which variables a loop still reads", _finds_live_variables),
    Check("continue the count of an enumerate", _advances_enumerate),
    Check("continue a function at another line", _jumps),
)
