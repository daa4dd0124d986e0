"""Training's whole contact with MLflow: a child process that is started, asked to finish, and never trusted to."""

import json
import logging
import os
import shlex
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from expmgr.config.hydra_job import launch_folder
from expmgr.config.secrets import Secrets
from expmgr.platforms.signals import signals_blocked
from expmgr.runs.format.records import attempt_folder, attempt_numbers, read_owner
from expmgr.storage import open_storage

log = logging.getLogger(__name__)

POLL_SECONDS = 10.0
WAIT_SECONDS = 30.0  # the longest that a script waits for MLflow
_SLICE_SECONDS = 0.1
_TRACEBACK_FILE = "errors/publisher.txt"
_MOST_LINES = 200


class Publisher:
    """Keeps MLflow up to date with one run folder. Neither method raises, and trouble costs one warning."""

    def __init__(self, run_url: str, tracking_uri: str | None) -> None:
        self._run_url, self._tracking_uri = run_url, tracking_uri
        self._child: subprocess.Popen[bytes] | None = None
        self._listener = threading.Thread()
        self._unwarned = threading.Lock()
        self._delivered = False

    def start(self) -> None:
        # The URI may hold a password, and anyone can read a command line.
        environment = os.environ | ({"MLFLOW_TRACKING_URI": self._tracking_uri} if self._tracking_uri else {})
        environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        arguments = [self._run_url, str(os.getpid()), str(POLL_SECONDS)]
        try:
            with signals_blocked():
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", "expmgr.tracking.follower", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    bufsize=0,
                    cwd=launch_folder(),  # MLflow's default store is a file there
                    env=environment,
                    start_new_session=True,
                )
            child = [self._child]
            self._listener = threading.Thread(target=self._attend, args=child, name="expmgr-publisher", daemon=True)
            self._listener.start()
        except (OSError, ValueError, RuntimeError) as error:
            self._warn(f"its publisher could not start ({error})", traceback.format_exc())

    def close(self, timeout: float | Callable[[], float]) -> None:
        """Deliver what is left, and return within ``timeout`` seconds with the child gone or killed.

        A function is asked again and again, so that a notice can shorten a wait that has begun.
        """
        began, limit = time.monotonic(), timeout if callable(timeout) else lambda: timeout
        child, self._child = self._child, None
        if child is None:
            return
        assert child.stdin
        # A word and not the end of the file, which a forked loader worker would hold back.
        with suppress(OSError), child.stdin:
            child.stdin.write(b"\n")
        while self._listener.is_alive() and time.monotonic() - began < limit() - 4 * _SLICE_SECONDS:
            self._listener.join(_SLICE_SECONDS)
        if not self._delivered:
            self._warn(f"it was not up to date after {limit():g} s")
        child.kill()
        if self._listener.is_alive():
            self._listener.join(3 * _SLICE_SECONDS)

    def _attend(self, child: "subprocess.Popen[bytes]") -> None:
        """Reaps the child too, which on a busy machine can take longer to exit than ``close`` may wait."""
        assert child.stdout
        try:
            self._listen(child.stdout)
        finally:
            child.wait()

    def _listen(self, reports: IO[bytes]) -> None:
        last_words: deque[bytes] = deque(maxlen=_MOST_LINES)
        with reports:
            for line in reports:
                try:
                    match json.loads(line):
                        case {"problem": str(problem), "traceback": str(trace)}:
                            self._warn(problem, trace)
                        case {"delivered": True}:
                            self._delivered = True
                            return
                except ValueError:  # a crash's traceback, or what a start-up hook prints
                    last_words.append(line)
        self._warn("its publisher ended early", b"".join(last_words).decode(errors="replace"))

    def _warn(self, problem: str, trace: str = "") -> None:
        if not self._unwarned.acquire(blocking=False):
            return
        uri = self._tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        trace = Secrets.find({"uri": uri}, []).scrub(trace).rstrip()
        log.warning(
            "%sMLflow is behind: %s. Training is not affected, and the run folder has everything. "
            "The next attempt catches up, and so does: expmgr sync %s",
            trace and f"The MLflow publisher has failed:\n{trace}\n",
            problem.rstrip("."),
            shlex.quote(self._run_url),
        )
        if trace:
            with suppress(OSError):  # the storage may be what has failed
                self._keep(trace)

    def _keep(self, trace: str) -> None:
        """In a file of its own, since the last delivery comes after the attempt's log is closed."""
        run = open_storage(self._run_url)
        for number in reversed(attempt_numbers(run)):
            if (owner := read_owner(run, number)) and owner.pid == os.getpid():
                run.write(f"{attempt_folder(number)}/{_TRACEBACK_FILE}", f"{trace}\n".encode(errors="replace"))
                return
