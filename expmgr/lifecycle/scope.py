"""One attempt, from the first signal that it handles to its recorded outcome."""

import atexit
import gc
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

from expmgr.errors import Interrupted, Preempted, explained_io_errors
from expmgr.lifecycle import finalize
from expmgr.lifecycle.acquire import StartPlan, acquire
from expmgr.lifecycle.agreement import agree_on_plan
from expmgr.lifecycle.drill_orders import END_NOTICE
from expmgr.lifecycle.experiment import Experiment
from expmgr.lifecycle.group import Group
from expmgr.platforms.monitor import PreemptionMonitor, remember_peers
from expmgr.platforms.notices import Notice, NoticeReceived
from expmgr.runs import provenance
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.code import code_digests
from expmgr.tracking.publisher import Publisher

T = TypeVar("T")

_MLFLOW_SECONDS_IN_A_HURRY, _MLFLOW_SECONDS = 5.0, 30.0


class AttemptScope:
    """Owns an attempt. It opens before the ranks have met, since a notice then needs the same ending as a later one.

    Only rank 0 ever has an ``attempt``, and only once ``acquire`` has claimed the run.
    """

    def __init__(self, experiment: Experiment, monitor: PreemptionMonitor, held: ExitStack) -> None:
        self.spec, self.drill, self.monitor = experiment.spec, experiment.drill, monitor
        self.attempt: ActiveAttempt | None = None
        self.training = False  # from then on there is work to lose
        self.experiment, self._held, self._group = experiment, held, Group()
        self._copies = held.enter_context(ExitStack())
        self._publisher = Publisher(self.spec.storage.url, self.spec.settings.mlflow.tracking_uri)

    def hold(self, context: AbstractContextManager[T]) -> T:
        """Enter a context that must stay open until the outcome is on record."""
        return self._held.enter_context(context)

    def acquire(self, group: Group, *, parts: Iterable[object], hardware: str) -> StartPlan:
        """Claim the run, with all ranks. ``parts`` are the objects whose source files the result depends on."""
        experiment, platform, self._group = self.experiment, self.experiment.platform, group

        def decide() -> StartPlan:
            self.monitor.learn_deadline()
            owner = provenance.describe_launch(
                self.spec,
                started=experiment.started,
                code=code_digests(parts),
                sweep=experiment.sweep,
                platform=platform.name,
                job_id=platform.job_id,
                world_size=group.size,
                hardware=hardware,
            )
            with explained_io_errors(self.spec.storage.url):
                return acquire(self.spec, owner, platform, self.monitor, self._claimed, self._copies)

        return agree_on_plan(self.spec, group, self.monitor, decide, self._copies)

    def training_begins(self) -> None:
        """The state is loaded, so its local copy can go, and a notice must now wait for a boundary."""
        self.training = True
        self.monitor.stop_reacting()
        self._copies.close()

    def on_fatal(self, reason: str) -> None:
        """For a thread that is about to end the process."""
        if self.attempt:
            self.attempt.end("failed", reason)

    def finalize(self) -> None:
        if self.attempt:
            finalize.finished(self.attempt, self.spec.label)
        self._group.broadcast(None)  # no rank goes on to ask about this run before it is on record as finished
        self._publisher.close(lambda: _MLFLOW_SECONDS_IN_A_HURRY if self.monitor.inbox.notice else _MLFLOW_SECONDS)

    def finalize_notice(self) -> SystemExit:
        """Returns the exception to leave with."""
        notice, outcome = self.monitor.inbox.notice, ""
        assert notice
        if self._group.is_leader:
            outcome = finalize.noticed(self.attempt, notice, self.experiment.platform, self.spec.settings)
            self._publisher.close(_MLFLOW_SECONDS_IN_A_HURRY)
        # A launcher may kill every rank when the first one leaves, so none does before rank 0 is done.
        outcome = self._group.broadcast(outcome)
        # The interpreter's last collections walk all that torch has imported, which takes over a second of the grace.
        atexit.register(gc.freeze)
        if notice.source == END_NOTICE:
            return Interrupted(0)
        return Preempted() if outcome == "preempted" else Interrupted()

    def finalize_failure(self, error: BaseException) -> None:
        if self.attempt:
            finalize.failed(self.attempt, error, self.spec.settings)
        self._publisher.close(_MLFLOW_SECONDS_IN_A_HURRY)

    def _claimed(self, attempt: ActiveAttempt) -> None:
        self.attempt = attempt
        if self.spec.settings.mlflow.enabled:
            self._publisher.start()


@contextmanager
def attempt_scope(experiment: Experiment, *, world_size: int, local_rank: int) -> Iterator[AttemptScope]:
    """Handle notices inside the block, and record how it ends. After a notice it raises Preempted or Interrupted."""
    monitor = PreemptionMonitor(experiment.spec.settings.preemption, experiment.platform, experiment.started)
    if not (alone := world_size == 1):
        remember_peers()
    with monitor.watching(first_on_machine=local_rank == 0), ExitStack() as held:
        scope = AttemptScope(experiment, monitor, held)
        held.callback(scope.spec.storage.give_up_at, None)
        try:
            # While nothing could be lost a lone process leaves at once. Ranks must first agree.
            with monitor.reacting(monitor.check if alone else None):
                experiment.check_launch(world_size)
                yield scope
        except BaseException as error:
            if ctrl_c := isinstance(error, KeyboardInterrupt):  # it gets this far only with preemption off
                monitor.inbox.post(Notice("Ctrl-C", deliberate=True))
            # Code whose set-up a notice has cut short may turn that into an error of its own.
            if ctrl_c or isinstance(error, NoticeReceived) or (monitor.inbox.notice and alone and not scope.training):
                raise scope.finalize_notice() from None
            scope.finalize_failure(error)
            raise
        scope.finalize()
    if scope.drill:  # the rest of the script would test, export or upload a model of a few steps
        raise SystemExit(0)
