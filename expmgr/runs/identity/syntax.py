"""Reads Python source as syntax trees, and writes them in a form that is the same on every version of Python."""

import ast
import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom

# Annotations do not run, and the others differ between versions of Python or between spellings of one literal.
# A t-string keeps each expression twice, and `str` is how it was spelled.
_UNWRITTEN_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "simple", "ctx", "str")
_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")
# A statement that only reads these from the loop does not train.
_PASSIVE_MEMBERS = ("log", "state", "global_step")


class Imported(NamedTuple):
    """Tells what an import binds a name to, as a dotted path from a module with this many leading dots."""

    level: int
    path: tuple[str, ...]


class Source:
    """Holds one parsed file or notebook cell, and what the names in it are bound to."""

    def __init__(self, text: str) -> None:
        self.tree = ast.Module([], [])
        with suppress(SyntaxError, ValueError):  # it has been edited since it was imported
            self.tree = ast.parse(text)
        self.imports, self._functions = defaultdict[str, set[Imported]](set), list[Function]()
        for node in statements_in(self.tree.body, with_definitions=True):
            if isinstance(node, Function):
                self._functions.append(node)
            elif isinstance(node, Import):
                for name, imported in _bound_by(node):
                    self.imports[name].add(imported)

    def function_at(self, line: int) -> Function | None:
        """Return the innermost function whose body holds this line."""
        around = (each for each in self._functions if each.body[0].lineno <= line <= (each.end_lineno or 0))
        return max(around, key=lambda function: function.lineno, default=None)


parsed = lru_cache(maxsize=256)(Source)


def statements_in(body: Iterable[Any], *, with_definitions: bool = False) -> Iterator[Any]:
    """Yield the statements of a scope, with those inside its branches and loops, and if asked its definitions."""
    pending = list(body)[::-1]  # not by recursion, since each `elif` lies inside the one before
    while pending:
        yield (statement := pending.pop())
        if with_definitions or not isinstance(statement, Definition):
            pending += reversed([inner for field in _BODIES for inner in getattr(statement, field, ())])


def with_at(body: Iterable[ast.stmt], line: int) -> ast.With | None:
    """Return the ``with`` statement of a scope whose head is at this line."""
    blocks = (each for each in statements_in(body) if isinstance(each, ast.With))
    return next((each for each in blocks if each.lineno <= line < each.body[0].lineno), None)


def training_part(block: ast.With) -> list[ast.stmt]:
    """Return the body of a ``with`` block up to the last statement that trains with the block's ``as`` variable."""
    names = {path[0] for item in block.items if item.optional_vars and (path := path_of(item.optional_vars))}
    training = (number for number, statement in enumerate(block.body) if _trains_with(statement, names))
    return block.body[: max(training, default=-1 if names else len(block.body)) + 1]


def up_to(body: list[Any], line: int) -> list[Any]:
    """Return the statements up to the call at this line, including the body of a ``with`` block that it opens."""
    kept = [each for each in body if _first_line(each) <= line]
    if kept and not isinstance(kept[-1], Definition):
        last = kept[-1] = copy.copy(kept[-1])
        if isinstance(last, ast.With) and line < last.body[0].lineno:
            last.body = training_part(last)
        else:
            vars(last).update({field: up_to(getattr(last, field), line) for field in _BODIES if hasattr(last, field)})
    return kept


def path_of(node: ast.AST) -> tuple[str, ...] | None:
    """Return the names in ``a.b.c``, or None for any other expression."""
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return (node.id, *reversed(names)) if isinstance(node, ast.Name) else None


def callee_of(call: ast.Call) -> str:
    """Return the last part of the name of what is called."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def essentials(nodes: list[Any], instead: Callable[[ast.AST], list[ast.AST] | None]) -> Iterator[ast.AST | str]:
    """Yield, in order, the nodes that affect the result, interleaved with the strings that serialize them.

    ``instead`` may give the nodes that replace a statement or a call. A branch or a loop that is left empty is dropped.
    """

    def pruned(items: list[Any]) -> list[Any]:
        return [each for item in items for each in _replaced(item, instead) if not is_empty(each)]

    def is_empty(item: Any) -> bool:
        if isinstance(item, ast.If | ast.For):
            return not (pruned(item.body) or pruned(item.orelse))
        return isinstance(item, ast.Pass) or (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))

    pending: list[Any] = pruned(nodes)[::-1]  # not by recursion, since an expression may be thousands deep
    while pending:
        item = pending.pop()
        if isinstance(item, ast.JoinedStr):
            item = _in_one_form(item)
        yield item
        if isinstance(item, ast.Constant):
            yield ascii(item.value)
        elif isinstance(item, ast.AST):
            yield f"{type(item).__name__}("
            parts: list[Any] = []
            for field, value in ast.iter_fields(item):
                if value is None or value == [] or field in _UNWRITTEN_FIELDS:
                    continue
                if isinstance(value, str):
                    parts += [f"{field}=", ascii(value)]
                elif values := pruned(value if isinstance(value, list) else [value]):
                    parts += [f"{field}=", *(each if isinstance(each, ast.AST) else ascii(each) for each in values)]
            pending += [")", *reversed(parts)]


def _replaced(item: Any, instead: Callable[[ast.AST], list[ast.AST] | None]) -> list[Any]:
    others = instead(item) if isinstance(item, ast.stmt | ast.Call) else None
    return [item] if others is None else others


def _in_one_form(text: ast.JoinedStr) -> ast.expr:
    """Drop the empty pieces of an f-string, which only some versions of Python leave in."""
    pieces = [each for each in text.values if not (isinstance(each, ast.Constant) and each.value == "")]
    constants = [str(each.value) for each in pieces if isinstance(each, ast.Constant)]
    return ast.Constant("".join(constants)) if len(constants) == len(pieces) else ast.JoinedStr(pieces)


def _first_line(node: Any) -> int:
    return int(getattr(node, "pattern", node).lineno)  # a case of a `match` has no line of its own


def _bound_by(node: Import) -> Iterator[tuple[str, Imported]]:
    for alias in node.names:
        names = tuple(alias.name.split("."))
        if isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield alias.asname or alias.name, Imported(node.level, (*module, *(each for each in names if each != "*")))
        else:
            yield alias.asname or names[0], Imported(0, names if alias.asname else names[:1])


def _trains_with(statement: ast.stmt, names: set[str]) -> bool:
    nodes = list(ast.walk(statement))
    passive = {id(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr in _PASSIVE_MEMBERS}
    return any(isinstance(node, ast.Name) and node.id in names and id(node) not in passive for node in nodes)
