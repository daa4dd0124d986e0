"""A DataLoader over a map-style dataset: skip indices, never loaded batches."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, RandomSampler, SequentialSampler

from expmgr.data.inspection import digest_arrays, digest_memory, is_stateful, owned_generators
from expmgr.data.source import END, LoaderContext, Pass, Source
from expmgr.platforms.signals import signals_blocked
from expmgr.state.randomness import RandomStream, derive_seed, digest_generators, seeded

Task = tuple[int, Any]  # a seed, and the indices to load under it


class IndexedSource(Source):
    def __init__(self, loader: "DataLoader[Any]", context: LoaderContext) -> None:
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._order = _describe_order(loader)
        super().__init__(loader, context)
        self._sampler_generators = owned_generators(self._sampler, skip=loader.dataset)
        fetch_generators = owned_generators(loader.dataset, loader.collate_fn, loader.generator)
        context.salts.setdefault("order", digest_generators(self._sampler_generators))
        context.salts.setdefault("fetch", digest_generators(fetch_generators))
        if context.resumable and is_stateful(loader) and is_stateful(loader.dataset):
            context.inexact(f"the state_dict of the map-style dataset in {context.name} is not saved")
        self._tasks = _Tasks()
        # Its own generator, so that starting workers draws nothing from the global one.
        self._fetch = _Fetch(loader)
        self._inner = DataLoader(
            self._fetch, sampler=self._tasks, generator=torch.Generator(), **self._worker_options()
        )
        # After a resize: the old order, how many of its samples were used, and at which batch the new ranks took over.
        self._carried: dict[str, Any] | None = None

    def begin(self, epoch: int, cycle: int = 0) -> None:
        super().begin(epoch, cycle)
        self._carried = None

    def state(self) -> dict[str, Any]:
        return super().state() | {"order": self._order, "carried": self._carried}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._carried = state.get("carried")

    def resize(self, state: dict[str, Any], old_world_size: int) -> None:
        """Deal out what is left of the epoch's old order among the new ranks."""
        if not (self._order and state.get("order")):
            return super().resize(state, old_world_size)
        self._memory = self._digest_memory()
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
        del self._inner  # persistent workers end with their loader

    def _open(self, place: Pass) -> Iterator[Any]:
        seed = derive_seed(self.context.seed, self.context.salts["fetch"], place.epoch, place.cycle, self.context.rank)
        numbered = enumerate(self._indices(place), place.done)
        self._tasks.pending = ((derive_seed(seed, number), indices) for number, indices in numbered)
        self._fetch.searched_by = 0  # a hook may have given the dataset new generators for this epoch
        with signals_blocked():
            return iter(self._inner)

    def _indices(self, place: Pass) -> Iterator[Any]:
        """Always one ahead, so that a sampler is run to its end whether or not workers prefetch."""
        if self._carried:
            yield from islice(
                self._carried_batches(place, self._carried), place.done - self._carried["first_batch"], None
            )
            return
        stream = RandomStream(self._order_seed(place), self._sampler_generators)
        with stream:
            drawn = islice(iter(self._sampler), place.done, None)
            following = next(drawn, END)
        while following is not END:
            with stream:
                current, following = following, next(drawn, END)
            yield current

    def _carried_batches(self, place: Pass, carried: dict[str, Any]) -> Iterable[list[int]]:
        order, size, world_size = carried["order"], len(self.loader.dataset), self.context.world_size
        whole: Any = range(size)
        own = [torch.Generator()] if order.get("generator") else []
        if order["kind"] == "random":
            whole = RandomSampler(whole, generator=own[0] if own else None)
        elif order["kind"] == "distributed" and order["shuffle"]:
            whole = DistributedSampler(whole, num_replicas=1, rank=0, seed=order["seed"])
            whole.set_epoch(place.epoch)
        with seeded(self._order_seed(place), own):
            rest = islice(iter(whole), carried["used"], None)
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

    def _digest_memory(self) -> int:
        return digest_memory(self._sampler, skip=self.loader.dataset) if self._may_remember() else 0

    def _describe_data(self) -> dict[str, Any]:
        dataset = self.loader.dataset
        size = len(dataset) if hasattr(dataset, "__len__") else None
        return {"size": size, "batch size": self.loader.batch_size, "content": digest_arrays(dataset)}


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
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._generators: list[Any] = []
        self.searched_by = 0

    def __getitem__(self, task: Task) -> Any:
        seed, indices = task
        if self.searched_by != os.getpid():  # a worker_init_fn may have made new ones
            self.searched_by, self._generators = os.getpid(), owned_generators(self._dataset, self._collate)
        with seeded(seed, self._generators):
            if not self._batched:
                return self._collate(self._dataset[indices])
            if getattr(self._dataset, "__getitems__", None):
                return self._collate(self._dataset.__getitems__(indices))
            return self._collate([self._dataset[index] for index in indices])


def _describe_order(loader: "DataLoader[Any]") -> dict[str, Any] | None:
    """Enough to draw the order again at another world size. Only torch's plain samplers allow that."""
    sampler = loader.sampler
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        return None
    order: dict[str, Any] = {"batch_size": loader.batch_size}
    if type(sampler) is SequentialSampler:
        return order | {"kind": "sequential"}
    if type(sampler) is DistributedSampler:
        return order | {"kind": "distributed", "shuffle": sampler.shuffle, "seed": sampler.seed}
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return order | {"kind": "random", "generator": sampler.generator is not None}
    return None
