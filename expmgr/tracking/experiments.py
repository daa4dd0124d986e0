"""Finds the experiment that holds a run, and the runs that carry a tag in any experiment."""

from functools import cached_property
from typing import TYPE_CHECKING

from expmgr.runs.folder import RunFolder
from expmgr.runs.format.records import Owner
from expmgr.tracking import limits
from expmgr.tracking.matching import searchable
from expmgr.tracking.remote import Remote, search
from expmgr.tracking.trouble import is_declined
from expmgr.tracking.views import ATTEMPT_TAG, UID_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

# Without it the UI opens an experiment in the view for traces, which shows no runs.
_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_MOST_EXPERIMENTS, _PER_SEARCH = 500, 100  # the last is Databricks's limit


class Experiments:
    """Searches for runs in the most recently updated MLflow experiments, and in the run's ``own`` one.

    If the store refuses the search, the result is empty.
    """

    def __init__(self, client: "MlflowClient", own: str | None = None) -> None:
        self._client, self._own = client, own

    def tagged(self, tag: str, uid: str) -> list[Remote]:
        """Return the MLflow runs whose ``tag`` is this uid, leaving out the child runs that stand for attempts.

        They are sorted oldest first, with the deleted ones last.
        """
        try:
            found = [remote for group in self._groups for remote in search(self._client, group, tag, searchable(uid))]
        except Exception as error:  # each kind of store has errors of its own
            if not is_declined(error):
                raise
            return []
        runs = (remote for remote in found if UID_TAG in remote.tags and ATTEMPT_TAG not in remote.tags)
        return sorted(runs, key=lambda remote: (remote.is_deleted, remote.start_time, remote.id))

    @cached_property
    def _groups(self) -> list[list[str]]:
        recent = self._client.search_experiments(max_results=_MOST_EXPERIMENTS, order_by=["last_update_time DESC"])
        ids = dict.fromkeys(filter(None, [self._own, *(each.experiment_id for each in recent)]))
        return list(limits.batches(ids, _PER_SEARCH, str))


def find_experiment(client: "MlflowClient", run: RunFolder) -> "Experiment | None":
    """Return the experiment that has the run, whatever it is called by now, or else the one that the config names.

    An experiment that only an earlier attempt's config named is passed over, since the user has chosen another.
    """
    name = _name(run, run.owner)
    named = client.get_experiment_by_name(name)
    if named and search(client, [named.experiment_id], UID_TAG, searchable(run.record.uid)):
        return named
    left = {_name(run, files.owner) for files in run.files}
    holders = (client.get_experiment(each.experiment) for each in Experiments(client).tagged(UID_TAG, run.record.uid))
    return next((holder for holder in holders if holder.name not in left), named)


def create_experiment(client: "MlflowClient", run: RunFolder) -> str:
    return str(client.create_experiment(_name(run, run.owner), tags=_TAGS))


def _name(run: RunFolder, owner: Owner | None) -> str:
    given = owner.settings.get("mlflow.experiment") if owner else None
    return limits.fit_value(given or run.stored.name, limits.KEY_LENGTH)
