"""Runs as the publisher's child process, and follows the run folders that its parent names.

Each line on stdin is an order in JSON, and each line on stdout a report. ``connection.py`` is the other end.
"""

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
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from expmgr.tracking.yielding import ImportGate

if TYPE_CHECKING:
    from expmgr.tracking.projection import Projection

# Low enough to yield to training, and high enough to finish in time on a busy machine: it cannot be raised again.
_NICENESS = 5
_ORPHAN_SECONDS = 10.0
_UNUSED = ("pandas", "scipy", "pyarrow")
_PARENT_CHECK_SECONDS = 0.25


@dataclass
class _Followed:
    """Holds one run, from the order to follow it until its last delivery."""

    url: str
    may_wait: bool  # for a spare core, before MLflow is imported
    is_ending: bool = False
    projection: "Projection | None" = None


class Follower:
    """Publishes in the main thread, while another takes the parent's orders and notices its death."""

    def __init__(self, parent: int, reports: TextIO) -> None:
        self._parent, self._reports = parent, reports
        self._runs: dict[int, _Followed] = {}  # by the parent's number for each
        self._has_orders, self._is_last = threading.Event(), False
        self._gate = ImportGate(parent)

    def run(self, poll_seconds: float) -> NoReturn:
        threading.Thread(target=self._watch, daemon=True).start()
        gc.disable()  # a quarter of the start-up would go into looking for garbage
        with self._gate.installed():
            _import_mlflow()
        self._report(started=True)
        pause = poll_seconds / 8
        while True:
            self._has_orders.clear()
            is_last = self._is_last
            for number, run in list(self._runs.items()):
                self._publish(number, run, ends=is_last or run.is_ending)
            if is_last:
                os._exit(0)
            if not gc.isenabled():
                gc.freeze()
                gc.enable()
            pause = poll_seconds / 8 if self._has_orders.wait(pause) else min(2 * pause, poll_seconds)

    def _publish(self, number: int, run: _Followed, *, ends: bool) -> None:
        from expmgr.errors import ExpmgrError
        from expmgr.tracking.projection import Projection

        run.projection = run.projection or Projection(run.url, None, thorough=False)
        try:
            run.projection.follow(ends=ends)
        except ExpmgrError as error:
            trace = "".join(traceback.format_exception(error.__context__ or error))
            self._report(number=number, problem=str(error), traceback=trace)
        if ends:
            del self._runs[number]
            self._report(number=number, ended=True)

    def _report(self, **report: Any) -> None:
        with suppress(OSError):  # the parent may be gone
            self._reports.write(f"{json.dumps(report)}\n")

    def _watch(self) -> NoReturn:
        """Know the parent by its pid, since its loader workers keep its pipes open."""
        unread = b""
        while os.getppid() == self._parent:
            if select.select([sys.stdin], [], [], _PARENT_CHECK_SECONDS)[0]:
                if not (data := os.read(sys.stdin.fileno(), 1 << 16)):
                    time.sleep(_PARENT_CHECK_SECONDS / 5)  # a dying process closes its files before it counts as dead
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self._obey(json.loads(line))
            runs = list(self._runs.values())
            if self._gate.update(may_wait=bool(runs) and all(run.may_wait and not run.is_ending for run in runs)):
                self._report(started=False)
        self._obey({"quit": True})  # an orphan has time to mark the attempt lost
        self._gate.update(may_wait=False)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)

    def _obey(self, order: dict[str, Any]) -> None:
        match order:
            case {"follow": int(number), "url": str(url), "may_wait": bool(may_wait)}:
                self._runs[number] = _Followed(url, may_wait)
            case {"end": int(number)} if run := self._runs.get(number):
                run.is_ending = True
            case {"quit": True}:
                self._is_last = True
        self._has_orders.set()


def _import_mlflow() -> None:
    """Import MLflow without the data libraries that it takes if it can. A store's plugin may need those."""
    from expmgr.tracking import store

    is_builtin = os.environ.get("MLFLOW_TRACKING_URI", "sqlite").startswith(("sqlite", "http"))
    hidden = [name for name in _UNUSED if is_builtin and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    with suppress(ImportError):  # another release of MLflow may insist on one, and is then imported in full
        store.import_ahead(store.resolve_uri(None))
    for name in hidden:
        del sys.modules[name]


def main(parent: int, poll_seconds: float) -> NoReturn:
    os.nice(_NICENESS)
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    # The parent passes on the last words of a child that ends early.
    faulthandler.enable(reports)
    sys.excepthook = lambda kind, error, trace: traceback.print_exception(error, file=reports)
    Follower(parent, reports).run(poll_seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
