"""Starts and finishes the child process that is training's only contact with MLflow. Training never depends on it."""

import atexit
import logging
import os
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from expmgr.config import hydra_job
from expmgr.config.secrets import Secrets
from expmgr.tracking.connection import Connection, destination
from expmgr.tracking.trouble import catching_up, keep_traceback

log = logging.getLogger(__name__)

WAIT_SECONDS = 30.0  # the longest that a script waits for MLflow
_CANNOT_START = (OSError, ValueError, RuntimeError)

# The children that are open for more runs: one that was started ahead, or the one that a sweep's jobs share.
_kept: list[Connection] = []
os.register_at_fork(after_in_child=_kept.clear)


class Until(Enum):
    """Says for how long a launch waits for its last delivery, within a time limit."""

    TRIED_IF_STARTED = auto()  # not at all while the child is still importing MLflow
    TRIED = auto()  # until it has succeeded or failed once
    DELIVERED = auto()  # through a store's failures too, unless the store has failed earlier in this attempt


def start_ahead(tracking_uri: str | None) -> None:
    """Start the child before its run is known, so that it imports MLflow while this process imports torch."""
    with suppress(*_CANNOT_START):  # the run's own publisher tries again, and warns
        _keep(_connect(tracking_uri))


def catch_up() -> None:
    """Wait for the child processes that a sweep has kept between its jobs to finish publishing."""
    while _kept:
        _kept.pop().close(lambda: WAIT_SECONDS)


def _connect(tracking_uri: str | None) -> Connection:
    for connection in _kept:
        if connection.is_alive and connection.destination == destination(tracking_uri):
            _kept.remove(connection)
            return connection
    return Connection(tracking_uri)


def _keep(connection: Connection) -> None:
    _kept.append(connection)
    atexit.unregister(catch_up)
    atexit.register(catch_up)


class Publisher:
    """Keeps MLflow up to date with one run folder. No method raises: a failure is logged as one warning."""

    def __init__(self, run_url: str, tracking_uri: str | None) -> None:
        self._run_url, self._tracking_uri = run_url, tracking_uri
        self._connection: Connection | None = None
        self._number = 0
        self._unwarned = threading.Lock()

    def start(self) -> None:
        """Start publishing the run in the background. The child puts off its imports while no core is free."""
        try:
            self._connection = _connect(self._tracking_uri)
        except _CANNOT_START as error:
            self._warn(f"its publisher could not start ({error}). {catching_up(self._run_url)}", traceback.format_exc())
        else:
            self._number = self._connection.follow(self._run_url, self._warn)

    def finish(self, timeout: float | Callable[[], float], until: Until = Until.TRIED) -> None:
        """Close the publisher. In a sweep, its child is handed to the next job instead, and delivers the rest then."""
        if self._connection and hydra_job.runs_jobs_in_turn():
            connection, self._connection = self._connection, None
            connection.end(self._number)
            _keep(connection)
        self.close(timeout, until)

    def close(self, timeout: float | Callable[[], float], until: Until = Until.TRIED) -> None:
        """Have the child deliver what is left, and return within ``timeout`` seconds. It goes on if it needs longer.

        If ``timeout`` is a function, it is called repeatedly, so that a notice can shorten a wait that has begun.
        """
        connection, self._connection = self._connection, None
        if connection is None:
            return
        through_retries = until is Until.DELIVERED and not self._unwarned.locked()
        connection.end(self._number)
        if until is Until.TRIED_IF_STARTED and not connection.has_started:
            connection.release()
        else:
            connection.close(timeout if callable(timeout) else lambda: timeout, through_retries=through_retries)

    def _warn(self, problem: str, crash: str) -> None:
        if not self._unwarned.acquire(blocking=False):
            return
        uri = self._tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        crash = Secrets.find({"uri": uri}, []).scrub(crash).rstrip()
        log.warning("%sMLflow is behind: %s", crash and f"The MLflow publisher has failed:\n{crash}\n", problem)
        if crash:
            keep_traceback(self._run_url, os.getpid(), crash)
