"""Finds a run's ancestors and descendants. They may be in other experiments, and under other roots."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from expmgr.reports import wording
from expmgr.reports.family import MOST_GENERATIONS, Family, Relative, source_folder
from expmgr.runs.folder import RunFolder
from expmgr.tracking.experiments import Experiments
from expmgr.tracking.remote import Remote
from expmgr.tracking.views import CHANGES_TAG, SOURCE_STEP_TAG, SOURCE_TAG, UID_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

_MOST_SEARCHES = 30  # for descendants


class Relatives:
    """Finds a run's ancestors and forks. ``all`` holds those that MLflow shows.

    The search runs in the constructor. A run that was deleted from the store, or never published to it, still links its
    source to its forks.
    """

    def __init__(self, client: "MlflowClient", experiment: str, run: RunFolder) -> None:
        self._store, self._searched = Experiments(client, experiment), set[str]()
        self.all: list[Remote] = []
        self.family = Family(list(self._ancestors(run))[::-1], list(self._descendants(run.record.uid, 1)))

    def _ancestors(self, run: RunFolder) -> Iterator[Relative]:
        uid, path = (run.origin.run_uid, run.origin.path) if run.origin else (None, "")
        for _ in range(MOST_GENERATIONS):
            if copies := self._store.tagged(UID_TAG, uid) if uid else []:
                # Of a folder's copies, the source is the one that the fork was taken from.
                taken = (each for each in copies if path.startswith(f"{each.tags.get('expmgr.path')}/"))
                source = next(taken, copies[0])
                yield self._relative(source, 0)
                uid, path = source.tags.get(SOURCE_TAG), source.tags.get("expmgr.forked_from", "")
            elif folder := source_folder(path, uid):
                origin = folder.origin
                yield Relative(folder.label, None, None, origin.step if origin else None, wording.fork_changes(folder))
                uid, path = (origin.run_uid, origin.path) if origin else (None, "")
            else:
                return

    def _descendants(self, uid: str, generation: int) -> Iterator[Relative]:
        if uid in self._searched or len(self._searched) == _MOST_SEARCHES:
            return
        self._searched.add(uid)
        for fork in sorted(self._store.tagged(SOURCE_TAG, uid), key=lambda fork: _forked_at(fork) or 0):
            further = list(self._descendants(fork.tags[UID_TAG], generation + 1))
            if further or not fork.is_deleted:
                yield from [self._relative(fork, generation), *further]

    def _relative(self, remote: Remote, generation: int) -> Relative:
        label = "/".join(remote.tags.get("expmgr.path", remote.id).split("/")[-2:])
        page, run_id = (None, None) if remote.is_deleted else (remote.page, remote.id)
        self.all += [] if remote.is_deleted else [remote]
        return Relative(label, page, run_id, _forked_at(remote), remote.tags.get(CHANGES_TAG, ""), generation)


def _forked_at(remote: Remote) -> int | None:
    step = remote.tags.get(SOURCE_STEP_TAG, "")
    return int(step) if step.isdecimal() else None
