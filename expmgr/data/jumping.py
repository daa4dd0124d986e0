"""Moves a stream to a saved state in the middle of a pass, without changing the loader around it.

The wrappers around a stream fetch ahead, and pad an epoch's last batch with its first. So a resume starts the pass as
usual, reads its first batch, and only then loads the state, which is called a *jump*. In the main process that is one
call. Workers get their states as they start, and each jumps after its first few batches, which the main process drops.
"""

import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
import wrapt
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from expmgr.data.draws import Generators
from expmgr.data.inspection import can_report_state, is_plain_loader, is_stateful
from expmgr.data.source import END
from expmgr.data.stream import Load
from expmgr.state.trees import copied, is_plain, leaves_by_path

_KEY = "expmgr: stamp"


class _Stamp(NamedTuple):
    """Describes a worker's position and state just after one of its batches."""

    worker: int
    batches: int  # in this pass
    has_ended: bool
    states: bytes | None  # the stream's and the generators', pickled so that a loader does not look inside
    has_jumped: bool = False


class Jumper:
    """Records a stream's position, and takes the stream back to it on a resume. Use ``of`` to make one."""

    def __init__(self, loader: Any, holder: Any, ranks: int) -> None:
        self._loader, self._holder, self._ranks = loader, holder, ranks
        self.stream, self._kind, self._collate = holder.dataset, type(loader), loader.collate_fn
        self._proxy = vars(holder)["dataset"] = _Stream(self.stream, {})
        self._stamps: dict[int, _Stamp] = {}  # in the order in which the workers last gave a batch
        self._drops_batches = False
        if loader.num_workers:
            loader.collate_fn = _Stamping(self._proxy, self._collate)
            loader.__class__ = type(self._kind.__name__, (self._kind,), {"__iter__": lambda _: self._unstamped()})

    @classmethod
    def of(cls, loader: Any, ranks: int) -> "Jumper | None":
        """Make a jumper for an ordinary DataLoader over a stream with a ``state_dict``. Return None for any other."""
        if not is_plain_loader(loader) or is_stateful(loader) or not isinstance(loader.dataset, IterableDataset):
            return None
        is_accelerates = type(loader.dataset).__name__ == "IterableDatasetShard"
        holder: Any = loader.dataset if is_accelerates else loader
        return cls(loader, holder, ranks) if can_report_state(holder.dataset) else None

    def close(self) -> None:
        vars(self._holder)["dataset"] = self.stream
        if type(self._loader) is not self._kind:
            self._loader.__class__, self._loader.collate_fn = self._kind, self._collate

    def pass_begins(self) -> None:
        self._proxy.end_pass()
        self._stamps, self._drops_batches = {}, False

    def place(self) -> Any:
        """Return the stream's position in a cheap form, since this runs at every step.

        For a save, pass it to ``for_storage``.
        """
        return list(self._stamps.values()) if self._loader.num_workers else self.state()

    def state(self) -> dict[str, Any] | None:
        """Return the state of this process's copy of the stream, or None if it has none to give."""
        try:
            return {"stream": copied(self.stream.state_dict())}
        except Exception:
            return None

    def for_storage(self, place: Any) -> dict[str, Any] | None:
        """Convert a position to a form that a safe load accepts, or return None if there is none."""
        if isinstance(place, list):
            if not all(stamp.states for stamp in place):
                return None
            stamps = [(*stamp[:3], *pickle.loads(stamp.states)) for stamp in place]
            place = {"workers": self._loader.num_workers, "stamps": stamps}
        return place if _is_data(place) else None

    def can_reach(self, place: dict[str, Any] | None) -> bool:
        if place is None or place.get("workers", 0) != self._loader.num_workers:
            return False
        counts = [batches for _, batches, *_ in place.get("stamps", ())]
        return not counts or max(counts) > self._lead + 1

    def load_before_the_pass(self, place: dict[str, Any]) -> None:
        self._proxy.load(place["stream"])

    def aim_at(self, place: dict[str, Any]) -> None:
        """Set the saved position that ``jump`` will load. Call it before the loader starts this pass's workers."""
        self._target, stamps = place, place.get("stamps", ())
        last = stamps[-1][0] if stamps else -1
        # Workers take turns. Those up to the one that gave the last batch give one more, so that the next follows.
        self._proxy._self_plans = {stamp[0]: (self._lead + (stamp[0] <= last), stamp) for stamp in stamps}

    def jump(self) -> None:
        """Make the stream's next batch the one that followed the saved position."""
        place, self._proxy._self_plans = self._target, {}
        if "stream" in place:
            if self._proxy._self_iterator is not None:  # where rank 0 reads for all, the others' is idle
                self._proxy.load(place["stream"])
        else:
            self._drops_batches = True
            stamps = (_Stamp(worker, n, ended, pickle.dumps(states)) for worker, n, ended, *states in place["stamps"])
            self._stamps = {stamp.worker: stamp for stamp in stamps}

    def give_up(self) -> None:
        """Abandon a jump that has led to the wrong batches. The caller restores the stream's attributes."""
        self._proxy.forget()
        self._stamps, self._drops_batches = {}, False
        vars(self._loader)["_iterator"] = None  # persistent workers

    @property
    def _lead(self) -> int:
        """The number of batches that each worker yields from the epoch's start, on a resume, before it loads its state.

        The wrappers around the loader keep the epoch's first batch for padding, and fetch one ahead. So the workers
        together must first yield two batches for each rank.
        """
        return math.ceil(2 * self._ranks / max(1, self._loader.num_workers))

    def _unstamped(self) -> Iterator[Any]:
        return self._without_stamps(DataLoader.__iter__(self._loader))

    def _without_stamps(self, batches: Iterator[Any]) -> Iterator[Any]:
        for stamped in batches:
            stamp = _Stamp(*stamped[_KEY])
            if stamp.has_jumped or not self._drops_batches:
                self._stamps.pop(stamp.worker, None)
                self._stamps[stamp.worker] = stamp
                yield stamped["batch"]


class _Stream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Wraps an IterableDataset, so that a state can be loaded in the middle of a pass.

    The iterator that it hands out stays valid when the dataset's own iterator is replaced.
    """

    def __init__(self, stream: Any, plans: dict[int, tuple[int, Any]]) -> None:
        super().__init__(stream)
        self._self_plans = plans  # by worker: after how many batches to jump, and where to
        self._self_batches = 0
        self._self_iterator: Any = None
        self.forget()

    def __reduce_ex__(self, _: Any) -> Any:  # for workers that are not forked
        return _Stream, (self.__wrapped__, self._self_plans)

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() and self._self_iterator is not None:  # a persistent worker's next pass
            self._self_plans = {}
            self.end_pass()
        self._self_batches, self._self_has_ended, self._self_has_jumped = 0, False, False
        self._self_iterator = iter(self.__wrapped__)
        return self._samples()

    def forget(self) -> None:
        self._self_iterator = None
        self._self_loads: list[Load] = []
        self._self_pending: Any = END
        self._self_has_ended = self._self_has_jumped = False

    def load(self, state: Any) -> None:
        """Load a state. In the middle of a pass, the load is put off until the next sample is asked for."""
        if self._self_iterator is None:
            self._self_loads.append(Load(self.__wrapped__, state))
        else:
            self._self_pending = state

    def end_pass(self) -> None:
        if self._self_iterator is not None:
            for load in reversed(self._self_loads):
                load.clear_leftovers(None)
            self.forget()

    def _samples(self) -> Iterator[Any]:
        while self._self_pending is not END or not self._self_has_ended:
            try:
                if self._self_pending is not END:
                    self._take_pending_state()
                sample = next(self._self_iterator, END)
            except Exception:
                # An error just after a jump ends the pass, since other ranks may be waiting for this batch. The
                # check then fails, and the replay raises it again if the jump was not its cause.
                if self._self_pending is END:
                    raise
                sample = END
            self._self_pending, self._self_has_ended = END, sample is END
            if sample is not END:
                yield sample

    def _take_pending_state(self) -> None:
        if isinstance(self._self_iterator, GeneratorType):  # now, since its `finally` may change the stream
            self._self_iterator.close()
        self._self_loads.append(Load(self.__wrapped__, self._self_pending))
        self._self_iterator, self._self_has_jumped = iter(() if self._self_has_ended else self.__wrapped__), True


def _is_data(state: Any) -> bool:
    """Tell whether a safe load accepts a state. One that it refuses would make the whole checkpoint unloadable."""

    def is_safe(leaf: Any) -> bool:
        if type(leaf) in (deque, set):
            return _is_data(list(leaf))
        return leaf.dtype.kind in "biuf" if type(leaf) is np.ndarray or isinstance(leaf, np.generic) else is_plain(leaf)

    return all(map(is_safe, leaves_by_path(state).values()))


class _Stamping(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Wraps the ``collate_fn`` in a worker. It attaches the worker's state to each batch, and triggers its jump."""

    def __init__(self, stream: _Stream, collate: Callable[[Any], Any]) -> None:
        super().__init__(collate)
        self._self_stream = stream
        self._self_generators: Generators | None = None

    def __reduce_ex__(self, _: Any) -> Any:
        return _Stamping, (self._self_stream, self.__wrapped__)

    def __call__(self, samples: Any) -> Any:
        batch, stream, worker = self.__wrapped__(samples), self._self_stream, get_worker_info()
        if worker is None:
            return batch
        generators = self._self_generators = self._self_generators or Generators(stream.__wrapped__, self.__wrapped__)
        stream._self_batches += 1
        try:
            states = pickle.dumps((stream.__wrapped__.state_dict(), generators.states()))
        except Exception:
            states = None
        stamp = worker.id, stream._self_batches, stream._self_has_ended, states, stream._self_has_jumped
        lead, saved = stream._self_plans.get(worker.id, (0, ()))
        if stream._self_batches == lead and not stream._self_has_ended:
            _, stream._self_batches, stream._self_has_ended, state, drawn = saved
            stream.load(state)
            generators.put_back(drawn)
            stream._self_plans = {}
        return {"batch": batch, _KEY: stamp}
