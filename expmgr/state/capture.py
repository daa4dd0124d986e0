"""Captures the whole state of a training, either as it is now or from the snapshot of the last boundary."""

from collections.abc import Callable
from typing import Any, NamedTuple

from expmgr.lifecycle.group import Group
from expmgr.runs.format.manifest import Position, Stage
from expmgr.state import structure
from expmgr.state.audit import Auditor, Difference, Rules
from expmgr.state.credentials import masked
from expmgr.state.divergence import DivergenceCheck
from expmgr.state.optimizers import own_table
from expmgr.state.parts import EpochGenerators, Gradients, Metrics, Modes, RandomGenerators
from expmgr.state.rollback import Rollback
from expmgr.state.round_trip import OptimizerStates, OtherStates, Weights
from expmgr.state.training import KEY, PAYLOAD_VERSION, Part, Saving, Training
from expmgr.state.trees import Copy, Tree, copy_leaf, paths_off_the_cpu, portable, to_device


class CapturedState(NamedTuple):
    """Holds one rank's state at a boundary. Its large tensors are the live ones, so it is written or copied at once."""

    shared: Tree  # the state dicts
    header: Tree
    parts: Tree
    finite: bool  # this rank's weights and buffers have not diverged


class TrainingState:
    """Keeps the list of the components of a training's state, and captures them. Make it before anything is loaded."""

    def __init__(self, training: Training, rules: Rules, seed: int, warn: Callable[[str], None]) -> None:
        self.training, self.seed, self._warn, self._secrets = training, seed, warn, rules.secrets
        self.auditor = Auditor(training.audited, rules, training.index, warn)
        self.misloaded: list[Difference] = []  # what the round trip has found and could not put right
        self.optimizer_states = OptimizerStates(training)
        self._epoch_generators = EpochGenerators(training.device)
        # In the order of a resume. The objects come first, and are checked before the position in the data is restored.
        self.objects: list[Part] = [
            *training.parts(),
            OtherStates(training, self._note_misloaded),
            Weights(training, self._note_misloaded),
            self.optimizer_states,
            Modes(training),
            Gradients(training),
            self.auditor,
            Metrics(training),  # after the auditor, which brings back those that training has made
            self._epoch_generators,
        ]
        self.generators = RandomGenerators(training.device)
        self._parts = [*self.objects, training.loaders, self.generators]
        self._marking = [part for part in self._parts if type(part).mark is not Part.mark]
        self._divergence, self._rollback = DivergenceCheck(training.index), Rollback(training.index)
        self._shapes: structure.Shapes | None = None
        self._optimizers: list[Any] = []

    @property
    def marked(self) -> Position | None:
        """The boundary that ``capture_marked`` would return."""
        return self._rollback.position

    @property
    def last_marked(self) -> Position | None:
        """The last boundary of which a snapshot was taken, even if the weights have changed since."""
        return self._rollback.last_position

    def training_begins(self) -> None:
        self.training.index.refresh()
        self._shapes = structure.shapes_of(self.training.index)
        self.auditor.set_base()

    def epoch_starts(self) -> None:
        self._epoch_generators.epoch_starts()
        self.training.index.refresh()
        self._optimizers = []

    def is_finite(self) -> bool:
        """Tell whether this rank's weights and buffers are free of new NaNs and infinities."""
        self.training.index.refresh()
        return self._divergence.is_finite()

    def capture(self, ranks: int) -> CapturedState:
        self.training.index.refresh()
        saving = Saving(self._without_secrets(self.training.dump()), ranks, left_out=self.training.left_out())
        parts = {part.name: part.capture(part.mark(copy_leaf), saving) for part in self._parts}
        return CapturedState(saving.shared, self._header(saving.shared), parts, self._divergence.is_finite())

    def mark(self, position: Position) -> None:
        """Take a snapshot of this boundary, if possible, so that ``capture_marked`` can return its state later."""
        training, validating = self.training, position.stage is Stage.PREVAL
        self._rollback.clear()
        if training.flattening.layout:
            self.unmark("the state is sharded")
        elif why := training.why_no_mark(validating=validating):
            self.unmark(why)
        elif self._rollback.is_possible():

            def read(keep: Copy) -> tuple[Tree, Tree]:
                return training.mark(keep, validating=validating), {p.name: p.mark(keep) for p in self._marking}

            self.auditor.mark_boundary(thorough=validating)
            self._optimizers = self._optimizers or list(training.inner_optimizers().values())
            groups = (group for each in self._optimizers for group in own_table(each, "param_groups", list))
            # Averaged weights are swapped in for a validation through `.data`.
            self._rollback.mark(position, read, groups, samples=validating or not training.sees_updates)

    def unmark(self, why: str) -> None:
        """Declare the snapshot unusable. ``why`` completes the sentence "Nothing is saved, because..."."""
        self._rollback.forget(why)

    def capture_marked(self, ranks: int, *, weights_have_moved: bool = False) -> CapturedState:
        """Return the state as it was at the snapshot, or raise ``CannotRollBackError``.

        With ``weights_have_moved``, only this rank's own components are valid, and another rank supplies the weights.
        """
        with self._rollback.rolled_back(weights_have_moved=weights_have_moved) as (states, marked):
            shared = self._without_secrets(self.training.dump_marked(states, weights_have_moved=weights_have_moved))
            saving = Saving(shared, ranks, True, weights_have_moved)
            parts = {p.name: p.capture(marked.get(p.name), saving) for p in self._parts if p is not self.auditor}
            finite = weights_have_moved or self._divergence.is_finite()
        # After the block, in which each buffer was a copy and so shared its memory with no attribute.
        parts[self.auditor.name] = self.auditor.capture(None, saving)
        return CapturedState(shared, self._header(shared), parts, finite)

    def assemble(self, captured: CapturedState, position: Position, group: Group) -> Tree:
        """Gather the ranks' states into one checkpoint, which is complete only on the leader. This is a collective."""
        own = portable({p.name: p.for_storage(captured.parts[p.name], captured.shared, group) for p in self._parts})
        ranks = group.gather(to_device(own, "cpu") | {"on_device": paths_off_the_cpu(own)})
        place = {"stage": position.stage.name.lower(), "ranks": ranks, "leader": group.leader}
        return captured.shared | {KEY: captured.header | place}

    def _without_secrets(self, shared: Tree) -> Tree:
        """Mask the secrets in the states of callbacks and the like. A resume fills in its own launch's values."""
        states = {id(state) for state in self.training.states_of_others(shared).values()}

        def cleaned(value: Any) -> Any:
            return masked(value, self._secrets) if id(value) in states else value

        inner = ((key, value) for key, value in shared.items() if type(value) is dict and id(value) not in states)
        holders = {key: {name: cleaned(item) for name, item in value.items()} for key, value in inner}
        return {key: cleaned(holders.get(key, value)) for key, value in shared.items()}

    def _header(self, shared: Tree) -> Tree:
        training, index = self.training, self.training.index
        if self._shapes is not None and (change := structure.changes(self._shapes, structure.shapes_of(index))):
            self._shapes = None
            self._warn(
                f"Since training began the model has {change}. A resume will fail unless the model is given that "
                "form before the checkpoint is loaded: in its constructor, or in a hook that runs again on a resume."
            )
        placed_by_torch = {*training.weight_keys, *training.optimizer_keys}
        return training.header(shared) | {
            "version": PAYLOAD_VERSION,
            "frontend": training.frontend,
            "weight_keys": dict(training.weight_keys),
            "seed": self.seed,
            "flattened_as": training.flattening.layout,
            "replica_of": training.replica_of,
            "configured_ranks": training.configured_ranks,
            "frozen": index.frozen(),
            "structure": structure.describe(index, training.optimizers.values()),
            "on_device": paths_off_the_cpu({key: shared[key] for key in shared if key not in placed_by_torch}),
        }

    def _note_misloaded(self, path: str, was: str, now: str) -> None:
        fix = "Have its load_state_dict put back what its state_dict returns, in a model of the same dtype"
        self.misloaded.append(Difference(path, was, now, fix))
