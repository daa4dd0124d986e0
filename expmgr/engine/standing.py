"""Holds what a front end reads from its session: the ranks, the run that was chosen, and where the attempt stands."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from expmgr.checkpoints.reading import CheckpointFile
from expmgr.engine.core import Engine
from expmgr.engine.events import IN_TRAINING, Status
from expmgr.engine.probe import Probe
from expmgr.lifecycle.experiment import Experiment
from expmgr.lifecycle.group import Group
from expmgr.runs.identity import resolution
from expmgr.runs.identity.ids import Change
from expmgr.state.resume import Resume
from expmgr.state.training import Loaded


class OrderError(RuntimeError):
    """A front end has called its session out of order."""


@dataclass(frozen=True)
class Ranks:
    """Describes the ranks of this launch, and how they keep the run's global batch."""

    group: Group  # of this process alone, until the session is open
    replicas: int  # the ranks that read the same batches count as one
    configured: int  # the replicas whose global batch is kept
    accumulation: int  # the number of batches in an optimizer step that keeps it

    @classmethod
    def of(cls, experiment: Experiment, world_size: int) -> Self:
        spec, seen = experiment.spec, experiment.last_seen
        configured = resolution.configured_ranks(spec, seen, world_size)
        replicas = resolution.replicas(spec, seen, world_size)
        return cls(Group(), replicas, configured, (spec.accumulation or 1) * configured // replicas)

    @property
    def are_resized(self) -> bool:
        return self.configured != self.replicas


@dataclass(frozen=True)
class Start:
    """Describes the run that the launch has claimed. Until a run is claimed, the fields hold their defaults."""

    # The whole numbers in the identity that this launch has raised. The front end checks that they are limits.
    raised_counts: Sequence[Change] = ()
    is_claimed: bool = False
    is_finished: bool = False  # before this launch, so that its final state is only loaded
    has_earlier_attempts: bool = False
    has_lost_steps: bool = False  # an earlier attempt had trained past the checkpoint
    file: CheckpointFile | None = None
    fingerprints: Sequence[Mapping[str, str]] = ()  # each rank's, after the step that followed the checkpoint
    probe: Probe | None = None  # in a drill, where it must be told of each batch

    def claimed(self, engine: Engine, file: CheckpointFile | None) -> "Start":
        plan = engine.plan
        return Start(
            self.raised_counts,
            is_claimed=True,
            is_finished=plan.attempt is None,
            has_earlier_attempts=bool(plan.earlier),
            has_lost_steps=any(plan.checkpoint and (a.last_step or 0) > plan.checkpoint.step for a in plan.earlier),
            file=file,
            fingerprints=plan.proof.attributes if plan.proof else (),
            probe=engine.probe,
        )


class Now:
    """Tells where the attempt stands. Only the session sets its attributes."""

    engine: Engine  # once the run is chosen

    def __init__(self) -> None:
        self.status = Status.NEW
        self.resume: Resume | None = None
        self.batches_to_skip = 0  # no boundary comes before the last of these, so no checkpoint has any left

    def require(self, call: str, statuses: Collection[Status]) -> None:
        if self.status not in statuses:
            allowed = " or ".join(str(status.name) for status in statuses)
            raise OrderError(
                f"{call} came while the session was {self.status.name}, and is allowed only when it is {allowed}. "
                "This is a bug in the front end that made the call. If that is one of expmgr's own, please report it."
            )

    @property
    def loaded(self) -> Loaded | None:
        """The checkpoint that is being resumed, whose state dicts the front end must load.

        It is None if there is none, or once ``Session.restore`` has finished with it.
        """
        return self.resume.loaded if self.resume else None

    @property
    def is_training(self) -> bool:
        return self.status in IN_TRAINING

    @property
    def is_leaving(self) -> bool:
        return self.status is Status.LEAVING

    @property
    def is_closed(self) -> bool:
        return self.status is Status.CLOSED

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer has stepped since the last boundary. An attempt starts as if one had."""
        return self.engine.coordinator.has_stepped

    @property
    def checks_this_step(self) -> bool:
        """Whether the next ``StepEnds`` records or checks a proof."""
        return self.engine.verifier.is_waiting or self.engine.checkpointer.unproven is not None
