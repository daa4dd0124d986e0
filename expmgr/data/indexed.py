"""Resumes a DataLoader over a map-style dataset by skipping indices, without loading the skipped batches."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import chain, count, cycle, islice, repeat
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from expmgr.data.attributes import Attributes
from expmgr.data.digests import Contents
from expmgr.data.fetching import SeededFetcher, Task
from expmgr.data.inspection import is_stateful, owned_generators, sampler_of, stated_length
from expmgr.data.regrouping import Regrouping, whole_order
from expmgr.data.source import END, Fetched, LoaderContext, Memory, Pass, Source, fields_of
from expmgr.data.workers import WorkersCopy
from expmgr.state.randomness import RandomStream, derive_seed, digest_generators, seeded

_BATCHES_AT_A_TIME = 32


class IndexedSource(Source):
    """Reads a map-style DataLoader. It seeds the order and each batch, and resumes by skipping indices."""

    def __init__(self, loader: "DataLoader[Any]", context: LoaderContext) -> None:
        super().__init__(loader, context)
        self._sampler = sampler_of(loader)
        self._order = self._live_order = _describe_order(loader)
        self._memory = None if self._order else Memory(Contents(self._sampler, skip=loader.dataset, memory=True))
        self.workers_copy = WorkersCopy([loader], context.checks, context.name)
        if context.resumable:
            sizes = {"size": stated_length(loader.dataset), "batch size": loader.batch_size}
            self._describe_data(sizes, Contents(loader.dataset))
        if context.configured_ranks and self._order and _is_dealt_out(self._order, context.world_size):
            self._order, ranks = context.configured_order or self._order, (context.configured_ranks, context.world_size)
            self.regrouping = Regrouping(self._order, len(self.loader.dataset), loader.drop_last, *ranks)
        self._sampler_generators = owned_generators(self._sampler, skip=loader.dataset)
        fetch_generators = owned_generators(loader.dataset, loader.collate_fn, loader.generator)
        context.salts.setdefault("order", digest_generators(self._sampler_generators))
        context.salts.setdefault("fetch", digest_generators(fetch_generators))
        if context.resumable and is_stateful(loader) and is_stateful(loader.dataset):
            context.checks.inexact(f"the state_dict of the map-style dataset in {context.name} is not saved")
        self._fetcher, self._has_been_read = SeededFetcher(loader, self._shield, self.workers_copy), False
        self._as_read_ahead: Attributes | None = None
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
        return super().state() | {"order": self._order, "carried": self._carried}

    def load(self, state: dict[str, Any], *, is_resized: bool = False) -> None:
        super().load(state, is_resized=is_resized)
        self._carried = state.get("carried")
        if self._expected and self._expected.done != self.place.done:
            self._expected = None

    def finish_restored_pass(self) -> None:
        if not self._restored:
            return
        self._restored = False
        self._recall()
        if self._memory:
            self._replay(self.place)
        if self.loader.persistent_workers:  # start them now: uninterrupted, they predate the coming hooks
            self._fetcher.start(iter(()))

    def resize(self, state: dict[str, Any], old_world_size: int, old_configured: int) -> None:
        """Continue on another number of ranks: with the same batches if possible, else with the unused samples."""
        context, order = self.context, state.get("order")
        is_dealt_out = order and (_is_dealt_out(order, old_configured) or old_world_size != old_configured)
        if not (self._order and is_dealt_out and _is_dealt_out(self._live_order, context.world_size)):
            return super().resize(state, old_world_size, old_configured)
        self._memory_digest, self._expected = 0, None
        is_alike = order == self._order and order["batch_size"] == self.loader.batch_size
        if old_configured == (context.configured_ranks or context.world_size) and is_alike and not self._carried:
            done = math.ceil(self.place.done * old_world_size / context.world_size)
            self.place = self.place._replace(done=done if self.regrouping else min(done, len(self.loader)))
            return None
        if context.configured_ranks or old_configured == context.world_size:  # the front end expects the same batches
            context.checks.refuse_resize(
                f"now has another number of ranks, and {context.name} has another sampler or batch size"
            )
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
        self._fetcher.close()

    def _open(self, place: Pass) -> Iterator[Fetched]:
        restored, self._restored = self._restored, False
        if restored:
            self._recall()
        batches = map(Fetched, self._fetcher.start(self._tasks_of(place)))
        if not (restored and self._expected):
            return batches
        first = next(batches, None) or Fetched(END)
        fix = "Seed the dataset's randomness, and set what it depends on at each epoch's start"
        if self.loader.persistent_workers:
            fix = "Persistent workers keep what they change in their dataset: set persistent_workers=False"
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

    def _fetch(self) -> Fetched:
        """Fetch a batch. The first fetch also notes what the dataset loads lazily, which is not training state."""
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

    def _indices(self, place: Pass) -> Iterator[Any]:
        """Yield each batch's indices.

        It reads one batch ahead, so that the sampler runs to its end even without prefetching workers.
        """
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
        """Return the seed of the order. It is the same on every rank, since a distributed sampler splits one order."""
        return derive_seed(self.context.seed, self.context.salts["order"], place.epoch, place.cycle)

    def _replay(self, earlier: Pass) -> None:
        with seeded(self._order_seed(earlier), self._sampler_generators):
            deque(islice(self._sampler, earlier.done + 1), maxlen=0)


def _is_dealt_out(order: dict[str, Any] | None, ranks: int) -> bool:
    """Tell whether this many ranks split one order among them, rather than each reading all of it."""
    return order is not None and (ranks == 1 or order["kind"] == "distributed")


def _describe_order(loader: "DataLoader[Any]") -> dict[str, Any] | None:
    """Describe the order of one of torch's own samplers, so that it can be drawn again for another world size.

    Return None for any other sampler.
    """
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
