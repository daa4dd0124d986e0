"""The publisher's child process: follows a run folder until its parent says to finish, or dies."""

import faulthandler
import json
import os
import select
import sys
import threading
import time
import traceback
from typing import NoReturn

# Low enough to yield to training, and high enough to finish in time on a busy machine: it cannot be raised again.
_NICENESS = 5
_ORPHAN_SECONDS = 10.0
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

    # Only now, because these take seconds, in which the parent may die.
    from expmgr.errors import ExpmgrError
    from expmgr.tracking.projection import Projection

    projection, pause = Projection(run_url, None), poll_seconds / 8
    while True:
        last = finishing.is_set()
        try:
            projection.publish()
        except ExpmgrError as error:
            if os.getppid() == parent:
                trace = "".join(traceback.format_exception(error.__context__ or error))
                print(json.dumps({"problem": str(error), "traceback": trace}), file=reports)
        else:
            if last and os.getppid() == parent:
                print(json.dumps({"delivered": True}), file=reports)
        if last:
            os._exit(0)
        finishing.wait(pause)
        pause = min(2 * pause, poll_seconds)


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
