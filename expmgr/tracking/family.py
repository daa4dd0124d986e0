"""Finds a run's ancestors and descendants in MLflow. They may be in other experiments, and under other roots."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from expmgr.reports.family import Family, Relative
from expmgr.runs.folder import RunFolder
from expmgr.tracking.limits import batches
from expmgr.tracking.matching import searchable
from expmgr.tracking.remote import Remote, search
from expmgr.tracking.views import ATTEMPT_TAG, CHANGES_TAG, SOURCE_STEP_TAG, SOURCE_TAG, UID_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MOST_EXPERIMENTS, _PER_SEARCH = 500, 100  # the last is Databricks's limit
_MOST_GENERATIONS, _MOST_SEARCHES = 10, 30  # upward, and downward


class Relatives:
    """Searches for the family as it is made. ``all`` has its members as MLflow holds them."""

    def __init__(self, client: "MlflowClient", experiment: str, run: RunFolder) -> None:
        recent = client.search_experiments(max_results=_MOST_EXPERIMENTS, order_by=["last_update_time DESC"])
        experiments = dict.fromkeys([experiment, *(each.experiment_id for each in recent)])
        self._client, self._groups = client, list(batches(experiments, _PER_SEARCH, str))
        self._searched: set[str] = set()
        ancestors = list(self._ancestors(run))[::-1]
        descendants = list(self._descendants(run.record.uid, 1))
        self.all = [*ancestors, *(remote for remote, _ in descendants)]
        self.family = Family([_relative(each, 0) for each in ancestors], [_relative(*each) for each in descendants])

    def _ancestors(self, run: RunFolder) -> Iterator[Remote]:
        uid, path = (run.origin.run_uid, run.origin.path) if run.origin else (None, "")
        for _ in range(_MOST_GENERATIONS):
            if not (copies := self._tagged(UID_TAG, uid) if uid else []):
                return
            # Of a folder's copies, the source is the one that the fork was taken from.
            source = next((each for each in copies if path.startswith(f"{each.tags.get('expmgr.path')}/")), copies[0])
            yield source
            uid, path = source.tags.get(SOURCE_TAG), source.tags.get("expmgr.forked_from", "")

    def _descendants(self, uid: str, generation: int) -> Iterator[tuple[Remote, int]]:
        if uid in self._searched or len(self._searched) == _MOST_SEARCHES:
            return
        self._searched.add(uid)
        for fork in sorted(self._tagged(SOURCE_TAG, uid), key=lambda fork: _forked_at(fork) or 0):
            yield fork, generation
            yield from self._descendants(fork.tags[UID_TAG], generation + 1)

    def _tagged(self, tag: str, uid: str) -> list[Remote]:
        found = (remote for group in self._groups for remote in search(self._client, group, tag, searchable(uid)))
        runs = (remote for remote in found if UID_TAG in remote.tags and ATTEMPT_TAG not in remote.tags)
        return sorted(runs, key=lambda remote: (remote.start_time, remote.id))


def _forked_at(remote: Remote) -> int | None:
    step = remote.tags.get(SOURCE_STEP_TAG, "")
    return int(step) if step.isdecimal() else None


def _relative(remote: Remote, generation: int) -> Relative:
    label = "/".join(remote.tags.get("expmgr.path", remote.id).split("/")[-2:])
    return Relative(label, remote.page, remote.id, _forked_at(remote), remote.tags.get(CHANGES_TAG, ""), generation)
