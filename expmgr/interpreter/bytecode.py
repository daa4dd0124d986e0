"""Reads from bytecode which names a piece of code uses, and which variables it may still read from any point in it."""

import dis
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST|NAME|GLOBAL|DEREF|CLOSURE)")
_NO_NEXT = re.compile(r"RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD)")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# From Python 3.14 the compiler adds these, to evaluate annotations when someone asks for them.
_ANNOTATE, _ANNOTATED = "__annotate__", "__conditional_annotations__"


class Liveness:
    """Holds the live variables at each instruction: those that may be read before they are next assigned."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self._instructions = instructions = list(bytecode)
        self._offsets = [each.offset for each in instructions]
        self._successors = [list(self._follow(number)) for number in range(len(instructions))]
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            handler = self._number(entry.target)
            if instructions[handler + 1].opname != "WITH_EXCEPT_START":  # which passes the exception on
                for number in range(self._number(entry.start), self._number(entry.end - 1) + 1):
                    self._successors[number].append(handler)
        accesses = [list(_accesses(each)) for each in instructions]
        self.assigned = frozenset(name for each in accesses for action, name in each if action == "STORE")
        functions = (each for each in _inside(code) if not _runs_at_once(each) and each.co_name != _ANNOTATE)
        self._read_by_functions = frozenset(name for function in functions for name in outer_names(function))
        self._live = [frozenset[str]()] * len(instructions)
        while any([self._update(number, accesses[number]) for number in reversed(range(len(instructions)))]):  # noqa: C419
            pass

    def after(self, offset: int, *, loop_goes_on: bool = False) -> frozenset[str]:
        """Return the variables that are live after the instruction at ``offset``.

        With ``loop_goes_on``, a ``for`` that is waiting there is assumed to get another item.
        """
        number = self._number(offset)
        successors = self._successors[number]
        if loop_goes_on and self.is_at_a_for(offset):
            successors = [each for each in successors if self._offsets[each] != self._instructions[number].argval]
        read_here = (name for action, name in _accesses(self._instructions[number]) if action == "LOAD")  # if traced
        return self._read_by_functions.union(read_here, *(self._live[each] for each in successors))

    def is_at_a_for(self, offset: int) -> bool:
        return self._instructions[self._number(offset)].opname == "FOR_ITER"

    def _number(self, offset: int) -> int:
        return bisect_right(self._offsets, offset) - 1

    def _follow(self, number: int) -> Iterator[int]:
        instruction = self._instructions[number]
        if instruction.opcode in dis.hasjrel:
            yield self._number(instruction.argval)
        if not _NO_NEXT.match(instruction.opname) and number + 1 < len(self._instructions):
            yield number + 1

    def _update(self, number: int, accesses: list[tuple[str, str]]) -> bool:
        live = frozenset[str]().union(*(self._live[each] for each in self._successors[number]))
        for action, name in reversed(accesses):
            live = live - {name} if action == "STORE" else live | {name}
        has_changed, self._live[number] = live != self._live[number], live
        return has_changed


liveness_of = lru_cache(maxsize=16)(Liveness)


@lru_cache(maxsize=1024)
def outer_names(code: CodeType) -> frozenset[str]:
    """Return the globals and closure variables that this code, or any that it defines, reads."""
    read = _operands(code, "LOAD_GLOBAL", "LOAD_NAME").union(code.co_freevars, *map(outer_names, _inside(code)))
    return read.difference(code.co_cellvars)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...], frozenset[str]]:
    """Return all names that this code or any inside it uses, the globals among them, and those that it assigns."""
    inner = [names_in(each) for each in _inside(code)]
    members = set(code.co_names).union(*(each[0] for each in inner))
    used = _operands(code, "LOAD_GLOBAL", "STORE_GLOBAL").union(*(each[1] for each in inner))
    assigned = _operands(code, "STORE_GLOBAL").union(*(each[2] for each in inner))
    return tuple(sorted(members)), tuple(sorted(used)), assigned


def assigns_attribute(code: CodeType, name: str) -> bool:
    """Tell whether this code, or a function that is defined inside it, assigns an attribute of this name."""
    is_assigned = name in code.co_names and name in _operands(code, "STORE_ATTR")
    return is_assigned or any(assigns_attribute(each, name) for each in _inside(code))


@lru_cache(maxsize=1024)
def _operands(code: CodeType, *operations: str) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in operations)


def _inside(code: CodeType) -> Iterator[CodeType]:
    return (each for each in code.co_consts if isinstance(each, CodeType))


def _runs_at_once(code: CodeType) -> bool:
    return code.co_name in _COMPREHENSIONS


def _accesses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Yield what an instruction does to each variable, in order. Some instructions have two."""
    argument = instruction.argval
    if isinstance(argument, CodeType) and _runs_at_once(argument):
        yield from (("LOAD", name) for name in outer_names(argument))
    elif (actions := _ACCESS.findall(instruction.opname)) and argument != _ANNOTATED:
        yield from zip(actions, argument if isinstance(argument, tuple) else [argument], strict=True)
