"""How an attempt is put on record once its fit is over, and in which order everything is let go."""

import atexit
import gc
import logging
from dataclasses import dataclass

from expmgr.errors import ExpmgrError, Interrupted, Preempted
from expmgr.platforms import ending
from expmgr.platforms.base import Platform
from expmgr.platforms.notices import Inbox
from expmgr.runs import history
from expmgr.runs.opening import Opening
from expmgr.runs.run import open_run
from expmgr.runs.spec import RunSpec
from expmgr.tracking.publisher import Publisher
from expmgr.training import children
from expmgr.training.session import Session

log = logging.getLogger(__name__)

_MOST_FRUITLESS_ATTEMPTS = 3
_MLFLOW_SECONDS_IN_A_HURRY, _MLFLOW_SECONDS = 5.0, 30.0


@dataclass(frozen=True)
class Settlement:
    """Only rank 0 has an attempt, and only once it has claimed the run."""

    spec: RunSpec
    platform: Platform
    inbox: Inbox
    opening: Opening
    session: Session
    publisher: Publisher

    def finished(self) -> None:
        if attempt := self.opening.attempt:
            attempt.end("finished")
            log.info("Run %s has finished at step %s.", self.spec.label, attempt.journal.step)
            attempt.close()
        self.session.ranks.share(None)  # no rank goes on to ask about this run before it is on record as finished
        self.session.part(failed=False)
        self.publisher.close(lambda: _MLFLOW_SECONDS_IN_A_HURRY if self.inbox.notice else _MLFLOW_SECONDS)

    def noticed(self) -> SystemExit:
        """The exception to leave with."""
        # A launcher may kill every rank when the first one leaves, so none does before rank 0 is done.
        outcome = self.session.ranks.share(self._record_notice() if self.session.ranks.is_leader else "")
        self.session.part(failed=False)
        self.spec.storage.give_up_at(None)
        children.dismiss(patience=30)
        # The interpreter's last collections walk all that torch has imported, which takes over a second of the grace.
        atexit.register(gc.freeze)
        leave = Preempted if outcome == "preempted" else Interrupted
        return leave(0) if children.is_child() else leave()  # the launch's status is rank 0's

    def failed(self, error: BaseException) -> None:
        if attempt := self.opening.attempt:
            message = str(error) if isinstance(error, ExpmgrError) else f"{type(error).__name__}: {error}"
            # An error in a hook after the final checkpoint does not undo the training.
            attempt.end("finished" if self.session.finished else "failed", message)
            self._makes_progress()
            attempt.close()
        self.session.part(failed=True)
        self.publisher.close(_MLFLOW_SECONDS_IN_A_HURRY)
        self.spec.storage.give_up_at(None)
        children.dismiss(patience=5)

    def _record_notice(self) -> str:
        attempt, notice, settings = self.opening.attempt, self.inbox.notice, self.spec.settings
        assert notice
        outcome = ending.outcome_of(notice, self.platform)
        if attempt:
            attempt.note_notice(notice.source, notice.received)
            attempt.end(outcome)
        saved = f"step {attempt.kept[-1].step} is saved" if attempt and attempt.kept else "nothing new to save"
        follows = "Launch the same command to go on."
        if not settings.checkpoint.enabled:
            saved, follows = "checkpoint.enabled is false", "The same command starts from the beginning."
        warn = attempt.warn if attempt else log.warning
        if outcome == "preempted" and self._makes_progress() and ending.requeue(self.platform, settings, warn):
            follows = "The job is requeued."
        log.info("%s (%s): %s. %s", outcome.capitalize(), notice.source, saved, follows)
        if attempt:
            attempt.close()
        self.publisher.close(_MLFLOW_SECONDS_IN_A_HURRY)
        return outcome

    def _makes_progress(self) -> bool:
        """False, with a warning, once several attempts in a row have trained and kept nothing."""
        attempt = self.opening.attempt
        if attempt is None or attempt.has_committed or not self.spec.settings.checkpoint.enabled:
            return True
        try:
            streak = history.fruitless_streak(open_run(self.spec.storage.url).attempts)
        except (OSError, ExpmgrError):  # the storage may be what has failed
            return True
        if streak >= _MOST_FRUITLESS_ATTEMPTS:
            attempt.warn(
                f"{streak} attempts in a row began training and made no progress, so this one is not requeued. "
                "`expmgr show` tells how each ended."
            )
        return streak < _MOST_FRUITLESS_ATTEMPTS
