"""Fingerprints the user's code that runs before and during training, from its source alone.

It starts from the statements that lead to the training call, and from the classes of the trained objects. Then it
follows the names that this code uses. docs/reference/identity.md has the rule.
"""

import ast
import copy
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from types import FrameType, FunctionType
from typing import Any

import xxhash

from expmgr.config.schema import LOADER_OPTIONS
from expmgr.objects import attributes_of
from expmgr.runs.identity import syntax
from expmgr.runs.identity.code import definitions_behind, file_of, is_users_file, is_users_module, package_of
from expmgr.runs.identity.script import Script
from expmgr.runs.identity.syntax import Definition, Function, Import, callee_of, path_of

_PRINTERS = ("print", "pprint", "debug", "info", "warn", "warning", "error", "exception", "critical")
_TRAINING_CALLS = frozenset({"backward", "step", "steps", "batches", "epochs", "fit"})
# Each argument of these either names the run, or has no say in its result.
_OUR_CLASSES = ("ExperimentManager", "CheckpointCallback", "PreemptionCallback")

Path = tuple[str, ...]


@dataclass
class _File:
    """Holds one of the user's files as this launch reads it."""

    module: str
    package: str
    source: syntax.Source
    namespace: Mapping[str, Any]  # empty if it has not been imported
    is_a_cell: bool
    definitions: defaultdict[str, list[Definition]] = field(default_factory=lambda: defaultdict(list))

    def add_definitions(self, body: list[ast.stmt]) -> None:
        for statement in syntax.statements_in(body):
            if isinstance(statement, Definition):
                self.definitions[statement.name].append(statement)


class TrainingCode:
    """Collects a fingerprint of each piece of the user's code that can affect training."""

    def __init__(
        self,
        script: Script,
        objects: Iterable[object],
        targets: Iterable[str],
        *,
        block: FrameType | None,
        runs: Callable[[str], bool],
        operating: Mapping[str, Collection[str]],
    ) -> None:
        """Fingerprint the code that leads to training, starting from ``script``, ``objects`` and ``targets``.

        ``targets`` are the dotted names in the config, and ``block`` is the frame of a ``with manager.loop``. ``runs``
        tells whether a method of a given name can run in training. ``operating`` maps a callable's name to the keyword
        arguments that do not affect the result, which are left out.
        """
        self._script, self._runs, self._operating = script, runs, operating
        self._files, self._fingerprints = dict[str, _File](), defaultdict[str, set[str]](set)
        self._pending = deque[Callable[[], None]]()
        self._seen, self._reached = set[object](), list[_File]()
        self._members, self._waiting = set[str](), defaultdict[str, list[Callable[[], None]]](list)
        self._reads, self._written, self._iterated = list[tuple[_File, Path]](), set[str](), set[Path]()
        self._calls: dict[int, int] = {}  # by the id of each scope on the stack, the line of its call
        scopes = [*filter(None, (self._enter(frame, is_block=frame is block) for frame in script.callers()))]
        self.variables = self._variables_of(block) if block else {}
        self.takes_steps = not self._members.isdisjoint(("step", "steps"))
        for file, scope in scopes:
            self._count(file, scope)
        self._follow(objects)
        for target in targets:
            self._name_in_module(tuple(target.split(".")))
        self._finish()
        while self._reached:
            self._count(file := self._reached.pop(), file.source.tree)
            self._finish()

    @property
    def fingerprints(self) -> dict[str, str]:
        """A fingerprint of each function, class and file's top level, by its name."""
        return {name: _digest(sorted(each)) for name, each in sorted(self._fingerprints.items())}

    @property
    def modules(self) -> list[object]:
        """The imported modules that any of this code is in."""
        names = (file.module for file in self._files.values())
        return [sys.modules[name] for name in names if name in sys.modules and is_users_module(name)]

    def _enter(self, frame: FrameType, *, is_block: bool) -> tuple[_File, ast.Module | Function] | None:
        """Note the line that a calling frame is at, since the code after that call runs only after training."""
        code, line = frame.f_code, frame.f_lineno
        file = self._file(code.co_filename, frame.f_globals.get("__name__", ""), frame.f_globals)
        scope = file.source.tree if code.co_name == "<module>" else file.source.function_at(line)
        if scope is None or (isinstance(scope, Function) and scope.name != code.co_name):  # a lambda in it is calling
            return None
        if id(scope) not in self._calls and isinstance(scope, Function):
            file.add_definitions(scope.body)
        # A block that is entered by hand has no end that could be read.
        self._calls.setdefault(id(scope), sys.maxsize if is_block and not syntax.with_at(scope.body, line) else line)
        return file, scope

    def _variables_of(self, block: FrameType) -> dict[str, tuple[Any, bool]]:
        """Return the variables that the ``with`` block and its functions read and never assign.

        Each name maps to the value, and to whether it is passed to ``loop.batches`` or ``loop.steps``.
        """
        if (file := self._files.get(block.f_code.co_filename)) is None:
            return {}
        body = (file.source.function_at(block.f_lineno) or file.source.tree).body
        statement = syntax.with_at(body, block.f_lineno)
        self._read(file, "", syntax.training_part(statement) if statement else body)
        self._finish()
        found, own = {}, dict(block.f_locals)
        for reader, path in self._reads:
            value = (own if reader is file and path[0] in own else reader.namespace).get(path[0])
            value = reduce(lambda owner, name: attributes_of(owner).get(name), path[1:], value)
            if value is not None and path[0] not in self._written:
                found[".".join(path)] = value, path in self._iterated
        return found

    def _file(self, filename: str, module: str, namespace: Mapping[str, Any]) -> _File:
        if filename not in self._files:
            source, package = self._script.source(filename), package_of(module, filename)
            file = self._files[filename] = _File(module, package, source, namespace, self._script.is_a_cell(filename))
            file.add_definitions(source.tree.body)
        return self._files[filename]

    def _module(self, name: str) -> _File | None:
        if (path := file_of(name)) and is_users_module(name):
            return self._file(str(path), name, attributes_of(sys.modules.get(name)))
        return None

    def _finish(self) -> None:
        while self._pending:
            self._pending.popleft()()

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _follow(self, objects: Iterable[object]) -> None:
        """Add the user's classes and functions that these objects are made of to the fingerprinted code."""
        for found in {id(each): each for each in definitions_behind(objects)}.values():
            kinds = found.__mro__ if isinstance(found, type) else ()
            users = [kind for kind in kinds if is_users_module(kind.__module__)]
            for kind in kinds if users else ():
                if kind in users:
                    self._name_defined(self._file_of_class(kind), kind.__qualname__)
                else:
                    self._note_members(vars(kind))  # a library calls the methods that its own classes have
            if isinstance(found, FunctionType):
                self._name_defined(self._file_of_function(found), found.__code__.co_qualname)

    def _file_of_function(self, function: FunctionType) -> _File | None:
        filename, module = function.__code__.co_filename, function.__globals__.get("__name__", "")
        return self._file(filename, module, function.__globals__) if is_users_file(filename, module) else None

    def _file_of_class(self, kind: type) -> _File | None:
        """Find a class's file, through one of its methods if it has any, since a notebook's class has no other link."""
        methods = (each for each in vars(kind).values() if isinstance(each, FunctionType))
        own = (each for each in methods if each.__code__.co_qualname.startswith(kind.__qualname__))
        return next(filter(None, map(self._file_of_function, own)), None) or self._module(kind.__module__)

    def _name_defined(self, file: _File | None, qualified_name: str) -> None:
        if file:
            self._read_top_level(file)
            self._note_members(names := qualified_name.split("."))
            for name in names:
                self._name(file, (name,))

    def _name(self, file: _File, path: Path) -> None:
        """Add the definition that a dotted name refers to in ``file`` to the fingerprinted code, following imports."""
        if not self._is_new(id(file), path):
            return
        name, imports = path[0], file.source.imports
        for definition in file.definitions.get(name, ()):
            self._count(file, definition)
        for imported in imports.get(name, ()):
            self._fingerprints["the imports"].add(_digest([name, *imported.path]))
            self._name_in_module((*_absolute(imported, file), *path[1:]))
        for imported in imports.get("*", ()):
            self._name_in_module((*_absolute(imported, file), *path))
        if file.is_a_cell and name in file.namespace:  # another cell may have defined it
            value = file.namespace[name]
            if isinstance(value, type | FunctionType) or is_users_module(type(value).__module__):
                self._follow([value])

    def _name_in_module(self, path: Path) -> None:
        if not (path and is_users_module(path[0])):
            return
        for length in range(len(path), 0, -1):
            if file := self._module(".".join(path[:length])):
                self._read_top_level(file)
                # Code that is handed a whole module may take anything from it.
                whole = [(name,) for name in (*file.definitions, *file.source.imports)]
                for name in [path[length:]] if path[length:] else whole:
                    self._name(file, name)
                return

    def _read_top_level(self, file: _File) -> None:
        if self._is_new(id(file)):
            self._reached.append(file)

    def _count(self, file: _File, node: ast.Module | Definition, owner: str = "") -> None:
        if self._is_new(id(node)):
            self._pending.append(partial(self._read_scope, file, node, owner))

    def _read_scope(self, file: _File, node: ast.Module | Definition, owner: str) -> None:
        line, body = self._calls.get(id(node)), node.body
        if line is not None:
            body = syntax.up_to(body, line)
        if isinstance(node, ast.Module):
            body = [each for each in body if line is not None or not _is_only_for_a_script(each)]
            name = "the script" if file.module == "__main__" else file.module
            return self._read(file, name, body, line)
        self._read_top_level(file)
        node = copy.copy(node)
        if isinstance(node, Function):
            node.body = body
            return self._read(file, owner + node.name, node, line)
        node.body = [each for each in body if not isinstance(each, Function)]
        self._read(file, node.name, node)
        for base in filter(None, map(path_of, node.bases)):
            self._note_members(_members_of_a_librarys(file, base))
        for method in (each for each in body if isinstance(each, Function) and self._runs(each.name)):
            self._waiting[method.name].append(partial(self._count, file, method, f"{node.name}."))
            if method.name in self._members or method.name.startswith("__"):
                self._note_members([method.name])
        return None

    def _note_members(self, names: Iterable[str]) -> None:
        """Add the methods with these names to the fingerprinted code, in every class that is part of it."""
        for name in names:
            self._members.add(name)
            self._pending.extend(self._waiting.pop(name, ()))

    def _read(self, file: _File, name: str, code: Definition | list[Any], line: int | None = None) -> None:
        """Fingerprint a definition or a file's statements, and add the definitions that they refer to.

        ``line`` is that of the call which leads to training, if this code holds it. At the top level, and in a function
        that holds that call, a nested definition counts only if something refers to it.
        """
        words, paths, inner, own = list[str](), set[Path](), set[int](), set[str]()
        is_open = isinstance(code, list) or line is not None

        def instead(node: ast.AST) -> list[ast.AST] | None:
            if isinstance(node, Definition) and is_open and node is not code:
                if any(self._may_register(file, decorator) for decorator in node.decorator_list):
                    self._count(file, node)
                return []
            return self._without_the_incidental(file, node, line)

        for item in syntax.essentials(code if isinstance(code, list) else [code], instead):
            if isinstance(item, str):
                words.append(item)
            elif isinstance(item, ast.Attribute | ast.Name | ast.Subscript):
                inner.add(id(getattr(item, "value", None)) if isinstance(item, ast.Attribute) else 0)
                self._note_members([item.attr] if isinstance(item, ast.Attribute) else [])
                path = path_of(item.value if isinstance(item, ast.Subscript) else item)
                if path and id(item) not in inner:
                    paths.add(path)
                if path and not isinstance(item.ctx, ast.Load):
                    (own if not is_open and isinstance(item, ast.Name) else self._written).add(path[0])
            elif isinstance(item, ast.arg) and not is_open:
                own.add(item.arg)
            elif isinstance(item, ast.Global | ast.Nonlocal):
                self._written.update(item.names)
            elif isinstance(item, ast.Constant) and isinstance(item.value, str):  # as in a call of getattr
                self._note_members([item.value])
            elif isinstance(item, ast.Call) and callee_of(item) in ("batches", "steps"):
                self._iterated.update(filter(None, map(path_of, item.args)))
        if words and name:
            self._fingerprints[name].add(_digest(words))
        for path in sorted(paths):
            self._name(file, path)
            if path[0] not in own:
                self._reads.append((file, path))

    def _without_the_incidental(self, file: _File, node: ast.AST, line: int | None) -> list[ast.AST] | None:
        """Return the nodes that replace ``node`` in the fingerprint, or None to keep it.

        Prints and arguments that cannot affect the result are dropped. So are imports, which count where the imported
        name is used.
        """
        if isinstance(node, Import):
            return []
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and callee_of(node.value) in _PRINTERS:
            if line and node.lineno <= line <= (node.end_lineno or 0):
                return None
            return [call for call in ast.walk(node.value) if isinstance(call, ast.Call) and _trains(file, call)]
        if isinstance(node, ast.Call) and callee_of(node) in _OUR_CLASSES:
            return [node.func]
        if isinstance(node, ast.Call) and node.keywords:
            ignored, call = {*LOADER_OPTIONS, *self._operating.get(callee_of(node), ())}, copy.copy(node)
            call.keywords = [keyword for keyword in node.keywords if keyword.arg not in ignored]
            return [call]
        return None

    def _may_register(self, file: _File, decorator: ast.expr) -> bool:
        """Tell whether a decorator is the user's own, which may register the definition for training to look up."""
        path = path_of(decorator.func if isinstance(decorator, ast.Call) else decorator)
        if path and (imports := file.source.imports.get(path[0])):
            return any(is_users_module(_absolute(each, file)[0]) for each in imports)
        return True


def _absolute(imported: syntax.Imported, file: _File) -> Path:
    packages = file.package.split(".")
    return (*packages[: len(packages) + 1 - imported.level], *imported.path) if imported.level else imported.path


def _members_of_a_librarys(file: _File, base: Path) -> Iterator[str]:
    """Yield the names of the members of a base class, if that is from a library that has been imported."""
    for imported in file.source.imports.get(base[0], ()):
        top, *rest = (*_absolute(imported, file), *base[1:])
        if not is_users_module(top):
            with suppress(KeyError, AttributeError):
                yield from dir(reduce(getattr, rest, sys.modules[top]))


def _trains(file: _File, call: ast.Call) -> bool:
    """Tell whether a call trains, as in ``print(train_one_epoch())``. A function from another file is assumed to."""
    name = call.func.id if isinstance(call.func, ast.Name) else ""
    if any(is_users_module(_absolute(each, file)[0]) for each in file.source.imports.get(name, ())):
        return True
    inside = (node for definition in file.definitions.get(name, ()) for node in ast.walk(definition))
    return any(isinstance(node, ast.Call) and callee_of(node) in _TRAINING_CALLS for node in (call, *inside))


def _is_only_for_a_script(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _digest(words: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\0".join(words).encode())
