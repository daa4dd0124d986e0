"""Saves a checkpoint on all ranks together: each captures its state, and rank 0 commits."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rich.filesize import decimal

from expmgr.checkpoints.files import collector_paused
from expmgr.checkpoints.formats.base import Written, among_living_ranks
from expmgr.checkpoints.formats.torch_shards import TorchShards
from expmgr.checkpoints.formats.whole import Whole
from expmgr.checkpoints.formats.zero_shards import ZeroShards
from expmgr.checkpoints.snapshot import AtRest, NoRoomError, StateMovedError
from expmgr.engine.activity import Phase
from expmgr.engine.device_fence import DeviceFence
from expmgr.engine.role import Role
from expmgr.engine.step_timer import StepTimer
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.runs.format.manifest import Manifest, Position, Stage
from expmgr.runs.identity.spec import RunSpec
from expmgr.state.capture import CapturedState, TrainingState
from expmgr.state.optimizers import own_table
from expmgr.state.rollback import CannotRollBackError
from expmgr.state.trees import Tree, portable, size_of, tensors_in

log = logging.getLogger(__name__)

_LEAST_ADVISED_BYTES = 100_000


class SaveRequest(NamedTuple):
    """Says which position to save, and why."""

    position: Position
    reason: str
    scored: bool = False  # the monitored metric was measured on these very weights
    milestone: bool = False
    pinned: bool = False


class Checkpointer:
    """Turns a save request into a checkpoint. ``draft`` and ``mark`` are local, and the saves are collectives."""

    def __init__(
        self,
        state: TrainingState,
        group: Group,
        role: Role,
        timer: StepTimer,
        plan: StartPlan,
        spec: RunSpec,
        writers: Group,
    ) -> None:
        """Set up saving for one attempt.

        ``writers`` is a second process group of the same ranks, which writes shards in the background while training
        uses ``group``.
        """
        self._writers, self._said_no_room = writers, False
        self.state, self._training, self._group, self._role, self.timer = state, state.training, group, role, timer
        self.unproven: int | None = None  # the step of a checkpoint whose next step is still to be recorded
        self._plan, self._storage, self._config = plan, spec.storage, spec.settings.checkpoint
        self._fence = DeviceFence(state.training.device)

    @property
    def save_seconds(self) -> float:
        return self._role.save_seconds

    def draft(self, request: SaveRequest) -> Manifest:
        assert self._plan.attempt is not None
        return Manifest(
            run_uid=self._plan.run_uid,
            step=request.position.step,
            attempt=self._plan.attempt,
            stage=request.position.stage.name.lower(),
            epoch=self._training.epoch,
            reason=request.reason,
            metrics=self._training.metrics(scored=request.scored),
            scored=request.scored,
            milestone=request.milestone,
            pinned=request.pinned,
            world_size=self._group.size,
            replicas=len(set(self._training.replica_of)) or None,
            configured_ranks=self._training.configured_ranks,
            global_batch=self._training.global_batch,
            exact=self._role.is_exact,
            frontend=self._training.frontend,
        )

    def save_and_go_on(self, request: SaveRequest, captured: CapturedState | None = None) -> None:
        """Save, in the background if so configured. The writer reports a failed write, and the save policy retries."""
        with self.timer.paused(), collector_paused():
            if self._is_needed(request.position):
                self.timer.save_begins()
                self._save(request, captured, background=self._config.background)

    def save_for_certain(self, request: SaveRequest, captured: CapturedState | None = None) -> None:
        """Return once the position has a durable checkpoint, or raise on every rank."""
        with self.timer.paused(), collector_paused():
            while self._is_needed(request.position):
                self._save(request, captured, background=False)
                self.raise_if_failed()

    def advise_on_size(self) -> None:
        """Log where ``checkpoint.incremental`` would save much space, or cannot save any."""
        weights = list(self._training.index.parameters.values())
        frozen, total = size_of([each for each in weights if not each.requires_grad]), size_of(weights)
        if any(hasattr(each, "to_local") for each in weights):
            if self._config.incremental:
                log.warning("checkpoint.incremental does not apply to shards, so every checkpoint is whole.")
        elif self._config.enabled and not self._config.incremental and 2 * frozen > total > _LEAST_ADVISED_BYTES:
            log.info(
                "%d%% of the weights (%s) are frozen. With checkpoint.incremental=true they are stored once, and not "
                "in every checkpoint.",
                100 * frozen // total,
                decimal(frozen),
            )

    def prepare_buffers(self) -> None:
        """Begin to pin the memory for a background save, so that the first one need not wait for that."""
        config, training = self._config, self._training
        is_wanted = config.every_steps or config.every_seconds or config.keep.every_steps or config.keep.monitor
        if config.enabled and config.background and is_wanted and (self._group.is_leader or training.is_sharded):
            states = [list(own_table(each, "state", dict).values()) for each in training.inner_optimizers().values()]
            left_out = set(map(id, training.left_out()))
            weights = [weight for weight in training.index.parameters.values() if id(weight) not in left_out]
            tensors = tensors_in([weights, training.index.persistent_buffers(), states])
            self._role.snapshot.prepare(tensors, self._group if training.is_sharded else Group())

    def mark(self, position: Position) -> None:
        self.state.mark(position)
        self._fence.record()

    def capture_marked(self) -> CapturedState | None:
        """Capture the state as it was at the last boundary. Return None unless every rank still has its snapshot."""
        captured = None
        if self.state.marked:  # the same on all ranks
            with suppress(CannotRollBackError):
                captured = self.state.capture_marked(self._group.size)
        return None if self._group.all_reduce_max([captured is None])[0] else captured

    def save_last_boundary(self, group: Group, reason: str, apart: str | None) -> None:
        """Save the last boundary's snapshot, once training has raised or is stuck.

        ``apart`` says why the ranks cannot act together, if they cannot. A failure is only a warning, so that it cannot
        hide the user's exception.
        """
        self._role.record_progress(self._training.step, self.timer.trained)
        wanted = self._config.enabled and (reason == "notice" or (reason == "crash" and self._config.on_crash))
        try:
            if not apart:  # a background save is committed before the attempt ends
                with self.timer.activity.doing(Phase.WRITING):
                    self._role.wait_until_written()
            if wanted and not self._role.has_ended:
                if apart:
                    raise CannotRollBackError(apart)
                self._save_marked(group, reason)
        except Exception as problem:
            self._role.warn(f"Nothing is saved on this {reason}, because {problem}.")

    def check_finite(self, step: int, is_finite_here: bool) -> bool:
        """Tell whether the weights are finite on all ranks. If not, raise on all under ``checkpoint.on_nan=stop``."""
        is_finite = not self._group.all_reduce_max([not is_finite_here])[0]
        if not is_finite and (error := self._group.broadcast(self._role.diverged(step))):
            raise error
        return is_finite

    def raise_if_failed(self) -> None:
        if error := self._group.broadcast(self._role.failure()):
            raise error

    def _is_needed(self, position: Position) -> bool:
        return self._config.enabled and self._group.broadcast(self._role.needs(position))

    def _save_marked(self, group: Group, reason: str) -> None:
        """Save the last boundary's snapshot while no rank trains, or raise ``CannotRollBackError`` on all ranks.

        ``group`` replaces the usual process group, in which some ranks may be stuck. It is enough that one rank still
        has the boundary's weights: when one rank raises, the others have often begun their update, above all on GPUs.
        """
        marks = group.all_gather(self.state.marked)
        position = max(filter(None, marks), default=None)
        if position and not group.broadcast(self._role.needs(position)):
            return
        led, problem = group.led_by(marks.index(position)), None
        with self._fence.beside_training():
            try:
                captured = self._capture_for(position, led)
            except Exception as error:
                problem = f"on rank {group.rank} {error}" if group.size > 1 else str(error)
            if problem := next(filter(None, group.all_gather(problem)), None):
                raise CannotRollBackError(problem)
            assert position
            checkpoint = self.state.assemble(captured, position, led)
            draft = replace(led.broadcast(self.draft(SaveRequest(position, reason))), exact=self._role.is_exact)
            with self.timer.activity.doing(Phase.WRITING):
                if led.leader != group.leader:
                    write = partial(self._write_on_leader, led, draft, checkpoint)
                    self._role.write_together(draft, checkpoint, self.timer.trained, write)
                elif group.size > 1:
                    self._role.write(draft, checkpoint, self.timer.trained, None)
                else:
                    self._write(draft, checkpoint, None)
        if failure := group.broadcast(self._role.failure()):
            raise failure

    def _capture_for(self, position: Position | None, group: Group) -> CapturedState:
        if group.size > 1 and self._training.is_sharded:
            raise CannotRollBackError("the state is sharded, and the shards of a step that was cut short may not match")
        if position and self.state.last_marked != position:
            raise CannotRollBackError(
                f"the snapshot in memory is not of step {position.step}, and all ranks must save the same step"
            )
        self._fence.check_reached()
        have_moved = position is not None and not self.state.marked
        captured = self.state.capture_marked(group.size, weights_have_moved=have_moved)
        if not captured.finite:
            raise CannotRollBackError("the weights are not finite")
        return captured

    def _save(self, request: SaveRequest, captured: CapturedState | None, *, background: bool) -> None:
        self._role.snapshot.stop_preparing()
        # A late copy fails if its tensor changes after all, so it is only for a save that a later one can replace.
        is_replaceable = request.reason == "periodic" and not (request.scored or request.milestone or request.pinned)
        keys = self._training.keys_at_rest() if is_replaceable and not (captured or self._training.zero) else []
        captured = captured or self.state.capture(self._group.size)
        draft = replace(self.draft(request), finite=self.check_finite(request.position.step, captured.finite))
        checkpoint = self.state.assemble(captured, request.position, self._group)
        self.unproven = request.position.step if request.position.stage is not Stage.FINAL else None
        weights = list(self._training.index.parameters.values()) if keys else []
        at_rest = AtRest(tensors_in([checkpoint.get(key) for key in keys]), weights)
        with self.timer.activity.doing(Phase.WRITING):
            self._write(draft, checkpoint, at_rest if background else None)

    def _write(self, draft: Manifest, checkpoint: Tree, at_rest: AtRest | None) -> None:
        shards = ZeroShards() if self._training.zero else self._training.own_format(checkpoint)
        shards = shards or TorchShards.if_needed(checkpoint)
        if shards is None:
            return self._role.write(draft, checkpoint, self.timer.trained, at_rest)
        self._role.wait_until_written()
        draft, share = replace(draft, layout=shards.layout), shards.share_of(checkpoint, self._training, self._group)
        copy = None if at_rest is None else self._copy_of(share, at_rest)
        share = portable(copy or share)

        def write() -> Written:
            if copy:
                self._fill_together()
            return shards.save(self._storage, draft.name, share, self._writers, lambda _: None)

        return self._role.write_together(draft, share["rest"], self.timer.trained, write, background=bool(copy))

    def _copy_of(self, share: Tree, at_rest: AtRest) -> Tree | None:
        """Copy this rank's shards for a background write. Return None unless every rank has the memory for its copy."""
        copy, snapshot = None, self._role.snapshot
        try:
            copy = snapshot.take(share, at_rest, self._group)
        except NoRoomError as error:
            if not self._said_no_room:
                self._said_no_room = True
                message = "Rank %d has no memory for a copy of its shards, so saves pause training: %s."
                log.warning(message, self._group.rank, error)
        if self._group.all_reduce_max([copy is None])[0]:
            snapshot.let_training_go_on()
            return None
        return copy

    def _fill_together(self) -> None:
        """Finish copying this rank's shards, and raise on every rank if any rank's copy has failed."""
        failure: Exception | None = None
        try:
            self._role.snapshot.fill()
        except (StateMovedError, RuntimeError) as error:
            failure = error if isinstance(error, StateMovedError) else OSError(f"rank {self._group.rank}: {error}")
        with among_living_ranks():
            failures = self._writers.all_gather(failure)
        if failure := next(filter(None, failures), None):
            raise failure

    def _write_on_leader(self, group: Group, draft: Manifest, checkpoint: Tree) -> Written:
        """Write the checkpoint on ``group``'s leader, which is the rank that has the state. Rank 0 still commits it."""
        written: Written | str = ""
        if group.is_leader:
            try:
                written = Whole().save(self._storage, draft.name, portable(checkpoint), Group(), lambda _: None)
            except OSError as error:
                written = f"rank {group.rank}: {error}"
        if isinstance(written := group.broadcast(written), str):
            raise OSError(written)
        return written
