"""Supports torchrun, which decides which of a platform's signals reach the ranks, and when they are killed."""

import os
import re
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import psutil

_FORWARDED = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
_SHUTDOWN_SECONDS = 30.0


@dataclass(frozen=True)
class Torchrun:
    """Describes the torchrun agent that has started this process."""

    parent: int  # this process's, which changes when the agent dies
    forwarded: frozenset[str]  # names of signals
    shutdown_seconds: float  # from forwarding a signal to SIGKILL
    restarts: int  # so far
    most_restarts: int

    @classmethod
    def detect(cls, environment: Mapping[str, str]) -> Self | None:
        if "TORCHELASTIC_RUN_ID" not in environment:
            return None
        variables = (environment.get(name, "") for name in ("PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"))
        timeouts = (float(text) for text in (*_timeout_flags(), *variables) if text.isdecimal())
        forwarded = environment.get("TORCHELASTIC_SIGNALS_TO_HANDLE", _FORWARDED)
        return cls(
            parent=os.getppid(),
            forwarded=frozenset(name.strip() for name in forwarded.split(",")),
            shutdown_seconds=next(timeouts, _SHUTDOWN_SECONDS),
            restarts=int(environment.get("TORCHELASTIC_RESTART_COUNT", 0)),
            most_restarts=int(environment.get("TORCHELASTIC_MAX_RESTARTS", 0)),
        )

    @property
    def is_gone(self) -> bool:
        return os.getppid() != self.parent

    @property
    def will_restart(self) -> bool:
        """Tell whether it starts its workers again once one has failed."""
        return self.restarts < self.most_restarts and not self.is_gone

    @property
    def grace_seconds(self) -> float | None:
        """Return the time from SIGTERM to torchrun's kill, or None if it does not handle SIGTERM."""
        return self.shutdown_seconds if "SIGTERM" in self.forwarded else None

    def remarks(self, notices: Iterable[signal.Signals], wanted_grace: float | None) -> Iterator[str]:
        """Yield a warning for each configured signal or grace period that torchrun's own settings defeat."""
        if (grace := self.grace_seconds) is None:
            return
        if lost := [number.name for number in notices if number.name not in self.forwarded]:
            flag = ",".join(sorted({*self.forwarded, *lost}))
            yield (
                f"torchrun does not pass on {' or '.join(lost)}, and dies of it. Its workers then save and leave. "
                f"To have it passed on, {_advice(f'--signals-to-handle={flag}', (2, 10))}."
            )
        if wanted_grace and wanted_grace > grace:
            yield (
                f"torchrun kills its workers {grace:g} s after a signal, so that is the grace period, and not "
                f"{wanted_grace:g} s. For more, {_advice(f'--shutdown-timeout={wanted_grace:.0f}', (2, 12))}."
            )


def agent_command() -> list[str] | None:
    """Return the arguments of the torchrun that started this process, after ``python``, or None without torchrun.

    The list is empty if the job spans several machines, or the command cannot be read.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    with suppress(psutil.Error, StopIteration):
        if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
            parents = psutil.Process().parents()
            return next(each for each in parents if "TORCHELASTIC_RUN_ID" not in each.environ()).cmdline()[1:]
    return []


def _advice(flag: str, since: tuple[int, int]) -> str:
    from importlib import metadata  # slow to import, and the command line never needs it

    has_it = tuple(map(int, re.findall(r"\d+", metadata.version("torch"))[:2])) >= since
    return f"give torchrun {flag}" if has_it else f"upgrade to torch {since[0]}.{since[1]}, whose torchrun takes {flag}"


def _timeout_flags() -> list[str]:
    """Find the ``--shutdown-timeout`` values in the parent processes' commands. torchrun does not pass them on."""
    found: list[str] = []
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            found += re.findall(r"--shutdown[-_]timeout[= ](\d+)", " ".join(process.cmdline()))
    return found
