"""Starts worker processes with some signals blocked, also where they are not forked from this process.

From Python 3.14 a fork server starts them by default. Its children inherit its signal mask, and lose their parent if it
dies. The program's own server may be running already, and its pools must stay killable, so expmgr keeps a second one.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from multiprocessing import context, current_process, forkserver, parent_process, reduction, resource_tracker
from types import FunctionType, GeneratorType
from typing import Any

Signals = frozenset[signal.Signals]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_blocked = ContextVar("blocked", default=Signals())  # noqa: B039 - it is frozen


def problem() -> str | None:
    """Return an error message if this process is a worker that is still importing the script, and otherwise None."""
    if getattr(current_process(), "_inheriting", False):
        return (
            "A worker process has imported the script, as workers do from Python 3.14, and would train too. "
            'Put the code that trains under `if __name__ == "__main__":`.'
        )
    return None


@contextmanager
def started_with_blocked(signals: Signals) -> Iterator[None]:
    """Block these signals here, and in each process that ``multiprocessing`` starts within the block."""
    _take_over_starts()
    earlier, token = signal.pthread_sigmask(signal.SIG_BLOCK, signals), _blocked.set(signals)
    try:
        yield
    finally:
        _blocked.reset(token)
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def exit_with_parent() -> None:
    """In a fork server's child, exit once the process that asked for it has gone. The server would wait for ever."""

    def wait(parent: Any) -> None:
        parent.join()
        os._exit(0)

    if (parent := parent_process()) and parent.pid != os.getppid():
        threading.Thread(target=wait, args=[parent], daemon=True).start()


@cache
def _take_over_starts() -> None:
    for kind in (context.ForkServerProcess, context.SpawnProcess):
        kind._Popen = staticmethod(partial(_start, kind._Popen))  # type: ignore[method-assign]


def _start(start: Callable[[Any], Any], process: Any) -> Any:
    """Start a process, through expmgr's own fork server if signals are being blocked.

    A new server first imports the modules that the process needs. Later workers then start at once, and run the same
    code even if a file has been edited since.
    """
    if not (signals := _blocked.get()):
        return start(process)
    server, modules = _server(os.getpid(), signals), set[str]()

    def reduce(_: object, item: Any) -> Any:
        if type(item) is GeneratorType and item.gi_code.co_filename.startswith(_PACKAGE):
            return tuple, ()  # Lightning leaves a DataLoader's iterators out of a copy of the trainer, but not ours
        if issubclass(type(item), type | FunctionType) and item.__module__ in sys.modules:
            modules.add(item.__module__)
        return NotImplemented

    def connect(descriptors: list[int]) -> Any:
        if sys.version_info >= (3, 14):  # an older server would import them without the script's `sys.path`
            server.set_forkserver_preload([*forkserver._forkserver._preload_modules, *sorted(modules)])
        return server.connect_to_new_process(descriptors)

    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # older releases unblock SIGTERM as they start that tracker
    with (
        _replaced(forkserver, "connect_to_new_process", connect),
        _replaced(reduction.ForkingPickler, "reducer_override", reduce),
    ):
        return start(process)


@cache
def _server(owner: int, signals: Signals) -> Any:
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*forkserver._forkserver._preload_modules])  # type: ignore[attr-defined]
    return server


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if earlier is None else setattr(owner, name, earlier)
