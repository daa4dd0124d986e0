"""The other ranks, where Lightning's launcher starts them as children of rank 0.

They outlive a fit: in a sweep they run every job. Lightning's own observer is not used, since it answers a child's
failure by killing rank 0 before that can record anything.
"""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from expmgr.engine.watchdog import LEAVE_SECONDS, abandon
from expmgr.errors import Interrupted, Preempted

LAUNCHER_PID = "EXPMGR_LAUNCHER_PID"

_children: list["subprocess.Popen[bytes]"] = []
_dismissed = threading.Event()


def is_child() -> bool:
    return os.environ.get(LAUNCHER_PID, str(os.getpid())) != str(os.getpid())


@contextmanager
def supervised() -> Iterator[None]:
    """Around a fit. If it does not end well, the children go before this process does."""
    try:
        yield
    except BaseException as error:
        dismiss(patience=30 if isinstance(error, Preempted | Interrupted) else 5)
        raise


def adopt(processes: Iterable["subprocess.Popen[bytes]"], on_fatal: Callable[[str], None]) -> None:
    def watch(rank: int, child: "subprocess.Popen[bytes]") -> None:
        if child.wait() and not _dismissed.wait(LEAVE_SECONDS):
            dismiss(0)
            abandon(f"Local rank {rank} has ended with status {child.returncode}.", on_fatal)

    _dismissed.clear()
    for rank, child in enumerate(processes, 1):
        _children.append(child)
        threading.Thread(target=watch, args=(rank, child), name="expmgr-child", daemon=True).start()


def dismiss(patience: float) -> None:
    """Leave no orphan: wait for the children to go, and kill those that do not."""
    _dismissed.set()
    deadline = time.monotonic() + patience
    while _children:
        child = _children.pop()
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(0.0, deadline - time.monotonic()))
        child.kill()
        child.wait()


def follow_launcher() -> None:
    """In a child: do not wait at the rendezvous for a rank 0 that has been killed."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(1)
        time.sleep(LEAVE_SECONDS)
        abandon("Rank 0 is gone.", lambda _: None)

    if is_child() and not any(thread.name == "expmgr-launcher" for thread in threading.enumerate()):
        launcher = int(os.environ[LAUNCHER_PID])
        threading.Thread(target=watch, args=[launcher], name="expmgr-launcher", daemon=True).start()
