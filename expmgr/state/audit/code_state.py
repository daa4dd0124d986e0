"""Finds what the user's code keeps outside any object: globals, closures and class attributes."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, MutableMapping
from functools import cache, lru_cache
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from expmgr.interpreter.bytecode import names_in
from expmgr.objects import attributes_of
from expmgr.runs.identity.code import is_users_file, is_users_module

# The root of their paths, as in globals.stopping.patience and globals.__main__.Net.calls.
ROOT = "globals"


class Variable(MutableMapping[str, Any]):
    """Presents one global, class attribute or closure cell as a mapping, which is empty while the variable is unset."""

    def __init__(self, owner: dict[str, Any] | type | CellType, name: str) -> None:
        self.owner, self.name = owner, name

    def __getitem__(self, name: str) -> Any:
        if not isinstance(self.owner, CellType):
            return (self.owner if isinstance(self.owner, dict) else vars(self.owner))[name]
        try:
            return self.owner.cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[name] = value
        else:
            setattr(self.owner, "cell_contents" if isinstance(self.owner, CellType) else name, value)

    def __delitem__(self, name: str) -> None:
        if isinstance(self.owner, dict):
            del self.owner[name]
        else:
            delattr(self.owner, "cell_contents" if isinstance(self.owner, CellType) else name)

    def __iter__(self) -> Iterator[str]:
        return iter([self.name] if self.name in self else [])

    def __len__(self) -> int:
        return int(self.name in self)


class CodeState:
    """Collects the user's functions and classes that a walk reaches, and yields the variables that they use."""

    def __init__(self, is_the_scripts: Callable[[FunctionType, str], bool], block: CodeType | None) -> None:
        """Start with no functions noted. ``block`` is the code that holds the script's ``with manager.loop``.

        ``is_the_scripts(function, name)`` tells whether a variable belongs to that code, and so is already saved with
        the script's variables.
        """
        self._is_the_scripts, self._block = is_the_scripts, block
        self._pending, self._seen = deque[Any](), dict[int, object]()
        self._stepping_hooks: set[int] = set()
        self._given, self._labels = set[tuple[int, str]](), Counter[str]()

    def note(self, value: object) -> None:
        """Note a function, class or module, or the class of any other object. Datasets' classes are skipped later."""
        value = value.__func__ if type(value) is MethodType else value
        found = value if type(value) in (FunctionType, ModuleType) or isinstance(value, type) else type(value)
        if id(found) not in self._seen:
            self._seen[id(found)] = found
            self._pending.append(found)

    def note_stepping_hook(self, hook: object) -> None:
        """Note a post-accumulate-grad hook, since a library may keep its optimizers in that hook's closure."""
        self._stepping_hooks.add(id(hook))
        self.note(hook)

    def variables(self) -> Iterator[tuple[str, Variable]]:
        """Yield each variable with its path, including those of anything that is noted during the iteration."""
        while self._pending:
            found = self._pending.popleft()
            if isinstance(found, FunctionType):
                each = self._of_function(found)
            elif isinstance(found, ModuleType):
                each = self._of_module(found, names_in(self._block)[0] if self._block else ())
            else:
                each = self._of_class(found)
            for label, variable in each:
                if (key := (id(variable.owner), variable.name)) not in self._given:
                    self._given.add(key)
                    yield f"{ROOT}.{label}.{variable.name}", variable

    def _of_function(self, function: FunctionType) -> Iterator[tuple[str, Variable]]:
        code, namespace = function.__code__, function.__globals__
        if wrapped := vars(function).get("__wrapped__"):
            self.note(wrapped)
        is_users = _is_users(code.co_filename, module := namespace.get("__name__", ""))
        if not (is_users or id(function) in self._stepping_hooks):
            return
        members, read, assigned = names_in(code) if is_users else ((), (), frozenset())
        for name in (name for name in read if name in namespace or name in assigned):
            if isinstance(namespace.get(name), ModuleType):
                yield from self._of_module(namespace[name], members)
            elif not self._is_the_scripts(function, name):
                yield module, Variable(namespace, name)
        label = self._numbered(f"{module}.{code.co_qualname.replace('.<locals>', '')}")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and not self._is_the_scripts(function, name):
                yield label, Variable(cell, name)
        yield from ((label, Variable(vars(function), name)) for name in vars(function) if not name.startswith("__"))

    def _of_module(self, module: ModuleType, members: tuple[str, ...]) -> Iterator[tuple[str, Variable]]:
        pending, seen = [module], {id(module)}
        while pending:
            namespace = attributes_of(pending.pop())
            if not (_is_users_module(namespace.get("__name__")) and namespace.get("__spec__")):
                continue
            for name in (name for name in members if name in namespace and not name.startswith("__")):
                if not isinstance(inner := namespace[name], ModuleType):
                    yield namespace["__name__"], Variable(namespace, name)
                elif id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)

    def _of_class(self, kind: type) -> Iterator[tuple[str, Variable]]:
        if issubclass(kind, Dataset) or not _is_users_module(kind.__module__):
            return
        label = self._numbered(f"{kind.__module__}.{kind.__qualname__.replace('.<locals>', '')}")
        for base in kind.__bases__:
            self.note(base)
        for name, member in list(vars(kind).items()):
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            # The function that evaluates a class's annotations, from Python 3.14, closes over the whole class.
            if isinstance(function, FunctionType) and not name.startswith("__annotate"):
                self.note(function)
            elif not (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__")):
                yield label, Variable(kind, name)

    def _numbered(self, label: str) -> str:
        """Make a label unique, as ``f``, ``f#2``, ``f#3``, to tell apart the closures that one function has made."""
        self._labels[label] += 1
        return label if self._labels[label] == 1 else f"{label}#{self._labels[label]}"


_is_users = lru_cache(maxsize=4096)(is_users_file)
_is_users_module = cache(is_users_module)
