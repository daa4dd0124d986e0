"""What every kind of loader shares: a place within a pass, and the way back to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.sharedctypes import RawValue
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from expmgr.platforms.signals import listened_for, obey_only_when
from expmgr.state.randomness import derive_seed

END: Any = object()

_WORKER_OPTIONS = (
    *("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context"),
    *("pin_memory", "timeout"),
)


class Pass(NamedTuple):
    """One trip through a loader. A short loader beside a long one makes several in an epoch."""

    epoch: int
    cycle: int = 0
    done: int = 0  # batches
    ended: bool = False


@dataclass(frozen=True)
class LoaderContext:
    seed: int
    rank: int
    world_size: int
    inexact: Callable[[str], None]
    name: str = "the training loader"
    resumable: bool = True  # a validation always runs whole, so its loaders keep no place
    # Digests of the generators that the loader owns, as first seen, so that the user's own seeds still count.
    salts: dict[str, int] = field(default_factory=dict)

    def numbered(self, index: int, salts: dict[str, int]) -> "LoaderContext":
        name = f"{self.name} at index {index}" if index else self.name
        return replace(self, seed=derive_seed(self.seed, index), name=name, salts=salts)


class Source(ABC):
    """Reads one loader. Nothing is started until a batch is asked for."""

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        self.loader, self.context = loader, context
        self.place = Pass(-1)
        self._earlier: tuple[Pass, ...] = ()
        self._memory = 0
        self._batches: Iterator[Any] | None = None
        self._restored = False
        self._in_use = RawValue("b", True)  # while it is set, workers disregard signals
        self._data = self._describe_data() if context.resumable else {}

    def begin(self, epoch: int, cycle: int = 0) -> None:
        if self._restored:
            self._recall()
            self._replay_if_remembered()
            if self._may_remember():
                self._set_epoch(epoch)
        if self.context.resumable:
            if self.place.epoch >= 0 and self._may_remember():
                self._earlier += (self.place,)
            self._memory = self._digest_memory()
        self._in_use.value = False
        self.place, self._batches = Pass(epoch, cycle), None
        self._in_use.value = True

    def next(self) -> Any:
        """The next batch, or END."""
        if self.place.ended:
            return END
        if self._batches is None:
            if self._restored:
                self._recall()
            self._batches = self._open(self.place)
        batch = next(self._batches, END)
        self.place = self.place._replace(ended=True) if batch is END else self.place._replace(done=self.place.done + 1)
        return batch

    def state(self) -> dict[str, Any]:
        """Taken at every step, so it shares what is immutable."""
        return {"place": self.place, "earlier": self._earlier, "memory": self._memory, "data": self._data}

    def load(self, state: dict[str, Any]) -> None:
        self.place, self._memory = Pass(*state["place"]), state["memory"]
        self._earlier = tuple(Pass(*earlier) for earlier in state["earlier"])
        self._batches, self._restored = None, True
        for what, old in state["data"].items():
            if (new := self._data.get(what, old)) != old:
                change = "has changed" if what == "content" else f"has changed from {old} to {new}"
                self.context.inexact(f"the {what} of the data in {self.context.name} {change}")

    def resize(self, state: dict[str, Any], old_world_size: int) -> None:
        """After ``load``, move to the place that stands for the same share of the epoch."""
        self.place = self.place._replace(done=self.place.done * old_world_size // self.context.world_size)
        self.context.inexact(f"{self.context.name} may repeat or skip samples in the rest of this epoch")

    def close(self) -> None:
        self._in_use.value, self._batches = False, None

    def _worker_options(self) -> dict[str, Any]:
        """For a loader of ready-made batches that runs on the workers which the user asked for."""
        start = _WorkerStart(self.loader.dataset, self.loader.worker_init_fn, listened_for(), self._in_use)
        theirs = {name: getattr(self.loader, name) for name in _WORKER_OPTIONS}
        return theirs | {"batch_size": None, "collate_fn": unchanged, "worker_init_fn": start}

    def _recall(self) -> None:
        """A loader that remembers its earlier passes is taken through them again, until it is as it was."""
        self._restored = False
        always = self._memory_is_hidden()
        if not always and self._digest_memory() == self._memory:
            return
        for earlier in self._earlier:
            self._set_epoch(self.place.epoch)
            if not always and self._digest_memory() == self._memory:
                return
            self._set_epoch(earlier.epoch)
            self._replay(earlier)
        self._set_epoch(self.place.epoch)
        if not always and self._digest_memory() != self._memory:
            self.context.inexact(f"{self.context.name} holds state that a replay of its earlier epochs did not restore")

    def _replay_if_remembered(self) -> None:
        """The restored pass is over without having been opened here, but what it left behind may matter."""
        if self._may_remember():
            self._replay(self.place)

    def _set_epoch(self, epoch: int) -> None:
        for owner in (self.loader, getattr(self.loader, "batch_sampler", None)):
            if callable(set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None)):
                set_epoch(epoch)

    def _memory_is_hidden(self) -> bool:
        return False

    @abstractmethod
    def _open(self, place: Pass) -> Iterator[Any]:
        """The pass's batches from ``place.done`` on."""

    @abstractmethod
    def _replay(self, earlier: Pass) -> None: ...

    @abstractmethod
    def _may_remember(self) -> bool: ...

    @abstractmethod
    def _digest_memory(self) -> int: ...

    @abstractmethod
    def _describe_data(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class _WorkerStart:
    dataset: Any
    users_own: Callable[[int], None] | None
    signals: frozenset[Any]
    in_use: Any

    def __call__(self, worker_id: int) -> None:
        obey_only_when(lambda: not self.in_use.value, self.signals)
        # The user's code expects its own dataset there, and the record refuses plain assignment.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.users_own:
            self.users_own(worker_id)


def unchanged(batch: Any) -> Any:
    return batch
