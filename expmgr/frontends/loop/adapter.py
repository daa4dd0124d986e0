"""A hand-written loop as the engine sees it."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch

from expmgr.engine.adapter import KEY, CapturedState, Tree
from expmgr.engine.audit import Audit
from expmgr.engine.core import Engine
from expmgr.frontends.loop import objects
from expmgr.frontends.loop.logbook import Logbook
from expmgr.frontends.loop.objects import StatefulObjects
from expmgr.frontends.loop.passes import Slots
from expmgr.lifecycle.group import Group
from expmgr.runs.format.manifest import Position
from expmgr.state import structure
from expmgr.state.divergence import DivergenceCheck
from expmgr.state.modules import ModuleIndex
from expmgr.state.randomness import capture_rng, restore_rng
from expmgr.state.rank_state import RankState, maybe_unlike
from expmgr.state.rollback import Rollback
from expmgr.state.trees import (
    Copy,
    back_on_device,
    copied,
    copy_leaf,
    local_part,
    paths_off_the_cpu,
    tensors_in,
    update_in_place,
)


class Cursor(NamedTuple):
    """Where in the script a state was taken."""

    phase: int = -1  # counts the calls of `epochs`, and of `batches` outside them
    epoch: int | None = None  # as that phase counts it; None outside any
    call: int | None = None  # of `batches` within the epoch; None at the epoch's start
    epochs_done: int = 0  # in all phases, which is what the loaders are seeded by


@dataclass(kw_only=True)
class LoopRankState(RankState):
    cursor: Cursor
    loaders: Tree
    metrics: Tree  # torchmetrics' sums
    values: Tree  # `loop.state`
    objects: Tree = field(default_factory=dict)  # the states of those that are neither module nor optimizer
    epoch_groups: list[int] = field(default_factory=list)  # how many each optimizer had as the epoch started

    def without_shared(self, group: Group) -> Self:
        own, states = super().without_shared(group), maybe_unlike(self.objects, group)
        return replace(own, objects={} if group.is_leader else states)


class LoopAdapter:
    """Implements ``TrainerAdapter``. Owns all of a loop's state, and puts it back."""

    def __init__(self, given: StatefulObjects, engine: Engine) -> None:
        self._objects, self._group, self.device = given, engine.group, given.device
        self._seed = engine.spec.config["seed"]
        self.step, self.cursor = 0, Cursor()
        self.values: Tree = {}
        self.lengths: dict[int, int] = {}  # the number of epochs in each phase
        self.logbook = Logbook(engine.role.record_metrics)
        self.slots = Slots(torch.initial_seed(), engine.group, engine.data_checks)
        self._index = ModuleIndex(given.modules)
        self._divergence = DivergenceCheck(self._index)
        self._is_spread = self._group.size > 1 and self.is_sharded
        self._datasets: dict[str, object] = {}
        self.audit = Audit(engine, self._index, lambda: given.all | self._datasets)
        self.audit.refuse_repeat(given.modules, {})
        self._rollback = Rollback[LoopRankState](self._index)
        self._epoch_rng: Tree = {}
        self._epoch_groups: list[int] = []
        # By the id of each optimizer that has stepped in this batch, the gradients that it has used up.
        self._updated: dict[int, dict[int, tuple[weakref.ref[torch.Tensor], int]]] = {}

    @property
    def epoch(self) -> int:
        return self.cursor.epochs_done

    @property
    def marked(self) -> Position | None:
        return self._rollback.position

    @property
    def last_marked(self) -> Position | None:
        return self._rollback.last_position

    @property
    def is_validating(self) -> bool:
        return not all(module.training for module in list(self._objects.modules.values())[:1])

    @property
    def is_sharded(self) -> bool:
        return self._index.is_sharded(self._objects.optimizers.values())

    def is_in_training_mode(self) -> bool:
        return torch.is_grad_enabled() and not self.is_validating

    def metrics(self, *, scored: bool = True) -> dict[str, float]:
        return {name: value for name, (step, value) in self.logbook.state().items() if scored or step == self.step}

    def epoch_starts(self) -> None:
        self._epoch_rng = capture_rng(self.device)
        self._epoch_groups = [len(optimizer.param_groups) for optimizer in self._objects.optimizers.values()]
        self._index.refresh()

    def training_begins(self) -> None:
        self.audit.training_begins(self.device)

    def trains_on(self, call: int, loaders: Sequence[Any]) -> None:
        datasets = [getattr(loader, "dataset", None) for loader in loaders]
        self._datasets = {f"datasets.{call}" + f"_{n}" * bool(n): dataset for n, dataset in enumerate(datasets)}
        self.audit.attributes.note_new_roots()

    def batch_begins(self) -> None:
        self._updated.clear()

    def updated(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = _gradients(optimizer) if len(self._objects.optimizers) > 1 else ()
        self._updated[id(optimizer)] = {key: (weakref.ref(grad), grad._version) for key, grad in gradients}

    def is_finite(self) -> bool:
        self._index.refresh()
        return self._divergence.is_finite()

    def capture(self) -> CapturedState:
        self._index.refresh()
        own = replace(self._rank_state(), values=copied(self.values), gradients=self._pending_gradients())
        states = self._objects.states(leader=self._group.is_leader)
        own = replace(own, attributes=self.audit.attributes.capture(tensors_in(states)), buffers=self._own_buffers())
        return self._complete(states, own)._replace(finite=self._divergence.is_finite())

    def keys_at_rest(self) -> list[str]:
        return []  # the script may touch anything at any time

    def split_shards(self, checkpoint: Tree) -> tuple[Tree, Tree] | None:
        return objects.split_shards(checkpoint)

    def mark(self, position: Position) -> None:
        self._rollback.clear()
        if self._is_spread:  # only a crash would use it, and then none is saved
            return
        if self._pending_gradients():
            self.unmark("gradients were pending at the last boundary, and have been added to since")
        elif self._rollback.is_possible():
            states = {name: item.state_dict() for name, item in self._objects.others.items()} | {KEY: self.values}
            self.audit.attributes.mark(thorough=False)
            own = self._rank_state(self._rollback.keep)
            self._rollback.mark(position, own, states, list(self._objects.optimizers.values()))

    def unmark(self, why: str) -> None:
        self._rollback.forget(why)

    def capture_marked(self, *, only_own: bool = False) -> CapturedState:
        with self._rollback.rolled_back(only_own=only_own) as mark:
            states = self._objects.states(leader=self._group.is_leader) | mark.states
            own = replace(mark.own, buffers=self._own_buffers(), metrics=mark.as_marked(mark.own.metrics))
            finite = only_own or self._divergence.is_finite()
        mark.put_back_settings(states[name] for name in self._objects.optimizers)
        own = replace(own, values=states.pop(KEY), attributes=self.audit.attributes.capture_marked())
        captured = self._complete(states, own)
        return captured._replace(finite=finite)

    def load(self, checkpoint: Tree, source: str, *, schedules: bool) -> LoopRankState:
        """What the script can see: the objects, the step and ``loop.state``."""
        saved = checkpoint[KEY]
        own = LoopRankState.of_rank(saved, self._group.rank, self.device)
        own.cursor = Cursor(*own.cursor)
        structure.prune_again(self._index, saved["structure"])
        structure.regroup(self._index, list(self._objects.optimizers.values()), saved["structure"])
        states = back_on_device(checkpoint, saved["on_device"], self.device) | own.objects
        self._objects.load(states, source, schedules=schedules)
        self.step, self.lengths = saved["step"], dict(saved["lengths"]) | self.lengths
        self.logbook.load(saved["logged"])
        update_in_place(self.values, copied(own.values))
        return own

    def load_places(self, saved: Tree, own: LoopRankState) -> None:
        self.audit.note_loading(own)
        self.audit.restore(own)  # the code that leads back to the saved place may go by these attributes
        self.slots.load(copied(own.loaders), len(saved["ranks"]), seeds=saved["seed"] == self._seed)

    def rewind_to_epoch_start(self, own: LoopRankState) -> None:
        """The code that starts an epoch is about to run again, and should draw the numbers that it drew."""
        if own.epoch_rng:
            restore_rng(own.epoch_rng, self.device)
        for optimizer, groups in zip(self._objects.optimizers.values(), own.epoch_groups, strict=False):
            del optimizer.param_groups[groups:]  # it will add them again

    def restore(self, saved: Tree, own: LoopRankState, *, forks: bool) -> None:
        """The rest, at the very point of the script at which it was saved."""
        self._index.refresh()
        self._index.restore(own, None if forks else saved["frozen"])
        self._index.restore_metrics(copied(own.metrics))
        self.audit.restore(own)
        self.audit.conclude(own, len(saved["ranks"]))
        if saved["seed"] == self._seed:  # a fork with a seed of its own is meant to differ
            restore_rng(own.rng, self.device)

    def _rank_state(self, copy: Copy = copy_leaf) -> LoopRankState:
        return LoopRankState(
            rng=capture_rng(self.device),
            epoch_rng=self._epoch_rng,
            epoch_groups=self._epoch_groups,
            eval_mode=self._index.eval_mode(),
            cursor=self.cursor,
            loaders=self.slots.state(),
            metrics=self._index.capture_metrics(copy),
            values={},
        )

    def _own_buffers(self) -> dict[str, torch.Tensor]:
        """Each rank has its own running statistics, and the shared state only one rank's."""
        buffers = self._index.buffers().items() if self._group.size > 1 else ()
        return {name: buffer for name, buffer in buffers if type(buffer) is torch.Tensor}

    def _complete(self, states: Tree, own: LoopRankState) -> CapturedState:
        others = {name: states[name] for name in self._objects.others}
        if self._group.size > 1:
            own.objects = {name: state for name, state in others.items() if not _is_sharded(state)}
        own.loaders = self.slots.with_next_batches(own.loaders)
        header = {"step": self.step, "seed": self._seed, "lengths": self.lengths, "logged": self.logbook.state()}
        header["on_device"] = paths_off_the_cpu(others)
        return CapturedState(states, header | self.audit.describe_structure(self._objects.optimizers.values()), own)

    def _pending_gradients(self) -> Tree:
        """Those that no optimizer has used: under accumulation, or where a GAN's second pass adds to the first's."""
        optimizers, spent = self._objects.optimizers.values(), set()
        for optimizer in optimizers:
            if (used := self._updated.get(id(optimizer))) is not None:
                spent |= {
                    key
                    for key, grad in _gradients(optimizer)
                    if len(optimizers) == 1
                    or (key in used and used[key][0]() is grad and used[key][1] == grad._version)
                }
        parameters = self._index.parameters.items()
        return {name: local_part(p.grad) for name, p in parameters if id(p) not in spent and p.grad is not None}


def _gradients(optimizer: torch.optim.Optimizer) -> Iterator[tuple[int, torch.Tensor]]:
    return ((id(p), p.grad) for group in optimizer.param_groups for p in group["params"] if p.grad is not None)


def _is_sharded(state: Any) -> bool:
    return objects.split_shards({"state": state, KEY: {}}) is not None
