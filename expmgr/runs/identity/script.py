"""Keeps what belongs to one execution of the user's script: its source files, its arguments and its finished fits."""

import inspect
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import ClassVar

import xxhash

from expmgr.config import hydra_job
from expmgr.config.schema import LOADER_OPTIONS
from expmgr.config.tree import is_under
from expmgr.runs.identity import syntax
from expmgr.runs.identity.code import is_users_file
from expmgr.runs.identity.ids import run_id
from expmgr.runs.identity.spec import RunSpec

# As in `--lr 0.1`, `--lr=0.1`, `-b 8` and `lr=0.1`.
_NAMED = re.compile(r"--?([^\W\d][^=\s]*)(?:=(.*))?|([^\W\d][\w.]*)=(.*)", re.DOTALL)
_POSITIONAL = ""


class Script:
    """Stands for one execution of a script, of a notebook's cell, or of one job of a Hydra sweep."""

    _current: ClassVar["Script | None"] = None

    def __init__(self, top: FrameType, job: object) -> None:
        self._top, self._job = top, job
        self._sources: dict[str, syntax.Source] = {}
        self._finished = defaultdict[tuple[str, str], list[str]](list)

    @classmethod
    def current(cls) -> "Script":
        *_, top = _stack()
        if not (cls._current and cls._current._top is top and cls._current._job == hydra_job.job_number()):
            cls._current = cls(top, hydra_job.job_number())
        return cls._current

    @property
    def is_a_whole_config(self) -> bool:
        """Whether this is a Hydra job with none of the user's code on the call stack.

        Its config then describes the launch completely.
        """
        return hydra_job.is_running() and not self.callers()

    @property
    def is_a_notebook(self) -> bool:
        return "get_ipython" in self._top.f_globals

    @property
    def has_finished_a_fit(self) -> bool:
        return any(self._finished.values())

    def callers(self) -> list[FrameType]:
        """Return the user's own frames on the call stack, innermost first."""
        return [each for each in _stack() if is_users_file(each.f_code.co_filename, each.f_globals.get("__name__"))]

    def source(self, filename: str) -> syntax.Source:
        """Return a file as it was first read, since a later fit runs what was imported then."""
        if filename not in self._sources:
            linecache.checkcache(filename)
            self._sources[filename] = syntax.parsed("".join(linecache.getlines(filename)))
        return self._sources[filename]

    def is_a_cell(self, filename: str) -> bool:
        """Tell whether code comes from a notebook's cell, and so has no file that holds the definitions it uses."""
        return not os.path.isfile(filename)

    def arguments(self, spec: RunSpec) -> list[str] | None:
        """Return the command-line arguments with their secrets masked.

        Return None in a notebook, and under Hydra, where the config is compared instead.
        """
        has_none = hydra_job.is_running() or self.is_a_notebook
        return None if has_none else spec.secrets.mask_command(sys.argv[1:])

    def key(self, named: RunSpec) -> str:
        """Return a key that is the same for all ranks and later launches of this script, command and stage."""
        lines = linecache.getlines(self._top.f_code.co_filename)
        arguments = by_name(self.arguments(named) or [], named.ignored_flags)
        return xxhash.xxh32_hexdigest(ascii([lines, arguments, len(self.finished_runs(named))]).encode())

    def has_used_for_another_config(self, named: RunSpec) -> bool:
        url, own = named.storage.url, run_id(named.identity)
        return any(ids and key[0] == url and key[1] != own for key, ids in self._finished.items())

    def finished_runs(self, named: RunSpec) -> list[str]:
        """Return the ids of the runs that this script's earlier fits have used with the same config.

        Their number tells which stage of the script the next fit is.
        """
        return self._finished[named.storage.url, run_id(named.identity)]


def _stack() -> Iterator[FrameType]:
    """Yield the calling frames, up to the top level of the script."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        is_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        frame = None if is_top else frame.f_back


def changed_arguments(then: Sequence[str] | None, now: Sequence[str] | None, ignored: Collection[str]) -> Iterator[str]:
    """Describe each flag that differs. Their order does not count, and nor does ``-`` against ``_`` in a name."""
    if then is None or now is None:
        return
    old, new = by_name(then, ignored), by_name(now, ignored)
    for name in dict.fromkeys([*old, *new]):
        if old.get(name) != new.get(name):
            was, found = (" ".join(side[name]) or "given" if name in side else "not given" for side in (old, new))
            yield f"the argument {name}: {was} -> {found}" if name else f"the arguments: {was} -> {found}"


def by_name(arguments: Sequence[str], ignored: Collection[str]) -> dict[str, list[str]]:
    """Return the values of each flag that is not ignored. An ignored flag drops at most one value after it."""
    ignored = {_plain(name) for name in ignored}
    found, owner, skips_a_value = dict[str, list[str]](), _POSITIONAL, False
    for argument in arguments:
        if named := _NAMED.fullmatch(argument):
            name, value = _plain(named[1] or named[3]), named[2] if named[1] else named[4]
            is_ignored = is_under(name, ignored) or name.rpartition(".")[2].removeprefix("no_") in LOADER_OPTIONS
            if not is_ignored:
                found.setdefault(name, []).extend([] if value is None else [value])
            owner = name if value is None and not is_ignored else _POSITIONAL
            skips_a_value = is_ignored and value is None
        elif skips_a_value:
            skips_a_value = False
        else:
            found.setdefault(owner, []).append(argument)
    return found


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_")
