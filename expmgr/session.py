"""Provides ``Session``, which is all that a front end calls.

docs/reference/architecture.md tells how to write a front end.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from expmgr.checkpoints.reading import CheckpointFile
from expmgr.console import count
from expmgr.data.feed import END, BatchFeed, Loaders, VerbatimReader
from expmgr.distributed import ddp
from expmgr.engine import events
from expmgr.engine.checks import Checks
from expmgr.engine.core import Engine, joined
from expmgr.engine.events import IN_TRAINING, ONCE_CHOSEN, Event, Status
from expmgr.engine.judge import Judge
from expmgr.engine.opening import Opening
from expmgr.engine.probe import Probe
from expmgr.engine.reconciling import Reconciler
from expmgr.engine.standing import Now, Ranks, Start
from expmgr.engine.watchdog import Launcher, Watchdog, watched_attempt
from expmgr.errors import ExpmgrError
from expmgr.interpreter import selftest, workers
from expmgr.lifecycle import trials
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.downloading import fetch_shard
from expmgr.lifecycle.drill_orders import DrillOrders
from expmgr.lifecycle.experiment import Experiment
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.outputs import Outputs
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.run import Run
from expmgr.state import determinism
from expmgr.state.audit import Rules
from expmgr.state.capture import TrainingState
from expmgr.state.resume import Resume
from expmgr.state.training import Training

__all__ = ["DrillOrders", "Experiment", "Outputs", "Probe", "Run", "Session", "events", "open_session"]

logger = logging.getLogger(__name__)


class Session:
    """Runs one attempt for a front end, which names its objects in a ``Training`` and reports its loop's events.

    A call that is out of order raises ``OrderError`` before it has changed anything.
    """

    def __init__(self, watchdog: Watchdog, world_size: int) -> None:
        self._watchdog, self._scope, self._world_size = watchdog, watchdog.scope, world_size
        self.experiment, self.outputs = self._scope.experiment, self._scope.outputs
        self.ranks, self.checks = Ranks.of(self.experiment, world_size), Checks(self._scope)
        self.start, self.now = Start(), Now()
        self._writers = Group()
        self._early_metrics: list[tuple[Mapping[str, float], int | None]] = []  # of a step that chooses the run
        self._is_first_step_due = self._has_settled_ddp = False
        self._has_final_base, self._last_step, self._renews_cudnn_dropout = False, 0, False

    @property
    def spec(self) -> RunSpec:
        return self._scope.spec

    def open(self, training: Training) -> None:
        """Join the other ranks and, if it is clear which run is meant, claim it. Nothing may have been loaded yet."""
        self.now.require("open", [Status.NEW])
        spec, self._training = self.spec, training
        group = self._join_the_ranks()
        rules = Rules(
            spec.secrets,
            (*spec.settings.resume.unchecked, *training.unchecked()),
            training.bookkeeping,
            training.services,
            self.checks.loaded_by_datasets,
            training.saves_itself,
            training.variables,
            training.is_data,
            training.is_a_variable,
            training.block.f_code if training.block else None,
            spec.settings.resume.trust_pickle,
        )
        self._state = TrainingState(training, rules, spec.config["seed"], self.checks.warn)
        self.checks.audit_with(self._state.auditor, rules)
        self._judge, self._opening = Judge(self._state, rules, group), Opening(self._scope, training, group)
        self._reconciler = Reconciler(self._state, rules, self._opening, self.checks, is_leader=group.is_leader)
        self.now.status = Status.OPEN
        if not spec.settings.resume.exact:
            self.checks.inexact("resume.exact is false, so the loaders do not keep their place", is_expected=True)
        plan = self._opening.claim_if_clear()
        self.start = Start(self._opening.raised_counts)
        if plan:
            self._adopt(plan)

    def at(self, event: Event) -> None:
        """Act on an event of the framework's loop. This may save, or raise to end the attempt."""
        if self.now.status not in event.during:
            self.now.require(type(event).__name__, event.during)
        match event:  # those of every step come first
            case events.Boundary():
                self._boundary(event)
            case events.UpdateBegins():
                self.now.engine.coordinator.before_update(event.why)
            case events.Updated():
                if self._is_first_step_due and self._training.step:
                    self._first_step_is_taken()
                self.now.engine.coordinator.count_step()
            case events.StepEnds():
                self._step_ends()
            case events.Alive():
                self._watchdog.activity.beat()
            case events.InsideWindow():
                self.now.engine.coordinator.inside_window()
            case events.WindowGoesOn():
                self.now.engine.coordinator.save_if_best()
            case events.ValidationBegins():
                self.now.engine.coordinator.before_validation(event.batches, at_boundary=event.at_boundary)
            case events.ValidationBatch():
                self.now.engine.coordinator.before_validation_batch()
            case events.ValidationEnds():
                self.now.engine.coordinator.after_validation(at_boundary=event.at_boundary)
            case events.Scored():
                self.now.engine.coordinator.scored()
            case events.UnwatchedCode() if self.now.has_stepped or self.now.is_leaving:
                self.now.engine.coordinator.before_unwatched_code(event.seconds)
            case events.EpochStarts():
                if self.now.resume:
                    self.now.resume.rewind()
                self._state.epoch_starts()
            case events.EpochEnds():
                self.now.engine.coordinator.epoch_ends()
            case events.NewObjects():
                self._state.auditor.note_new_roots()
            case events.OptimizersBuilt():
                self._reconciler.note_built()
            case events.DataBuilt():
                self._data_is_built()
            case events.StateLoaded():
                self._state_is_loaded()
            case events.Extended():
                self._scope.spec = self.experiment.spec = replace(self.spec, is_extended=True)
                self._adopt(self._opening.claim())
            case events.TrainingBegins() if self.now.status is Status.READY:
                self._begin()

    def restore(self) -> None:
        """Put the whole state back and check it, at the very point of the script at which it was saved.

        A finished run's can be restored again, after code that has changed it.
        """
        now = self.now
        now.require("restore", [Status.RESUMING, Status.FINISHED])
        assert now.resume
        now.resume.finish(partial(self._reconciler.after_restoring, now.engine))
        self._has_final_base = True
        now.status, now.resume = (Status.FINISHED, now.resume) if self.start.is_finished else (Status.READY, None)

    def loaders(self, seed: int) -> Loaders:
        """Make the wrappers through which loaders are read, so that their positions can be saved and restored."""
        self.now.require("loaders", [Status.OPEN, *ONCE_CHOSEN])
        ranks = self.ranks
        replica = ranks.group.replica_of[ranks.group.rank]
        return Loaders(seed, replica, ranks.replicas, self.checks.for_data(), ranks.configured)

    def skip(self, feed: BatchFeed | VerbatimReader, most: float = math.inf) -> int:
        """Skip the batches that ``resume.skip_batches`` asks for, up to the epoch's end, and return their number.

        They are read and discarded, so this works for any loader.
        """
        self.now.require("skip", IN_TRAINING)
        first = feed.done
        while self.now.batches_to_skip and feed.done - first < most and feed.next() is not END:
            self.now.batches_to_skip -= 1
            self._watchdog.activity.beat()
        if (skipped := feed.done - first) and self.ranks.group.is_leader:
            logger.info("Skipped %s, from number %d of this epoch.", count(skipped, "batch", "batches"), first)
        return skipped

    def log(self, values: Mapping[str, float], step: int | None) -> None:
        """Record metrics in the journal. Any one rank may call it at any time."""
        if self.start.is_claimed:
            self.now.engine.role.record_metrics(values, step)
        elif self.now.is_training:
            self._early_metrics.append((values, step))

    def save(self, *, pinned: bool = False, milestone: bool = False) -> None:
        """Have this step saved at the next boundary. Retention keeps each milestone and the newest pinned one."""
        self.now.require("save", ONCE_CHOSEN)
        self.now.engine.coordinator.request_save(pinned=pinned, milestone=milestone)

    def close(self, error: BaseException | None = None) -> None:
        """Save the final checkpoint or, after an ``error``, what can be saved. Call it before any teardown."""
        if error is not None:
            self._watchdog.conclude(error)
        elif self.now.status is not Status.CLOSED:
            self.now.require("close", [Status.RESUMING, Status.FINISHED, Status.READY, *IN_TRAINING])
            self._end()
        self.now.status = Status.CLOSED

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if trials.is_pruning(error) and hasattr(self, "_opening"):
                self._opening.note_taken()
            raise
        finally:
            if self.start.is_claimed:
                self.now.engine.role.wait_until_written()

    def _join_the_ranks(self) -> Group:
        training, group = self._training, self.ranks.group
        if self._world_size > 1:
            group, self._writers = self._scope.hold(joined(self._watchdog))
        self.ranks = ranks = replace(self.ranks, group=group)
        self._scope.meet(group)
        rank, together = group.rank, self._world_size // ranks.replicas
        group.find_replicas(min(training.peers) if training.peers and together > 1 else rank - rank % together)
        training.replica_of = group.replica_of if together == self.spec.ranks_per_replica else ()
        training.configured_ranks = ranks.configured if ranks.are_resized else None
        return group

    def _data_is_built(self) -> None:
        self._opening.describe(self._reconciler.built)
        if self.now.status is Status.OPEN and (plan := self._opening.choose_and_claim()):
            self._adopt(plan)
        elif self.now.status is Status.OPEN:  # a finished run's first step is repeated, and nothing is claimed
            self._start_engine(StartPlan("", 0))

    def _start_engine(self, plan: StartPlan) -> Engine:
        engine = Engine(self._watchdog, plan, self._state, self._judge, self.checks, self.ranks.group, self._writers)
        self.now.engine, self.now.status = engine, Status.CHOSEN
        return engine

    def _adopt(self, plan: StartPlan) -> None:
        settings, group, file = self.spec.settings.resume, self.ranks.group, None
        if plan.state:
            name = plan.checkpoint.name if plan.checkpoint else str(settings.checkpoint)
            fetch = partial(fetch_shard, self.spec, plan.checkpoint) if plan.checkpoint else None
            sources = self._training.sources()
            file = CheckpointFile(plan.state, name, settings.trust_pickle, sources, fetch, settings.may_resize)
        self.start = self.start.claimed(self._start_engine(plan), file)
        self.checks.note_claim(plan)
        self.now.batches_to_skip = settings.skip_batches if plan.forks else 0
        if file:
            read, load = partial(file.read_for, self._training, group), settings.load if plan.forks else None
            self.now.resume = Resume(self._state, read, group, name=name, load=load, finished=not plan.attempt)

    def _state_is_loaded(self) -> None:
        now = self.now
        if not (self._has_settled_ddp or self.start.is_finished):
            self._has_settled_ddp = True
            for wrapper in self._training.wrappers():
                if not ddp.settle_gradient_buckets(wrapper, self.ranks.group.size):
                    self.checks.may_round = True
                    self.checks.inexact(ddp.STATIC_GRAPH_IS_INEXACT)
        if now.resume:
            self._reconciler.after_loading(now.engine, now.resume.loaded, self.spec)
            if now.resume.loaded.stage is None:  # there is no position to go back to
                now.resume = None
            else:
                now.resume.prepare()
        now.status = Status.RESUMING if now.resume else Status.FINISHED if self.start.is_finished else Status.READY

    def _begin(self) -> None:
        engine, self.now.status, self._last_step = self.now.engine, Status.TRAINING, self._training.step
        self._is_first_step_due = not (engine.plan.checkpoint or engine.plan.forks or self._last_step)
        self._state.training_begins()
        self._prepare_the_device()
        if not self.start.is_claimed:
            self._judge.before_step()
            return engine.coordinator.training_begins(0)
        if engine.plan.proof and not engine.plan.checkpoint:
            engine.verifier.expect()
        return self._attempt_begins()

    def _prepare_the_device(self) -> None:
        training = self._training
        if reason := determinism.why_kernels_may_differ(training.device, training.index):
            self.checks.inexact(reason)
        if layers := training.index.with_cudnn_dropout(training.device):
            self._renews_cudnn_dropout = not training.draws_as_its_framework
            if training.draws_as_its_framework:
                reason = f"cuDNN keeps the random state of the dropout in {layers[0]} to itself"
                self.checks.inexact(f"{reason}. Stack single layers with nn.Dropout", is_expected=True)

    def _attempt_begins(self) -> None:
        engine, ranks = self.now.engine, self.ranks
        self._scope.training_begins()
        if ranks.group.is_leader:
            engine.checkpointer.advise_on_size()
        if ranks.group.is_leader and ranks.are_resized:
            message = "Keeping the global batch of %s, by accumulating %s on each rank at world size %d."
            batches = count(ranks.accumulation, "batch", "batches")
            logger.info(message, count(ranks.configured, "rank"), batches, ranks.group.size)
        self._opening.record(engine.role, has_departed=self.checks.has_departed)
        engine.coordinator.training_begins(self._last_step)
        engine.verifier.training_begins()

    def _boundary(self, event: events.Boundary) -> None:
        if not self._has_final_base:  # the start hooks have run by now
            self._has_final_base = True
            if event.refresh:
                event.refresh()
            self._state.auditor.set_base()
        if self._renews_cudnn_dropout:
            self._state.generators.renew_derived_states()
        coordinator = self.now.engine.coordinator
        coordinator.at_boundary(event)
        if coordinator.is_leaving:
            self.now.status = Status.LEAVING

    def _step_ends(self) -> None:
        if (step := self._training.step) == self._last_step:
            return
        engine, self._last_step, self._has_final_base = self.now.engine, step, True
        if self.now.checks_this_step:
            # A wait for a rank that hangs must not pass for a save, which the watchdog spares.
            self.ranks.group.all_reduce_max([0])
            with engine.timer.paused():
                if engine.verifier.is_waiting:
                    engine.verifier.check_first_step()
                if (saved := engine.checkpointer.unproven) is not None:
                    engine.checkpointer.unproven = None
                    engine.verifier.record_proof(saved)
        engine.coordinator.leave_if_saved()

    def _first_step_is_taken(self) -> None:
        self._is_first_step_due = False
        self.ranks.group.all_reduce_max([0])  # as in `_step_ends`
        with self.now.engine.timer.paused():
            if not self.start.is_claimed:
                self._end_trial()
            if not self.start.is_finished:
                self.now.engine.verifier.first_step_of_the_run()

    def _end_trial(self) -> None:
        """Claim the finished run if the step just taken matches its first step. Otherwise continue as a new run."""
        self._adopt(self._opening.claim_by_first_step(self._judge))
        if not self.start.is_finished:
            self.now.status, self._last_step = Status.TRAINING, 0
            self._attempt_begins()
            for values, step in self._early_metrics:
                self.log(values, step)

    def _end(self) -> None:
        if not (self.now.is_training or self.start.is_finished):
            self._begin()
        if not self.start.is_claimed:  # it has taken no step at all
            self._end_trial()
        engine = self.now.engine
        if not self.start.is_finished:
            engine.verifier.training_ends()
            engine.coordinator.training_ended()
            engine.role.wait_until_written()
        self._opening.note_finished()


@contextmanager
def open_session(
    experiment: Experiment,
    *,
    world_size: int,
    local_rank: int,
    launcher: Launcher | None = None,
    needs: tuple[selftest.Check, ...] = selftest.FOR_ANY_LAUNCH,
) -> Iterator[Session]:
    """Make the block an attempt of the run that ``experiment`` has last named. Open it before the ranks have met.

    ``needs`` has the checks that the interpreter must pass for this front end.
    """
    if problem := selftest.problem(needs) or workers.problem():
        raise ExpmgrError(problem)
    with (
        determinism.held() if experiment.spec.settings.run.deterministic else nullcontext(),
        watched_attempt(experiment, world_size=world_size, local_rank=local_rank, launcher=launcher) as watchdog,
    ):
        if launcher:
            watchdog.scope.hold(launcher.supervised())
        session = Session(watchdog, world_size)
        with session._running():
            yield session
