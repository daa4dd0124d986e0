"""The publisher's child process: follows a run folder until its parent says to finish, or dies."""

import faulthandler
import gc
import json
import os
import select
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

# Low enough to yield to training, and high enough to finish in time on a busy machine: it cannot be raised again.
_NICENESS = 5
_ORPHAN_SECONDS = 10.0
_UNUSED = ("pandas", "scipy", "pyarrow")
_PARENT_CHECK_SECONDS = 0.5


def follow(run_url: str, parent: int, poll_seconds: float) -> NoReturn:
    os.nice(_NICENESS)
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    # The parent passes on the last words of a child that ends early.
    faulthandler.enable(reports)
    sys.excepthook = lambda kind, error, trace: traceback.print_exception(error, file=reports)
    finishing = threading.Event()
    threading.Thread(target=_watch, args=[parent, finishing], daemon=True).start()

    gc.disable()  # a quarter of the start-up would go into looking for garbage
    # Only now, because these take seconds, in which the parent may die.
    _import_mlflow()
    from expmgr.errors import ExpmgrError
    from expmgr.tracking.projection import Projection

    projection, pause = Projection(run_url, None, thorough=False), poll_seconds / 8
    while True:
        last = finishing.is_set()
        try:
            projection.publish(wait=last)
        except ExpmgrError as error:
            if os.getppid() == parent:
                trace = "".join(traceback.format_exception(error.__context__ or error))
                print(json.dumps({"problem": str(error), "traceback": trace}), file=reports)
        else:
            if last and os.getppid() == parent:
                print(json.dumps({"delivered": True}), file=reports)
        if last:
            os._exit(0)
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        finishing.wait(pause)
        pause = min(2 * pause, poll_seconds)


def _import_mlflow() -> None:
    """Without what it imports if it can, which takes the processor from training. A store's plugin may need that."""
    from expmgr.tracking import store

    is_builtin = os.environ.get("MLFLOW_TRACKING_URI", "sqlite").startswith(("sqlite", "http"))
    hidden = [name for name in _UNUSED if is_builtin and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    with suppress(ImportError):  # another release of MLflow may insist on one, and is then imported in full
        store.resolve_uri(None)
    for name in hidden:
        del sys.modules[name]


def _watch(parent: int, finishing: threading.Event) -> NoReturn:
    """By pid, because the parent's loader workers keep its pipes open. An orphan has time to mark the attempt lost."""
    while os.getppid() == parent:
        if finishing.is_set():
            time.sleep(_PARENT_CHECK_SECONDS)
        elif select.select([sys.stdin], [], [], _PARENT_CHECK_SECONDS)[0]:
            if os.read(sys.stdin.fileno(), 1):
                finishing.set()
            else:  # a dying process closes its files before it counts as dead
                time.sleep(_PARENT_CHECK_SECONDS / 10)
    finishing.set()
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    follow(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
