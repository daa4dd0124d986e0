"""Finds and reads the user's own source and config files, for a pin."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from expmgr.objects import attributes_of
from expmgr.pins.command import Command
from expmgr.runs.identity.code import file_of, imports_in, is_installed, is_users_file, may_matter, package_of

MOST_BYTES = 32 << 20
_NAME = r"[\w./~+-]+\.(?:py|ya?ml|toml)"
_QUOTED, _ARGUMENT = re.compile(rf"""["']({_NAME})["']"""), re.compile(r"(?:[-\w.+]+=)?(.+\.(?:py|ya?ml|toml))")

_imported: dict[Path, bytes] = {}  # as each was first seen, since a later fit runs what was imported then
_not_own: set[str] = set()  # the names of modules


def note_launch(command: Command, configs: Iterable[Path]) -> dict[Path, bytes]:
    """Note the modules imported so far, and read the ``configs`` and the files that the command's arguments name."""
    note_imported()
    named = (Path(command.folder, match[1]) for match in map(_ARGUMENT.fullmatch, command.arguments) if match)
    found, room = dict[Path, bytes](), MOST_BYTES
    with suppress(OSError):
        for path in filter(_is_own, (Path(os.path.abspath(each)) for each in (*configs, *named))):
            with path.open("rb") as file:  # one byte too many is enough for `own_files` to say so
                found[path] = found.get(path) or file.read(max(room + 1, 0))
            room = MOST_BYTES - sum(map(len, found.values()))
    return found


def note_imported() -> dict[Path, str]:
    """Read the user's modules that have been imported by now, and return the package of each."""
    found = {}
    for name in sorted(filter(may_matter, set(sys.modules) - _not_own | {"__main__"})):
        file = attributes_of(sys.modules.get(name)).get("__file__")
        if not (isinstance(file, str) and _is_own_module(file, name)):
            _not_own.add(name)
            continue
        with suppress(OSError):
            if (path := Path(os.path.abspath(file))) not in _imported:
                _imported[path] = path.read_bytes()
            found[path] = package_of(name, path)
    return found


def own_files(given: Iterable[Path], noted: Mapping[Path, bytes], folder: Path) -> dict[Path, bytes]:
    """Read the user's imported files, the ``given`` and ``noted`` ones, and all that those import or refer to.

    It raises ``OSError`` if they exceed ``MOST_BYTES``. Other Python files in the same folders are added while there is
    room, since a script may compute a module's name.
    """
    pending = deque([*note_imported().items(), *((path, "") for path in (*given, *noted))])
    found, room, read = dict[Path, bytes](), MOST_BYTES, {**noted, **_imported}
    while pending:
        path, package = pending.popleft()
        if (path := Path(os.path.abspath(path))) in found or not (path in read or _is_own(path)):
            continue
        if (room := room - (len(read[path]) if path in read else path.stat().st_size)) < 0:
            raise OSError(f"its source and config files come to more than {MOST_BYTES >> 20} MiB, as with {path}")
        content = found[path] = read[path] if path in read else path.read_bytes()
        if path.suffix == ".py":
            pending.extend(_named_in(content, package, (folder, path.parent)))
    for beside in sorted({path.parent for path in found if path.suffix == ".py"}):
        for path in sorted(set(beside.glob("*.py")) - found.keys()):
            if _is_own(path) and (size := path.stat().st_size) <= room:
                found[path], room = path.read_bytes(), room - size
    return found


def _named_in(source: bytes, package: str, folders: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    modules, paths = _names(source, package)
    for name in modules:
        if (file := file_of(name)) and _is_own_module(str(file), name):
            yield file, package_of(name, file)
    yield from ((folder / os.path.expanduser(path), "") for folder in folders for path in paths)


@lru_cache(maxsize=2048)
def _names(source: bytes, package: str) -> tuple[set[str], list[str]]:
    """Return the modules that a source may import, with the packages above them, and the files that it names."""
    parts = (name.split(".") for name in imports_in(source, package))
    modules = {".".join(each[: end + 1]) for each in parts for end in range(len(each))}
    return modules, _QUOTED.findall(source.decode(errors="replace"))


def _is_own_module(file: str, name: str) -> bool:
    # Thousands of modules are installed, and this spares each a look at the disk.
    return file.endswith(".py") and "/site-packages/" not in file and is_users_file(file, name)


def _is_own(path: Path) -> bool:
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return is_readable and (is_users_file(str(path), "") if path.suffix == ".py" else not is_installed(path))
