"""Defines what a front end provides: a ``Training`` that names its objects, and any ``Part`` of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from expmgr.distributed import ddp
from expmgr.distributed.flattening import Flattening, Fsdp1
from expmgr.distributed.replicas import ranks_of_this_replica
from expmgr.distributed.zero import Partitions, Zero, is_an_engine, own_values
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.group import Group
from expmgr.runs.format.manifest import Stage
from expmgr.state import optimizers, structure
from expmgr.state.credentials import masked, unmasked
from expmgr.state.modules import ModuleIndex
from expmgr.state.trees import Copy, Tree

if TYPE_CHECKING:
    from expmgr.checkpoints.formats.base import Shards

__all__ = [
    "KEY",
    "Flattening",
    "Fsdp1",
    "Loaded",
    "Part",
    "Partitions",
    "Saving",
    "Stage",
    "Training",
    "Value",
    "Zero",
    "is_an_engine",
    "masked",
    "own_values",
    "ranks_of_this_replica",
    "unmasked",
]

# A checkpoint holds what expmgr adds under this key: a header, and in its "ranks" each rank's parts.
KEY = "expmgr"
PAYLOAD_VERSION = 3


@dataclass(frozen=True)
class Saving:
    """Holds what ``Part.capture`` needs to know about the save in progress, such as the state dicts being saved."""

    shared: Tree  # the state dicts, as the front end has dumped them on this rank
    ranks: int
    from_mark: bool = False  # it is the save of an earlier boundary
    weights_have_moved: bool = False  # on this rank since that boundary, so another rank supplies them
    left_out: Collection[torch.Tensor] = ()  # as ``Training.left_out``


@dataclass(frozen=True)
class Loaded:
    """Holds a checkpoint that has been read, and tells how this launch uses it."""

    name: str  # for messages
    checkpoint: Tree
    parts: Tree  # this rank's, by name
    load: str | None  # `resume.load` in a fork, and None in a resume
    extends: bool  # the run goes on to another length
    is_finished: bool
    has_same_seed: bool  # a fork with a seed of its own is meant to differ
    replica_of: Sequence[int] = (0,)  # by the rank that saved

    @property
    def header(self) -> Tree:
        header: Tree = self.checkpoint[KEY]
        return header

    @property
    def forks(self) -> bool:
        return self.load is not None

    @property
    def world_size(self) -> int:
        return len(self.header["ranks"])

    @property
    def replicas(self) -> int:
        """The number of data-parallel replicas that saved it. Ranks that read the same batches count as one."""
        return len(set(self.replica_of))

    @property
    def configured_ranks(self) -> int:
        return self.header.get("configured_ranks") or self.replicas

    @property
    def stage(self) -> Stage | None:
        """Where in a step it was saved, or None if it has no position to resume from, like another program's file."""
        return Stage[self.header["stage"].upper()] if self.parts else None


class Part:
    """Captures and restores one named piece of a rank's state. The names are part of the checkpoint format.

    A part that a checkpoint lacks is given None.
    """

    name: str

    def mark(self, keep: Copy) -> Any:
        """Return a snapshot of what the next batch may change, passing each tensor through ``keep``.

        This runs at every step.
        """

    def capture(self, marked: Any, saving: Saving) -> Any:
        """Return the component's whole state for a save, given the snapshot that ``mark`` returned."""
        return marked

    def for_storage(self, captured: Any, shared: Tree, group: Group) -> Any:
        """Return ``captured`` without what the state dicts in ``shared`` already hold. All ranks call this together."""
        return captured

    def prepare(self, saved: Any, loaded: Loaded) -> None:
        """Restore what the script needs in order to reach the saved position."""

    def rewind(self, saved: Any, loaded: Loaded) -> None:
        """Get ready for the code that starts the saved epoch, which is about to run again."""

    def restore(self, saved: Any, loaded: Loaded) -> None:
        """Put the state back, at the very point of the script where it was saved."""


class Value(Part):
    """Saves one value that never changes in place, such as a flag or a tuple."""

    def __init__(self, name: str, read: Callable[[], Any], write: Callable[[Any], object] | None = None) -> None:
        self.name, self._read, self._write = name, read, write

    def mark(self, keep: Copy) -> Any:
        return self._read()

    def restore(self, saved: Any, loaded: Loaded) -> None:
        if self._write:
            self._write(saved)


class Training(ABC):
    """Gives the session one framework's models, optimizers and data, and saves and loads their state dicts.

    Each front end implements it. A *dump* is the dict of state dicts that ``dump`` returns, in the framework's own
    checkpoint layout.
    """

    frontend: ClassVar[str]
    bookkeeping: ClassVar[frozenset[str]] = frozenset()  # attributes that the framework keeps for itself
    services: ClassVar[str | None] = None  # a pattern of the framework's modules whose objects are no state
    variables: ClassVar[str | None] = None  # the one of ``audited`` that holds the script's variables
    sees_updates = True  # `before_update` precedes every update. Otherwise a snapshot has to sample the weights
    draws_as_its_framework = False  # the random numbers must be those of a training without expmgr
    block: FrameType | None = None  # the frame whose `with` block holds the script's own training code
    loaders: Part  # the position in the data
    peers: Sequence[int] = ()  # the ranks that read this one's batches, where those may not be its neighbours
    replica_of: Sequence[int] = ()  # these three are recorded in a checkpoint
    configured_ranks: int | None = None
    global_batch: int | None = None

    def __init__(
        self, modules: Mapping[str, torch.nn.Module], device: torch.device, flattening: Flattening | None = None
    ) -> None:
        """Index the models. ``modules`` maps the prefix of each model's weight names to that model."""
        self.flattening = flattening or Fsdp1.if_used(modules)
        self.zero = flattening if isinstance(flattening, Zero) else None
        self.modules, self.device, self.index = modules, device, ModuleIndex(modules, self.flattening.masters())
        self.misfits: dict[str, str] = {}  # why the last load could not give an object its saved state, by its name
        self.borrowed = optimizers.Borrowed()

    @property
    @abstractmethod
    def step(self) -> int:
        """The number of optimizer steps done."""

    @property
    @abstractmethod
    def epoch(self) -> int: ...

    @property
    @abstractmethod
    def is_validating(self) -> bool: ...

    @property
    @abstractmethod
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]: ...

    @property
    @abstractmethod
    def schedulers(self) -> Mapping[str, Any]: ...

    @property
    @abstractmethod
    def weight_keys(self) -> Mapping[str, str]:
        """The keys of a dump that hold a model's state dict, each with the prefix that an export gives its names."""

    @property
    @abstractmethod
    def optimizer_keys(self) -> Collection[str]:
        """The keys of a dump that hold optimizers' state dicts."""

    @abstractmethod
    def metrics(self, *, scored: bool = True) -> dict[str, float]:
        """Return the latest logged values. With ``scored=False``, leave out the scores measured on earlier weights."""

    @abstractmethod
    def audited(self) -> dict[str, object]:
        """Return the objects whose attributes are state, by the names that messages give them."""

    @abstractmethod
    def wrappers(self) -> Sequence[object]:
        """Return the models as training calls them, which may be inside a wrapper such as DDP's."""

    @abstractmethod
    def others(self) -> dict[str, Any]:
        """Return the objects with a state dict that are neither models nor optimizers."""

    @abstractmethod
    def states_of_others(self, checkpoint: Tree) -> Tree:
        """Find the states of ``others`` in a dump."""

    @abstractmethod
    def parts(self) -> Sequence[Part]:
        """Return the front end's own parts, in the order in which they are restored."""

    @abstractmethod
    def data(self) -> Mapping[str, object] | None:
        """Return the loaders, datasets or arrays that training reads from its start, or None if that is not known."""

    @abstractmethod
    def dump(self) -> Tree:
        """Return the state dicts. Their large tensors are the live ones."""

    @abstractmethod
    def mark(self, keep: Copy, *, validating: bool) -> Tree:
        """Return the entries of a dump that can change before the next update, with tensors passed through ``keep``."""

    @abstractmethod
    def load(self, loaded: Loaded) -> None:
        """Load the state dicts, overwriting whatever the script has done on its way to the saved position."""

    @abstractmethod
    def scheduler_steps(self, loaded: Loaded) -> list[int]:
        """Count how often each scheduler would have stepped by now, had it been there from the start."""

    def dump_marked(self, marked: Tree, *, weights_have_moved: bool) -> Tree:
        """Return the state dicts as they were at a snapshot. Buffers and optimizer settings are already rolled back."""
        return self.dump() | marked

    def header(self, checkpoint: Tree) -> Tree:
        """Return the front end's own entries for the header of this dump."""
        return {}

    def why_no_mark(self, *, validating: bool) -> str | None:
        """Return why this boundary could not be saved later, or None. It completes "Nothing is saved, because..."."""
        return None

    def pending_gradients(self, *, from_mark: bool) -> dict[str, torch.Tensor]:
        """Return the gradients that have been summed and not yet applied, by their parameters' names."""
        return {}

    def keys_at_rest(self) -> list[str]:
        """Return the keys of the optimizer states in a dump, if a background save may copy them during the next batch.

        That needs both them and the weights to stay unchanged until ``before_update``.
        """
        return []

    def is_extended(self, header: Tree) -> bool:
        """Tell whether this launch trains to another length than the one that saved the checkpoint's ``header``."""
        return False

    def rebuilds_data(self, loaded: Loaded) -> bool:
        """Tell whether a resume builds its loaders again, in code that may read attributes which training changed."""
        return True

    def lost_on_resume(self) -> Iterable[str]:
        """Describe anything outside the objects that the restored state refers to and that is gone."""
        return ()

    def texts_after_a_step(self) -> dict[str, str]:
        """Return the front end's own fingerprints, by path, to be stored with a checkpoint's proof."""
        return {}

    def sources(self) -> list[object]:
        """Return the objects whose code decides the result."""
        return list(self.audited().values())

    def is_training_code(self, method: str) -> bool:
        """Tell whether a method of this name can run during training."""
        return True

    def saves_itself(self, item: object) -> bool:
        """Tell whether an object has code of its own that puts state into a checkpoint."""
        own = (vars(base) for base in type(item).__mro__ if base is not torch.nn.Module)
        return any("state_dict" in names or "get_extra_state" in names for names in own)

    def is_data(self, item: object) -> bool:
        """Tell whether one of the script's variables is a source of batches, whose position is restored separately."""
        return False

    def is_a_variable(self, function: FunctionType, name: str) -> bool:
        """Tell whether a global or closure variable of a function is among the script's ``variables``."""
        return False

    def unchecked(self) -> Iterable[str]:
        """List the paths under ``audited`` that the framework keeps for itself, or that a part saves."""
        return ()

    def left_out(self) -> Collection[torch.Tensor]:
        """Return the weights that the last dump left out, since every launch builds them alike."""
        return ()

    def owners(self) -> dict[tuple[Any, ...], Any]:
        """Return the objects whose state dicts may hold distributed tensors, by the paths of those in a dump."""
        return {(name,): item for name, item in {**self.modules, **self.others(), **self.optimizers}.items()}

    def own_format(self, checkpoint: Tree) -> "Shards | None":
        """Return the format in which this dump is saved, if the framework has one of its own for shards."""
        return None

    @property
    def is_sharded(self) -> bool:
        """Whether the weights or the optimizer's state are spread over the ranks, as under FSDP2 or ZeRO."""
        return bool(self.flattening.layout) or self.index.is_sharded(self.optimizers.values())

    def hook_states(self) -> dict[str, object]:
        """Name the states of the DDP wrappers' communication hooks, for ``audited``."""
        states = (state for wrapper in self.wrappers() for state in ddp.hook_states(wrapper))
        return {f"communication_hooks.{number}": state for number, state in enumerate(states)}

    def inner_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the optimizers, and all that they wrap."""
        return optimizers.with_inner(self.optimizers)

    @contextmanager
    def loading_optimizers(self, states: Any) -> Iterator[None]:
        """Keep the optimizers' ``param_groups`` and ``state`` objects in place while the block loads ``states``.

        An optimizer on the CPU may adopt tensors of the memory-mapped checkpoint. Those are replaced by copies, after
        the block or after the restore that follows it.
        """
        inner = self.inner_optimizers().values()
        self.borrowed.add(states)
        try:
            with optimizers.loading(inner):
                yield
        finally:
            if not self.borrowed.awaits_restore:
                self.borrowed.release(inner)

    @contextmanager
    def fitting(self, name: str, loaded: Loaded) -> Iterator[None]:
        """Catch an error from the block, which loads the saved state of ``name``, an object other than a model.

        The error is kept in ``misfits`` for the resume's check to report. In a fork it is raised at once.
        """
        self.misfits.pop(name, None)
        try:
            yield
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            self.misfits[name] = f"the saved state of {name} does not fit this launch's ({cause})"
            if loaded.forks:
                raise ExpmgrError(f"In {loaded.name}, {self.misfits[name]}. Add resume.load=weights.") from error

    def prune_again(self, loaded: Loaded) -> None:
        structure.prune_again(self.index, loaded.header.get("structure", {}))

    def regroup(self, loaded: Loaded) -> None:
        structure.regroup(self.index, list(self.optimizers.values()), loaded.header.get("structure", {}))
