"""Holds one MLflow run as it was last seen or written, and brings it in line with a ``View``."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

from expmgr.tracking import limits, notes
from expmgr.tracking.limits import batches
from expmgr.tracking.names import with_state, without_state
from expmgr.tracking.trouble import http_status
from expmgr.tracking.views import ATTEMPT_TAG, BRANCH_TAG, GENERATION_TAG, NAME_TAG, UID_TAG, Sample, View

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

_NOTE, _NAME = "mlflow.note.content", "mlflow.runName"
_SET_AT_CREATION = {UID_TAG, ATTEMPT_TAG, BRANCH_TAG, GENERATION_TAG}
# Of the stores that have declined long tags and then taken them cut, as Azure ML does. By tracking URI.
_tag_lengths: dict[str, int] = {}


@dataclass
class Remote:
    id: str
    experiment: str
    status: str
    start_time: int
    end_time: int | None
    params: dict[str, str]
    tags: dict[str, str]
    latest: dict[str, Sample]
    is_deleted: bool

    @classmethod
    def of(cls, run: "entities.Run") -> "Remote":
        latest = {m.key: Sample(m.key, m.value, m.timestamp, m.step) for m in run.data.to_proto().metrics}
        info, data = run.info, run.data
        times = info.start_time, info.end_time or None
        return cls(
            info.run_id,
            info.experiment_id,
            info.status,
            *times,
            data.params,
            data.tags,
            latest,
            info.lifecycle_stage != "active",
        )

    @property
    def page(self) -> str:
        """The run's address in MLflow's UI."""
        return f"#/experiments/{self.experiment}/runs/{self.id}"


def fetch(client: "MlflowClient", run_id: str) -> Remote:
    if (remote := Remote.of(client.get_run(run_id))).is_deleted:
        raise LookupError("the run was deleted meanwhile")
    return remote


def search(client: "MlflowClient", experiments: Sequence[str], tag: str, value: str) -> list[Remote]:
    """Find runs by a tag, deleted ones too. ``value`` goes into a filter, and so must be made of word characters."""
    from mlflow.entities import ViewType

    page = partial(client.search_runs, list(experiments), f"tags.`{tag}` = '{value}'", ViewType.ALL)
    pages = [page()]
    while pages[-1].token:
        pages.append(page(page_token=pages[-1].token))
    return [Remote.of(run) for found in pages for run in found]


def update(client: "MlflowClient", remote: Remote, view: View) -> None:
    from mlflow.entities import Param, RunStatus

    params = [item for item in view.params.items() if item[0] not in remote.params]
    for batch in batches(params, limits.PARAMS_OR_TAGS_PER_BATCH, "".join):
        client.log_batch(remote.id, params=[Param(*item) for item in batch], synchronous=True)
    send(client, remote.id, (sample for sample in view.samples if sample != remote.latest.get(sample.key)))
    uri = str(client.tracking_uri)
    length = _tag_lengths.get(uri, limits.AZURE_TAG_LENGTH if uri.startswith("azureml:") else limits.TAG_LENGTH)
    try:
        _update_tags(client, remote, view, length)
    except Exception as error:  # each kind of store has errors of its own
        if http_status(error) != HTTPStatus.BAD_REQUEST or length == limits.AZURE_TAG_LENGTH:
            raise
        _update_tags(client, remote, view, limits.AZURE_TAG_LENGTH)
        _tag_lengths[uri] = limits.AZURE_TAG_LENGTH
    if view.end_time is None and (view.status, None) != (remote.status, remote.end_time):
        # The client's own methods cannot clear the end, from which the UI would go on working out a duration.
        client._tracking_client.store.update_run_info(remote.id, RunStatus.from_string(view.status), 0, None)
    elif view.end_time is not None and (view.status, view.end_time) != (remote.status, remote.end_time):
        client.set_terminated(remote.id, view.status, view.end_time)
    remote.status, remote.end_time = view.status, view.end_time
    remote.params |= view.params
    remote.latest |= {sample.key: sample for sample in view.samples}


def send(client: "MlflowClient", run_id: str, samples: Iterable[Sample]) -> None:
    from mlflow.entities import Metric

    for batch in batches(samples, limits.METRICS_PER_BATCH, lambda sample: sample.key):
        client.log_batch(run_id, metrics=[Metric(*sample) for sample in batch], synchronous=True)


def _update_tags(client: "MlflowClient", remote: Remote, view: View, length: int) -> None:
    from mlflow.entities import RunTag

    if _changed(remote, _shared_with_the_user(remote, view, length)):  # who may have typed something since it was read
        remote.tags = client.get_run(remote.id).data.tags
    tags = {key: limits.fit_value(value, length) for key, value in view.tags.items()}
    tags |= _shared_with_the_user(remote, view, length)
    for batch in batches(_changed(remote, tags), limits.PARAMS_OR_TAGS_PER_BATCH, "".join):
        client.log_batch(remote.id, tags=[RunTag(*item) for item in batch], synchronous=True)
    remote.tags |= tags
    for key in remote.tags.keys() - tags.keys() - _SET_AT_CREATION:
        if key.startswith("expmgr."):
            client.delete_tag(remote.id, key)
            del remote.tags[key]


def _changed(remote: Remote, tags: dict[str, str]) -> list[tuple[str, str]]:
    return [item for item in tags.items() if item[1] != remote.tags.get(item[0])]


def _shared_with_the_user(remote: Remote, view: View, length: int) -> dict[str, str]:
    """Return the description and name tags, updated without losing what a user has typed into them."""
    shown = remote.tags.get(_NAME, "")
    name = without_state(shown)
    if name in (view.name, remote.tags.get(NAME_TAG, remote.tags.get("expmgr.id"))):
        shown = with_state(view.name, view.state)
    elif name != shown:
        shown = with_state(name, view.state)
    return {_NOTE: notes.with_block(remote.tags.get(_NOTE, ""), view.describe, length), _NAME: shown}
