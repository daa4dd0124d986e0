"""Feeds training with batches from one or more loaders, and wraps the validation loaders."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

from expmgr.data.checks import DataChecks
from expmgr.data.draws import Generators, WatchedWorkers
from expmgr.data.indexed import IndexedSource
from expmgr.data.inspection import is_indexed, is_plain_loader, is_stateful, reachable
from expmgr.data.regrouping import Regrouping
from expmgr.data.rows import is_table
from expmgr.data.source import END, LoaderContext, Source
from expmgr.data.streamed import StreamedSource
from expmgr.data.verbatim import VerbatimReader
from expmgr.data.workers import unchanged
from expmgr.state.randomness import derive_seed

__all__ = [
    "END",
    "BatchFeed",
    "Generators",
    "Loaders",
    "Regrouping",
    "VerbatimReader",
    "WatchedWorkers",
    "is_stateful",
    "is_table",
    "reachable",
]


def source_for(loader: Any, context: LoaderContext) -> Source:
    return IndexedSource(loader, context) if is_indexed(loader) else StreamedSource(loader, context)


class BatchFeed:
    """Tracks the position in the epoch, over all training loaders. ``mode`` is that of Lightning's CombinedLoader."""

    def __init__(self, sources: Sequence[Source], mode: str, measure: Callable[[], int | None]) -> None:
        self._sources, self._mode, self._measure = sources, mode, measure
        self.length: int | None = None  # of this epoch: with a bucketing sampler it varies
        self._epoch = self.done = 0
        # Without a length, the last batch is known only by looking ahead. A saved state must not count that look.
        self._ahead: Any = None
        self._state_before_ahead: list[dict[str, Any]] | None = None
        # Set by a front end when only a boundary lies before `next`. A save there may read the batch a moment early.
        self.next_is_due = False

    @property
    def exhausted(self) -> bool:
        return self._ahead is END if self.length is None else self.done >= self.length

    @property
    def regrouping(self) -> Regrouping | None:
        """Return how the batches are regrouped for another number of ranks, which needs a single loader."""
        return self._sources[0].regrouping

    def begin(self, epoch: int) -> None:
        self._epoch, self.done, self._ahead, self._state_before_ahead = epoch, 0, None, None
        for source in self._sources:
            source.begin(epoch)
        self.length = self._measure()

    def next(self) -> Any:
        """Return one batch from each loader, or END."""
        self.next_is_due = False
        batches = END if self.exhausted else self._ahead or self._pull()
        if batches is not END:
            self.done += 1
            if self.length is None:
                self._state_before_ahead = [source.state() for source in self._sources]
                self._ahead = self._pull()
        return batches

    def state(self) -> dict[str, Any]:
        # A look ahead that found the end has used nothing up.
        looked = self._state_before_ahead if self._ahead is not END else None
        sources = looked or [source.state() for source in self._sources]
        return {
            "epoch": self._epoch,
            "done": self.done,
            "length": self.length,
            "ended": self._ahead is END,
            "sources": sources,
        }

    def with_next_batches(self, state: dict[str, Any]) -> dict[str, Any]:
        """Add digests of the next batches to ``state``, for a resume to check.

        They are left out if batches have been consumed since ``state`` was taken.
        """
        pairs = zip(self._sources, state["sources"], strict=False)
        state = state | {"sources": [saved | source.workers_copy.capture() for source, saved in pairs]}
        if (state["epoch"], state["done"]) != (self._epoch, self.done):
            return state
        holds = self._ahead is not None and self._ahead is not END
        most = 0.0
        if self.next_is_due and not self.exhausted:
            most = math.inf if self.length is None else self.length - self.done
        sources = []
        for number, (source, saved) in enumerate(zip(self._sources, state["sources"], strict=True)):
            held = [self._ahead[number]] if holds and not source.place.ended else []
            sources.append(source.with_next_batches(saved, held, most))
        if holds:
            self._state_before_ahead = sources
        return state | {"sources": sources}

    def load(self, state: dict[str, Any], old_world_size: int, old_configured: int | None = None) -> None:
        self._epoch, self.done, self._ahead = state["epoch"], state["done"], END if state["ended"] else None
        context = self._sources[0].context
        old_ranks = old_world_size, old_configured or old_world_size
        is_resized = old_ranks != (context.world_size, context.configured_ranks or context.world_size)
        self.length = self._measure() if is_resized else state["length"]
        if len(state["sources"]) != len(self._sources):
            context.checks.departs(
                f"there are {len(self._sources)} training loaders instead of {len(state['sources'])}"
            )
            for source in self._sources:
                source.begin(self._epoch)
            return
        for source, saved in zip(self._sources, state["sources"], strict=True):
            source.load(saved, is_resized=is_resized)
            if is_resized:
                source.resize(saved, *old_ranks)
        if is_resized:
            self.done = max(source.place.done for source in self._sources)
        elif self.exhausted:  # now, since the hooks that follow may tell a loader of the next epoch
            for source in self._sources:
                source.finish_restored_pass()

    def has_the_data_of(self, state: dict[str, Any]) -> bool:
        pairs = zip(self._sources, state["sources"], strict=False)
        return len(self._sources) == len(state["sources"]) and not any(s.changes_since(saved) for s, saved in pairs)

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def _pull(self) -> Any:
        if len(self._sources) == 1:
            return END if (batch := self._sources[0].next()) is END else [batch]
        batches = [source.next() for source in self._sources]
        ended = [source for source, batch in zip(self._sources, batches, strict=True) if batch is END]
        if not ended:
            return batches
        if self._mode == "min_size" or all(source in ended or source.place.cycle for source in self._sources):
            return END
        if self._mode == "max_size":
            return [None if batch is END else batch for batch in batches]
        for source in ended:
            source.begin(self._epoch, source.place.cycle + 1)
        batches = [s.next() if s in ended else batch for s, batch in zip(self._sources, batches, strict=True)]
        return END if any(batch is END for batch in batches) else batches


class ValidationLoader:
    """Wraps a validation loader, so that its batches are seeded by training's progress and move no global generator."""

    def __init__(self, loader: Any, context: LoaderContext, point: Callable[[], int]) -> None:
        self.source, self._point = source_for(loader, context), point
        # Lightning calls set_epoch on these.
        self.sampler, self.batch_sampler = loader.sampler, loader.batch_sampler

    def __len__(self) -> int:
        return len(self.source.loader)

    def __iter__(self) -> Iterator[Any]:
        self.source.begin(self._point())
        while (batch := self.source.next()) is not END:
            yield batch


# A worker that is given a copy of the trainer finds the user's own loader in it.
ForkingPickler.register(ValidationLoader, lambda wrapper: (unchanged, (wrapper.source.loader,)))


class Loaders:
    """Holds the wrappers around a fit's training and validation loaders, and the seeds that they read with."""

    def __init__(self, seed: int, rank: int, world_size: int, checks: DataChecks, configured_ranks: int = 0) -> None:
        self.seed = seed
        self._configured_ranks = configured_ranks if configured_ranks not in (0, world_size) else None
        self._configured_order: dict[str, Any] | None = None
        self.feed: BatchFeed | None = None
        self._rank, self._world_size, self._checks = rank, world_size, checks
        self._salts: dict[str, dict[str, int]] = {}
        self._validation: list[ValidationLoader] = []
        self._unopened_validation: list[dict[str, Any]] = []  # saved states, until there are loaders for them
        self._seeds_wrapped = True

    def for_training(self, loaders: Sequence[Any], mode: str, measure: Callable[[], int | None]) -> BatchFeed:
        if self.feed:
            self.feed.close()
        context = LoaderContext(self.seed, self._rank, self._world_size, self._checks)
        context = replace(context, seeds_wrapped=self._seeds_wrapped)
        if len(loaders) == 1:
            context = replace(context, configured_ranks=self._configured_ranks, configured_order=self._configured_order)
        sources = [source_for(loader, self._numbered(context, "train", i)) for i, loader in enumerate(loaders)]
        self.feed = BatchFeed(sources, mode, measure)
        return self.feed

    def for_validation(self, loaders: Sequence[Any], point: Callable[[], int]) -> list[Any]:
        self._close_validation()
        context = LoaderContext(self.seed + 1, self._rank, self._world_size, self._checks, "a validation loader", False)
        wrapped = [
            ValidationLoader(loader, self._numbered(context, "val", i), point) if is_plain_loader(loader) else loader
            for i, loader in enumerate(loaders)
        ]
        self._validation = [loader for loader in wrapped if isinstance(loader, ValidationLoader)]
        self.load_validation(self._unopened_validation)
        return wrapped

    def load_validation(self, saved: list[dict[str, Any]], *, may_wait: bool = True) -> None:
        """Give the validation loaders their saved states.

        With ``may_wait``, keep the states until there are loaders.
        """
        self._unopened_validation = saved if may_wait and not self._validation else []
        for loader, state in zip(self._validation, saved, strict=False):
            loader.source.workers_copy.load(state)

    def state(self) -> dict[str, Any]:
        seeds = {"seed": self.seed, "salts": self._salts, "seeds_wrapped": self._seeds_wrapped}
        return seeds | {"feed": self.feed.state() if self.feed else None}

    def with_next_batches(self, state: dict[str, Any]) -> dict[str, Any]:
        """Add digests of the next batches to ``state``.

        This is done only for a save, as ``state`` is taken at every step.
        """
        copies = [loader.source.workers_copy.capture() for loader in self._validation]
        state = state | {"validation": copies or self._unopened_validation}
        return state | {"feed": self.feed.with_next_batches(state["feed"])} if self.feed and state["feed"] else state

    def adopt_seeds(self, state: dict[str, Any]) -> None:
        self.seed, self._salts = state["seed"], {name: dict(salts) for name, salts in state["salts"].items()}
        self._seeds_wrapped = state.get("seeds_wrapped", False)
        self._configured_order = state["feed"] and state["feed"]["sources"][0].get("order")

    def close(self) -> None:
        self._close_validation()
        if self.feed:
            self.feed.close()

    def _numbered(self, context: LoaderContext, role: str, index: int) -> LoaderContext:
        name = f"{context.name} at index {index}" if index else context.name
        salts = self._salts.setdefault(f"{role} {index}", {})
        return replace(context, seed=derive_seed(context.seed, index), name=name, salts=salts)

    def _close_validation(self) -> None:
        for loader in self._validation:
            loader.source.close()
