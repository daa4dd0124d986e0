"""Spans one attempt, from the first signal that it handles to its recorded outcome."""

import atexit
import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

from expmgr.config import hydra_job
from expmgr.console import outliving_output
from expmgr.errors import EXIT_FAILED, Interrupted, MismatchError, Preempted, explained_io_errors
from expmgr.lifecycle import finalize, pinning
from expmgr.lifecycle.acquire import StartPlan, acquire
from expmgr.lifecycle.agreement import agree_on_notice, agree_on_plan, check_shared_root
from expmgr.lifecycle.drill_orders import END_NOTICE
from expmgr.lifecycle.experiment import Experiment
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.outputs import Outputs
from expmgr.platforms.monitor import PreemptionMonitor, remember_peers
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.format.records import Owner
from expmgr.runs.identity import provenance
from expmgr.runs.identity.code import code_digests
from expmgr.tracking.publisher import WAIT_SECONDS, Publisher, Until

log = logging.getLogger(__name__)
T = TypeVar("T")

_MLFLOW_SECONDS_IN_A_HURRY = 5.0


class AttemptScope:
    """Spans an attempt. It opens before the ranks have met, since a notice during set-up must be handled too.

    Only rank 0 ever has an ``attempt``, and only once ``acquire`` has claimed the run.
    """

    def __init__(
        self, experiment: Experiment, monitor: PreemptionMonitor, held: ExitStack, *, alone: bool, local_rank: int
    ) -> None:
        self.spec, self.drill, self.monitor = experiment.spec, experiment.drill, monitor
        self.attempt: ActiveAttempt | None = None
        self.number: int | None = None  # the attempt's, on every rank
        self.started_by_a_rank = False
        self.ended = False  # the outcome is on record
        self.leaving: SystemExit | None = None  # what to raise then, where it is not the error itself
        self._alone, self._local_rank, self._recorded = alone, local_rank, False
        self.is_saved = False  # on a notice, so that nothing which follows is a failure
        self.training = False  # from then on there is work to lose
        self.experiment, self._held, self._group = experiment, held, Group()
        self._copies = held.enter_context(ExitStack())
        self.outputs = Outputs(self.spec.storage, self.spec.settings.mlflow)
        held.callback(setattr, self.outputs, "attempt", None)
        self._publisher = Publisher(self.spec.storage.url, self.spec.settings.mlflow.tracking_uri)

    @property
    def is_leader(self) -> bool:
        return self._group.is_leader

    @property
    def rank(self) -> int:
        return self._group.rank

    def hold(self, context: AbstractContextManager[T]) -> T:
        """Enter a context that must stay open until the outcome is on record."""
        return self._held.enter_context(context)

    def meet(self, group: Group) -> None:
        self._group = group
        pinning.check_ranks(group)
        if group.size > 1 and self.spec.settings.checkpoint.enabled:
            check_shared_root(self.spec, group)

    def describe_owner(self, parts: Iterable[object], hardware: str, processor: str) -> Owner:
        """Describe this launch. ``parts`` are the objects whose source files the result depends on."""
        experiment = self.experiment
        return provenance.describe_launch(
            self.spec,
            started=experiment.started,
            code=code_digests(parts),
            sweep=experiment.sweep,
            swept=hydra_job.swept_values(self.spec.secrets),
            platform=experiment.platform.name,
            job_id=experiment.platform.job_id,
            world_size=self._group.size,
            hardware=hardware,
            processor=processor,
        )

    def move_to(self, run_id: str) -> None:
        """Make this an attempt of another run of the same name. Nothing may have been claimed yet."""
        self.spec = self.experiment.spec = replace(self.spec, id=run_id)
        self._held.callback(self.spec.storage.give_up_at, None)
        self.outputs.move_to(self.spec.storage)
        self._publisher = Publisher(self.spec.storage.url, self.spec.settings.mlflow.tracking_uri)
        self.experiment.check_launch(self._group.size)

    def acquire(self, owner: Callable[[], Owner]) -> StartPlan:
        """Claim the run, and return the plan. All ranks call this together."""
        platform, group, seen = self.experiment.platform, self._group, self.experiment.take_last_seen()

        def decide() -> StartPlan:
            self.experiment.pinning.check_run(self.spec)
            self.monitor.warn_of_launcher()
            self.monitor.learn_deadline()
            with explained_io_errors(self.spec.storage.url):
                return acquire(self.spec, seen, owner(), platform, self.monitor, self._claimed, self._copies, group)

        plan = agree_on_plan(self.spec, group, self.monitor, decide, self._copies)
        self.number = self.outputs.attempt = plan.attempt
        writes = self._local_rank == 0 and not self.drill  # whose run must not take the place of the job's own
        self.experiment.pinning.keep(self.spec, plan, self.experiment.seed, writes=writes)
        return plan

    def training_begins(self) -> None:
        """Note that training begins. The state's local copy is deleted, and a notice must now wait for a boundary."""
        self.training = True
        self.monitor.stop_reacting()
        self._copies.close()

    def record_notice(self) -> None:
        """Record a notice as it arrives, which may be long before training can act on it."""
        notice = self.monitor.inbox.notice
        assert notice
        self.spec.storage.give_up_at(self.monitor.kill_time(notice))
        if attempt := self._open_attempt:
            attempt.note_notice(notice.source, notice.received)
            left = "" if notice.deliberate else f", with {max(self.monitor.seconds_left(), 0):.0f} s left"
            log.info("Notice received (%s)%s.", notice.source, left)

    def record_stall(self, step: int | None, seconds: float, stacks: list[str] | None) -> None:
        """Record a stall with the ranks' ``stacks``. Without them, record that the stall is over."""
        if (attempt := self._open_attempt) and stacks:
            attempt.journal.event("stalled", step=step, since=time.time() - seconds, seconds=seconds)
            places = _by_place(stacks)
            if len(stacks) < self._group.size:
                places += "\nThe other ranks do not all answer."
            log.warning("Training has made no progress for %.0f s, at step %s.\n%s", seconds, step, places)
            attempt.journal.sync()
        elif attempt:
            attempt.journal.event("progressing", step=step)

    def record_error(self, rank: int, step: int | None, message: str) -> None:
        if attempt := self._open_attempt:
            attempt.journal.event("error", rank=rank, step=step, message=self.spec.secrets.scrub(message))

    def ends_on_notice(self, error: BaseException) -> bool:
        if isinstance(error, KeyboardInterrupt):  # it gets this far only with preemption off
            self.monitor.inbox.post(Notice("Ctrl-C", deliberate=True))
            return True
        # Code whose set-up a notice has cut short may turn that into an error of its own.
        return isinstance(error, NoticeReceived) or bool(
            self.monitor.inbox.notice and self._alone and not self.training
        )

    def finalize(self) -> None:
        """Record that the run has finished. A notice that came too late to stop it still stops the script."""
        if attempt := self._take_attempt():
            finalize.finished(attempt, self.spec.label)
        self._publish_ending(has_finished=True, sweep_goes_on=not self.monitor.inbox.notice)
        self._end_or_leave(self._group)

    def _end_or_leave(self, group: Group) -> None:
        # This also keeps the ranks from asking about the run before its ending is on record.
        noticed = group.all_reduce_max([self.monitor.inbox.notice is not None])[0]
        self.ended = True
        if noticed and (notice := agree_on_notice(group, self.monitor)) and not self.monitor.passes_notices_on:
            outcome = (
                finalize.noticed_late(notice, self.experiment.platform, self.spec.settings) if self.is_leader else ""
            )
            self._leave(group.broadcast(outcome))

    def finalize_notice(self, group: Group | None = None) -> None:
        """Record that a notice has ended the attempt. ``group`` replaces the ranks' usual group if that is stuck."""
        notice = self.monitor.inbox.notice
        assert notice
        outcome = "interrupted" if notice.deliberate else "preempted"
        if self.is_leader and not self._recorded:
            outcome = finalize.noticed(self._take_attempt(), notice, self.experiment.platform, self.spec.settings)
            self._publish_ending()
        # A launcher may kill every rank when the first one leaves, so none does before rank 0 is done.
        self._leave((group or self._group).broadcast(outcome))

    def finalize_pruned(self, reports: dict[str, float], group: Group) -> None:
        """Record that Optuna has ended the trial. As after a finished run, a notice keeps the search from going on."""
        if attempt := self._take_attempt():
            finalize.pruned(attempt, self.spec.label, reports)
        self._publish_ending(sweep_goes_on=not self.monitor.inbox.notice)
        self._end_or_leave(group)

    def finalize_failure(self, message: str, *, restartable: bool, refused: bool, group: Group) -> None:
        notice, restarts = self.monitor.inbox.notice, False
        if refused and self.is_leader and not (self.attempt or self._recorded):
            self._record_unclaimed(message)
        if attempt := self._take_attempt():
            restartable &= not (notice and notice.deliberate)
            platform, settings = self.experiment.platform, self.spec.settings
            if refused:
                restarts = finalize.refused(attempt, message, platform, settings)
            else:
                restarts = finalize.failed(attempt, message, platform, settings, restartable=restartable)
        self.ended = True
        self._publish_ending(sweep_goes_on=self._alone and not (notice or restarts))
        if group.broadcast(restarts):
            self._leave("preempted")

    @property
    def _open_attempt(self) -> ActiveAttempt | None:
        return None if self._recorded else self.attempt

    def _take_attempt(self) -> ActiveAttempt | None:
        """Return the attempt only to the first caller, so that just one thread records an outcome."""
        attempt, self._recorded = self._open_attempt, True
        return attempt

    def _record_unclaimed(self, refusal: str) -> None:
        if finalize.refused_unclaimed(self.spec, refusal):
            self._publisher.start()

    def _publish_ending(self, *, has_finished: bool = False, sweep_goes_on: bool = False) -> None:
        """Have the outcome sent to MLflow, and wait for that no longer than necessary.

        The publisher goes on after this process, unless the platform ends it too. A script whose run has finished may
        use it in MLflow next. After a notice, most of the time until the kill is left for the exit.
        """
        began, until = time.monotonic(), Until.TRIED if has_finished else Until.TRIED_IF_STARTED
        if not self.experiment.platform.spares_orphans:
            until = Until.DELIVERED

        def limit() -> float:
            is_needed = until is Until.DELIVERED or (has_finished and not self.monitor.inbox.notice)
            until_the_kill = max(self.monitor.seconds_left() + time.monotonic() - began, 0.0)
            return min(WAIT_SECONDS if is_needed else _MLFLOW_SECONDS_IN_A_HURRY, until_the_kill / 3)

        (self._publisher.finish if sweep_goes_on else self._publisher.close)(limit, until)

    def _leave(self, outcome: str) -> None:
        notice = self.monitor.inbox.notice
        self.ended, self.leaving = True, Interrupted() if outcome == "interrupted" else Preempted()
        if outcome == finalize.STUCK:
            self.leaving.code = EXIT_FAILED
        if notice and notice.source == END_NOTICE:
            self.leaving = Interrupted(0)
        elif self.started_by_a_rank:  # the launch's status is the parent's, and its launcher would kill it for a 75
            self.leaving.code = 0
        # The interpreter's last collections walk all that torch has imported, which takes over a second of the grace.
        atexit.register(gc.freeze)

    def _claimed(self, attempt: ActiveAttempt) -> None:
        self.attempt, self.number = attempt, attempt.number
        if self.spec.settings.mlflow.enabled:
            self._publisher.start()


@contextmanager
def attempt_scope(experiment: Experiment, *, world_size: int, local_rank: int) -> Iterator[AttemptScope]:
    """Handle notices inside the block, and record the run as finished after it. The block records its own failures.

    After a notice, or a failure that is to be tried again, it raises Preempted or Interrupted.
    """
    monitor = PreemptionMonitor(experiment.spec.settings.preemption, experiment.platform, experiment.started)
    if not (alone := world_size == 1):
        remember_peers()
    with outliving_output(), monitor.watching(first_on_machine=local_rank == 0), ExitStack() as held:
        scope = AttemptScope(experiment, monitor, held, alone=alone, local_rank=local_rank)
        held.enter_context(scope.outputs.catching_mlflow_calls())
        held.callback(scope.spec.storage.give_up_at, None)
        try:
            # While nothing could be lost a lone process leaves at once. Ranks must first agree.
            with monitor.reacting(monitor.check if alone else None):
                experiment.check_launch(world_size)
                yield scope
        except BaseException as error:
            if not scope.ended and scope.ends_on_notice(error):
                scope.finalize_notice()
            elif not scope.ended and isinstance(error, MismatchError) and local_rank == 0:  # before the block began
                scope.finalize_failure(str(error), restartable=False, refused=True, group=Group())
            if scope.leaving:
                raise scope.leaving from (error if isinstance(error, Exception) else None)
            raise
        scope.finalize()
        if scope.leaving:
            raise scope.leaving
    if scope.drill:  # the rest of the script would test, export or upload a model of a few steps
        raise SystemExit(0)


def _by_place(stacks: list[str]) -> str:
    """Format the ranks' stacks, with equal ones grouped, so that the rank which waits somewhere else stands out."""
    ranks: dict[str, list[str]] = {}
    for rank, stack in enumerate(stacks):
        ranks.setdefault(stack.rstrip(), []).append(str(rank))
    return "\n".join(f"Stack of rank{'s' * (len(n) > 1)} {', '.join(n)}:\n{stack}" for stack, n in ranks.items())
