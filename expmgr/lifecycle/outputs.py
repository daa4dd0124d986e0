"""Stores what the user's code adds to a run besides training: files, results, and its own calls to MLflow."""

import atexit
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from expmgr.config.schema import MlflowConfig
from expmgr.config.secrets import MASK
from expmgr.runs.format.artifacts import OWN_FILES, save_artifact
from expmgr.runs.format.mlflow_link import MlflowLink, read_link
from expmgr.runs.format.results import RESULTS, record_result
from expmgr.runs.run import Run, open_run
from expmgr.storage import Storage
from expmgr.tracking.fluent import redirected_to
from expmgr.tracking.publisher import WAIT_SECONDS, Publisher

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Outputs:
    """Stores a run's files and results, and tracks whether MLflow still lacks any. Only rank 0 adds to it."""

    def __init__(self, run: Storage, mlflow: MlflowConfig) -> None:
        self.run, self._mlflow = run, mlflow
        self.attempt: int | None = None  # while one trains, whose publisher may not have reached MLflow yet
        self._calls = Counter[tuple[str, int]]()
        self._link: MlflowLink | None = None
        self._has_waited = self._is_behind = self._is_followed = False

    def open_run(self) -> Run:
        return open_run(self.run.url)

    def move_to(self, run: Storage) -> None:
        self.run, self._link, self._has_waited = run, None, False

    def save_file(self, name: str, source: Path) -> None:
        source.stat()  # a wrong path is the caller's error, while the storage's trouble must not end a training
        try:
            save_artifact(self.run, name, source)
        except OSError as error:
            log.warning("The artifact %s could not be stored: %s", name, error)
        self._is_behind |= self.attempt is None

    def record(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        self._calls[stage, step] += 1
        try:
            stored = record_result(self.run, stage, step, self._calls[stage, step], metrics)
        except OSError as error:  # it may be a colleague's run, and the script still wants its scores
            log.warning("The scores could not be stored in %s: %s", self.run.url, error)
            return
        self._is_behind |= len(stored) < len(metrics)
        for name, value in stored.items():
            if repr(value) != repr(metrics[name]) and not math.isclose(value, metrics[name], rel_tol=1e-6):
                message = "%s is %g now, and the run keeps the %g of an earlier launch. To replace it, delete %s."
                log.warning(message, name, metrics[name], value, f"{self.run.url}/{RESULTS}/{stage}-{step}-*.json")

    def publish(self) -> None:
        """Deliver what was added since training ended."""
        if self._is_behind and self._mlflow.enabled:
            self._is_behind = False
            self._started_publisher().finish(WAIT_SECONDS)

    def publish_until_exit(self) -> None:
        """Start a publisher that runs until this process exits, since more results may follow at any time."""
        if self._is_behind and self._mlflow.enabled and not self._is_followed:
            self._is_followed = True
            atexit.register(self._started_publisher().close, WAIT_SECONDS)

    def catching_mlflow_calls(self) -> AbstractContextManager[None]:
        if not self._mlflow.enabled:
            return nullcontext()
        return redirected_to(self.locate_in_mlflow, self._keep_if_named_as_ours)

    def locate_in_mlflow(self) -> tuple[str, str] | None:
        """Return the tracking URI and the run's id in MLflow. The first call may wait for the publisher."""
        deadline = time.monotonic() + (0 if self._has_waited or self.attempt is None else WAIT_SECONDS)
        while self._mlflow.enabled and not self._link:
            with suppress(OSError):
                link = read_link(self.run)
                self._link = link if link and link.attempt >= (self.attempt or 0) else None
            if self._link or time.monotonic() > deadline:
                self._has_waited = True
                break
            time.sleep(_POLL_SECONDS)
        if not self._link:
            return None
        given = self._mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        return given if given and MASK in self._link.tracking_uri else self._link.tracking_uri, self._link.run_id

    def _keep_if_named_as_ours(self, file: Path) -> None:
        """Store a logged file in the run folder if it has the name of one of expmgr's own artifacts.

        Otherwise the publisher would overwrite it in MLflow.
        """
        if file.name in OWN_FILES:
            self.save_file(file.name, file)

    def _started_publisher(self) -> Publisher:
        publisher = Publisher(self.run.url, self._mlflow.tracking_uri)
        publisher.start()
        return publisher
