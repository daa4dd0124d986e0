"""Uploads a run's artifacts to MLflow. That store may be slow or may refuse, so nothing else waits for it."""

import posixpath
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tenacity import retry, stop_after_attempt, stop_after_delay, wait_fixed

from expmgr.errors import ExpmgrError
from expmgr.reports import report
from expmgr.reports.family import Family
from expmgr.reports.page import history_page, status_badge
from expmgr.reports.standing import standing
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.artifacts import ARTIFACTS, HISTORY_PAGE, LINEAGE_FILE, Stamp, list_artifacts
from expmgr.runs.format.records import CONFIG_FILE, attempt_folder
from expmgr.runs.identity.code_diff import CHANGES_FILE, DIFF_FILE
from expmgr.storage import Storage
from expmgr.tracking.descriptions import BADGE_FILE

if TYPE_CHECKING:
    from mlflow import MlflowClient

_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 600.0
_SHARE_FOR_FRESHNESS = 0.02  # of the time, spent on drawing the page anew when only the step has changed


class UploadError(ExpmgrError):
    """Everything except the artifacts has been delivered."""


class Uploads:
    """Tracks the one upload that is under way, and what has arrived."""

    def __init__(self, client: "MlflowClient", run_id: str, *, thorough: bool) -> None:
        """Prepare to upload to this MLflow run.

        Unless ``thorough`` is set, a logged file that MLflow has at the same size is not sent again.
        """
        self.run_id, self._client = run_id, client
        self._thread = threading.Thread()
        self._pages: object = None
        self._files: dict[str, Stamp] | None = {} if thorough else None
        self._error: Exception | None = None
        self._pause, self._next_try, self._next_drawing = _FIRST_PAUSE, 0.0, 0.0

    def bring_up_to_date(self, run: RunFolder, family: Family, *, wait: bool) -> None:
        """Start to upload what is new. Without ``wait``, a failure is raised by a later call."""
        if wait and self._thread.is_alive():
            self._thread.join()
        if not self._thread.is_alive() and (wait or time.monotonic() >= self._next_try):
            events, kept = [len(files.events) for files in run.files], [each.name for each in run.checkpoints]
            version = (standing(run), events, kept, len(run.results), family)
            pages = self._pages_to_send(run, family, has_news=version != self._pages)
            self._thread = threading.Thread(target=self._upload, args=[run.storage, pages, version], daemon=True)
            self._thread.start()
        if wait:
            self._thread.join()
        if error := self._error:
            raise UploadError(self._explained()) from error

    def _pages_to_send(self, run: RunFolder, family: Family, *, has_news: bool) -> dict[str, bytes]:
        if has_news:
            return _history_files(run, family) | _launch_files(run)
        if run.state != "running" or (began := time.monotonic()) < self._next_drawing:
            return {}
        spent = time.thread_time()
        pages = _history_files(run, family)
        self._next_drawing = began + (time.thread_time() - spent) / _SHARE_FOR_FRESHNESS
        return pages

    def _upload(self, run: Storage, pages: dict[str, bytes], version: object) -> None:
        try:
            self._try_to_upload(run, pages, version)
        except Exception as error:  # each kind of store has errors of its own
            self._next_try, self._pause = time.monotonic() + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
            self._error = error
        else:
            self._error, self._pause = None, _FIRST_PAUSE

    @retry(stop=stop_after_attempt(3) | stop_after_delay(5), wait=wait_fixed(0.1), reraise=True)
    def _try_to_upload(self, run: Storage, pages: dict[str, bytes], version: object) -> None:
        files = list_artifacts(run)
        pages = {name: content for name, content in pages.items() if name not in files}  # the user's own wins
        with tempfile.TemporaryDirectory(prefix="expmgr-") as folder:
            for name, content in pages.items():
                Path(folder, name).write_bytes(content)
            if pages:
                self._client.log_artifacts(self.run_id, folder)
        self._pages = version
        self._upload_logged_files(run, files)

    def _upload_logged_files(self, run: Storage, files: dict[str, Stamp]) -> None:
        if self._files is None:
            folders = {posixpath.dirname(name) or None for name in files}
            listed = (info for folder in folders for info in self._client.list_artifacts(self.run_id, folder))
            self._files = {}
            with suppress(Exception):  # then all are sent again
                self._files = {info.path: (info.file_size or 0, None) for info in listed}
        for name, stamp in files.items():
            if stamp != self._files.get(name):
                with run.local_copy(ARTIFACTS, {name: stamp[0]}, lambda _: None) as folder:
                    self._client.log_artifact(self.run_id, str(folder / name), posixpath.dirname(name) or None)
                self._files[name] = stamp

    def _explained(self) -> str:
        place = self._client.get_run(self.run_id).info.artifact_uri
        if place.startswith("mlflow-artifacts:") and not str(self._client.tracking_uri).startswith("http"):
            return (
                "status and metrics are there, but this experiment was made in MLflow's UI, and only its server can "
                "store the artifacts. Set mlflow.tracking_uri, or pass --tracking-uri to `expmgr sync`, with the "
                "server's address, such as http://localhost:5000"
            )
        return (
            f"status and metrics are there, but the artifacts could not be written to {place}. Give this machine or "
            "the server write access there, or choose another experiment with mlflow.experiment"
        )


def _history_files(run: RunFolder, family: Family) -> dict[str, bytes]:
    return {
        BADGE_FILE: status_badge(run).encode(),
        HISTORY_PAGE: history_page(run, family).encode(errors="backslashreplace"),
        LINEAGE_FILE: report.to_json(report.full_report(run)).encode(),
    }


def _launch_files(run: RunFolder) -> dict[str, bytes]:
    files = {}
    for attempt in reversed(run.attempts):
        for name in (CONFIG_FILE, CHANGES_FILE, DIFF_FILE):
            with suppress(FileNotFoundError):  # it had none, or was killed before it wrote one
                files[name] = run.storage.read(f"{attempt_folder(attempt.number)}/{name}")
        if CONFIG_FILE in files:
            break
    return files
