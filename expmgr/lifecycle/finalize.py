"""Records how an attempt has ended, and asks the scheduler for the next one. Only rank 0 does this."""

import logging
import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple, Self

from expmgr.config.schema import Settings
from expmgr.errors import ExpmgrError
from expmgr.platforms.base import Platform
from expmgr.platforms.notices import Notice
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.folder import RunFolder, find_folder
from expmgr.runs.format.refusals import Refusal, record_refusal
from expmgr.runs.history import history
from expmgr.runs.identity.spec import RunSpec

log = logging.getLogger(__name__)

# Returned in place of `preempted` once so many attempts have made no progress that no other should follow.
STUCK = "stuck"
_MOST_FRUITLESS_ATTEMPTS = 3


class Fault(NamedTuple):
    """Holds a failed attempt's error, without the details that vary when it recurs: ranks, addresses and amounts."""

    step: int | None
    error: str

    @classmethod
    def of(cls, step: int | None, message: str) -> Self:
        return cls(step, re.sub(r"^On rank \d+: |0x[0-9a-f]+|\d+\.\d+|\d{3,}", "", message))


def finished(attempt: ActiveAttempt, label: str) -> None:
    attempt.end("finished")
    log.info("Run %s has finished at step %s.", label, attempt.journal.step)
    attempt.close()


def pruned(attempt: ActiveAttempt, label: str, reports: dict[str, float]) -> None:
    attempt.journal.event("reported", values=reports)
    attempt.end("pruned")
    log.info("Run %s was pruned at step %s.", label, attempt.journal.step)
    attempt.close()


def failed(attempt: ActiveAttempt, message: str, platform: Platform, settings: Settings, *, restartable: bool) -> bool:
    """Record a failure, and tell whether the same command is to be launched again."""
    # An error in a hook after the final checkpoint does not undo the training.
    outcome = "finished" if attempt.trained_to_the_end else "failed"
    attempt.end(outcome, message)
    restarts = False
    if outcome == "failed" and restartable and settings.preemption.max_restarts:
        restarts = _restart(attempt, platform, settings)
    else:
        _warn_if_stuck(attempt, settings)
    attempt.close()
    return restarts


def refused(attempt: ActiveAttempt, message: str, platform: Platform, settings: Settings) -> bool:
    """Record a failed check of the resume, and tell whether the same command is to be launched again.

    That is so under ``resume.on_mismatch=new``. This process has loaded the old run, and the next starts a new one.
    """
    attempt.journal.event("refused")
    attempt.end("failed", message)
    if starts_anew := settings.resume.on_mismatch == "new":
        follows = "The job is requeued to" if requeue("preempted", platform, settings) else "Launch it again to"
        log.warning("%s\n%s start a new run beside this one.", message.partition("\n")[0], follows)
    attempt.close()
    return starts_anew


def refused_unclaimed(spec: RunSpec, message: str) -> bool:
    """Record the refusal of a launch that has not claimed the run, and tell whether it should update MLflow.

    It need not if the run is training, since that attempt's publisher does so. This raises nothing, since the refusal
    is the error that the user must see.
    """
    with suppress(OSError, ExpmgrError):  # it may be a colleague's run
        if run := find_folder(spec.storage):
            number, is_running = run.attempts[-1].number if run.attempts else 0, run.state == "running"
            refusal = Refusal(time.time(), socket.gethostname(), spec.secrets.scrub(message), number, is_running)
            record_refusal(spec.storage, refusal)
            return spec.settings.mlflow.enabled and not is_running
    return False


def refuse_forced_restart(run: RunFolder, platform: Platform, settings: Settings) -> None:
    """Refuse a restart that the restart policy forbids. torchrun restarts its workers whatever their exit status."""
    faults, most = _faults(run.attempts), settings.preemption.max_restarts
    if platform.torchrun and platform.torchrun.restarts and most and faults and (why := why_no_restart(faults, most)):
        raise ExpmgrError(f"{why} Launch the command again to try once more. The error was: {run.attempts[-1].error}")


def noticed(attempt: ActiveAttempt | None, notice: Notice, platform: Platform, settings: Settings) -> str:
    """Record that a notice has ended the attempt, and requeue the job if it was preempted.

    Return the outcome, or ``STUCK`` if too many attempts in a row have kept no progress. ``attempt`` is None if the run
    was not claimed yet.
    """
    outcome = outcome_of(notice, platform)
    if attempt:
        attempt.note_notice(notice.source, notice.received)
        attempt.end(outcome)
    saved = f"step {attempt.kept[-1].step} is saved" if attempt and attempt.kept else "nothing new to save"
    follows = "Launch the same command to go on."
    if not settings.checkpoint.enabled:
        saved, follows = "checkpoint.enabled is false", "The same command starts from the beginning."
    if is_stuck := bool(attempt and outcome == "preempted" and _warn_if_stuck(attempt, settings)):
        follows = "It exits with 1, so that nothing launches it again."
    elif requeue(outcome, platform, settings, attempt):
        follows = "The job is requeued."
    log.info("%s (%s): %s. %s", outcome.capitalize(), notice.source, saved, follows)
    if attempt:
        attempt.close()
    return STUCK if is_stuck else outcome


def noticed_late(notice: Notice, platform: Platform, settings: Settings) -> str:
    """Handle a notice that came once the run had finished. The next launch runs the rest of the script."""
    outcome = outcome_of(notice, platform)
    follows = "The job is requeued." if requeue(outcome, platform, settings) else "Launch it again for the rest."
    log.info("%s (%s) as the run finished, so the script ends here. %s", outcome.capitalize(), notice.source, follows)
    return outcome


def outcome_of(notice: Notice, platform: Platform) -> str:
    return "interrupted" if notice.deliberate or platform.was_cancelled(notice) else "preempted"


def requeue(outcome: str, platform: Platform, settings: Settings, attempt: ActiveAttempt | None = None) -> bool:
    """Ask the scheduler to requeue a preempted job, and tell whether it will run again.

    With checkpoints disabled it is not requeued, since it would start over for ever.
    """
    return outcome == "preempted" and settings.checkpoint.enabled and _ask_for_requeue(attempt, platform, settings)


def why_no_restart(faults: Sequence[Fault], max_restarts: int) -> str | None:
    """Return why the last of these failures in a row is not tried again, or None if it is."""
    if faults[-1] in faults[:-1]:
        return "The same error has come at the same step twice, so it is taken for a bug, and not tried again."
    if len(faults) > max_restarts:
        return f"{len(faults)} attempts in a row have failed, and preemption.max_restarts allows no more."
    return None


def _restart(attempt: ActiveAttempt, platform: Platform, settings: Settings) -> bool:
    faults, most = _faults(_recorded_attempts(attempt)), settings.preemption.max_restarts
    if not faults:  # without a count there might be no end to it
        log.warning("This attempt is not tried again, since its failure is not on record.")
        return False
    if why := why_no_restart(faults, most):
        attempt.warn(why)
        return False
    follows = "Launch the same command to go on."
    if platform.torchrun and platform.torchrun.will_restart:
        follows = "torchrun starts it again."
    elif _ask_for_requeue(attempt, platform, settings):
        follows = "The job is requeued."
    log.info("The attempt failed, and exits with status 75 to ask for restart %d of %d. %s", len(faults), most, follows)
    return True


def _faults(attempts: Sequence[history.Attempt]) -> list[Fault]:
    """List the errors of the latest attempts in a row that have failed, oldest first."""
    row = takewhile(lambda attempt: attempt.outcome == "failed", reversed(attempts))
    return [Fault.of(attempt.last_step, attempt.error or "") for attempt in row][::-1]


def _ask_for_requeue(attempt: ActiveAttempt | None, platform: Platform, settings: Settings) -> bool:
    try:
        return settings.preemption.requeue is not False and platform.requeue()
    except ExpmgrError as error:
        (attempt.warn if attempt else log.warning)(str(error))
        return False


def _warn_if_stuck(attempt: ActiveAttempt, settings: Settings) -> bool:
    """Warn if too many attempts in a row have kept no progress, and tell whether that is so."""
    if attempt.has_committed or not settings.checkpoint.enabled:
        return False
    if (streak := history.fruitless_streak(_recorded_attempts(attempt))) >= _MOST_FRUITLESS_ATTEMPTS:
        attempt.warn(
            f"{streak} attempts in a row began training and made no progress, so this one is not requeued. "
            "`expmgr show` tells how each ended."
        )
    return streak >= _MOST_FRUITLESS_ATTEMPTS


def _recorded_attempts(attempt: ActiveAttempt) -> list[history.Attempt]:
    """Read the run's attempts through this attempt's own storage, which knows when the grace period ends."""
    with suppress(OSError, ExpmgrError):  # the storage may be what has failed
        if run := find_folder(attempt.storage):
            return run.attempts
    return []
