"""Digests the source files that a model is built from. Nothing is imported to find them."""

import os
import re
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec, resolve_name
from itertools import islice
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from expmgr.objects import attributes_of, breadth_first

# Their releases are recorded as versions; their files say nothing about this experiment.
FRAMEWORKS = ("torch", "lightning", "torchmetrics")

_LIBRARIES = {*FRAMEWORKS, "pytorch_lightning", "lightning_fabric", *sys.stdlib_module_names}
_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Bounds by count and not by time, so that every launch looks at the same files.
_MOST_FILES, _MOST_BYTES = 2000, 32 << 20
_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 100_000, 64, 5
_TABLES = (dict, set, OrderedDict)  # a torch module holds a dozen empty ones
# Parsing would take a second for each megabyte. What this takes for an import by mistake names no module.
_IMPORT = re.compile(
    r"(?:^|[:;])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import\b[ \t]*(\([^)]*\)|[^\n;]*)",
    re.MULTILINE,
)


def code_digests(parts: Iterable[object]) -> dict[str, str]:
    """Digest, by module name, the files of these objects' classes and the user's own files that they are built from."""
    parts = list(parts)
    classes = {base.__module__ for part in parts for base in type(part).__mro__}
    digests = module_digests(filter(may_matter, classes))
    pending = deque(sorted(classes) + sorted(_modules_behind(parts) - classes))
    seen, bytes_left = set(pending), _MOST_BYTES
    while pending and len(digests) < _MOST_FILES and bytes_left > 0:
        name = pending.popleft()
        if may_matter(name) and (file := file_of(name)) and _is_users_own(file):
            with suppress(OSError):
                source = file.read_bytes()
                digests[name], bytes_left = _digest(source), bytes_left - len(source)
                imported = sorted(set(imports_in(source, package_of(name, file))) - seen)
                seen.update(imported)
                pending.extend(imported)
    return dict(sorted(digests.items()))


def module_digests(names: Iterable[str]) -> dict[str, str]:
    digests = {}
    for name in sorted(names):
        if file := file_of(name):  # else it has no source, as in a notebook
            with suppress(OSError):
                digests[name] = _digest(file.read_bytes())
    return digests


def _digest(source: bytes) -> str:
    """Digest a source file whatever its line endings. Stored runs hold these digests, so they must not change."""
    return xxhash.xxh3_64_hexdigest(b"\n".join(source.splitlines()))


def may_matter(name: object) -> bool:
    """Tell whether a module's name is not that of a framework, of Python's library or of expmgr itself."""
    if not isinstance(name, str) or (top := name.partition(".")[0]) in _LIBRARIES:
        return False
    return top != "expmgr" or name.startswith("expmgr.examples.")


def is_users_file(filename: str, module: object) -> bool:
    """Tell whether code with this file name is the user's own. That of a notebook's cell names no file."""
    is_ours = filename.startswith(_PACKAGE) and not filename.startswith(f"{_PACKAGE}examples")  # it may be __main__
    if is_ours or not may_matter(module):
        return False
    # A launch asks about thousands of installed files, and making a path for each would take most of the time.
    return not os.path.isfile(filename) or (
        "/site-packages/" not in filename and _is_users_own(Path(filename).absolute())
    )


@cache
def _is_users_own(file: Path) -> bool:
    return file.suffix == ".py" and not is_installed(file)


def is_installed(file: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(file.parts) or file.is_relative_to(_STANDARD_LIBRARY):
        return True
    return any(top.name in _installed_in(top.parent) for top in (file, *file.parents))


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """Name the packages that an installer has put into a folder, as ``pip install --target`` does."""
    records = (record.read_text(errors="replace").splitlines() for record in folder.glob("*.dist-info/RECORD"))
    with suppress(OSError):
        return frozenset(re.split("[/,]", line)[0] for lines in records for line in lines)
    return frozenset()


def definitions_behind(parts: Iterable[object]) -> Iterator[Any]:
    """Yield the classes, functions and modules that these objects are made of or hold, even if no code imports them."""
    parts = list(parts)
    depths = dict.fromkeys(map(id, parts), 0)

    def children(item: Any) -> Iterator[Any]:
        modules = attributes_of(item).get("_modules")
        if isinstance(modules, dict):
            for child in modules.values():
                depths.setdefault(id(child), 0)
                yield child
        if depths[id(item)] < _DEEPEST:
            for held in _held_by(item):
                depths.setdefault(id(held), depths[id(item)] + 1)
                yield held

    for item in breadth_first(parts, children, _MOST_OBJECTS):
        yield item if issubclass(type(item), type | FunctionType | ModuleType) else type(item)


def is_users_module(name: object) -> bool:
    """Tell whether a module is the user's own: not installed, and no part of Python or of expmgr."""
    return isinstance(name, str) and may_matter(name) and ((file := file_of(name)) is None or _is_users_own(file))


def _modules_behind(parts: list[object]) -> set[str]:
    names: set[object] = set()
    for found in {id(each): each for each in definitions_behind(parts)}.values():
        if issubclass(type(found), ModuleType):
            names.add(attributes_of(found).get("__name__"))
        else:
            names.update(each.__module__ for each in (found.__mro__ if isinstance(found, type) else [found]))
    return {name for name in names if isinstance(name, str)}


def _held_by(item: Any) -> Iterable[Any]:
    """Return the values that an object holds, without running any of its own code."""
    kind = type(item)
    for container, read in ((dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__)):
        if issubclass(kind, container):
            return list(islice(read(item), _MOST_ITEMS))
    if kind is partial:
        return item.func, item.args, item.keywords
    if kind is MethodType:
        return (item.__func__,)
    if issubclass(kind, type | ModuleType):
        return ()
    # A trainer leads to the loggers and all else that has no say in the result.
    held = (value for name, value in attributes_of(item).items() if name not in ("trainer", "_trainer"))
    return [value for value in held if type(value) not in _TABLES or value]


def imports_in(source: bytes, package: str) -> Iterator[str]:
    """Yield every module that the source may import, including inside a function."""
    text = re.sub(r"#.*", "", source.decode(errors="replace").replace("\r\n", "\n")).replace("\\\n", " ")
    for origin, listed in _IMPORT.findall(text):
        names = [words[0] for item in listed.strip("()").split(",") if (words := item.split())]
        if not origin:
            yield from names
            continue
        with suppress(ImportError):  # a relative import from beyond the top
            yield (module := resolve_name(origin, package))
            yield from (f"{module}.{name}" for name in names)


def package_of(name: str, file: str | Path) -> str:
    if name == "__main__":
        return attributes_of(sys.modules[name]).get("__package__") or ""
    return name if Path(file).stem == "__init__" else name.rpartition(".")[0]


def file_of(name: str) -> Path | None:
    if name in sys.modules:
        file = attributes_of(sys.modules[name]).get("__file__")
        return Path(file) if isinstance(file, str) else None
    top, *rest = name.split(".")
    if not all(part.isidentifier() for part in (top, *rest)):
        return None
    with suppress(ImportError, ValueError):
        if (spec := find_spec(top)) and not rest:
            return Path(spec.origin) if spec.origin and spec.has_location else None
        for folder in (spec and spec.submodule_search_locations) or ():
            for file in (Path(folder, *rest, "__init__.py"), Path(folder, *rest).with_suffix(".py")):
                if os.path.isfile(file):
                    return file
    return None
