"""Reads the loops around a call in the script's source, in order to refuse those that a resume could not continue."""

import ast
import inspect
import linecache
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from types import FrameType
from typing import NamedTuple, TypeGuard

_Loop = ast.For | ast.While
_COUNTERS = ("range", "trange", "count")


class FreeLoop(NamedTuple):
    """Describes a plain ``for`` or ``while`` in the ``with`` block that calls ``loop.step`` itself.

    It uses none of ``loop.epochs``, ``loop.batches`` and ``loop.steps``.
    """

    lines: range
    saves_at: int | None  # the first line of its body, if code follows `loop.step` that a resume must not skip
    has_set_up: bool  # the block has code before it
    breaks: bool  # its condition alone would not keep a finished run from entering it
    next_line: int | None  # of the block's next statement
    counter: str | None  # the variable of a `for` over a `range`, if that can go on where it was


class WayBack(NamedTuple):
    """Locates the ``with`` statement's exception handler and the block's running statement, by their lines."""

    handler: range
    statement: int


class Forms:
    """Checks the script's loops, from the frame of a call up to the ``with`` block. Each problem comes with its fix."""

    def __init__(self, block: FrameType) -> None:
        self._block, self._with = block, _with_at(_tree(block), block.f_lineno)

    def lines_of_callers(self) -> dict[FrameType, int]:
        """Return the line that each of the script's frames is at, innermost first."""
        lines, frame = {}, inspect.currentframe()
        while frame is not None:
            if not frame.f_globals.get("__name__", "").startswith("expmgr.frontends."):
                lines[frame] = frame.f_lineno
            if frame is self._block:
                return lines
            frame = frame.f_back
        return {}  # another thread is calling

    def way_back(self) -> WayBack | None:
        """Locate the block's statement that is running, if the source shows it."""
        line, block = self._block.f_lineno, self._with
        running = next((each for each in block.body if _holds(each, line)), None) if block else None
        if block and running and self.lines_of_callers():
            return WayBack(range(block.lineno, block.body[0].lineno), running.lineno)
        return None

    def limits(self) -> dict[str, int]:
        """Return the integers in the conditions that end the block's loops, such as ``args.max_iters``."""
        found, frame = {}, self._block
        for condition in filter(None, map(_ending_condition, ast.walk(self._with) if self._with else ())):
            for node in ast.walk(condition):
                if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not _called(node):
                    with suppress(Exception):  # a variable that is not set yet
                        if type(value := eval(text := ast.unparse(node), frame.f_globals, frame.f_locals)) is int:
                            found[text] = value
        return found

    def problem_of_step(self) -> str | None:
        """Return why a ``loop.step`` outside the loop's iterators could not be resumed, or None if it could."""
        for frame, line in self.lines_of_callers().items():
            loops = self._loops_around(frame, line)
            goes_on = (
                frame is self._block and self.free_loop and self.free_loop.counter and line in self.free_loop.lines
            )
            if not goes_on and (counter := next(filter(_counts_from_a_constant, loops), None)):
                fix = "Write range(loop.global_step, steps) there, or loop.epochs(epochs) if it counts epochs."
                return f"{_place(frame, counter)} would count from its start again after a resume. {fix}"
            if loops and not self.saves_at(frame):
                for node in ast.walk(loops[0]):
                    if isinstance(node, ast.AugAssign | ast.Break) and node.lineno > line:
                        fix = "Call loop.step last in the loop's body, and end the loop by its condition."
                        return f"{_place(frame, node)} comes after loop.step, where a resume would skip it. {fix}"
        return None

    def problem_of_pass(self, made_at: Mapping[FrameType, int], *, in_epochs: bool) -> str | None:
        """Return why this pass of ``loop.batches`` could not be resumed if it trains, or None.

        Call it as the pass is asked for its first batch.
        """
        is_behind_a_generator = False
        for frame, line in self.lines_of_callers().items():
            if limit := next(filter(_limits, _iterables_at(_tree(frame), line)), None):
                fix = "Use loop.batch_index, as in: if loop.batch_index + 1 == limit: break."
                return f"{_place(frame, limit)} would count the batches from 0 again after a resume. {fix}"
            for loop in self._loops_around(frame, line):
                if isinstance(loop, ast.For) and "epochs" in _called(loop.iter):
                    return None
                if is_behind_a_generator or not _holds(loop, made_at.get(frame, -1)):
                    if _counts_from_a_constant(loop):
                        fix = "Write range(loop.global_step, steps) there, or iterate over loop.batches."
                        return f"{_place(frame, loop)} would count from its start again after a resume. {fix}"
                elif not in_epochs and not all(_holds(each, line) or _is_harmless(each) for each in loop.body):
                    return (
                        f"{_place(frame, loop)} would run the code between the finished epochs again after a resume, "
                        "on later weights. Write: for epoch in loop.epochs(epochs). A saved run can still be resumed "
                        "after that edit."
                    )
            is_behind_a_generator |= bool(frame.f_code.co_flags & inspect.CO_GENERATOR) and frame is not self._block
        return None

    @cached_property
    def free_loop(self) -> FreeLoop | None:
        """The first training loop in the script's ``with`` block, if it is a plain ``for`` or ``while``.

        Such a loop calls ``loop.step`` without iterating over ``loop.epochs``, ``loop.batches`` or ``loop.steps``.
        """
        body = self._with.body if self._with else []
        for number, statement in enumerate(body):
            for node in ast.walk(statement):
                if isinstance(node, ast.For) and not {"epochs", "batches", "steps"}.isdisjoint(_called(node.iter)):
                    if self._steps(node) or "batches" not in _called(node.iter):
                        return None
                elif isinstance(node, _Loop) and self._steps(node):
                    return FreeLoop(
                        lines=range(node.lineno, (node.end_lineno or 0) + 1),
                        saves_at=node.body[0].lineno if self._can_wait_for_its_start(node) else None,
                        has_set_up=node is not body[0],
                        breaks=node is statement and any(isinstance(each, ast.Break) for each in ast.walk(node)),
                        next_line=body[number + 1].lineno if body[number + 1 :] else None,
                        counter=self._counter_of(node),
                    )
        return None

    def _counter_of(self, loop: _Loop) -> str | None:
        inner = (node for node in ast.walk(loop) if isinstance(node, _Loop) and node is not loop)
        if not (isinstance(loop, ast.For) and isinstance(loop.target, ast.Name)) or any(map(self._steps, inner)):
            return None
        around = self._loops_around(self._block, loop.lineno)
        values = loop.iter.args[0] if _is_a_call(loop.iter, "tqdm", "track") and loop.iter.args else loop.iter
        return loop.target.id if _is_a_call(values, "range") and around in ([], [loop]) else None

    def _can_wait_for_its_start(self, loop: _Loop) -> bool:
        """Tell whether the boundary after ``loop.step`` should wait for the start of the loop's next iteration.

        It should if more code follows the step in the body, and the body's first line runs again only after all of it.
        """
        first, last = loop.body[0], loop.body[-1]
        inner = (node for node in ast.walk(loop) if isinstance(node, _Loop) and node is not loop)
        return not (
            self._steps(first) or any(map(self._steps, inner)) or (isinstance(last, ast.Expr) and self._steps(last))
        )

    def saves_at(self, frame: FrameType) -> int | None:
        """Return the line at which this frame's step reaches its boundary, or None if that is at ``loop.step``."""
        loop = self.free_loop
        return (
            loop.saves_at if loop and loop.saves_at and frame is self._block and frame.f_lineno in loop.lines else None
        )

    def _steps(self, node: ast.AST) -> bool:
        names = (
            [ast.unparse(item.optional_vars) for item in self._with.items if item.optional_vars] if self._with else []
        )
        calls = (each for each in ast.walk(node) if isinstance(each, ast.Attribute) and each.attr == "step")
        return any(ast.unparse(call.value) in names for call in calls)

    def _loops_around(self, frame: FrameType, line: int) -> list[_Loop]:
        """Return the loops of this frame whose bodies hold the line, innermost first."""
        start = self._with.lineno if frame is self._block and self._with else frame.f_code.co_firstlineno
        loops = (node for node in _loops(_tree(frame)) if node.lineno >= start)
        around = (loop for loop in loops if any(_holds(statement, line) for statement in loop.body))
        return sorted(around, key=lambda loop: -loop.lineno)


def _tree(frame: FrameType) -> ast.AST:
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename)))


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.AST:
    with suppress(SyntaxError, ValueError):  # it has been edited since it was imported
        return ast.parse(source)
    return ast.Module([], [])


@lru_cache(maxsize=32)
def _loops(tree: ast.AST) -> list[_Loop]:
    return [node for node in ast.walk(tree) if isinstance(node, _Loop)]


def _with_at(tree: ast.AST, line: int) -> ast.With | None:
    blocks = (node for node in ast.walk(tree) if isinstance(node, ast.With))
    return next((node for node in blocks if node.lineno <= line < node.body[0].lineno), None)


def _iterables_at(tree: ast.AST, line: int) -> Iterator[ast.expr]:
    fors = (node for node in _loops(tree) if isinstance(node, ast.For))
    return (node.iter for node in fors if node.lineno <= line <= (node.iter.end_lineno or 0))


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _called(node: ast.AST) -> dict[str, ast.Call]:
    """Return the calls within a node, by the last part of the function's name."""
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(call.func, "attr", None) or getattr(call.func, "id", ""): call for call in calls}


def _is_a_call(node: ast.expr, *names: str) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names


def _ending_condition(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.If):
        return node.test if any(isinstance(each, ast.Break) for each in node.body) else None
    if isinstance(node, ast.For):
        return next((call for name, call in _called(node.iter).items() if name in _COUNTERS), None)
    return node.test if isinstance(node, ast.While) else None


def _counts_from_a_constant(loop: _Loop) -> bool:
    if not isinstance(loop, ast.For) or "global_step" in ast.unparse(loop.iter):
        return False
    counters = (call for name, call in _called(loop.iter).items() if name in _COUNTERS)
    return any(len(call.args) < 2 or isinstance(call.args[0], ast.Constant) for call in counters)


def _limits(iterable: ast.expr) -> bool:
    called = _called(iterable)
    beside = (argument for argument in called["zip"].args if isinstance(argument, ast.Call)) if "zip" in called else ()
    return "islice" in called or any(ast.unparse(call.func).rpartition(".")[2] in _COUNTERS for call in beside)


def _is_harmless(statement: ast.stmt) -> bool:
    """Tell whether a statement between epochs is safe to repeat: it only sets a sampler's epoch or leaves the loop."""
    if isinstance(statement, ast.If):
        return all(map(_is_harmless, [*statement.body, *statement.orelse]))
    return isinstance(statement, ast.Break) or list(_called(statement)) in (["set_epoch"], ["train"])


def _place(frame: FrameType, node: ast.stmt | ast.expr) -> str:
    path = frame.f_code.co_filename
    return f"`{linecache.getline(path, node.lineno).strip()}` ({path}, line {node.lineno})"
