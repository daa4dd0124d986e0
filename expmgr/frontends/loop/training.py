"""Adapts a hand-written loop's objects to the ``Training`` interface."""

import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, Sampler

from expmgr.errors import ExpmgrError
from expmgr.frontends.loop.found import FoundObjects
from expmgr.frontends.loop.logbook import Logbook
from expmgr.frontends.loop.objects import StatefulObjects
from expmgr.frontends.loop.parts import EpochGroups, OwnCount, Place, ScriptValues, StartedWorkers
from expmgr.frontends.loop.passes import Slots
from expmgr.frontends.loop.rollouts import Rollouts
from expmgr.frontends.loop.totals import Totals
from expmgr.frontends.loop.variables import ROOT, Variables
from expmgr.session import Session
from expmgr.state.training import KEY, Loaded, Part, Training
from expmgr.state.trees import Copy, Tree, copied, local_part, map_leaves


class LoopTraining(Training):
    """Implements ``Training``, the session's view of the objects to save and restore, for a hand-written loop.

    A checkpoint holds each object's state under its keyword, as ``model`` in ``manager.loop(model=net)``.
    """

    frontend = "loop"
    bookkeeping = frozenset({"_trainer", "_fabric", "_fabric_optimizers", "_hparams_initial"})
    services = r"(lightning\.|lightning_)fabric|accelerate|deepspeed"
    variables = ROOT

    def __init__(self, given: StatefulObjects, session: Session, block: FrameType) -> None:
        super().__init__(given.modules, given.device, given.zero)
        self._objects, self._session, self.block, self.peers = given, session, block, given.peers
        self.logbook, secrets = Logbook(session.log), session.spec.secrets
        self.count, self.rollouts = OwnCount(), Rollouts()
        self.place, self.script_values, self.groups = (
            Place(self.logbook),
            ScriptValues(secrets),
            EpochGroups(given.optimizers),
        )
        self.slots = self.loaders = Slots(torch.initial_seed(), session)
        self._datasets: dict[str, object] = {}
        self._kinds_of_data: tuple[type, ...] = (DataLoader, Dataset, Sampler)
        self.frame = Variables(block, given.wrapped_or_not)
        self.frame.read()
        self.totals = Totals(self.frame, session)
        self.found = FoundObjects(given, self.frame.values, self.is_data)
        self.sees_updates = False  # until an optimizer's hook has run
        self.limits: dict[str, int] = {}  # as ``Forms.limits`` gave them before training
        self.is_longer = False  # than the training that is resumed
        self._is_sharded = self.is_sharded  # asked at every step
        # By the id of each optimizer that has stepped in this batch, the gradients that it has used up.
        self._updated: dict[int, dict[int, tuple[weakref.ref[torch.Tensor], int]]] = {}

    @property
    def step(self) -> int:
        return self.place.step

    @property
    def epoch(self) -> int:
        return self.place.cursor.epochs_done

    @property
    def is_validating(self) -> bool:
        return not all(module.training for module in list(self.modules.values())[:1])

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return self._objects.optimizers

    @property
    def schedulers(self) -> dict[str, Any]:
        return self._objects.schedulers | self.found.schedulers

    @property
    def weight_keys(self) -> dict[str, str]:
        return {name: name for name in self.modules}

    @property
    def optimizer_keys(self) -> list[str]:
        return list(self.optimizers)

    def metrics(self, *, scored: bool = True) -> dict[str, float]:
        return {name: value for name, (step, value) in self.logbook.state().items() if scored or step == self.step}

    def audited(self) -> dict[str, object]:
        return self._objects.all | self._datasets | self.hook_states() | {ROOT: self.frame.root}

    def wrappers(self) -> Sequence[object]:
        return self._objects.ddp

    def sources(self) -> list[object]:
        return [item for name, item in self.audited().items() if name != ROOT]

    def is_data(self, item: object) -> bool:
        return isinstance(item, self._kinds_of_data)

    def is_a_variable(self, function: FunctionType, name: str) -> bool:
        return self.frame.is_among_them(function, name)

    def note_data(self, loaders: Sequence[Any]) -> None:
        """Note the classes of the script's own streams, whose attributes are a position in the data and not state."""
        kinds = {type(loader) for loader in loaders if type(loader).__module__ != "builtins"}
        self._kinds_of_data = (*{*self._kinds_of_data, *kinds},)

    def is_extended(self, header: Tree) -> bool:
        is_longer = self.is_longer or bool(self._session.start.raised_counts)
        return is_longer or any(self._counts.get(key, was) > was for key, was in header.get("counts", {}).items())

    @cached_property
    def _counts(self) -> dict[str, int]:
        """The integer settings in the run's identity.

        Comparing them with the checkpoint's shows that the run was extended, even if the attempt that extended it was
        killed before it saved.
        """
        return {key: value for key, value in self._session.spec.identity.items() if type(value) is int}

    def others(self) -> dict[str, Any]:
        return self._objects.others | self.found.all()

    def states_of_others(self, checkpoint: Tree) -> Tree:
        return {name: checkpoint[name] for name in self.others() if name in checkpoint}

    def parts(self) -> Sequence[Part]:
        own = self.place, self.script_values, self.groups, self.count, self.rollouts, self.totals
        return *own, StartedWorkers(self.frame.values, self.slots)

    def texts_after_a_step(self) -> dict[str, str]:
        return self.totals.texts_after_a_step()

    def data(self) -> dict[str, object]:
        return {}  # the session finds the loaders among the variables that the block reads

    def is_in_training_mode(self) -> bool:
        return torch.is_grad_enabled() and not self.is_validating

    def trains_on(self, call: int, loaders: Sequence[Any]) -> None:
        names = [f"datasets.{call}", *(f"datasets.{call}_{number}" for number in range(1, len(loaders)))]
        self._datasets = {name: getattr(loader, "dataset", None) for name, loader in zip(names, loaders, strict=True)}

    def is_changed_by(self, optimizer: torch.optim.Optimizer) -> bool:
        """Tell whether an optimizer that was not passed to ``loop`` changes anything that a checkpoint holds."""
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        return id(next(parameters, None)) in self.index.names() or optimizer in self.found.all().values()

    def keys_at_rest(self) -> list[str]:
        """Return the keys of the optimizer states, if a background save may copy them during the next batch.

        That is allowed only on a GPU, where checksums would detect a script's own writes to that state.
        """
        known = all(type(optimizer).__module__.startswith("torch.optim.") for optimizer in self.optimizers.values())
        return self.optimizer_keys if known and self.sees_updates and self.device.type == "cuda" else []

    def batch_begins(self) -> None:
        self._updated.clear()

    def updated(self, optimizer: torch.optim.Optimizer) -> None:
        """Note which gradients an optimizer has just applied, so that they are not saved as pending.

        With a single optimizer no list is needed, since it applies them all.
        """
        gradients = _gradients(optimizer) if len(self.optimizers) > 1 else ()
        self._updated[id(optimizer)] = {key: (weakref.ref(grad), grad._version) for key, grad in gradients}

    def dump(self) -> Tree:
        states = {}
        for name, item in self._objects.all.items():
            if gather := getattr(item, "consolidate_state_dict", None):  # ZeRO, whose whole state only rank 0 gets
                gather(0)
            if self._session.ranks.group.is_leader or not gather:
                states[name] = self.flattening.state_of(item)
        return states | self.found.changed_states()

    def dump_marked(self, marked: Tree, *, weights_have_moved: bool) -> Tree:
        return {name: marked.get(name, state) for name, state in self.dump().items()}

    def header(self, checkpoint: Tree) -> Tree:
        place = {"step": self.step, "lengths": dict(self.place.lengths), "counts": self._counts}
        return place | {"limits": self.limits, "logged": self.logbook.state(), "global_batch": self.global_batch}

    def pending_gradients(self, *, from_mark: bool) -> dict[str, torch.Tensor]:
        """Return the gradients that no optimizer has used yet, as under accumulation or in a GAN's two passes."""
        if from_mark:  # a boundary with any gets no snapshot
            return {}
        optimizers, spent = self.optimizers.values(), self.zero.weight_ids() if self.zero else set()  # it saves its own
        for optimizer in optimizers:
            if (used := self._updated.get(id(optimizer))) is None:
                continue
            for key, grad in _gradients(optimizer):
                if len(optimizers) == 1 or (key in used and used[key][0]() is grad and used[key][1] == grad._version):
                    spent.add(key)
        parameters = self.index.parameters.items()
        return {name: local_part(p.grad) for name, p in parameters if id(p) not in spent and p.grad is not None}

    def why_no_mark(self, *, validating: bool) -> str | None:
        if self._is_sharded and self._session.ranks.group.size > 1:
            return "the state is sharded"
        if self.pending_gradients(from_mark=False):
            return "gradients were pending when this step began, and have been added to since"
        return None

    def mark(self, keep: Copy, *, validating: bool) -> Tree:
        states = {name: item.state_dict() for name, item in self._objects.others.items()} | self.found.small_states()
        return {name: map_leaves(state, keep) for name, state in states.items()}

    def load(self, loaded: Loaded, *, with_weights: bool = True) -> None:
        checkpoint, wanted = loaded.checkpoint, {**self.optimizers, **self._objects.others}
        wanted |= {name: item for name, item in self.found.all().items() if name in checkpoint}
        if loaded.load == "state":  # the new schedulers may be of another kind
            wanted = {name: item for name, item in wanted.items() if name not in self.schedulers}
        self.prune_again(loaded)
        self.regroup(loaded)
        if with_weights:
            self.load_weights(loaded)
        states = checkpoint | copied(self.states_of_others(checkpoint))
        with self.loading_optimizers([checkpoint.get(name) for name in self.optimizers]):
            for name, item in wanted.items():
                with self.fitting(name, loaded):
                    self.flattening.load(item, _state_of(name, states))

    def load_weights(self, loaded: Loaded) -> None:
        """Load only the modules. A single one also takes the weights of a Lightning checkpoint."""
        checkpoint = loaded.checkpoint
        if len(self.modules) == 1 and "state_dict" in loaded.header["weight_keys"]:
            checkpoint = dict.fromkeys(self.modules, checkpoint["state_dict"])
        for name, module in self.modules.items():
            try:
                self.flattening.load(module, _state_of(name, checkpoint))
            except (RuntimeError, ValueError, LookupError) as error:
                raise ExpmgrError(
                    f"The {name} in {loaded.name} does not fit the script's. Build it and name it as it was when that "
                    f"was saved, or set a tag for a new run. {error}"
                ) from error

    def scheduler_steps(self, loaded: Loaded) -> list[int]:
        """Return each scheduler's step count in the source run. A new one is assumed to step with the optimizer."""
        return [
            0 if isinstance(item, ReduceLROnPlateau) else loaded.checkpoint.get(name, {}).get("last_epoch", self.step)
            for name, item in self.schedulers.items()
        ]


def _state_of(name: str, states: Tree) -> Any:
    if name not in states:
        raise LookupError(
            f"The checkpoint holds no {name!r}. Its entries are: {', '.join(key for key in states if key != KEY)}"
        )
    return states[name]


def _gradients(optimizer: torch.optim.Optimizer) -> Iterator[tuple[int, torch.Tensor]]:
    return ((id(p), p.grad) for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
