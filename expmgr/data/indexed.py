"""A DataLoader over a map-style dataset: skip indices, never loaded batches."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain, count, cycle, islice, repeat
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from expmgr.data.attributes import Attributes
from expmgr.data.digests import Contents
from expmgr.data.inspection import is_stateful, owned_generators
from expmgr.data.regrouping import Regrouping, whole_order
from expmgr.data.source import END, Fetched, LoaderContext, Pass, Source, fields_of
from expmgr.data.workers import WorkerShield
from expmgr.platforms.signals import signals_blocked
from expmgr.state.randomness import RandomStream, derive_seed, digest_generators, seeded

_BATCHES_AT_A_TIME = 32

Task = tuple[int, Any]  # a seed, and the indices to load under it


class IndexedSource(Source):
    """Reads a map-style DataLoader. It seeds the order and each batch, and resumes by skipping indices."""

    def __init__(self, loader: "DataLoader[Any]", context: LoaderContext) -> None:
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._order = self._live_order = _describe_order(loader)
        super().__init__(loader, context, WorkerShield())
        if context.configured_ranks and self._order and _is_dealt_out(self._order, context.world_size):
            self._order, ranks = context.configured_order or self._order, (context.configured_ranks, context.world_size)
            self.regrouping = Regrouping(self._order, len(self.loader.dataset), loader.drop_last, *ranks)
        self._sampler_generators = owned_generators(self._sampler, skip=loader.dataset)
        fetch_generators = owned_generators(loader.dataset, loader.collate_fn, loader.generator)
        context.salts.setdefault("order", digest_generators(self._sampler_generators))
        context.salts.setdefault("fetch", digest_generators(fetch_generators))
        if context.resumable and is_stateful(loader) and is_stateful(loader.dataset):
            context.inexact(f"the state_dict of the map-style dataset in {context.name} is not saved")
        self._tasks, self._has_been_read = _Tasks(), False
        self._batches_of = _Fetch(loader)
        self._options: dict[str, Any] = {}
        self._inner: DataLoader[Any] | None = None
        self._as_read_ahead: Attributes | None = None
        # Persistent workers keep the dataset as it was when they started, and new ones would not.
        self._as_workers_saw: Attributes | None = None
        self._stale: list[str] = []
        # After a resize: the old order, how many of its samples were used, and at which batch the new ranks took over.
        self._carried: dict[str, Any] | None = None

    def begin(self, epoch: int, cycle: int = 0) -> None:
        super().begin(epoch, cycle)
        self._carried = self._as_read_ahead = None

    def next(self) -> Any:
        if self._as_read_ahead:
            self._as_read_ahead.restore()
            self._as_read_ahead = None
        return super().next()

    def state(self) -> dict[str, Any]:
        return super().state() | {"order": self._order, "carried": self._carried, "stale": self._stale}

    def with_next_batches(self, state: dict[str, Any], held: Sequence[Any], most: float) -> dict[str, Any]:
        self._note_stale_attributes()
        return super().with_next_batches(state, held, most) | {"stale": self._stale}

    def load(self, state: dict[str, Any], *, is_resized: bool = False) -> None:
        super().load(state, is_resized=is_resized)
        self._carried = state.get("carried")
        if self._expected and self._expected.done != self.place.done:
            self._expected = None
        if state.get("stale") and not self._expected:
            self.context.checks.departs(
                f"the persistent workers of {self.context.name} had not seen a change to the dataset's "
                f"{', '.join(state['stale'])}, and new ones do. Set persistent_workers=False"
            )

    def finish_restored_pass(self) -> None:
        if not self._restored:
            return
        self._restored = False
        self._recall()
        if self._may_remember():
            self._replay(self.place)
        if self.loader.persistent_workers:  # start them now: uninterrupted, they predate the coming hooks
            self._start(iter(()))

    def resize(self, state: dict[str, Any], old_world_size: int, old_configured: int) -> None:
        """Go on with the same batches if they can be regrouped. Otherwise deal out the rest of the old order."""
        context, order = self.context, state.get("order")
        is_dealt_out = order and (_is_dealt_out(order, old_configured) or old_world_size != old_configured)
        if not (self._order and is_dealt_out and _is_dealt_out(self._live_order, context.world_size)):
            return super().resize(state, old_world_size, old_configured)
        self._memory, self._expected = 0, None
        is_alike = order == self._order and order["batch_size"] == self.loader.batch_size
        if old_configured == (context.configured_ranks or context.world_size) and is_alike and not self._carried:
            done = math.ceil(self.place.done * old_world_size / context.world_size)
            self.place = self.place._replace(done=done if self.regrouping else min(done, len(self.loader)))
            return None
        if context.configured_ranks or old_configured == context.world_size:  # the front end expects the same batches
            context.checks.refuse_resize(f"has other ranks now, and {context.name} has another sampler or batch size")
        if self.place.done == 0 and not self._carried:
            return None
        carried = self._carried or {"order": state["order"], "used": 0, "first_batch": 0}
        since = (self.place.done - carried["first_batch"]) * state["order"]["batch_size"] * old_world_size
        used = min(carried["used"] + since, len(self.loader.dataset))
        mine = range(math.ceil((len(self.loader.dataset) - used) / self.context.world_size))
        first_batch = len(self.loader) - len(BatchSampler(mine, self.loader.batch_size, self.loader.drop_last))
        self._carried = {"order": carried["order"], "used": used, "first_batch": first_batch}
        self.place = self.place._replace(done=first_batch)
        return None

    def close(self) -> None:
        super().close()
        self._inner = None  # persistent workers end with their loader

    def _open(self, place: Pass) -> Iterator[Fetched]:
        restored, self._restored = self._restored, False
        if restored:
            self._recall()
        batches = map(Fetched, self._start(self._tasks_of(place)))
        if not (restored and self._expected):
            return batches
        first = next(batches, None) or Fetched(END)
        fix = "Seed the dataset's randomness, and set what it depends on at each epoch's start"
        if self.loader.persistent_workers:
            fix = "Persistent workers keep the dataset as it was when they started: set persistent_workers=False"
        self._report(self._expected.difference([fields_of(first)], self.context.checks.config.unchecked), fix)
        return chain([first], batches)

    def _tasks_of(self, place: Pass) -> Iterator[Task]:
        context = self.context
        seed_of = cache(partial(derive_seed, context.seed, context.salts["fetch"], place.epoch, place.cycle))
        batches: Iterator[tuple[int, int, Any]] = zip(repeat(context.rank), count(place.done), self._indices(place))
        if (regrouping := self.regrouping) and not self._carried:
            whole = whole_order(regrouping.order, regrouping.size, place.epoch, self._order_seed(place))
            batches = regrouping.batches(whole, context.rank, place.done)
        return ((derive_seed(seed_of(rank), number), indices) for rank, number, indices in batches)

    def _start(self, tasks: Iterator[Task]) -> Iterator[Any]:
        """Start loading ``tasks``. The inner loader is rebuilt if a hook has changed the user's worker options."""
        self._tasks.pending = tasks
        self._batches_of.collate, self._batches_of.searched_by = self.loader.collate_fn, 0
        if self._options != (options := self._shield.loader_options(self.loader)) or self._inner is None:
            # Its own generator, so that starting workers draws nothing from the global one.
            self._inner = DataLoader(self._batches_of, sampler=self._tasks, generator=torch.Generator(), **options)
            self._options = options
            self._as_workers_saw = Attributes(self.loader.dataset) if options["persistent_workers"] else None
        with signals_blocked():
            return iter(self._inner)

    def _fetch(self) -> Fetched:
        """Fetch a batch. The first one shows what the dataset loads for itself, which is no state of training."""
        if self._has_been_read or self.loader.num_workers:
            return super()._fetch()
        self._has_been_read, before = True, Attributes(self.loader.dataset)
        fetched = super()._fetch()
        self.context.checks.loaded.update(before.loaded())
        return fetched

    def _read_ahead(self) -> None:
        """Read a batch early for a save. What that changes in the dataset is undone until the batch is handed out."""
        if self.loader.num_workers:
            return super()._read_ahead()
        before = Attributes(self.loader.dataset)
        try:
            return super()._read_ahead()
        finally:
            self._as_read_ahead = Attributes(self.loader.dataset)
            before.restore()

    def _note_stale_attributes(self) -> None:
        if self._as_workers_saw:
            self._stale = sorted({change.name for change in self._as_workers_saw.changes()})

    def _indices(self, place: Pass) -> Iterator[Any]:
        """Yield each batch's indices. Reading ahead runs the sampler to its end, whether or not workers prefetch."""
        if self._carried:
            yield from islice(
                self._carried_batches(place, self._carried), place.done - self._carried["first_batch"], None
            )
            return
        stream = RandomStream(self._order_seed(place), self._sampler_generators)
        # Torch's own samplers have no side effects, so read them in bulk: swapping generators per batch is slow.
        at_a_time = _BATCHES_AT_A_TIME if self._order else 1
        with stream:
            drawn = islice(iter(self._sampler), place.done, None)
            following = list(islice(drawn, at_a_time))
        while following:
            with stream:
                current, following = following, list(islice(drawn, at_a_time))
            yield from current

    def _carried_batches(self, place: Pass, carried: dict[str, Any]) -> Iterable[list[int]]:
        order, size, world_size = carried["order"], len(self.loader.dataset), self.context.world_size
        rest = iter(whole_order(order, size, place.epoch, self._order_seed(place))[carried["used"] :])
        head = list(islice(rest, world_size))
        padded = chain(head, rest, islice(cycle(head), (carried["used"] - size) % world_size))
        return BatchSampler(
            islice(padded, self.context.rank, None, world_size), self.loader.batch_size, self.loader.drop_last
        )

    def _order_seed(self, place: Pass) -> int:
        """The same on every rank: a distributed sampler deals out one shared order."""
        return derive_seed(self.context.seed, self.context.salts["order"], place.epoch, place.cycle)

    def _replay(self, earlier: Pass) -> None:
        with seeded(self._order_seed(earlier), self._sampler_generators):
            deque(islice(self._sampler, earlier.done + 1), maxlen=0)

    def _may_remember(self) -> bool:
        return self._order is None

    def _visible_memory(self) -> Contents | None:
        return Contents(self._sampler, skip=self.loader.dataset, memory=True) if self._may_remember() else None

    def _content(self) -> Contents:
        return Contents(self.loader.dataset)

    def _sizes(self) -> dict[str, Any]:
        dataset = self.loader.dataset
        return {"size": len(dataset) if hasattr(dataset, "__len__") else None, "batch size": self.loader.batch_size}


class _Tasks:
    """A loader with persistent workers is built once, so each pass's tasks are handed to it through this."""

    def __init__(self) -> None:
        self.pending: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.pending


class _Fetch(Dataset[Any]):
    """Loads and collates a batch under its own seed, so that the worker that does it makes no difference."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._dataset: Any = loader.dataset
        self.collate: Callable[[Any], Any] = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._generators: list[Any] = []
        self.searched_by = 0

    def __getitem__(self, task: Task) -> Any:
        seed, indices = task
        if self.searched_by != os.getpid():  # a worker_init_fn may have made new ones
            self.searched_by, self._generators = os.getpid(), owned_generators(self._dataset, self.collate)
        # Torch's own code draws nothing as it stacks rows, and swapping the generators costs a fast step 3%.
        only_stacks = type(self._dataset) in (torch.Tensor, TensorDataset) and self.collate is default_collate
        with nullcontext() if only_stacks else seeded(seed, self._generators):
            if not self._batched:
                return self.collate(self._dataset[indices])
            if getattr(self._dataset, "__getitems__", None):
                return self.collate(self._dataset.__getitems__(indices))
            return self.collate([self._dataset[index] for index in indices])


def _is_dealt_out(order: dict[str, Any] | None, ranks: int) -> bool:
    """Tell whether this many ranks share out one order, as against each reading all of it."""
    return order is not None and (ranks == 1 or order["kind"] == "distributed")


def _describe_order(loader: "DataLoader[Any]") -> dict[str, Any] | None:
    """Describe the sampler well enough to redraw its order at another world size. None unless it is torch's own."""
    sampler = loader.sampler
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        return None
    order: dict[str, Any] = {"batch_size": loader.batch_size}
    if type(sampler) is SequentialSampler:
        return order | {"kind": "sequential"}
    if type(sampler) is DistributedSampler:
        order |= {"kind": "distributed", "shuffle": sampler.shuffle, "seed": sampler.seed}
        return order | {"drop_last": True} if sampler.drop_last else order
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return order | {"kind": "random", "generator": sampler.generator is not None}
    return None
