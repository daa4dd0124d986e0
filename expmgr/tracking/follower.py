"""Runs as the publisher's child process, and follows the run folders that its parent names.

Each line on stdin is an order in JSON, and each line on stdout a report. ``connection.py`` is the other end.
"""

import faulthandler
import gc
import json
import math
import os
import select
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from expmgr.tracking.yielding import ImportGate

if TYPE_CHECKING:
    from expmgr.tracking.projection import Projection

_MOST_LINGERING = 8
_UNUSED = ("pandas", "scipy", "pyarrow")
_PARENT_CHECK_SECONDS = 0.25


@dataclass
class _Followed:
    """Holds the state of one run that the child process keeps publishing, such as its failures and next try."""

    url: str
    gives_up: float = math.inf  # once the attempt has ended
    projection: "Projection | None" = None
    failures: int = 0  # of the last delivery
    next_try: float = 0.0

    @property
    def is_ending(self) -> bool:
        return self.gives_up < math.inf


class Follower:
    """Runs the child process's loop, which publishes the runs that the parent names.

    A second thread reads the parent's commands and notices its death. To deliver a run's outcome, the child outlives
    the parent if need be, and tries again while the store is failing.
    """

    def __init__(self, parent: int, reports: TextIO, patience: float) -> None:
        self._parent, self._reports, self._patience = parent, reports, patience
        self._runs: dict[int, _Followed] = {}  # by the parent's number for each
        self._has_orders, self._leaves_at = threading.Event(), math.inf
        self._gate = ImportGate(parent)
        self._place: object = None  # among the publishers that linger

    def run(self, poll_seconds: float) -> NoReturn:
        threading.Thread(target=self._watch, daemon=True).start()
        gc.disable()  # a quarter of the start-up would go into looking for garbage
        with self._gate.installed():
            _import_mlflow()
        self._report(started=True)
        pause = poll_seconds / 8
        while True:
            self._has_orders.clear()
            is_last = self._leaves_at < math.inf
            for number, run in sorted(self._runs.copy().items(), key=lambda item: item[1].failures):
                if time.monotonic() >= run.next_try:
                    self._publish(number, run, poll_seconds)
            if is_last and not (self._runs and self._may_linger()):
                os._exit(0)
            if not gc.isenabled():
                gc.freeze()
                gc.enable()
            pause = poll_seconds / 8 if self._has_orders.wait(pause) else min(2 * pause, poll_seconds)

    def _publish(self, number: int, run: _Followed, poll_seconds: float) -> None:
        from expmgr.config.secrets import Secrets
        from expmgr.errors import ExpmgrError
        from expmgr.tracking import trouble
        from expmgr.tracking.projection import Projection

        run.projection = run.projection or Projection(run.url, None, thorough=False)
        ends, may_pass = run.is_ending, False
        try:
            run.projection.follow(ends=ends)
        except ExpmgrError as error:
            may_pass = isinstance(error, trouble.PassingError)
            if error.__context__:
                scrub = Secrets.find({"uri": os.environ.get("MLFLOW_TRACKING_URI")}, []).scrub
                trace = scrub("".join(traceback.format_exception(error.__context__)))
                trouble.keep_traceback(run.url, self._parent, trace)
            self._report(number=number, warning=trouble.advised(error, trouble.catching_up(run.url)))
        if ends:
            run.failures += 1
            run.next_try = time.monotonic() + poll_seconds * min(2**run.failures / 16, 3)
            if not (may_pass and run.next_try < run.gives_up):
                del self._runs[number]
            self._report(number=number, tries_again=number in self._runs)

    def _may_linger(self) -> bool:
        """Take one of a few lock files that allow a publisher to outlive its parent, and tell whether one was free.

        The limit keeps many jobs with an unreachable store from filling the machine's memory.
        """
        from filelock import FileLock

        for number in range(0 if self._place else _MOST_LINGERING):
            with suppress(OSError):  # it is taken
                place = FileLock(Path(tempfile.gettempdir(), f"expmgr-publisher-{os.getuid()}-{number}.lock"))
                place.acquire(timeout=0)
                self._place = place
                _heed_signals()
                break
        return self._place is not None

    def _report(self, **report: Any) -> None:
        with suppress(OSError):  # the parent may be gone
            self._reports.write(f"{json.dumps(report)}\n")

    def _watch(self) -> NoReturn:
        """Read the parent's orders, and notice its death by its pid, since its loader workers keep its pipes open."""
        unread = b""
        while time.monotonic() < self._leaves_at:
            is_orphan = os.getppid() != self._parent  # first, so that its last orders are read
            is_readable = select.select([sys.stdin], [], [], _PARENT_CHECK_SECONDS)[0]
            data = os.read(sys.stdin.fileno(), 1 << 16) if is_readable else b""
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                self._obey(json.loads(line))
            if is_orphan and self._leaves_at == math.inf:  # it was killed, and its attempt is to be shown as lost
                self._obey({"quit": True})
            elif is_readable and not data:  # a dying process closes its files before it counts as dead
                time.sleep(_PARENT_CHECK_SECONDS / 5)
            runs = list(self._runs.values())
            self._gate.update(may_wait=bool(runs) and not any(run.is_ending for run in runs))
        os._exit(1)

    def _obey(self, order: dict[str, Any]) -> None:
        deadline = time.monotonic() + self._patience
        match order:
            case {"follow": int(number), "url": str(url)}:
                self._runs[number] = _Followed(url)
            case {"end": int(number)} if run := self._runs.get(number):
                run.gives_up = deadline
            case {"quit": True}:
                for run in list(self._runs.values()):
                    run.gives_up = min(run.gives_up, deadline)
                self._leaves_at = deadline
        self._has_orders.set()


def _heed_signals() -> None:
    """Unblock SIGTERM, so that ``kill`` or a shutdown ends this process. One that is already pending is discarded."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _import_mlflow() -> None:
    """Import MLflow without its optional data libraries, unless the store is a plugin, which may need them."""
    from expmgr.tracking import store

    is_builtin = os.environ.get("MLFLOW_TRACKING_URI", "sqlite").startswith(("sqlite", "http"))
    hidden = [name for name in _UNUSED if is_builtin and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    with suppress(ImportError):  # another release of MLflow may insist on one, and is then imported in full
        store.import_ahead(store.resolve_uri(None))
    for name in hidden:
        del sys.modules[name]


def main(parent: int, poll_seconds: float, patience: float) -> NoReturn:
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    # The parent passes on the last words of a child that ends early.
    faulthandler.enable(reports)
    sys.excepthook = lambda kind, error, trace: traceback.print_exception(error, file=reports)
    Follower(parent, reports, patience).run(poll_seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
