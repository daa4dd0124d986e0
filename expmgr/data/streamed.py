"""An IterableDataset, or any other iterable of batches: resumed by its own state, or else by replay."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from expmgr.console import count
from expmgr.data.inspection import digest_arrays, digest_memory, is_stateful
from expmgr.data.source import END, LoaderContext, Pass, Source, unchanged
from expmgr.platforms.signals import signals_blocked
from expmgr.state.randomness import RandomStream, capture_rng, derive_seed, restore_rng
from expmgr.state.trees import copied

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


def is_plain_loader(loader: Any) -> bool:
    """Whether its dataset and options say all that it does, so that it can be rebuilt from them."""
    return isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


class StreamedSource(Source):
    def __init__(self, loader: Any, context: LoaderContext) -> None:
        plain = is_plain_loader(loader)
        self._items = loader.dataset if plain else loader
        self._workers = loader.num_workers if plain else 0
        self._persistent = bool(self._workers and loader.persistent_workers)
        super().__init__(loader, context)
        self._generator = torch.Generator()
        self._stream = _Stream(self._items)
        self._inner: Any = self._stream
        if plain:
            from torchdata.stateful_dataloader import StatefulDataLoader

            self._stream = _Stream(self._items, loader.collate_fn, loader.batch_size, loader.drop_last)
            self._inner = StatefulDataLoader(self._stream, generator=self._generator, **self._worker_options())
        # The state after the last batch handed out, and its pass. That is the previous one until this one yields.
        self._last: tuple[Pass, Any] | None = None

    def next(self) -> Any:
        batch = super().next()
        if self.context.resumable and batch is not END:
            self._last = self.place, self._inner.state_dict()
        elif self._last and self._last[0][:2] == self.place[:2]:
            self._last = self.place, self._last[1]
        return batch

    def state(self) -> dict[str, Any]:
        return super().state() | {"last": self._last, "workers": self._workers}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._last = (Pass(*state["last"][0]), state["last"][1]) if state.get("last") else None
        if state.get("workers", self._workers) != self._workers:
            self._last = None
            self.context.inexact(
                f"{self.context.name} streams through {count(self._workers, 'worker')} instead of {state['workers']}"
            )
        if self.place.done and not isinstance(self._items, Sequence) and not self._has_own_state():
            log.warning(
                "%s is read again from the start of the epoch to skip %d batches. "
                "Give it state_dict and load_state_dict to save that time.",
                type(self._items).__name__,
                self.place.done,
            )

    def resize(self, state: dict[str, Any], old_world_size: int) -> None:
        super().resize(state, old_world_size)
        self._last, self._earlier, self._memory = None, (), self._digest_memory()

    def close(self) -> None:
        super().close()
        del self._inner  # the workers end with their loader

    def _open(self, place: Pass) -> Iterator[Any]:
        # Loading a state starts new workers, which would have forgotten the passes that were just replayed.
        if place.done and self._last and (self._has_own_state() or not self._persistent):
            return self._start(place, self._last[1])
        return islice(self._start(place), place.done, None)

    def _start(self, place: Pass, state: Any = None) -> Iterator[Any]:
        # No rank in the seed: as in plain Lightning, ranks that shard one shuffled order must draw the same one.
        seed = derive_seed(self.context.seed, place.epoch, place.cycle)
        self._stream.seed = seed
        self._generator.manual_seed(self.context.seed if self._persistent else seed)
        if state is not None:
            self._inner.load_state_dict(copied(state))
        with signals_blocked():
            batches: Iterator[Any] = iter(self._inner)
        return batches

    def _recall(self) -> None:
        if not self._has_own_state():
            return super()._recall()
        self._restored = False
        if self.place.done == 0:
            self._finish_last_pass()
        return None

    def _replay_if_remembered(self) -> None:
        if self._has_own_state():
            self._finish_last_pass()
        elif self._memory_is_hidden() or not self._workers:
            self._replay(self.place)

    def _finish_last_pass(self) -> None:
        """A state from the end of a pass would yield an empty epoch, unless that pass is first run out."""
        if self._last:
            batches = self._start(*self._last)
            if self._last[0].ended:
                deque(batches, maxlen=0)

    def _replay(self, earlier: Pass) -> None:
        if not isinstance(self._items, Sequence):
            log.warning("Reading epoch %d of %s again, in case it remembers it.", earlier.epoch, self.context.name)
            deque(islice(self._start(earlier), earlier.done + earlier.ended), maxlen=0)

    def _has_own_state(self) -> bool:
        return is_stateful(self._items) or is_stateful(self.loader)

    def _may_remember(self) -> bool:
        return not self._has_own_state()

    def _memory_is_hidden(self) -> bool:
        return self._persistent or isinstance(self._items, Iterator)

    def _digest_memory(self) -> int:
        visible = self._may_remember() and not self._memory_is_hidden()
        return digest_memory(self._items, generators=True) if visible else 0

    def _describe_data(self) -> dict[str, Any]:
        data = {} if self._has_own_state() else {"content": digest_arrays(self._items)}
        with suppress(TypeError, NotImplementedError):
            data["size"] = len(self._items)
        return data


class _Stream(IterableDataset[Any]):
    """Makes the batches, in whichever process it runs, and knows how far it has come.

    A stream may shard or split by the random numbers that it draws, so they are not reseeded within a pass. A worker's
    are left as torch and the user's ``worker_init_fn`` set them; in the main process they are a stream of their own.
    """

    def __init__(
        self,
        items: Any,
        collate: Callable[[Any], Any] = unchanged,
        batch_size: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self._items, self._collate, self._batch_size, self._drop_last = items, collate, batch_size, drop_last
        self.seed = 0
        self._randomness: AbstractContextManager[None] = nullcontext()
        self._iterator: Any = None
        self._done = 0
        self._pending: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        holders = {"items": self._items, "iterator": None if self._iterator is self._items else self._iterator}
        own = {name: copied(holder.state_dict()) for name, holder in holders.items() if is_stateful(holder)}
        if own:
            with self._randomness:
                own["rng"] = capture_rng(_CPU)
        return own | {"done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending = state

    def __iter__(self) -> Iterator[Any]:
        state, self._pending = self._pending, {}
        self._randomness = nullcontext() if get_worker_info() else RandomStream(self.seed)
        with self._randomness:
            if "items" in state:
                self._items.load_state_dict(state["items"])
            self._iterator = iter(self._items)
            if "iterator" in state:
                self._iterator.load_state_dict(state["iterator"])
            if "rng" in state:
                restore_rng(state["rng"], _CPU)
        self._done = state.get("done", 0)
        return self._batches(self._done if "rng" in state else 0)

    def _batches(self, number: int) -> Iterator[Any]:
        size, iterator, randomness = self._batch_size or 1, self._iterator, self._randomness
        while True:
            with randomness:
                samples = list(islice(iterator, size))
                if not samples or (self._drop_last and len(samples) < size):
                    return
                batch = self._collate(samples if self._batch_size else samples[0])
            number += 1
            if number > self._done:
                self._done = number
                yield batch
