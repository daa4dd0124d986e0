"""Loads the batches of a map-style DataLoader, each under its own seed, so that no worker has a random state."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from expmgr.data.inspection import owned_generators, sampler_of
from expmgr.data.workers import WorkersCopy, WorkerShield
from expmgr.platforms.signals import signals_blocked
from expmgr.state.randomness import derive_seed, seeded

Task = tuple[int, Any]  # a seed, and the indices to load under it


class SeededFetcher:
    """Runs tasks in a loader of its own, which has the worker options of the user's."""

    def __init__(self, loader: "DataLoader[Any]", shield: WorkerShield, workers_copy: WorkersCopy) -> None:
        self._loader, self._shield, self._workers_copy = loader, shield, workers_copy
        self._tasks, self._batches_of = _Tasks(), _Fetch(loader)
        self._options: dict[str, Any] = {}
        self._inner: DataLoader[Any] | None = None

    def start(self, tasks: Iterator[Task]) -> Iterator[Any]:
        """Start loading ``tasks``. The inner loader is rebuilt if a hook has changed the user's worker options."""
        self._tasks.pending, are_new = tasks, False
        self._batches_of.collate, self._batches_of.searched_by = self._loader.collate_fn, 0
        if self._options != (options := self._shield.loader_options(self._loader)) or self._inner is None:
            if self._inner is not None:
                self._workers_copy.forget()
            # Its own generator, so that starting workers draws nothing from the global one.
            self._inner = DataLoader(self._batches_of, sampler=self._tasks, generator=torch.Generator(), **options)
            self._options, are_new = options, options["persistent_workers"]
        with signals_blocked(), self._workers_copy.being_made() if are_new else nullcontext():
            return iter(self._inner)

    def close(self) -> None:
        self._inner = None  # persistent workers end with their loader


class SeededIterator:
    """Iterates over a DataLoader that is inside a user's wrapper, loading each batch under its own seed.

    It replaces the iterator that a DataLoader with persistent workers keeps. It uses ``__slots__``, so that its
    attributes are not mistaken for the wrapper's state.
    """

    __slots__ = ("_batches", "_fetcher", "_length", "_rank")

    def __init__(self, fetcher: SeededFetcher, rank: int) -> None:
        self._fetcher, self._rank = fetcher, rank

    def _reset(self, loader: "DataLoader[Any]") -> None:
        """Begin a pass. As torch's iterator does, it draws a seed from the loader's generator or the global one."""
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        seeds = (derive_seed(seed, self._rank, number) for number in count())
        self._batches, self._length = self._fetcher.start(zip(seeds, sampler_of(loader), strict=False)), loader.__len__

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return self._length()


class _Tasks:
    """Hands each pass's tasks to the inner loader, which is built only once if its workers are persistent."""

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
        if type(self._dataset) in (torch.Tensor, TensorDataset) and self.collate is default_collate:
            return self._load(indices)
        with seeded(seed, self._generators):
            return self._load(indices)

    def _load(self, indices: Any) -> Any:
        dataset = self._dataset
        if not self._batched:
            return self.collate(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(indices))
        return self.collate([dataset[index] for index in indices])
