"""Saving as all ranks do it together: each takes its state, and rank 0 commits."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from expmgr.config.schema import Settings
from expmgr.errors import ExpmgrError
from expmgr.runs import cadence
from expmgr.runs.attempt import ActiveAttempt
from expmgr.runs.catalog import CHECKPOINTS
from expmgr.runs.manifest import Manifest, Position
from expmgr.runs.opening import Plan
from expmgr.storage import Storage
from expmgr.training import shards
from expmgr.training.internals import progress
from expmgr.training.pace import Pace
from expmgr.training.ranks import Ranks
from expmgr.training.rollback import CannotRollBackError, Rollback
from expmgr.training.saver import Saver
from expmgr.training.schedule import Schedule
from expmgr.training.state import TrainingState
from expmgr.training.tensor_io import check_loadable, collector_paused
from expmgr.training.trees import portable

log = logging.getLogger(__name__)

Taken = tuple[dict[str, Any], dict[str, Any]]  # Lightning's part, and the moving parts


@dataclass(frozen=True)
class Leader:
    """What only rank 0 has."""

    attempt: ActiveAttempt
    saver: Saver
    schedule: Schedule


class Checkpointer:
    def __init__(
        self,
        state: TrainingState,
        ranks: Ranks,
        plan: Plan,
        storage: Storage,
        settings: Settings,
        leader: Leader | None,
    ) -> None:
        self._state, self._ranks, self._plan, self._storage = state, ranks, plan, storage
        self._settings, self._leader = settings, leader
        self._trainer = state.trainer
        self.rollback, self.pace = Rollback(state), Pace()
        self.previous_step = self._trainer.global_step  # that of the last boundary ahead of a batch
        self.scored_step: int | None = None  # the step whose weights the monitored metric was last measured on

    @property
    def steps_predictably(self) -> bool:
        """Whether weights and optimizer are known to rest from a boundary until ``on_before_optimizer_step``."""
        automatic = self._trainer.lightning_module.automatic_optimization
        return automatic and not any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self._trainer.optimizers)

    def draft(self, position: Position, reason: str) -> Manifest:
        assert self._plan.attempt is not None
        scored = self.scored_step == position.step
        metrics = progress.latest_metrics(self._trainer).items()
        return Manifest(
            run_uid=self._plan.run_uid,
            step=position.step,
            attempt=self._plan.attempt,
            stage=position.stage.name.lower(),
            epoch=self._trainer.current_epoch,
            reason=reason,
            metrics={name: value for name, value in metrics if scored or name not in self._state.validation_metrics},
            scored=scored,
            milestone=cadence.crosses(self._settings.checkpoint.keep.every_steps, self.previous_step, position.step),
            world_size=self._ranks.size,
            exact=not (self._leader and self._leader.attempt.inexact_reasons),
        )

    def save_and_go_on(self, position: Position, reason: str, taken: Taken | None = None) -> None:
        """A failure is the saver's to report and the schedule's to retry."""
        with self.pace.paused(), collector_paused():
            if self._is_needed(position):
                self._save(position, reason, taken, background=self._settings.checkpoint.background)

    def save_for_certain(self, position: Position, reason: str, taken: Taken | None = None) -> None:
        """Return once the position has a durable checkpoint, or raise on every rank."""
        with self.pace.paused(), collector_paused():
            while self._is_needed(position):
                self._save(position, reason, taken, background=False)
                self.raise_if_fatal()

    def take_from_mark(self) -> Taken | None:
        """The last boundary's state, if every rank still has it."""
        taken = None
        if self.rollback.position:  # the same on all ranks, and a dump may be a collective
            with suppress(CannotRollBackError):
                taken = self.rollback.dump()
        return None if self._ranks.highest([taken is None])[0] else taken

    def save_after_crash(self) -> None:
        """Only for a single process: other ranks would be inside a collective that this one has left."""
        position = self.rollback.position
        if position and not self._is_needed(position):
            return
        taken = self.rollback.dump()
        if not all(torch.isfinite(weights).all() for weights in self._state.parameters.values()):
            raise CannotRollBackError("the weights are not finite")
        assert position
        self._save(position, "crash", taken, background=False)

    def raise_if_fatal(self) -> None:
        if error := self._ranks.share(self._leader.saver.fatal if self._leader else None):
            raise error

    def _is_needed(self, position: Position) -> bool:
        return self._settings.checkpoint.enabled and self._ranks.share(
            bool(self._leader and self._leader.saver.needs(position))
        )

    def _save(self, position: Position, reason: str, taken: Taken | None, *, background: bool) -> None:
        leader, at_boundary = self._leader, taken is None
        if taken is None:
            taken = self._state.dump(), self._state.moving_parts()
            self.rollback.note_dump(taken[0])
        checkpoint = self._state.complete(dict(taken[0]), position.stage, taken[1])
        draft, trained = self.draft(position, reason), self.pace.trained
        first = bool(leader and not leader.attempt.kept and reason == "periodic")
        if self._is_sharded(checkpoint):
            self._save_shards(draft, checkpoint, trained)
            checkpoint = shards.split(checkpoint)[1]
        elif leader and background and not first:
            late = ["optimizer_states"] if at_boundary and self._optimizers_wait_for_gradients() else []
            leader.saver.save_in_background(draft, checkpoint, trained, late)
        elif leader:
            leader.saver.save(draft, checkpoint, trained)
        if leader and first:
            try:
                check_loadable(checkpoint, trust_pickle=self._settings.resume.trust_pickle)
            except ExpmgrError as error:
                leader.saver.fatal = error

    def _save_shards(self, draft: Manifest, checkpoint: dict[str, Any], trained: float) -> None:
        folder = self._storage.child(f"{CHECKPOINTS}/{draft.name}")
        write = partial(shards.write_shards, folder, portable(checkpoint), self._ranks)
        if self._leader:
            self._leader.saver.commit(draft, trained, write)
        else:
            with suppress(OSError):  # rank 0 is told of it too
                write()

    def _is_sharded(self, checkpoint: dict[str, Any]) -> bool:
        if not isinstance(self._trainer.strategy, ModelParallelStrategy):
            return False
        return self._ranks.share(any(hasattr(value, "to_local") for value in checkpoint["state_dict"].values()))

    def _optimizers_wait_for_gradients(self) -> bool:
        """Torch's own do. Another might touch its state before it calls the closure."""
        known = all(type(optimizer).__module__.startswith("torch.optim.") for optimizer in self._trainer.optimizers)
        return known and self.steps_predictably
