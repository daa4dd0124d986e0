"""A run's source and its forks, as MLflow knows them. They may be in other experiments, and under other roots."""

from typing import TYPE_CHECKING

from expmgr.reports.family import Family, Relative
from expmgr.runs.folder import RunFolder
from expmgr.tracking.limits import batches
from expmgr.tracking.matching import searchable
from expmgr.tracking.remote import Remote, search
from expmgr.tracking.views import ATTEMPT_TAG, SOURCE_STEP_TAG, SOURCE_TAG, UID_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MOST_EXPERIMENTS, _PER_SEARCH = 500, 100  # the last is Databricks's limit


def find_relatives(client: "MlflowClient", experiment: str, run: RunFolder) -> tuple[Remote | None, list[Remote]]:
    recent = client.search_experiments(max_results=_MOST_EXPERIMENTS, order_by=["last_update_time DESC"])
    groups = list(batches(dict.fromkeys([experiment, *(each.experiment_id for each in recent)]), _PER_SEARCH, str))

    def tagged(tag: str, uid: str | None) -> list[Remote]:
        found = (remote for group in groups if uid for remote in search(client, group, tag, searchable(uid)))
        return sorted(
            (r for r in found if ATTEMPT_TAG not in r.tags), key=lambda remote: (remote.start_time, remote.id)
        )

    sources = tagged(UID_TAG, run.origin.run_uid if run.origin else None)
    # Of a folder's copies, the one that the fork was taken from.
    sources.sort(key=lambda each: not (run.origin and run.origin.path.startswith(f"{each.tags.get('expmgr.path')}/")))
    return next(iter(sources), None), tagged(SOURCE_TAG, run.record.uid)


def family_of(source: Remote | None, forks: list[Remote]) -> Family:
    return Family(_relative(source) if source else None, [_relative(fork) for fork in forks])


def _relative(remote: Remote) -> Relative:
    step = remote.tags.get(SOURCE_STEP_TAG, "")
    label = "/".join(remote.tags.get("expmgr.path", remote.id).split("/")[-2:])
    return Relative(label, remote.page, int(step) if step.isdecimal() else None, remote.id)
