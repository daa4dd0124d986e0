"""Syncs one run to MLflow incrementally."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from expmgr.config.secrets import MASK
from expmgr.reports.family import Family
from expmgr.reports.standing import standing
from expmgr.runs.folder import RunFolder, open_folder
from expmgr.runs.format.mlflow_link import MlflowLink, write_link
from expmgr.runs.format.records import RUN_FILE
from expmgr.tracking import matching, remote
from expmgr.tracking.experiments import create_experiment, find_experiment
from expmgr.tracking.family import Relatives
from expmgr.tracking.limits import OWN_METRICS
from expmgr.tracking.matching import PARENT
from expmgr.tracking.remote import Remote
from expmgr.tracking.trouble import DeletedExperimentError
from expmgr.tracking.unsent import UnsentMetrics, result_samples
from expmgr.tracking.uploads import Uploads
from expmgr.tracking.views import RELATIVES_TAG, UID_TAG, Sample, attempt_view, run_view, short_id

if TYPE_CHECKING:
    from mlflow import MlflowClient


def tell(client: "MlflowClient", relatives: Iterable[Remote]) -> None:
    """Update these related runs in MLflow, since a fork or a source of theirs has changed.

    Each gets a tag, which the publisher of a training run notices. Any other run has no publisher, and so is published
    from here.
    """
    for relative in relatives:
        with suppress(Exception):  # it may be another user's, and its folder on another machine
            client.set_tag(relative.id, RELATIVES_TAG, "changed")
            folder = open_folder(relative.tags["expmgr.path"])
            if matching.searchable(folder.record.uid) == relative.tags[UID_TAG] and folder.state != "running":
                session = Session(client, folder, thorough=False, destination=None)
                session.publish()
                session.upload(wait=True)


class Session:
    """Holds what is known of the run's counterparts in MLflow. After a failure nothing is known, so make a new one."""

    def __init__(self, client: "MlflowClient", run: RunFolder, *, thorough: bool, destination: str | None) -> None:
        """Prepare to publish ``run``. ``destination`` is MLflow's address, which is recorded in the run folder.

        It is None when the run is published on behalf of a related one, such as its fork, and nothing is recorded.
        """
        self._client, self._run, self._thorough, self._destination = client, run, thorough, destination
        self._experiment = self._find_experiment()
        self._remotes: matching.Branch = {}
        self._unsent: UnsentMetrics | None = None
        self._sent_results: set[Sample] = set()
        # Of the keys that also have a result. Finding one out takes the whole curve, so it is done once.
        self._curve_ends: dict[str, int | None] = {}
        self._uploads: Uploads | None = None
        self._link: MlflowLink | None = None
        self._family: Family | None = None
        self._unaware: list[Remote] = []  # relatives that do not link here yet

    @property
    def running_id(self) -> str | None:
        """The MLflow run's id, if the last ``publish`` found it training."""
        return self._remotes[PARENT].id if self._run.state == "running" else None

    def is_outdated(self) -> bool:
        """Tell whether an attempt has begun or ended, or a launch was refused, since ``publish`` read the folder."""
        then, now = self._run, self._run.reopened()
        return (len(then.attempts), standing(then)) != (len(now.attempts), standing(now))

    def publish(self) -> str:
        """Publish everything except the artifacts, and return the MLflow run's id."""
        run = self._run = self._run.reopened()
        if not self._remotes.keys() >= {PARENT, *(attempt.number for attempt in run.attempts)}:
            before, self._remotes = self._remotes, matching.find_or_create(self._client, self._experiment, run)
            if before and before[PARENT].id != self._remotes[PARENT].id:
                self._unsent, self._sent_results, self._curve_ends, self._family = None, set(), {}, None
        known = self._remotes[PARENT].tags.get(RELATIVES_TAG)
        parent = self._remotes[PARENT] = remote.fetch(self._client, self._remotes[PARENT].id)
        self._write_link(parent)
        if not matching.is_ahead_of(self._remotes, run):
            if self._family is None or parent.tags.get(RELATIVES_TAG) != known:
                self._look_for_relatives(parent)
            self._send(parent)
        return parent.id

    def upload(self, *, wait: bool) -> None:
        """Upload the artifacts. Call it after ``publish``."""
        parent = self._remotes[PARENT]
        if self._uploads is None or self._uploads.run_id != parent.id:
            self._uploads = Uploads(self._client, parent.id, thorough=self._thorough)
        if not matching.is_ahead_of(self._remotes, self._run):
            self._uploads.bring_up_to_date(self._run, self._family or Family(), wait=wait)

    def tell_relatives(self) -> None:
        unaware, self._unaware = self._unaware, []
        tell(self._client, unaware)

    def _send(self, parent: Remote) -> None:
        client, run = self._client, self._run
        for attempt, files in zip(run.attempts, run.files, strict=True):
            remote.update(client, self._remotes[attempt.number], attempt_view(run, attempt, files.owner, parent.id))
        results = result_samples(run.results)
        delivered = self._delivered(parent, results)
        totalled = delivered.get(OWN_METRICS["goodput"], 0)
        pages = {number: each.page for number, each in self._remotes.items()}
        view = run_view(run, pages[PARENT], pages, self._family or Family(), totals_from=totalled)
        # An attempt's totals come after its metrics, and a final status last, so that each vouches for the rest.
        if view.end_time is None:
            remote.update(client, parent, replace(view, samples=[]))
        # The last such attempt may have been taken for lost, and have gone on.
        self._unsent = self._unsent or UnsentMetrics(run.storage, 0 if self._thorough else totalled - 1, delivered)
        remote.send(client, parent.id, self._unsent.read([attempt.number for attempt in run.attempts], delivered))
        remote.send(client, parent.id, [sample for sample in results if sample not in self._sent_results])
        self._sent_results = set(results)
        remote.update(client, parent, view)

    def _delivered(self, parent: Remote, results: list[Sample]) -> dict[str, int]:
        """Return each curve's highest step in MLflow.

        Results, which are logged at their weights' step, do not count.
        """
        for key in ({sample.key for sample in results} & parent.latest.keys()) - self._curve_ends.keys():
            history = {(each.step, each.timestamp) for each in self._client.get_metric_history(parent.id, key)}
            arrived = {each for each in results if each.key == key and (each.step, each.timestamp) in history}
            self._sent_results |= arrived
            curve = history - {(each.step, each.timestamp) for each in arrived}
            self._curve_ends[key] = max(curve)[0] if curve else None
        ends = {key: sample.step for key, sample in parent.latest.items()} | self._curve_ends
        return {key: step for key, step in ends.items() if step is not None}

    def _look_for_relatives(self, parent: Remote) -> None:
        found = Relatives(self._client, self._experiment, self._run)
        self._family, mark = found.family, short_id(parent.id)
        self._unaware = [each for each in found.all if mark not in each.tags.get(RELATIVES_TAG, "")]

    def _write_link(self, parent: Remote) -> None:
        run = self._run
        link = self._destination and MlflowLink(self._destination, parent.id, run.files[-1].number if run.files else 0)
        if link and link != self._link:
            self._link = link
            with suppress(OSError):  # a folder that is read-only is published all the same
                if run.storage.exists(RUN_FILE):
                    write_link(run.storage, link)

    def _find_experiment(self) -> str:
        if (experiment := find_experiment(self._client, self._run)) is None:
            return create_experiment(self._client, self._run)
        if experiment.lifecycle_stage != "active":
            # A secret is not printed. Without the option, `sync` takes the URI from the environment.
            store = ["--tracking-uri", self._destination] if self._destination and MASK not in self._destination else []
            command = shlex.join(["expmgr", "sync", self._run.path, "--restore", *store])
            raise DeletedExperimentError(
                f"the MLflow experiment {experiment.name} is deleted, and keeps its name. "
                f"To restore it and catch up: {command}"
            )
        return str(experiment.experiment_id)
