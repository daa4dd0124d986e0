"""Brings MLflow in line with a run folder, by sending the difference. Safe to repeat, to kill and to race."""

import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tenacity import retry, retry_if_not_exception_type, stop_after_attempt, stop_after_delay, wait_random

from expmgr.config.secrets import Secrets, mask_uri
from expmgr.errors import ExpmgrError
from expmgr.reports import report
from expmgr.reports.page import history_page
from expmgr.runs.folder import RunFolder, open_folder
from expmgr.runs.records import CONFIG_FILE, attempt_folder
from expmgr.tracking import limits, store
from expmgr.tracking.descriptions import HISTORY_PAGE
from expmgr.tracking.limits import OWN_METRICS, batches
from expmgr.tracking.unsent import UnsentMetrics
from expmgr.tracking.views import ATTEMPT_TAG, UID_TAG, Sample, View, attempt_view, milliseconds, run_view

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

LINEAGE_FILE = "lineage.json"

_PARENT = 0  # stands where a child run has its attempt's number
# Without it the UI opens an experiment in the view for traces, which shows no runs.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_LONGEST_PROBLEM = 300


class Projection:
    def __init__(self, run_url: str, tracking_uri: str | None, *, thorough: bool = True) -> None:
        """Unless ``thorough``, the metrics of attempts that MLflow shows as delivered are not read again."""
        self._run_url, self._thorough = run_url, thorough
        self._tracking_uri = store.resolve_uri(tracking_uri)
        self.destination = mask_uri(self._tracking_uri).partition("?")[0]  # a query can hold a password too
        self._session: _Session | None = None

    def publish(self) -> str:
        """Deliver all that the folder holds now, and return the MLflow run's id. Raises only ``ExpmgrError``."""
        try:
            return self._publish()
        except ExpmgrError:
            raise
        except Exception as error:  # each kind of store has errors of its own
            secrets = Secrets.find({"uri": self._tracking_uri}, [])
            problem = secrets.scrub(f"publishing to {self.destination} failed ({_root_cause(error)})")
            raise ExpmgrError(limits.fit_value(problem, len(self.destination) + _LONGEST_PROBLEM)) from None

    # Losing a race with another publisher is an error that the next try does not meet.
    @retry(
        stop=stop_after_attempt(4) | stop_after_delay(15),
        wait=wait_random(0.05, 0.2),
        retry=retry_if_not_exception_type((ExpmgrError, KeyboardInterrupt)),
        reraise=True,
    )
    def _publish(self) -> str:
        session, self._session = self._session, None  # after a failure nothing is known of what arrived
        session = session or _Session(store.connect(self._tracking_uri), open_folder(self._run_url), self._thorough)
        run_id = session.publish()
        self._session = session
        return run_id


@dataclass
class _Remote:
    """An MLflow run as last seen or written."""

    id: str
    status: str
    end_time: int | None
    params: dict[str, str]
    tags: dict[str, str]
    latest: dict[str, Sample]

    @classmethod
    def of(cls, run: "entities.Run") -> "_Remote":
        latest = {m.key: Sample(m.key, m.value, m.timestamp, m.step) for m in run.data.to_proto().metrics}
        return cls(run.info.run_id, run.info.status, run.info.end_time, run.data.params, run.data.tags, latest)


class _Session:
    """Passes that have all succeeded, each of which builds on what the last one learnt."""

    def __init__(self, client: "MlflowClient", run: RunFolder, thorough: bool) -> None:
        self._client, self._run, self._thorough = client, run, thorough
        self._uid = re.sub(r"\W", "_", run.record.uid)  # the only text that goes into a search filter
        self._experiment = self._find_experiment()
        self._remotes: dict[int, _Remote] = {}
        self._unsent: UnsentMetrics | None = None
        self._uploaded: object = None

    def publish(self) -> str:
        run = self._run = self._run.reopened()
        numbers = [attempt.number for attempt in run.attempts]
        if not self._remotes.keys() >= {_PARENT, *numbers}:
            self._find_or_create_runs()
        parent = self._remotes[_PARENT] = self._fetch(self._remotes[_PARENT].id)
        for attempt, files in zip(run.attempts, run.files, strict=True):
            self._update(self._remotes[attempt.number], attempt_view(attempt, files.owner, parent.id))

        delivered = {key: sample.step for key, sample in parent.latest.items()}
        pages = {number: f"#/experiments/{self._experiment}/runs/{r.id}" for number, r in self._remotes.items()}
        totalled = delivered.get(f"{OWN_METRICS}goodput", 0)
        view = run_view(run, pages[_PARENT], pages, totals_from=totalled)
        # An attempt's totals come after its metrics, and a final status last, so that each vouches for the rest.
        if view.end_time is None:
            self._update(parent, replace(view, samples=[]))
        # The last such attempt may have been taken for lost, and have gone on.
        self._unsent = self._unsent or UnsentMetrics(run.storage, 0 if self._thorough else totalled - 1, delivered)
        self._send(parent.id, self._unsent.read(numbers, delivered))
        if view.end_time is None:
            self._update(parent, view)
        self._upload(parent.id)
        if view.end_time is not None:
            self._update(parent, view)
        return parent.id

    def _find_experiment(self) -> str:
        name = limits.fit_value(self._run.name, limits.KEY_LENGTH)
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            return self._client.create_experiment(name, tags=_EXPERIMENT_TAGS)
        if experiment.lifecycle_stage != "active":
            raise ExpmgrError(
                f"the MLflow experiment {name} is deleted, and keeps its name. "
                f"Bring it back with `mlflow experiments restore -x {experiment.experiment_id}`."
            )
        return str(experiment.experiment_id)

    def _find_or_create_runs(self) -> None:
        """MLflow has no create-only write, so look again afterwards, and of twins keep the one that all would keep."""
        starts = {attempt.number: attempt.started for attempt in self._run.attempts}
        starts = {_PARENT: min([self._run.record.created, *starts.values()])} | starts  # run.json can be made anew
        found = self._search()
        if missing := [number for number in starts if number not in found]:
            for number in missing:
                found[number] = self._create(number, starts[number], found.get(_PARENT))
            found |= self._search()
        if _PARENT in self._remotes and self._remotes[_PARENT].id != found[_PARENT].id:
            self._unsent, self._uploaded = None, None
        self._remotes = found

    def _create(self, number: int, started: float, parent: _Remote | None) -> _Remote:
        name, tags = self._run.id, {UID_TAG: self._uid}
        if number != _PARENT and parent:
            name, tags = f"{name} attempt {number}", tags | {ATTEMPT_TAG: str(number), "mlflow.parentRunId": parent.id}
        name = limits.fit_value(name, limits.KEY_LENGTH)
        return _Remote.of(self._client.create_run(self._experiment, milliseconds(started), tags, name))

    def _search(self) -> dict[int, _Remote]:
        search = partial(self._client.search_runs, [self._experiment], f"tags.`{UID_TAG}` = '{self._uid}'")
        pages = [search()]
        while pages[-1].token:
            pages.append(search(page_token=pages[-1].token))
        runs = [_Remote.of(run) for page in pages for run in page]
        found: dict[int, _Remote] = {}
        for remote in sorted(runs, key=lambda remote: remote.id):
            if found.setdefault(int(remote.tags.get(ATTEMPT_TAG, _PARENT)), remote).id != remote.id:
                self._client.delete_run(remote.id)
        return found

    def _fetch(self, run_id: str) -> _Remote:
        run = self._client.get_run(run_id)
        if run.info.lifecycle_stage != "active":
            raise LookupError("the run was deleted meanwhile")
        return _Remote.of(run)

    def _update(self, remote: _Remote, view: View) -> None:
        from mlflow.entities import Param, RunTag

        params = [item for item in view.params.items() if item[0] not in remote.params]
        for batch in batches(params, limits.PARAMS_OR_TAGS_PER_BATCH, "".join):
            self._client.log_batch(remote.id, params=[Param(*item) for item in batch], synchronous=True)
        self._send(remote.id, (sample for sample in view.samples if sample != remote.latest.get(sample.key)))
        tags = [item for item in view.tags.items() if item[1] != remote.tags.get(item[0])]
        for batch in batches(tags, limits.PARAMS_OR_TAGS_PER_BATCH, "".join):
            self._client.log_batch(remote.id, tags=[RunTag(*item) for item in batch], synchronous=True)
        for key in remote.tags.keys() - view.tags.keys() - {UID_TAG, ATTEMPT_TAG}:
            if key.startswith("expmgr."):
                self._client.delete_tag(remote.id, key)
        if view.end_time is None and view.status != remote.status:
            self._client.update_run(remote.id, view.status)
        elif view.end_time is not None and (view.status, view.end_time) != (remote.status, remote.end_time):
            self._client.set_terminated(remote.id, view.status, view.end_time)
        remote.status, remote.end_time, remote.tags = view.status, view.end_time, dict(view.tags)
        remote.params |= view.params
        remote.latest |= {sample.key: sample for sample in view.samples}

    def _send(self, run_id: str, samples: Iterable[Sample]) -> None:
        from mlflow.entities import Metric

        for batch in batches(samples, limits.METRICS_PER_BATCH, lambda sample: sample.key):
            self._client.log_batch(run_id, metrics=[Metric(*sample) for sample in batch], synchronous=True)

    def _upload(self, run_id: str) -> None:
        run = self._run
        version = (run.state, [len(files.events) for files in run.files], [kept.name for kept in run.checkpoints])
        if version == self._uploaded:
            return
        with tempfile.TemporaryDirectory(prefix="expmgr-") as folder:
            Path(folder, HISTORY_PAGE).write_bytes(history_page(run).encode(errors="backslashreplace"))
            Path(folder, LINEAGE_FILE).write_text(report.to_json(report.full_report(run)))
            for attempt in reversed(run.attempts):
                with suppress(FileNotFoundError):  # killed before it wrote one
                    config = run.storage.read(f"{attempt_folder(attempt.number)}/{CONFIG_FILE}")
                    Path(folder, CONFIG_FILE).write_bytes(config)
                    break
            self._client.log_artifacts(run_id, folder)
        self._uploaded = version


def _root_cause(error: BaseException) -> str:
    """MLflow wraps "Connection refused" in four layers of text. A KeyError says less than its wrapper."""
    while isinstance(inner := error.__cause__ or error.__context__, Exception) and not isinstance(inner, KeyError):
        error = inner
    return str(error).strip().partition("\n")[0] or type(error).__name__
