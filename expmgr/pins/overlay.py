"""Makes this process read a pin's files from the store, under the paths that they have in the checkout.

Nothing is copied or moved, so ``__file__``, the working folder, ``sys.path`` and every other file stay as they are. It
covers imports and Python's ``open``, through which Hydra, ``linecache`` and a script itself read.
"""

import builtins
import io
import os
import sys
import tokenize
from collections.abc import Iterable, Mapping, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from expmgr.pins.writes import absolute, only_reads, watch


class Overlay:
    """Serves the stored ``copies``, which are given by the absolute path of the file that each stands for."""

    def __init__(self, copies: Mapping[str, str]) -> None:
        self._copies = dict(copies)
        self._folders = {str(folder) for path in copies for folder in Path(path).parents}

    def install(self) -> None:
        watch(self._copies, lambda path: self.release([path]))  # the script must read back what it writes
        plain_open, plain_stat, plain_get_code = io.open, os.stat, SourceFileLoader.get_code

        @wraps(plain_open)
        def open_file(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            if only_reads(mode) and (copy := self._copies.get(absolute(file))):
                options["opener"] = lambda _, flags: os.open(copy, flags)
            return plain_open(file, mode, *args, **options)

        @wraps(plain_stat)
        def stat(path: Any, **options: Any) -> os.stat_result:
            try:
                return plain_stat(path, **options)
            except FileNotFoundError:
                if options or (stand_in := self._stand_in(absolute(path))) is None:
                    raise
                return plain_stat(stand_in)

        def get_code(loader: SourceFileLoader, name: str) -> Any:
            """Compile a stored file from its source, since ``__pycache__`` belongs to the checkout."""
            if absolute(loader.path) not in self._copies:
                return plain_get_code(loader, name)
            return loader.source_to_code(Path(loader.path).read_bytes(), loader.path)

        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            functions.add(stat)
        for module, name in ((builtins, "open"), (io, "open"), (tokenize, "_builtin_open")):
            setattr(module, name, open_file)
        os.stat, io.open_code = stat, lambda path: open_file(path, "rb")
        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def release(self, paths: Iterable[str]) -> None:
        """Stop serving the stored copies of these files, so that they are read from the checkout again."""
        for path in paths:
            self._copies.pop(path, None)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Find a module that the checkout has deleted or moved, unless an earlier folder has one of that name."""
        folders, portions = [each for each in path or sys.path if isinstance(each, str)], []
        for index, folder in enumerate(folders):
            stem = absolute(os.path.join(folder, name.rpartition(".")[2]))
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if file in self._copies:
                    earlier = PathFinder.find_spec(name, folders[:index])
                    return None if earlier and earlier.origin else spec_from_file_location(name, file)
            portions += [stem] if stem in self._folders else []
        if not portions or PathFinder.find_spec(name, path):
            return None
        package = ModuleSpec(name, None)  # a folder without __init__.py
        package.submodule_search_locations = portions
        return package

    def _stand_in(self, missing: str) -> str | None:
        if missing in self._folders:
            return os.path.dirname(next(iter(self._copies.values())))
        return self._copies.get(missing)
