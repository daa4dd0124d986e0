"""Starts the child process that publishes to MLflow, sends it commands and reads its replies.

``follower.py`` is the child's side.
"""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import IO, Any, NamedTuple

from expmgr.config.hydra_job import launch_folder
from expmgr.platforms.signals import signals_blocked
from expmgr.tracking.trouble import catching_up

POLL_SECONDS = 10.0
PATIENCE_SECONDS = 600.0  # for which the child tries to deliver an ending
_SLICE_SECONDS = 0.1
_MOST_LINES = 200
_STORES_READ = ("MLFLOW_", "AWS_", "AZURE_", "GOOGLE_", "DATABRICKS_")

Warn = Callable[[str, str], None]  # takes a problem with its advice, and the traceback of a crash


class _Followed(NamedTuple):
    url: str
    warn: Warn


def destination(tracking_uri: str | None) -> Hashable:
    """Return the settings that decide where a child process started now would publish, and with which credentials."""
    variables = frozenset(item for item in os.environ.items() if item[0].startswith(_STORES_READ))
    return tracking_uri, launch_folder(), variables


class Connection:
    """Starts and controls one child process, which publishes any number of run folders to MLflow."""

    def __init__(self, tracking_uri: str | None) -> None:
        # The URI may hold a password, and anyone can read a command line.
        environment = os.environ | ({"MLFLOW_TRACKING_URI": tracking_uri} if tracking_uri else {})
        environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self.destination = destination(tracking_uri)
        self.has_started = False  # it has imported MLflow, which takes seconds
        self._numbers, self._undelivered = itertools.count(), dict[int, _Followed]()
        self._tries_again = frozenset[int]()  # the runs whose last delivery has failed so far
        arguments = map(str, (os.getpid(), POLL_SECONDS, PATIENCE_SECONDS))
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
            self._listener = threading.Thread(target=self._attend, name="expmgr-publisher", daemon=True)
            self._listener.start()

    @property
    def is_alive(self) -> bool:
        return self._listener.is_alive()

    def follow(self, url: str, warn: Warn) -> int:
        """Have the child process keep syncing the run folder at ``url`` to MLflow. Return a handle for ``end``."""
        number = next(self._numbers)
        self._undelivered[number] = _Followed(url, warn)
        self._order(follow=number, url=url)
        return number

    def end(self, number: int) -> None:
        """Ask the child to publish this run one last time and then drop it, without waiting for that."""
        self._order(end=number)

    def release(self) -> None:
        """Have the child process send MLflow what is left and exit, without waiting for it."""
        self._order(quit=True)

    def close(self, limit: Callable[[], float], *, through_retries: bool = False) -> None:
        """Tell the child to finish, and wait up to ``limit()`` seconds for its first try at the last delivery.

        With ``through_retries``, wait for its retries too. The child is killed only if it has nothing left to deliver.
        Otherwise it goes on, even after this process exits.
        """
        began = time.monotonic()

        def wait_while(condition: Callable[[], object]) -> None:
            while condition() and self.is_alive and time.monotonic() - began < limit() - 4 * _SLICE_SECONDS:
                self._listener.join(_SLICE_SECONDS / 5)

        self.release()
        wait_while(lambda: self._undelivered or (through_retries and self._tries_again))
        self._warn_all(f"it was not up to date after {limit():.0f} s, so its publisher is left to go on", "")
        if not (self._undelivered or self._tries_again):
            self._child.kill()
            wait_while(lambda: True)  # until it is reaped
            self._listener.join(3 * _SLICE_SECONDS)

    def _order(self, **order: Any) -> None:
        assert self._child.stdin
        with suppress(OSError, ValueError):  # the listener reports a child that has ended
            self._child.stdin.write(f"{json.dumps(order)}\n".encode())

    def _attend(self) -> None:
        """Listen to the child and then reap it, which on a busy machine can take longer than ``close`` may wait."""
        with self._child as child:
            assert child.stdout
            self._warn_all("its publisher ended early", self._listen(child.stdout))

    def _listen(self, reports: IO[bytes]) -> str:
        """Act on the reports until the child ends, and return whatever else it has printed."""
        last_words: deque[bytes] = deque(maxlen=_MOST_LINES)
        for line in reports:
            try:
                report = json.loads(line)
            except ValueError:  # a crash's traceback, or what a start-up hook prints
                last_words.append(line)
                continue
            match report:
                case {"number": int(number), "warning": str(warning)}:
                    if followed := self._undelivered.get(number):
                        followed.warn(warning, "")
                case {"number": int(number), "tries_again": bool(tries_again)}:
                    self._tries_again = self._tries_again | {number} if tries_again else self._tries_again - {number}
                    self._undelivered.pop(number, None)
                case {"started": True}:
                    self.has_started = True
        return b"".join(last_words).decode(errors="replace")

    def _warn_all(self, problem: str, trace: str) -> None:
        for url, warn in list(self._undelivered.values()):
            warn(f"{problem}. {catching_up(url)}", trace)
