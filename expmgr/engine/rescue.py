"""Ends an attempt whose training has raised or is stuck: it saves the last boundary if it can, and records why."""

import logging
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from expmgr.engine.checkpointer import Checkpointer
from expmgr.errors import ConfigError, Diverged, ExpmgrError, MismatchError, TakenOverError
from expmgr.lifecycle import trials
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.scope import AttemptScope
from expmgr.runs.format.records import OWNER_FILE, attempt_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    """Says why one rank cannot go on."""

    message: str
    rank: int | None = None  # None where no rank has raised
    step: int | None = None
    restartable: bool = True
    is_crash: bool = True  # and not a refusal by expmgr, or an exit by the script
    is_mismatch: bool = False
    reports: dict[str, float] | None = None  # of a trial that Optuna has pruned
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: BaseException, rank: int, step: int | None) -> Self:
        """Describe an exception. ``step`` is None before training has begun."""
        if trials.is_pruning(error):
            return cls("The trial was pruned.", rank, step, restartable=False, is_crash=False, reports=trials.reports())
        if not isinstance(error, ExpmgrError):
            is_crash = isinstance(error, Exception)
            return cls(f"{type(error).__name__}: {error}", rank, step, is_crash, is_crash)
        may_pass = step is not None and not isinstance(error, ConfigError | Diverged | MismatchError | TakenOverError)
        return cls(str(error), rank, step, may_pass, is_crash=False, is_mismatch=isinstance(error, MismatchError))


def describe(scope: AttemptScope, error: BaseException) -> str:
    """Format the error with its traceback, with secrets masked."""
    return scope.spec.secrets.scrub("".join(traceback.format_exception(error)))


def keep_traceback(scope: AttemptScope, rank: int, error: BaseException) -> None:
    """Write this rank's traceback to the attempt's folder. Each rank does so itself, since others may be dead."""
    if scope.number and not (isinstance(error, ExpmgrError) or trials.is_pruning(error)):
        text, folder = describe(scope, error), attempt_folder(scope.number)
        with suppress(OSError):  # the storage may be what has failed
            if scope.spec.storage.exists(f"{folder}/{OWNER_FILE}"):  # a deleted run is not brought back
                scope.spec.storage.write(f"{folder}/errors/rank-{rank}.txt", text.encode(errors="replace"))


def rescue(
    scope: AttemptScope,
    group: Group,
    checkpointer: Checkpointer | None,
    *,
    own: Failure | None,
    cause: Failure | None = None,
    apart: str | None = None,
) -> None:
    """Record the ranks' errors, save the last boundary if possible, and record the attempt's outcome.

    This is a collective, made while no rank trains. ``own`` is this rank's error, and ``cause`` one that explains
    it. With neither on any rank, training was stuck after a notice. ``apart`` tells why the other ranks take no part.
    """
    errors = sorted(filter(None, group.all_gather(own)), key=lambda error: error.time)
    if scope.is_saved:  # only the proof is lost
        return scope.finalize_notice(group)
    if errors and not cause and (reports := errors[0].reports) is not None:
        if checkpointer and scope.training:
            checkpointer.save_last_boundary(group, "pruning", apart)
        return scope.finalize_pruned(reports, group)
    for error in errors:
        if error.is_crash and error.rank is not None:
            scope.record_error(error.rank, error.step, error.message)
    first = cause or next(iter(errors), None)
    if first:
        where = f"On rank {first.rank}: " if group.size > 1 and first.is_crash and first.rank is not None else ""
        if first.is_crash and (own is None or cause) and (scope.is_leader or apart):
            log.error("%s%s", where, first.message)
    elif apart:
        log.warning("Rank %d leaves, since %s.", scope.rank, apart)
    elif scope.is_leader:
        log.warning("The grace period is running out during a step or a validation, so the attempt stops now.")
    if checkpointer and scope.training and all(error.is_crash for error in errors):
        checkpointer.save_last_boundary(group, "crash" if first else "notice", apart)
    if first:
        message = where + first.message
        return scope.finalize_failure(message, restartable=first.restartable, refused=first.is_mismatch, group=group)
    return scope.finalize_notice(group)
