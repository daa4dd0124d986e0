"""Reads a stream as the user's loader would, but seeded, and from a saved state if there is one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from expmgr.data.attributes import Attributes, Change
from expmgr.data.fetching import SeededFetcher, SeededIterator
from expmgr.data.inspection import can_report_state, is_indexed, is_plain_loader, loaders_inside
from expmgr.data.source import END, Fetched, LoaderContext, Pass
from expmgr.data.workers import WorkersCopy, WorkerShield, unchanged
from expmgr.platforms.signals import signals_blocked
from expmgr.state.digests import digest_value
from expmgr.state.randomness import RandomStream, capture_rng, derive_seed, restore_rng
from expmgr.state.trees import copied

_CPU = torch.device("cpu")


class StreamReader:
    """Starts each pass over a ``BatchStream``, inside a rebuilt DataLoader if the user's is a plain one."""

    def __init__(self, loader: Any, context: LoaderContext, shield: WorkerShield) -> None:
        self._loader, self._context, self._shield = loader, context, shield
        self._plain = is_plain_loader(loader)
        self.items = loader.dataset if self._plain else loader
        self.num_workers: int = loader.num_workers if self._plain else 0  # of the rebuilt loader
        loaders = [loader] if self._plain else loaders_inside(loader)
        self.loaders_with_workers = [each for each in loaders if each.num_workers]
        persistent = [each for each in self.loaders_with_workers if each.persistent_workers]
        self.workers_copy = WorkersCopy(persistent, context.checks, context.name)
        # A wrapper around map-style loaders has no hidden memory, once the batches of persistent workers are seeded.
        self.wraps_indexed = bool(loaders) and context.seeds_wrapped and all(map(is_indexed, loaders))
        self.seeded_loaders = persistent if self.wraps_indexed else []
        self.is_persistent = bool(persistent) and not self.wraps_indexed
        self._fetchers = [SeededFetcher(each, shield, self.workers_copy) for each in self.seeded_loaders]
        for each, fetcher in zip(self.seeded_loaders, self._fetchers, strict=True):
            vars(each)["_iterator"] = SeededIterator(fetcher, context.rank)
        self._generator = torch.Generator()
        self.reset()

    def reset(self) -> None:
        """Shut down the workers, and forget the stream's position and any loaded state."""
        self.stream = BatchStream(self.items, uses_state=self._context.checks.config.streams != "replay")
        self._inner: Any = self.stream
        self._options: dict[str, Any] = {}
        self._has_started = False
        for fetcher in self._fetchers:
            fetcher.close()

    def start(self, place: Pass, state: Any = None) -> Iterator[Any]:
        # No rank in the seed: as in plain Lightning, ranks that shard one shuffled order must draw the same one.
        seed = derive_seed(self._context.seed, place.epoch, place.cycle)
        self.stream.seed = seed
        self._generator.manual_seed(self._context.seed if self.is_persistent else seed)
        if self._plain:
            self._follow_loader()
        if state is not None:
            self._inner.load_state_dict(copied(state))
        with self._starting(is_first := not self._has_started):
            self._has_started = True
            batches: Iterator[Any] = iter(self._inner)
        return batches if self._plain or not self.loaders_with_workers else self._starting_workers(batches, is_first)

    def with_states(self, batches: Iterator[Any]) -> Iterator[Fetched]:
        inner, resumable = self._inner, self._context.resumable
        return (Fetched(batch, inner.state_dict() if resumable else None) for batch in batches)

    def state(self) -> Any:
        return self._inner.state_dict()

    def close(self) -> None:
        del self._inner, self.stream  # the workers end with their loader
        for loader, fetcher in zip(self.seeded_loaders, self._fetchers, strict=True):
            loader._iterator = None
            fetcher.close()

    def _follow_loader(self) -> None:
        """Take over the user's loader's current options, which a hook may have changed since the last pass."""
        from torchdata.stateful_dataloader import StatefulDataLoader

        stream, batching = self.stream, self._loader.batch_sampler
        stream.collate = self._loader.collate_fn
        if batching is not None:
            stream.batch_size, stream.drop_last = batching.batch_size, batching.drop_last
        if self._options != (options := self._shield.loader_options(self._loader)):
            if self._options:
                self.workers_copy.forget()
            self._has_started = False
            self._options, self._inner = options, StatefulDataLoader(stream, generator=self._generator, **options)
            self.num_workers = self._loader.num_workers

    def _starting_workers(self, batches: Iterator[Any], is_first: bool) -> Iterator[Any]:
        """Yield the batches, shielding the workers from preemption signals while the first batch is read.

        A loader whose ``__iter__`` is a generator starts its workers only then.
        """
        with self._starting(is_first):
            first = list(islice(batches, 1))
        while first:
            yield first.pop()
        yield from batches

    @contextmanager
    def _starting(self, is_first: bool) -> Iterator[None]:
        """Shield the workers that start in this block from notices, including those of a loader that is not rebuilt."""
        with signals_blocked(), ExitStack() as stack:
            if is_first and self.is_persistent and not can_report_state(self.items):  # which a resume loads into them
                stack.enter_context(self.workers_copy.being_made())
            for loader in () if self._plain else self.loaders_with_workers:
                if loader not in self.seeded_loaders:
                    stack.callback(setattr, loader, "worker_init_fn", loader.worker_init_fn)
                    loader.worker_init_fn = self._shield.worker_init_fn(loader)
            yield


class BatchStream(IterableDataset[Any]):
    """Turns a stream's samples into batches, and owns its position in this process or worker.

    A stream may shard or split by the random numbers that it draws, so the generators are not reseeded within a pass. A
    worker's are left as torch and the user's ``worker_init_fn`` set them. In the main process the stream draws from a
    separate ``RandomStream``.
    """

    def __init__(self, items: Any, *, uses_state: bool) -> None:
        self._items, self._uses_state = items, uses_state
        self.seed = 0
        self.collate: Callable[[Any], Any] = unchanged
        self.batch_size: int | None = None
        self.drop_last = False
        self._randomness: AbstractContextManager[None] = nullcontext()
        self._iterator: Any = None
        self._stateful: dict[str, Any] = {}
        self._done, self._ended = 0, False
        self._pending: dict[str, Any] = {}
        self._load: Load | None = None

    def state_dict(self) -> dict[str, Any]:
        own = {name: copied(holder.state_dict()) for name, holder in self._stateful.items()}
        if own:
            with self._randomness:
                own["rng"] = capture_rng(_CPU)
        return own | {"done": self._done, "ended": self._ended}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending = state

    def load_between_passes(self, state: Any) -> None:
        """Load the user's stream's own state now, for the coming pass. ``load_state_dict`` waits for ``__iter__``."""
        self._load = Load(self._items, state)

    def end_pass(self, *, was_read: bool = False) -> None:
        """Drop the pass's iterator, and clear what a loaded state left behind, so that the next pass starts afresh."""
        if self._load and (self._iterator is not None or was_read):
            with self._randomness:
                self._load.clear_leftovers(None if was_read or self._load.was_read else self._iterator)
            self._load = None
        self._iterator, self._stateful = None, {}

    def __iter__(self) -> Iterator[Any]:
        self.end_pass()
        state, self._pending = self._pending, {}
        self._randomness = nullcontext() if get_worker_info() else RandomStream(self.seed)
        self._done, self._ended = state.get("done", 0), state.get("ended", False)
        with self._randomness:
            if "items" in state:
                self._load = Load(self._items, state["items"])
            self._iterator = iter(self._items)
            if "iterator" in state:
                self._iterator.load_state_dict(state["iterator"])
            if "rng" in state:
                restore_rng(state["rng"], _CPU)
        holders = {"items": self._items, "iterator": None if self._iterator is self._items else self._iterator}
        self._stateful = {name: h for name, h in holders.items() if self._uses_state and can_report_state(h)}
        return self._nothing() if self._ended else self._batches(self._done if "rng" in state else 0)

    def _batches(self, number: int) -> Iterator[Any]:
        size, iterator, randomness = self.batch_size or 1, self._iterator, self._randomness
        if self._load:
            self._load.was_read = True
        while not self._ended:
            with randomness:
                samples = _take(iterator, size)
                self._ended = len(samples) < size
                if not samples or (self.drop_last and self._ended):
                    return
                batch = self.collate(samples if self.batch_size else samples[0])
            number += 1
            if number > self._done:
                self._done = number
                yield batch

    def _nothing(self) -> Iterator[Any]:
        """Yield no batch, for a pass that had already ended at the save.

        Some streams treat a state saved at the end of a pass as the start of the next. To find out, this tries to read
        one sample, and loads the state again if it gets one.
        """
        if self._load:
            with self._randomness:
                self._load.was_read = next(self._iterator, END) is END
                if not self._load.was_read:
                    self._load.repeat()
        yield from ()


def own_states(state: Any) -> list[Any]:
    """Extract the user's objects' states from the state of a ``BatchStream``, or of a loader over several."""
    if not isinstance(state, dict):
        return []
    if "done" in state:
        return [state[name] for name in ("items", "iterator") if name in state]
    return [own for value in state.values() for own in own_states(value)]


class Load:
    """Calls a stream's ``load_state_dict``, and can keep that load from affecting later epochs.

    Many streams only store where to start, as in ``self.start = state["index"]``, and never reset it, so every later
    epoch would start there too. ``clear_leftovers`` resets such an attribute: one that the load set to True or to a
    piece of the state, that reading did not change, and that ``state_dict`` does not report.
    """

    def __init__(self, items: Any, state: Any) -> None:
        self._items, self._state = items, state
        self.was_read = False
        before, given = Attributes(items), copied(state)
        items.load_state_dict(given)
        pieces = {digest_value(piece) for piece in _pieces(given)}
        self._notes = [c for c in before.changes() if c.after is True or digest_value(c.after) in pieces]

    def repeat(self) -> None:
        self._items.load_state_dict(copied(self._state))
        self._notes = [note._replace(after=note.attributes.get(note.name)) for note in self._notes]

    def clear_leftovers(self, unread: Iterator[Any] | None) -> None:
        """Reset the attributes that the load has set and the stream has not cleared.

        Given an ``unread`` iterator, first read one sample from it, to see which ones the stream clears by itself.
        """
        leftovers = self._leftovers()
        if leftovers and unread is not None:
            next(unread, END)
            leftovers = [note for note in leftovers if note.stands()]
            self.repeat()
        for note in leftovers:
            note.undo()

    def _leftovers(self) -> list[Change]:
        return [note for note in self._notes if note.stands() and not self._is_reported(note)]

    def _is_reported(self, note: Change) -> bool:
        reported = digest_value(self._items.state_dict())
        note.undo()
        try:
            return digest_value(self._items.state_dict()) != reported
        except Exception:  # state_dict needs the attribute
            return True
        finally:
            note.redo()


def _take(iterator: Iterator[Any], number: int) -> list[Any]:
    """Take up to ``number`` samples. ``islice`` is avoided, since it rewinds a dataset that is its own iterator."""
    samples: list[Any] = []
    while len(samples) < number and (sample := next(iterator, END)) is not END:
        samples.append(sample)
    return samples


def _pieces(state: Any, depth: int = 4) -> Iterator[Any]:
    yield state
    if depth and isinstance(state, dict | list | tuple):
        for child in islice(state.values() if isinstance(state, dict) else state, 100):
            yield from _pieces(child, depth - 1)
