"""Supervises the other ranks, where Lightning's launcher starts them as children of rank 0.

They outlive a fit: in a sweep they run every job. Lightning's own observer is not used, since it answers a child's
failure by killing rank 0 before that can record anything.
"""

import atexit
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from expmgr.errors import Diverged, Interrupted, Preempted
from expmgr.frontends.lightning.compat import ScriptLauncher, fabric_of
from expmgr.platforms.signals import signals_blocked

LAUNCHER_PID = "EXPMGR_LAUNCHER_PID"

_children: list["subprocess.Popen[bytes]"] = []


class Launcher(ScriptLauncher):
    """Starts the other ranks as Lightning does, but without its thread that kills every rank when one fails."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            os.environ[LAUNCHER_PID] = str(os.getpid())
            with signals_blocked():  # a notice waits until the child has its handlers
                self._call_children_scripts()
            _children.extend(self.procs)
        fabric_of(self).utilities.distributed._set_num_threads_if_needed(num_processes=self.num_processes)
        return function(*args, **kwargs)


def is_child() -> bool:
    return os.environ.get(LAUNCHER_PID, str(os.getpid())) != str(os.getpid())


@contextmanager
def supervised() -> Iterator[None]:
    """Wrap a fit, so that if it fails or is interrupted, the children end before this process does."""
    try:
        yield
    except Diverged:  # they have raised it too, and a sweep goes on with them
        atexit.register(dismiss, patience=30)
        raise
    except BaseException as error:
        dismiss(patience=30 if isinstance(error, Preempted | Interrupted) else 5)
        raise


def lost_rank() -> str | None:
    """Describe a rank whose process has died, so that the watchdog can end the others' wait for it."""
    if is_child() and os.getppid() != int(os.environ[LAUNCHER_PID]):
        return "Rank 0 is gone."
    ended = ((rank, status) for rank, child in enumerate(_children, 1) if (status := child.poll()))
    return next((f"Local rank {rank} has ended with status {status}." for rank, status in ended), None)


def dismiss(patience: float) -> None:
    """Wait up to ``patience`` seconds for the other ranks' processes to exit, and kill those that remain."""
    deadline = time.monotonic() + patience
    while _children:
        child = _children.pop()
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(0.0, deadline - time.monotonic()))
        child.kill()
        child.wait()
