"""Wraps the Trainer's loaders, to intercept each pass, restore the cached ones, and run on another world size."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any

import wrapt
from accelerate.data_loader import BatchSamplerShard

from expmgr.data.feed import Generators, WatchedWorkers
from expmgr.state.training import Loaded, Part
from expmgr.state.trees import Copy, Tree


class Iterated(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Wraps a loader, so that iterating over it calls ``iterate(loader)``."""

    def __init__(self, loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> None:
        super().__init__(loader)
        self._self_iterate = iterate

    def __iter__(self) -> Iterator[Any]:
        return self._self_iterate(self.__wrapped__)


class EvaluationLoaders(Part):
    """Shields the evaluation loaders' workers from notices, and restores the loaders that the Trainer caches.

    It saves which of those loaders exist by now, and the states of their samplers' random generators.
    """

    name = "evaluation_loaders"

    def __init__(self, trainer: Any, inexact: Callable[[str], None]) -> None:
        self._trainer, self._inexact = trainer, inexact
        self._workers: dict[Any, WatchedWorkers] = {}
        self._kept: Tree = {}

    def watch(self, loader: Any) -> None:
        if getattr(inner := inside(loader), "num_workers", 0) and inner not in self._workers:
            self._workers = {known: each for known, each in self._workers.items() if known.persistent_workers}
            self._workers[inner] = WatchedWorkers(inner)

    def have_been_read(self) -> None:
        kept = vars(self._trainer).get("_eval_dataloaders", {}).items()
        self._kept = {name: Generators(inside(loader)).states(owned_only=True) for name, loader in kept}
        if any(workers.has_drawn and inner.persistent_workers for inner, workers in self._workers.items()):
            reason = "the evaluation's persistent workers draw random numbers, so its scores may differ after a resume"
            self._inexact(f"{reason}. Set dataloader_persistent_workers=False")

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()

    def mark(self, keep: Copy) -> Tree:
        return self._kept

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        self._kept = saved
        if loaded.is_finished or not self._trainer.args.dataloader_persistent_workers:
            return
        for name, states in saved.items():
            inner = inside(self._trainer.get_eval_dataloader(None if name == "eval" else name))
            iter(inner)  # now, since workers draw a seed as they start
            Generators(inner).put_back(states)


def inside(loader: Any) -> Any:
    """Return the DataLoader that accelerate has wrapped, or else the loader itself."""
    return getattr(loader, "base_dataloader", loader)


def ranks_per_replica(trainer: Any) -> int:
    """Count the ranks that are given the same batches, and split the model's tensors or each sequence among them."""
    sizes = (getattr(trainer, f"get_{kind}_size", None) for kind in ("tp", "cp"))  # 4.57 has only the first
    return min(math.prod(size() for size in sizes if size), int(trainer.args.world_size))


def deals_by_itself(sampler: Any, ranks: int) -> bool:
    """Tell whether a batch sampler picks a rank's share itself, so that its batches depend on the number of ranks."""
    if isinstance(sampler, BatchSamplerShard) and sampler.num_processes != ranks:
        return True
    inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
    return hasattr(sampler, "rank") or any(deals_by_itself(each, ranks) for each in inner if each is not None)


class Regrouped:
    """Wraps a batch sampler, so that another number of ranks reads the same batches as the configured number.

    The present ranks take those batches in turn.
    """

    def __init__(self, sampler: Any, configured: int, accelerator: Any, window: int) -> None:
        """Wrap ``sampler``, which was meant for ``configured`` ranks.

        ``window`` is the number of batches in an optimizer step, summed over all ranks.
        """
        self.batch_sampler = sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler
        self.batch_size = getattr(self.batch_sampler, "batch_size", None)
        self.num_processes: int = accelerator.num_processes
        self._rank = accelerator.process_index
        self._configured, self._window, self._is_even = configured, window, accelerator.even_batches

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batch_sampler, "set_epoch"):
            self.batch_sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return math.ceil(sum(map(len, self._shards(self.batch_sampler))) / self.num_processes)

    def __iter__(self) -> Iterator[list[int]]:
        shards = list(map(list, self._shards(_Drawn(self.batch_sampler))))
        batches = [shard[turn] for turn in range(len(shards[0])) for shard in shards if turn < len(shard)]
        # The Trainer averages over a window, so repeating its own batches changes the last one least.
        last_window = batches[(len(batches) - 1) // self._window * self._window :]
        batches += islice(cycle(last_window), -len(batches) % self.num_processes)
        yield from batches[self._rank :: self.num_processes]

    def _shards(self, batches: Any) -> list[Any]:
        ranks = self._configured
        return (
            [batches]
            if ranks == 1
            else [BatchSamplerShard(batches, ranks, n, False, self._is_even) for n in range(ranks)]
        )


class _Drawn:
    """Draws a sampler's batches once, and gives each shard its own copies, since a shard pads the last in place."""

    def __init__(self, sampler: Any) -> None:
        self._batches = list(sampler)
        self.batch_size, self.drop_last = getattr(sampler, "batch_size", None), getattr(sampler, "drop_last", False)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self._batches)
