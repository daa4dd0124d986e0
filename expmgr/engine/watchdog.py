"""Runs a thread that notices a stall, an unheeded notice or a lost rank, and then ends the attempt."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import NoReturn, Protocol, TypeVar

from expmgr.distributed.hosts import Connections
from expmgr.engine.activity import Activity, Phase
from expmgr.engine.health import Health, HealthCheck, Trouble
from expmgr.engine.rescue import Failure, describe, keep_traceback, rescue
from expmgr.errors import EXIT_FAILED, Diverged, ExpmgrError
from expmgr.lifecycle.agreement import agree_on_notice
from expmgr.lifecycle.experiment import Experiment
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.scope import AttemptScope, attempt_scope
from expmgr.lifecycle.trials import is_pruning
from expmgr.platforms.notices import Notice

T = TypeVar("T")

_TICK_SECONDS = 0.25
_SETTLE_SECONDS = 3.0  # after one rank has failed, for the others to raise too or come to rest
_SILENT_SECONDS = 15.0  # after which another rank's watchdog is no longer waited for
_LOST_SECONDS = 35.0  # without a word from a host's kernel. TCP tries again within this after a cut of up to 25 s
_CAPTURE_SECONDS, _WRITE_SECONDS, _RECORD_SECONDS = 60.0, 1800.0, 40.0


class Launcher(Protocol):
    """Lets the watchdog supervise the other ranks' processes, where the front end has started them itself."""

    def lost_rank(self) -> str | None:
        """Describe in a sentence the process that has died, or return None if none has."""

    def dismiss(self, patience: float) -> None: ...

    def supervised(self) -> AbstractContextManager[None]:
        """Return a context manager that supervises the other ranks' processes until the outcome is recorded."""


class _ApartError(Exception):
    """The ranks can no longer act together. The message completes "Nothing is saved, because..."."""

    def __init__(self, why: str, cause: Failure | None) -> None:
        super().__init__(why)
        self.cause = cause


class Watchdog:
    """Runs a thread that ends the attempt if training stalls, ignores a notice, or loses a rank.

    Each rank has one, and they talk through a process group of their own, since any other may hang. Anything that might
    block, even logging a line, runs in another thread under a time limit.
    """

    def __init__(self, scope: AttemptScope, launcher: Launcher | None) -> None:
        self.scope, self.activity, self._launcher = scope, Activity(), launcher
        self.check = HealthCheck(self.activity, scope.monitor, scope.spec.settings.preemption.stall_seconds)
        self.group, self.connections = Group(), Connections()  # until the ranks have met
        self.parted_in_order = self.rescued_together = False
        self._raised = self._closing = self._told_notice = self._shared_notice = False
        self._failure: Failure | None = None
        self._failure_seen = math.inf
        self._told_stall = self._told_stall_alone = False
        self._wake, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="expmgr-watchdog", daemon=True)
        self._thread.start()

    def conclude(self, error: BaseException) -> None:
        """Record that the attempt has ended with this exception. The training thread calls it as soon as it can."""
        with self._lock:
            if self._raised:
                return
            self._raised = True
        self.activity.beat(Phase.OVER)
        if self.scope.ends_on_notice(error):
            self.scope.finalize_notice()
            return
        keep_traceback(self.scope, self.group.rank, error)
        failure = Failure.of(error, self.group.rank, self._step)
        if self.group.size == 1:
            rescue(self.scope, self.group, self.check.checkpointer, own=failure)
        else:
            self._failure = failure
            self._wake.set()
            self._thread.join()
            self.parted_in_order |= self.rescued_together and (isinstance(error, Diverged) or is_pruning(error))
        # Python shows nothing of a SystemExit.
        if self.scope.leaving and not (isinstance(error, ExpmgrError) or is_pruning(error)):
            print(describe(self.scope, error), end="", file=sys.stderr)

    def close(self) -> None:
        """Stop watching. This returns once all ranks have called it, or one has failed."""
        self.activity.beat(Phase.OVER)
        with self._lock:
            self._closing = True
        self._wake.set()
        self._thread.join()

    @property
    def _runs(self) -> bool:
        return not (self._raised or self._closing)

    @property
    def _step(self) -> int | None:
        checkpointer = self.check.checkpointer
        return checkpointer.state.training.step if checkpointer and self.scope.training else None

    def _run(self) -> None:
        try:
            self._watch()
        except _ApartError as apart:
            self._end(Group(), apart.cause, str(apart))

    def _watch(self) -> None:
        while True:
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
            group, health = self.group, self._examine()
            if group.size > 1:
                health = Health(*self._together(partial(group.all_reduce_max, health)))
            elif self._runs and self._launcher and self._launcher.lost_rank():
                self._outlive_a_rank()
            if health.failed:
                self._failure_seen = min(self._failure_seen, time.monotonic())
            if health.noticed and not self._shared_notice and group.size > 1:
                self._shared_notice = True
                self._together(partial(agree_on_notice, group, self.scope.monitor))
            if self._told_stall == bool(health.moves):
                self._told_stall = not health.moves
                self._tell_stall(
                    self._together(partial(group.gather, self.activity.stack())) if self._told_stall else None
                )
            if health.trouble:
                return self._end(group, self._cause(health.trouble))
            if not health.stays:
                self.parted_in_order = True
                return None

    def _examine(self) -> Health:
        health = self.check.examine()
        if health.noticed and self._runs and not self._told_notice:
            self._told_notice = True
            wait([_in_thread(self.scope.record_notice)], _TICK_SECONDS)
        may_fail_too = self._runs and time.monotonic() - self._failure_seen < _SETTLE_SECONDS
        return health._replace(stays=not self._closing, failed=self._failure is not None, may_fail_too=may_fail_too)

    def _together(self, collective: Callable[[], T]) -> T:
        """Run a collective in a thread and return its result, or raise ``_ApartError``.

        A frozen rank keeps its connections open, so this rank goes on checking its own health while it waits.
        """
        result, began = _in_thread(collective), time.monotonic()
        while not wait([result], _TICK_SECONDS).done:
            health, is_silent = self._examine(), time.monotonic() - began > _SILENT_SECONDS
            if is_silent and (address := self.connections.silent_for(_LOST_SECONDS)):
                self._leave_without(address)
            if is_silent and not (health.moves or self._told_stall_alone):
                self._told_stall_alone = True
                self._tell_stall([self.activity.stack()])
            if (health.must_leave and not health.busy) or (is_silent and (health.failed or not health.in_time)):
                trouble = Trouble.LATE if health.must_leave else Trouble.FAILURE if health.failed else Trouble.STALL
                raise _ApartError("the other ranks do not all answer", self._cause(trouble))
        if result.exception():  # a closed connection
            self._outlive_a_rank()
        if self._told_stall_alone:
            self._told_stall_alone = False
            self._tell_stall(None)
        return result.result()

    def _leave_without(self, address: str) -> NoReturn:
        """Treat a vanished host as a preemption, so that the job is restarted whatever ``max_restarts`` is."""
        self.scope.monitor.inbox.post(Notice(f"lost host {address}"))
        self._failure = None  # any error of this rank's has the same cause
        raise _ApartError(f"the host {address} has not answered for {_LOST_SECONDS:g} s", None)

    def _outlive_a_rank(self) -> NoReturn:
        """Give up on the other ranks once one has died, since NCCL would wait for half an hour.

        It first waits briefly, because under gloo the training thread raises by itself.
        """
        deadline = time.monotonic() + _SETTLE_SECONDS
        while not (self._failure or self._closing) and time.monotonic() < deadline:
            time.sleep(0.05)
        if address := self.connections.silent_for(_LOST_SECONDS - 2 * _SETTLE_SECONDS):  # another rank was first
            self._leave_without(address)
        which = self._launcher and self._launcher.lost_rank()
        raise _ApartError("a rank has died", Failure(f"Another rank has died. {which or ''}".strip()))

    def _cause(self, trouble: Trouble) -> Failure | None:
        limit = self.scope.spec.settings.preemption.stall_seconds
        message = f"Stalled: training has made no progress within preemption.stall_seconds, which is {limit or 0:g}."
        return Failure(message) if trouble is Trouble.STALL else None

    def _tell_stall(self, stacks: list[str] | None) -> None:
        """Record a stall with the ranks' ``stacks``, in rank order. None records that the stall is over."""
        wait([_in_thread(partial(self.scope.record_stall, self._step, self.check.idle_seconds, stacks))], 1.0)

    def _end(self, group: Group, cause: Failure | None, apart: str | None = None) -> None:
        """Run ``rescue`` under a time limit. If the training thread is stuck, halt it first and exit afterwards."""
        with self._lock:
            if halted := self._runs:
                self.activity.halt()
        ending = partial(rescue, self.scope, own=self._failure, cause=cause)
        done, began = _in_thread(partial(ending, group, self.check.checkpointer, apart=apart)), time.monotonic()
        while not wait([done], _TICK_SECONDS).done:
            if time.monotonic() - began > (
                _WRITE_SECONDS if self.activity.phase is Phase.WRITING else _CAPTURE_SECONDS
            ):
                break
        if not done.done() or done.exception():
            why = f"of {done.exception()!r}" if done.done() else "the save is stuck too"
            wait([_in_thread(partial(ending, Group(), self.check.checkpointer, apart=why))], _RECORD_SECONDS)
        else:
            self.rescued_together = group.size > 1
        if halted:
            self._exit()

    def _exit(self) -> NoReturn:
        try:
            if self._launcher:
                self._launcher.dismiss(5)
            wait([_in_thread(sys.stdout.flush), _in_thread(sys.stderr.flush)], 1.0)
        finally:
            os._exit(int(self.scope.leaving.code or 0) if self.scope.leaving else EXIT_FAILED)


@contextmanager
def watched_attempt(
    experiment: Experiment, *, world_size: int, local_rank: int, launcher: Launcher | None = None
) -> Iterator[Watchdog]:
    """Open an ``attempt_scope`` with a watchdog, for a block that may hang or fail on one rank alone."""
    with attempt_scope(experiment, world_size=world_size, local_rank=local_rank) as scope:
        watchdog = scope.hold(closing(Watchdog(scope, launcher)))
        try:
            yield watchdog
        except BaseException as error:
            watchdog.conclude(error)
            raise
        watchdog.activity.beat(Phase.OVER)


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """Run ``work`` in a daemon thread. The interpreter would wait for an executor's threads as it exits."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="expmgr-watchdog-task", daemon=True).start()
    return result
