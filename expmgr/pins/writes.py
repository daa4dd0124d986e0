"""Detects when this process writes to a file that was pinned with the run's code and config.

Such a file is an output of the script, so the caller stops treating it as config.
"""

import builtins
import io
import os
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

_watched: dict[str, Callable[[str], None]] = {}


def watch(paths: Iterable[str], written: Callable[[str], None]) -> None:
    """Call ``written`` once with each of these absolute paths, before it is opened for writing or replaced."""
    _watched.update(dict.fromkeys(paths, written))
    if _watched:
        _install()


def absolute(path: object) -> str:
    """Return a path made absolute, or "" for a descriptor or for a relative path in a deleted working folder."""
    try:
        return os.path.abspath(os.fsdecode(path))  # type: ignore[arg-type]
    except (TypeError, OSError):
        return ""


def only_reads(mode: str) -> bool:
    return set(mode) <= set("rbt")


def _note(file: object) -> None:
    if written := _watched.pop(path := absolute(file), None):
        written(path)


@cache
def _install() -> None:
    """Wrap ``open`` and the renames. An audit hook would see more, but would also run at every call of ``id``."""
    plain_open = io.open

    @wraps(plain_open)
    def open_file(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if not only_reads(mode):
            _note(file)
        return plain_open(file, mode, *args, **options)

    def noting(move: Callable[..., None]) -> Callable[..., None]:
        @wraps(move)
        def move_file(src: Any, dst: Any, **options: Any) -> None:
            _note(dst)
            move(src, dst, **options)

        return move_file

    builtins.open = io.open = open_file
    os.rename, os.replace = noting(os.rename), noting(os.replace)
