"""Putting an attempt's end on record, and asking the scheduler for the next one. Only rank 0 does this."""

import logging

from expmgr.config.schema import Settings
from expmgr.errors import ExpmgrError
from expmgr.lifecycle import restart_policy
from expmgr.platforms.base import Platform
from expmgr.platforms.notices import Notice
from expmgr.runs import history
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.folder import open_folder

log = logging.getLogger(__name__)


def finished(attempt: ActiveAttempt, label: str) -> None:
    attempt.end("finished")
    log.info("Run %s has finished at step %s.", label, attempt.journal.step)
    attempt.close()


def failed(attempt: ActiveAttempt, error: BaseException, settings: Settings) -> None:
    message = str(error) if isinstance(error, ExpmgrError) else f"{type(error).__name__}: {error}"
    # An error in a hook after the final checkpoint does not undo the training.
    outcome = "finished" if attempt.trained_to_the_end else "failed"
    attempt.end(outcome, message)
    _restart_context(attempt, outcome, settings)
    attempt.close()


def noticed(attempt: ActiveAttempt | None, notice: Notice, platform: Platform, settings: Settings) -> str:
    """Returns the outcome. ``attempt`` is None where the notice came before the run was claimed."""
    outcome = outcome_of(notice, platform)
    if attempt:
        attempt.note_notice(notice.source, notice.received)
        attempt.end(outcome)
    saved = f"step {attempt.kept[-1].step} is saved" if attempt and attempt.kept else "nothing new to save"
    follows = "Launch the same command to go on."
    if not settings.checkpoint.enabled:
        saved, follows = "checkpoint.enabled is false", "The same command starts from the beginning."
    if requeue(attempt, outcome, platform, settings):
        follows = "The job is requeued."
    log.info("%s (%s): %s. %s", outcome.capitalize(), notice.source, saved, follows)
    if attempt:
        attempt.close()
    return outcome


def outcome_of(notice: Notice, platform: Platform) -> str:
    return "interrupted" if notice.deliberate or platform.was_cancelled(notice) else "preempted"


def requeue(attempt: ActiveAttempt | None, outcome: str, platform: Platform, settings: Settings) -> bool:
    """Have the job run again if the restart policy allows it, and tell whether it will."""
    if outcome == "interrupted" or not restart_policy.should_requeue(_restart_context(attempt, outcome, settings)):
        return False
    try:
        return platform.requeue()
    except ExpmgrError as error:
        (attempt.warn if attempt else log.warning)(str(error))
        return False


def _restart_context(attempt: ActiveAttempt | None, outcome: str, settings: Settings) -> restart_policy.RestartContext:
    """Warns of a run that is stuck."""
    streak = _fruitless_streak(attempt) if attempt and settings.checkpoint.enabled else 0
    context = restart_policy.RestartContext(
        outcome, settings.preemption.requeue is not False, settings.checkpoint.enabled, streak
    )
    if attempt and restart_policy.is_stuck(context):
        attempt.warn(
            f"{streak} attempts in a row began training and made no progress, so this one is not requeued. "
            "`expmgr show` tells how each ended."
        )
    return context


def _fruitless_streak(attempt: ActiveAttempt) -> int:
    try:
        return 0 if attempt.has_committed else history.fruitless_streak(open_folder(attempt.storage.url).attempts)
    except (OSError, ExpmgrError):  # the storage may be what has failed
        return 0
