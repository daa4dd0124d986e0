"""Brings MLflow in line with a run folder by sending the difference. It is safe to repeat, to kill and to race."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

from tenacity import retry, retry_if_not_exception_type, stop_after_attempt, stop_after_delay, wait_random

from expmgr.config.secrets import Secrets, mask_uri
from expmgr.errors import ExpmgrError
from expmgr.runs.folder import RunFolder, open_folder
from expmgr.tracking import limits, matching, store
from expmgr.tracking.experiments import find_experiment
from expmgr.tracking.family import Relatives
from expmgr.tracking.session import Session, tell
from expmgr.tracking.system_metrics import SystemMetrics
from expmgr.tracking.trouble import PassingError, http_status, is_declined
from expmgr.tracking.uploads import UploadError

_LONGEST_PROBLEM = 300


class Projection:
    """Publishes one run folder to one MLflow store. Its methods raise only ``ExpmgrError``."""

    def __init__(self, run_url: str, tracking_uri: str | None, *, thorough: bool = True) -> None:
        """Prepare to publish the run at ``run_url``.

        Unless ``thorough`` is set, the metrics of attempts that MLflow shows as delivered are not read again.
        """
        self._run_url, self._thorough = run_url, thorough
        self._tracking_uri = store.resolve_uri(tracking_uri)
        self.destination = mask_uri(self._tracking_uri).partition("?")[0]  # a query can hold a password too
        self._session: Session | None = None
        self._system_metrics = SystemMetrics()

    def publish(self, *, wait: bool = True) -> str:
        """Deliver all that the folder holds now, and return the MLflow run's id. Artifacts go last, in a thread.

        A slow delivery may have written over a newer one of another publisher. So with ``wait``, it is repeated until
        the run has not changed during one.
        """
        with self._explained("publishing to"):
            while True:
                run_id = self._publish()
                assert self._session
                try:
                    self._session.upload(wait=wait)
                finally:
                    self._session.tell_relatives()
                if not (wait and self._session.is_outdated()):
                    return run_id

    def restore_experiment(self) -> None:
        """Bring the run's experiment back, with all its runs, if it was deleted."""
        with self._explained("restoring the experiment in"):
            client = store.connect(self._tracking_uri)
            experiment = find_experiment(client, open_folder(self._run_url))
            if experiment and experiment.lifecycle_stage != "active":
                client.restore_experiment(experiment.experiment_id)

    def follow(self, *, ends: bool) -> None:
        """Publish a run that trains on this machine, and record the machine's load until the training ``ends``."""
        if ends:
            self._system_metrics.record_for(None)
        try:
            self.publish(wait=ends)
        finally:  # the monitor gives up at a store's first failure, so it is started anew after one
            self._system_metrics.record_for(self._session.running_id if self._session and not ends else None)

    def remove(self, copies: Iterable[RunFolder] = ()) -> str | None:
        """Delete the MLflow run and its attempts as the UI does, so that they can be restored, and return its id.

        Nothing is deleted, and None is returned, if a copy of the folder shares that MLflow run: one of ``copies``, or
        the folder that was last published to it.
        """
        with self._explained("removing the run from"):
            client, run = store.connect(self._tracking_uri), open_folder(self._run_url)
            experiment = find_experiment(client, run)
            if experiment is None or experiment.lifecycle_stage != "active":
                return None
            branch = matching.find(client, experiment.experiment_id, run)[1]
            parent = branch.get(matching.PARENT)
            others = list(copies)
            if parent and (shown := parent.tags.get("expmgr.path", run.path)) != run.path:
                with suppress(ExpmgrError, OSError):
                    others.append(open_folder(shown))
            for other in others:
                if parent and matching.find(client, experiment.experiment_id, other)[1].get(matching.PARENT) == parent:
                    return None
            relatives = Relatives(client, experiment.experiment_id, run).all
            for _, each in sorted(branch.items(), reverse=True):
                client.delete_run(each.id)
            tell(client, relatives)
            return parent.id if parent else None

    # Losing a race with another publisher is an error that the next try does not meet.
    @retry(
        stop=stop_after_attempt(4) | stop_after_delay(15),
        wait=wait_random(0.05, 0.2),
        retry=retry_if_not_exception_type((ExpmgrError, KeyboardInterrupt)),
        reraise=True,
    )
    def _publish(self) -> str:
        session, self._session = self._session, None
        if session is None:
            run, client = open_folder(self._run_url), store.connect(self._tracking_uri)
            place = mask_uri(store.from_anywhere(self._tracking_uri))
            session = Session(client, run, thorough=self._thorough, destination=place)
        run_id = session.publish()
        self._session = session
        return run_id

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        scrub = Secrets.find({"uri": self._tracking_uri}, []).scrub
        try:
            yield
        except UploadError as error:
            problem = scrub(f"{error} ({limits.fit_value(scrub(_root_cause(error)), _LONGEST_PROBLEM)})")
            raise (ExpmgrError if is_declined(error) else PassingError)(problem) from None
        except ExpmgrError:
            raise
        except Exception as error:  # each kind of store has errors of its own
            problem = scrub(f"{doing} {self.destination} failed ({_root_cause(error)})")
            problem = limits.fit_value(problem, len(self.destination) + _LONGEST_PROBLEM)
            if http_status(error) == HTTPStatus.UNAUTHORIZED:
                problem += ". Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
            raise (ExpmgrError if is_declined(error) else PassingError)(problem) from None


def _root_cause(error: BaseException) -> str:
    """Return the innermost error's message, as MLflow wraps "Connection refused" in four layers.

    It stops at a KeyError, which says less than its wrapper.
    """
    while isinstance(inner := error.__cause__ or error.__context__, Exception) and not isinstance(inner, KeyError):
        error = inner
    return str(error).strip().partition("\n")[0] or type(error).__name__
