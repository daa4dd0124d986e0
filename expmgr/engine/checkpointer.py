"""Saving as all ranks do it together: each captures its state, and rank 0 commits."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from expmgr.checkpoints import shards
from expmgr.checkpoints.files import collector_paused
from expmgr.config.schema import CheckpointConfig
from expmgr.engine.adapter import KEY, CapturedState, TrainerAdapter
from expmgr.engine.roles import Role
from expmgr.engine.step_timer import StepTimer
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.runs.catalog import CHECKPOINTS
from expmgr.runs.manifest import Manifest, Position
from expmgr.state.rollback import CannotRollBackError
from expmgr.state.trees import portable
from expmgr.storage import Storage


class SaveRequest(NamedTuple):
    position: Position
    reason: str
    scored: bool = False  # the monitored metric was measured on these very weights
    milestone: bool = False


class Checkpointer:
    """Turns a request into a checkpoint. Every method but ``draft`` and ``save_after_crash`` is a collective."""

    def __init__(
        self,
        adapter: TrainerAdapter,
        group: Group,
        role: Role,
        timer: StepTimer,
        plan: StartPlan,
        storage: Storage,
        config: CheckpointConfig,
    ) -> None:
        self._adapter, self._group, self._role, self._timer = adapter, group, role, timer
        self._plan, self._storage, self._config = plan, storage, config

    def draft(self, request: SaveRequest) -> Manifest:
        assert self._plan.attempt is not None
        return Manifest(
            run_uid=self._plan.run_uid,
            step=request.position.step,
            attempt=self._plan.attempt,
            stage=request.position.stage.name.lower(),
            epoch=self._adapter.epoch,
            reason=request.reason,
            metrics=self._adapter.metrics(scored=request.scored),
            scored=request.scored,
            milestone=request.milestone,
            world_size=self._group.size,
            exact=self._role.is_exact,
        )

    def save_and_go_on(self, request: SaveRequest, captured: CapturedState | None = None) -> None:
        """A failure is the writer's to report and the save policy's to retry."""
        with self._timer.paused(), collector_paused():
            if self._is_needed(request.position):
                self._save(request, captured, background=self._config.background)

    def save_for_certain(self, request: SaveRequest, captured: CapturedState | None = None) -> None:
        """Return once the position has a durable checkpoint, or raise on every rank."""
        with self._timer.paused(), collector_paused():
            while self._is_needed(request.position):
                self._save(request, captured, background=False)
                self.raise_if_failed()

    def capture_marked(self) -> CapturedState | None:
        """The last boundary's state, if every rank still has it."""
        captured = None
        if self._adapter.marked:  # the same on all ranks
            with suppress(CannotRollBackError):
                captured = self._adapter.capture_marked()
        return None if self._group.all_reduce_max([captured is None])[0] else captured

    def save_after_crash(self, request: SaveRequest) -> None:
        """Only for a single process: other ranks would be inside a collective that this one has left."""
        if self._adapter.marked and not self._is_needed(request.position):
            return
        captured = self._adapter.capture_marked()
        if not self._adapter.weights_are_finite():
            raise CannotRollBackError("the weights are not finite")
        self._save(request, captured, background=False)
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if error := self._group.broadcast(self._role.failure()):
            raise error

    def _is_needed(self, position: Position) -> bool:
        return self._config.enabled and self._group.broadcast(self._role.needs(position))

    def _save(self, request: SaveRequest, captured: CapturedState | None, *, background: bool) -> None:
        late = [] if captured else self._adapter.keys_at_rest()
        shared, header, own = captured or self._adapter.capture()
        ranks = self._group.gather(own.without_shared(self._group).to_saved())
        checkpoint = shared | {KEY: header | {"stage": request.position.stage.name.lower(), "ranks": ranks}}
        draft, trained = self.draft(request), self._timer.trained
        if split := self._adapter.split_shards(checkpoint):
            folder = self._storage.child(f"{CHECKPOINTS}/{draft.name}")
            write = partial(shards.write_shards, folder, *map(portable, split), group=self._group)
            self._role.write_shards(draft, split[1], trained, write)
        else:
            self._role.write(draft, checkpoint, trained, late if background else None)
