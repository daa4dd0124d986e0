"""Reads the user's code that training runs, as syntax trees, so that only an edit to that counts as one.

It starts from the objects that are trained and from the script's ``with`` block, and follows the names that their code
reads. Comments, docstrings, prints and whatever is never reached from there are left out.
"""

import ast
import inspect
import linecache
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import xxhash

from expmgr.objects import attributes_of
from expmgr.runs.identity.code import definitions_behind, is_users_module

BLOCK = "the with block"
_PRINTERS = ("print", "pprint", "log", "logger", "logging", "warnings")
_UNBOUND = object()


class TrainingCode:
    """Collects a digest of each definition that training reaches, and the outer variables that they read."""

    def __init__(self, objects: Iterable[object], block: FrameType | None, runs: Callable[[str], bool]) -> None:
        """``block`` is the frame of the script's ``with`` statement. ``runs`` tells whether a method can run."""
        self._runs, self._files = runs, dict[str, _File]()
        self._texts = defaultdict[str, set[str]](set)
        self._seen: dict[int, object] = {}
        self._uncalled = defaultdict[str, list[Any]](list)  # methods that no code so far has named
        self._named: set[str] = set()
        self._variables: dict[str, Any] = {}
        self._written: set[str] = set()
        if block and (statements := self._file(block.f_code).block_at(block.f_lineno)):
            self._read(BLOCK, _Definition.of(statements), block.f_code, {**block.f_globals, **block.f_locals}, set())
        self._follow(*objects)

    @property
    def digests(self) -> dict[str, str]:
        return {name: xxhash.xxh32_hexdigest("".join(sorted(texts)).encode()) for name, texts in self._texts.items()}

    @property
    def variables(self) -> dict[str, Any]:
        """The values that the code reads and never writes, by their dotted names."""
        return {name: value for name, value in self._variables.items() if name.partition(".")[0] not in self._written}

    def _follow(self, *objects: object) -> None:
        for found in definitions_behind(objects):
            if id(found) in self._seen:
                continue
            self._seen[id(found)] = found
            if isinstance(found, FunctionType):
                self._read_function(inspect.unwrap(found))
            elif isinstance(found, type):
                self._read_class(found)

    def _read_class(self, kind: type) -> None:
        for base in (base for base in kind.__mro__ if is_users_module(base.__module__)):
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if not (isinstance(function, FunctionType) and self._runs(name)):
                    continue
                self._constants(base, function.__code__)
                # A library calls the methods that its own classes have.
                is_hook = any(name in vars(each) for each in kind.__mro__ if not is_users_module(each.__module__))
                if is_hook or name.startswith("__") or name in self._named:
                    self._follow(function)
                else:
                    self._uncalled[name].append(function)

    def _constants(self, kind: type, code: CodeType) -> None:
        literals = self._file(code).literals
        self._texts[kind.__qualname__] |= {literals[name] for name in vars(kind) if name in literals}

    def _read_function(self, function: Any) -> None:
        if isinstance(function, FunctionType) and is_users_module(function.__module__):
            code, namespace = function.__code__, dict(function.__globals__)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # a cell that is still empty
                    namespace[name] = cell.cell_contents
            definition = self._file(code).function_at(code.co_firstlineno)
            self._read(function.__qualname__, definition, code, namespace, {*code.co_varnames, *code.co_cellvars})

    def _read(
        self, name: str, found: "_Definition", code: CodeType, namespace: Mapping[str, Any], local_names: set[str]
    ) -> None:
        self._texts[name].add(found.text)
        self._written |= found.written - local_names
        for path in (path for path in found.paths if path[0] not in local_names):
            value = namespace.get(path[0], _UNBOUND)
            for attribute in path[1:]:
                value = attributes_of(value).get(attribute, _UNBOUND)
            if value is _UNBOUND or isinstance(value, ModuleType) or self._variables.get(".".join(path)) is value:
                continue
            self._variables[".".join(path)] = value
            if len(path) == 1 and (literal := self._file(code).literals.get(path[0])):
                self._texts[path[0]].add(literal)
            if isinstance(value, type | FunctionType) or is_users_module(type(value).__module__):
                self._follow(value)
        self._named |= found.attributes
        self._follow(*(method for each in sorted(found.attributes) for method in self._uncalled.pop(each, ())))

    def _file(self, code: CodeType) -> "_File":
        if (name := code.co_filename) not in self._files:
            linecache.checkcache(name)
            self._files[name] = _parsed("".join(linecache.getlines(name)))
        return self._files[name]


class _Definition(NamedTuple):
    """Holds a function or a block without its comments and prints, and the names that it uses."""

    text: str
    paths: list[list[str]]  # as in a.b.c
    written: set[str]
    attributes: set[str]

    @classmethod
    def of(cls, nodes: list[Any]) -> "_Definition":
        tree = _Essentials().visit(ast.Module(nodes, []))
        used: list[tuple[Any, list[str]]] = [(node, path) for node in ast.walk(tree) if (path := _path_of(node))]
        written = {path[0] for node, path in used if not isinstance(node.ctx, ast.Load)}
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        return cls(ast.unparse(tree), [path for _, path in used], written, attributes)


class _File:
    """Parses one source file, or a notebook's cell."""

    def __init__(self, source: str) -> None:
        self._nodes: list[ast.AST] = []
        with suppress(SyntaxError, ValueError):  # it has been edited since it was imported
            self._nodes = list(ast.walk(ast.parse(source)))
        self._functions, self._definitions = defaultdict[int, list[ast.AST]](list), dict[int, _Definition]()
        for node in self._nodes:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                self._functions[min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))].append(node)

    def function_at(self, line: int) -> _Definition:
        """Return the function or the lambdas that begin at this line, which is that of any decorator."""
        if line not in self._definitions:
            self._definitions[line] = _Definition.of(self._functions[line])
        return self._definitions[line]

    @cached_property
    def literals(self) -> dict[str, str]:
        """The first assignment to each name, where that is of a constant. A path is none, since data may move."""
        first: dict[str, str] = {}
        for node in self._nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for name, value in (pair for target in targets for pair in _assigned(target, node.value)):
                    parts = list(ast.walk(value))
                    is_constant = not any(isinstance(part, ast.Name | ast.Lambda) for part in parts)
                    has_path = any(isinstance(part, ast.Constant) and "/" in str(part.value) for part in parts)
                    first.setdefault(name, f"{name}={ast.unparse(value)}" if is_constant and not has_path else "")
        return {name: text for name, text in first.items() if text}

    def block_at(self, line: int) -> list[ast.stmt]:
        """Return the body of the ``with`` statement at this line, up to the last statement that trains."""
        for node in self._nodes:
            if isinstance(node, ast.With) and node.lineno <= line <= (node.items[-1].context_expr.end_lineno or 0):
                names = {item.optional_vars.id for item in node.items if isinstance(item.optional_vars, ast.Name)}
                last = max((n for n, each in enumerate(node.body) if any(_trains_with(each, names))), default=-1)
                return node.body[: last + 1]
        return []


_parsed = lru_cache(maxsize=64)(_File)


class _Essentials(ast.NodeTransformer):
    """Removes docstrings and prints, and the conditions that guarded nothing else."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        path = _path_of(node.value.func) if isinstance(node.value, ast.Call) else None
        return None if isinstance(node.value, ast.Constant) or (path and path[0] in _PRINTERS) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "epochs":  # the loop compares that number itself
            node.args, node.keywords = [], []
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | None:
        self.generic_visit(node)
        return node if node.body or node.orelse else None

    def visit_Pass(self, node: ast.Pass) -> None:
        return None


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Yield each name that an assignment binds, with the expression that it gets."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _assigned(*pair)
    else:
        yield from ((part.id, value) for part in ast.walk(target) if isinstance(part, ast.Name))


def _path_of(node: ast.AST) -> list[str] | None:
    """Return the names in ``a.b.c``. An item that is written, as in ``a[0] = 1``, counts as its container."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute) and (path := _path_of(node.value)):
        return [*path, node.attr]
    return _path_of(node.value) if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) else None


def _trains_with(statement: ast.stmt, loops: set[str]) -> Iterator[bool]:
    """Yield, for each use of a loop in a statement, whether it does more than log or read the loop's state."""
    passive = {
        id(node.value)
        for node in ast.walk(statement)
        if isinstance(node, ast.Attribute) and node.attr in ("log", "state", "global_step")
    }
    return (id(node) not in passive for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id in loops)
