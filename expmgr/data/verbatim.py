"""Reads a loader exactly as a training without expmgr would, and finds its place again by replay.

The other sources reseed the order and each batch, which makes a place cheap to find and changes the batches. Here the
loader keeps drawing from the generators that it shares with the model. So the reader notes their states wherever a
fetch has drawn from them, and a resume repeats those fetches under the same states.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
import wrapt
from torch.utils.data import DataLoader, IterableDataset

from expmgr.data.attributes import Attributes
from expmgr.data.checks import DataChecks, Expected
from expmgr.data.digests import Contents, data_differences, describe_data, digest_batch
from expmgr.data.draws import Generators, Numbers, States, WatchedWorkers
from expmgr.data.inspection import is_stateful
from expmgr.data.replay import Replay
from expmgr.data.source import END
from expmgr.lifecycle.group import Group
from expmgr.platforms.signals import signals_blocked
from expmgr.runs.identity.code import is_users_module
from expmgr.state.training import Loaded, Part, Saving
from expmgr.state.trees import Copy, Tree

log = logging.getLogger(__name__)

_NAME = "the training loader"
# Of a run's windows after an epoch's first. Each takes 5 kB, and is noted only where training has drawn in between.
_MOST_NOTED = 1000

Draws = tuple[tuple[int, States], ...]  # each with the number of batches that had been read before it


class _Pass(NamedTuple):
    """Holds what is needed to read one epoch again, as far as it has come."""

    epoch: int
    done: int = 0  # batches
    ended: bool = False
    draws: Draws = ()  # the states that a replay from the start would not come to by itself
    last_windows: Draws = ()  # the states before the last two, since a loader may fetch a batch ahead
    numbers: tuple[dict[str, Any], ...] = ()  # before each of those
    draws_later: bool = False  # than in the first window
    memory: Any = None  # a digest of what the sampler or stream had kept from earlier epochs
    generators: int = 0  # how many there were at its start


class VerbatimReader(Part):
    """Hands out a loader's batches. Read those of one optimizer step inside one ``window``."""

    name = "loaders"

    def __init__(self, loader: Any, inner: Any, data: Mapping[str, object], makers: Sequence[Any]) -> None:
        """``inner`` is the DataLoader inside ``loader``, or that itself. ``data`` is compared on a resume.

        ``makers`` are the user's objects that make the batches: the dataset and the collator.
        """
        self._numbers = Numbers(each for each in makers if not isinstance(each, IterableDataset))
        self._loader, self._inner = loader, inner
        self._data = {name: describe_data(item) for name, item in data.items()}
        self._dataset = getattr(inner, "dataset", inner)
        self._sampling = "sampler" if getattr(inner, "batch_sampler", None) is None else "batch_sampler"
        self._sampler = getattr(inner, self._sampling, None)
        self.is_indexed = isinstance(inner, DataLoader) and not isinstance(self._dataset, IterableDataset)
        self._has_usual_sampler = not _has_users_code(self._sampler)
        self._generators = Generators(inner)
        self._workers, self._skipping = WatchedWorkers(inner), _Skipping(self._sampler)
        self._pass, self._earlier = _Pass(-1), tuple[_Pass, ...]()
        self._batches: Iterator[Any] | None = None
        self._window: list[Any] = []
        self._versions: list[Any] = []  # of the window's tensors, as they were fetched
        self._left_by_fetches: States = {}
        self._has_been_read = False

    def report_to(self, checks: DataChecks, group: Group) -> None:
        """Call this once the run is claimed, and before any batch is read."""
        self._checks, self._group = checks, group

    @property
    def done(self) -> int:
        return self._pass.done

    @property
    def has_ended(self) -> bool:
        return self._pass.ended

    def begin(self, epoch: int) -> None:
        """Begin a pass. The loader must have been told the epoch."""
        if self._pass.epoch >= 0:
            self._earlier += (self._pass,)
        memory = self._memory()
        self._pass = _Pass(epoch, memory=memory and memory.digest(), generators=len(self._generators))
        self._window, self._versions, self._left_by_fetches = [], [], {}
        self._drop_batches()

    def move_to(self, epoch: int, done: int) -> None:
        """Go to a place of which nothing else is known, as in another program's checkpoint."""
        self._replay(_Pass(epoch, done))

    @contextmanager
    def window(self) -> Iterator[None]:
        start, before, last = self.done, self._generators.states(), self._window
        numbers, self._window = self._numbers.changed(), []
        yield
        after = self._generators.states()
        moved = {number: state for number, state in before.items() if state != after[number]}
        self._note(start, moved, numbers)
        self._left_by_fetches |= {number: after[number] for number in moved}
        if self._window:
            self._versions = _versions(self._window)
        else:
            self._window = last

    def next(self) -> Any:
        return next(self, END)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batch = END if self.has_ended else self._fetch()
        if batch is END:
            self._pass = self._pass._replace(ended=True)
            raise StopIteration
        self._pass = self._pass._replace(done=self.done + 1)
        self._window.append(batch)
        return batch

    def close(self) -> None:
        self._drop_batches()
        self._workers.close()
        if self.is_indexed:
            vars(self._inner)[self._sampling] = self._sampler

    def mark(self, keep: Copy) -> tuple[Any, ...]:
        return self._pass, self._earlier, self._generators.states(owned_only=True), self._window, self._versions

    def capture(self, marked: tuple[Any, ...], saving: Saving) -> Tree:
        now, earlier, owned, window, versions = marked
        is_intact = _versions(window) == versions  # a loss may have masked its labels, or replaced them
        return {
            "passes": (*earlier, now),
            "owned": owned,
            "last_batches": [digest_batch(batch) for batch in window if is_intact],
            "workers_draw": self._workers.has_drawn,
            "data": self._data,
        }

    def batches_done_in(self, saved: Tree, loaded: Loaded) -> int:
        """Count this rank's batches in the saved share of the epoch. The number of ranks may have changed."""
        return self._resized(_Pass(*saved["passes"][-1]), loaded).done

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        *earlier, now = (_Pass(*each) for each in saved["passes"])
        if not self._checks.config.exact:
            return self.begin(now.epoch)
        is_same = self._has_same_data(saved["data"]) and not loaded.forks
        if loaded.forks:  # whose collator may be meant to differ
            now = now._replace(numbers=())
        if loaded.world_size != self._group.size:
            is_same, (*earlier, now) = False, (self._resized(each, loaded) for each in (*earlier, now))
        restored = self._numbers.changed()
        self._earlier, self._workers.has_drawn = tuple(earlier), saved["workers_draw"]
        if self._group.all_reduce_max([bool(earlier) and self._remembers(now)])[0]:
            set_epoch = getattr(self._loader, "set_epoch", lambda _: None)
            for each in earlier:
                set_epoch(each.epoch)
                self._replay(each)
            set_epoch(now.epoch)
        self._replay(now)
        self._numbers.put_back(restored)
        if is_same:
            self._check(saved["last_batches"])
        if loaded.has_same_seed:
            self._generators.put_back(saved["owned"])
        return None

    def _resized(self, saved: _Pass, loaded: Loaded) -> _Pass:
        done = math.ceil(saved.done * loaded.world_size / self._group.size)
        return _Pass(
            saved.epoch, min(done, len(self._loader)) if self.is_indexed else done, saved.ended, saved.draws[:1]
        )

    @property
    def _skips_freely(self) -> bool:
        """Whether the order is known to be drawn at the start of a pass, so that later draws are the samples' own."""
        return self.is_indexed and self._has_usual_sampler

    def _fetch(self) -> Any:
        if self._batches is not None:
            return next(self._batches, END)
        before = None if self._has_been_read else Attributes(self._dataset)
        with signals_blocked():  # workers start with the first batch
            self._batches = iter(self._loader)
            batch = next(self._batches, END)
        if before:  # what the dataset loads for itself is no state of training
            self._has_been_read = True
            self._checks.loaded.update(before.loaded())
            self._generators.search()
        return batch

    def _remaining(self) -> Iterator[Any]:
        while (batch := self._fetch()) is not END:
            yield batch

    def _drop_batches(self) -> None:
        with self._workers.shield.lowered():
            self._batches = None

    def _note(self, start: int, moved: States, numbers: dict[str, Any]) -> None:
        """Keep the states, from before a window, of the generators that its fetches drew from."""
        now = self._pass
        unforeseen = {number: state for number, state in moved.items() if state != self._left_by_fetches.get(number)}
        if unforeseen and not (start and (self._skips_freely or self._count_noted() >= _MOST_NOTED)):
            now = now._replace(draws=(*now.draws, (start, unforeseen)))
        if now.done > start:
            windows = *now.last_windows[-1:], (start, moved)
            now = now._replace(last_windows=windows, numbers=(*now.numbers[-1:], numbers))
        self._pass = now._replace(draws_later=now.draws_later or bool(start and moved))

    def _count_noted(self) -> int:
        return sum(len(each.draws[1:]) for each in (*self._earlier, self._pass))

    def _replay(self, saved: _Pass) -> None:
        """Read a pass up to its saved place. Where that changes nothing, most batches are skipped unloaded."""
        self._drop_batches()
        self._pass, self._window, self._left_by_fetches = saved, [], {}
        starts, at = [start for start, _ in saved.last_windows] or [saved.done], 0
        if not self._workers.has_drawn and (self._skips_freely or (self.is_indexed and not saved.draws_later)):
            at = self._skipping.batches_to_skip = max(0, starts[0] - 1)
            vars(self._inner)[self._sampling] = self._skipping
        numbers = dict(zip(starts, saved.numbers, strict=False))
        replay, batches = Replay(_NAME), self._remaining()
        for start, states in sorted((*saved.draws, *saved.last_windows), key=lambda entry: entry[0]):
            if start > starts[-1]:
                break
            at += replay.skip(batches, max(0, start - at))
            self._generators.put_back(states)
            if start in numbers:
                self._numbers.put_back(numbers[start])
        at += replay.skip(batches, max(0, starts[-1] - at))
        self._window = list(islice(batches, saved.done - at))
        self._versions = _versions(self._window)
        if saved.ended:
            next(batches, END)
        if self._group.is_leader and not self.is_indexed:
            replay.report()

    def _remembers(self, saved: _Pass) -> bool:
        """Tell whether the loader has to go through the earlier epochs to be as it was at the start of this one."""
        if getattr(self._inner, "persistent_workers", False) or isinstance(self._dataset, Iterator):
            return True
        memory = self._memory()
        return saved.generators > len(self._generators) or bool(
            memory and saved.memory and not memory.match(saved.memory)
        )

    def _memory(self) -> Contents | None:
        if self.is_indexed:
            return Contents(self._sampler, skip=self._dataset, memory=True)
        starts_afresh = is_stateful(self._dataset) and hasattr(self._dataset, "set_epoch")
        return None if starts_afresh else Contents(self._dataset, memory=True)

    def _has_same_data(self, then: Tree) -> bool:
        changes = [
            f"{name} has other values than it had" if what == "content" else f"{name} has another {what}"
            for name in then.keys() & self._data.keys()
            for what in data_differences(then[name], self._data[name], rounds=self._checks.rounds)
        ]
        for change in sorted(changes):
            self._checks.departs(change)
        return not changes

    def _check(self, digests: list[dict[str, str]]) -> None:
        expected = Expected(0, self.done - len(digests), digests)
        found = [*map(digest_batch, self._window), {}]
        if difference := expected.difference(found, self._checks.config.unchecked):
            report = self._checks.inexact if self._checks.rounds and "values" in difference else self._checks.mismatch
            report(f"{_NAME} {difference}. Seed its randomness, and keep its number of workers")
        elif digests and self._group.is_leader:
            log.info("Checked %s: it gives the batch that it gave before.", _NAME)


class _Skipping(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands in for a sampler, and leaves out the first indices of the next pass that is read."""

    batches_to_skip = 0

    def __iter__(self) -> Iterator[Any]:
        return self._rest_of(iter(self.__wrapped__))

    def _rest_of(self, indices: Iterator[Any]) -> Iterator[Any]:
        # Only once it is read, since a loader with workers makes two iterators and drops the first.
        skipped, self.batches_to_skip = self.batches_to_skip, 0
        yield from islice(indices, skipped, None)


def _has_users_code(sampler: Any) -> bool:
    inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
    return sampler is not None and (is_users_module(type(sampler).__module__) or any(map(_has_users_code, inner)))


def _versions(batch: Any) -> list[tuple[int, int, Any]]:
    """List a batch's tensors and their version counters. Held here, they keep their ids from any that replace them."""
    if isinstance(batch, torch.Tensor):
        return [(id(batch), 0 if batch.is_inference() else batch._version, batch)]
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return [version for part in parts for version in _versions(part)]
