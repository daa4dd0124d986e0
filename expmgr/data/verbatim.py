"""Reads a loader exactly as a training without expmgr would, and restores its position on a resume.

The other sources reseed the order and each batch, which makes a position cheap to restore but changes the batches. Here
the loader keeps drawing from the generators that it shares with the model. So the reader records their states wherever
a fetch has drawn from them, and a resume repeats those fetches under the same states. A stream with a state of its own
jumps ahead, and repeats only the last few fetches.
"""

import copy
import heapq
import logging
import math
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import wrapt
from torch.utils.data import DataLoader, IterableDataset

from expmgr.data.attributes import Attributes
from expmgr.data.checks import AT_ANOTHER_POSITION, SAMPLES_THAT_CONVINCE, DataChecks, Expected
from expmgr.data.digests import Contents, data_differences, describe_data, digest_batch
from expmgr.data.draws import Generators, Numbers, States, WatchedWorkers
from expmgr.data.inspection import is_stateful
from expmgr.data.jumping import Jumper
from expmgr.data.shared_draws import noted_in, used_part, with_note
from expmgr.data.source import END, Replay
from expmgr.data.workers import WorkersCopy
from expmgr.lifecycle.group import Group
from expmgr.platforms.signals import signals_blocked
from expmgr.runs.identity.code import is_users_module
from expmgr.state.digests import digest_value
from expmgr.state.training import Loaded, Part, Saving
from expmgr.state.trees import Copy, Tree

log = logging.getLogger(__name__)

_NAME = "the training loader"

Draws = tuple[tuple[int, States], ...]  # each with the number of batches that had been read before it


class _Pass(NamedTuple):
    """Holds what is needed to read one epoch again, up to its current position."""

    epoch: int
    done: int = 0  # batches
    ended: bool = False
    draws: Draws = ()  # the states that a replay from the start would not come to by itself
    last_windows: Draws = ()  # the states before the last two, since a loader may fetch a batch ahead
    numbers: tuple[dict[str, Any], ...] = ()  # before each of those
    draws_later: bool = False  # than in the first window
    memory: Any = None  # a digest of what the sampler or stream had kept from earlier epochs
    generators: int = 0  # how many there were at its start
    shared_draws: tuple[bytes, ...] = ()  # those after the first window, packed


class VerbatimReader(Part):
    """Hands out a loader's batches. A *window* is the batches of one optimizer step: read them inside ``window``."""

    name = "loaders"

    def __init__(self, loader: Any, inner: Any, data: Mapping[str, object], makers: Sequence[Any]) -> None:
        """Wrap ``loader``, where ``inner`` is the DataLoader inside it, or ``loader`` itself.

        ``data`` holds the datasets, by name, that a resume compares with the saved run's. ``makers`` are the user's
        objects that make the batches: the dataset and the collator.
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
        self._is_persistent = getattr(inner, "persistent_workers", False)
        self._as_built = SimpleNamespace(dataset=self._dataset, collate_fn=getattr(inner, "collate_fn", None))
        self._workers, self._skipping = WatchedWorkers(inner), _Skipping(self._sampler)
        self._pass, self._earlier = _Pass(-1), tuple[_Pass, ...]()
        self._batches: Iterator[Any] | None = None
        self._window: list[Any] = []
        self._versions: list[Any] = []  # of the window's tensors, as they were fetched
        self._left_by_fetches: States = {}
        self._left_after_a_part: States = {}
        self._has_been_read = False
        self._jumper: Jumper | None = None
        self._opening: Any = None  # the stream's state as this pass began
        self._places: tuple[tuple[int, Any], ...] = ()  # the stream's, before each of the last two windows
        self._place_now: Any = None

    def report_to(self, checks: DataChecks, group: Group) -> None:
        """Set where findings are reported. Call it once the run is claimed, and before any batch is read."""
        self._checks, self._group = checks, group
        self._workers_copy = WorkersCopy([self._as_built], checks, _NAME)
        if checks.config.exact and checks.config.streams != "replay":
            self._jumper = Jumper.of(self._inner, group.size)

    @property
    def done(self) -> int:
        return self._pass.done

    @property
    def has_ended(self) -> bool:
        return self._pass.ended

    def begin(self, epoch: int) -> None:
        """Begin a pass. The caller must already have called the loader's ``set_epoch``."""
        if self._pass.epoch >= 0:
            self._earlier += (self._pass,)
        self._drop_batches()
        if jumper := self._jumper:
            jumper.pass_begins()
            self._opening = jumper.state() if self._earlier else None
        memory = self._memory()
        self._pass = _Pass(epoch, memory=memory and memory.digest(), generators=len(self._generators))
        self._window, self._versions, self._left_by_fetches = [], [], {}
        self._places, self._place_now = (), None

    def move_to(self, epoch: int, done: int) -> None:
        """Go to a position that is known only by its epoch and batch count, as in another program's checkpoint."""
        self._replay(_Pass(epoch, done))

    @contextmanager
    def window(self) -> Iterator[None]:
        start, before, last = self.done, self._generators.states(), self._window
        numbers, self._window = self._numbers.changed(), []
        yield
        after = self._generators.states()
        moved = {number: state for number, state in before.items() if state != after[number]}
        self._note(start, moved, after, numbers)
        if self._window:
            self._versions = _versions(self._window)
            if self._jumper:
                self._places, self._place_now = (*self._places[-1:], (start, self._place_now)), self._jumper.place()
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
        self._window.append(copy.copy(batch) if isinstance(batch, dict | UserDict) else batch)  # a step may pop keys
        return batch

    def close(self) -> None:
        self._drop_batches()
        if self._jumper:
            self._jumper.close()
        self._workers.close()
        if self.is_indexed:
            vars(self._inner)[self._sampling] = self._sampler

    def mark(self, keep: Copy) -> tuple[Any, ...]:
        owned, places = self._generators.states(owned_only=True), (self._opening, self._places, self._place_now)
        return self._pass, self._earlier, owned, self._window, self._versions, places

    def capture(self, marked: tuple[Any, ...], saving: Saving) -> Tree:
        now, earlier, owned, window, versions, (opening, places, place_now) = marked
        is_intact = _versions(window) == versions  # a loss may have masked its labels in place
        stored = self._jumper.for_storage if self._jumper else lambda _: None
        return {
            "opening": stored(opening),
            "places": [(start, stored(place)) for start, place in places],
            "place_now": _digest_place(stored(place_now)),
            "passes": (*earlier, now),
            "owned": owned,
            "last_batches": [digest_batch(batch) for batch in window if is_intact],
            "workers_draw": self._workers.has_drawn,
            "data": self._data,
            **self._workers_copy.capture(),
        }

    def batches_done_in(self, saved: Tree, loaded: Loaded) -> int:
        """Return how many batches this rank has done at the saved position, even if the number of ranks has changed."""
        return self._resized(_Pass(*saved["passes"][-1]), loaded).done

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        *earlier, now = (_Pass(*each) for each in saved["passes"])
        if not self._checks.config.exact:
            return self.begin(now.epoch)
        is_same = self._has_same_data(saved["data"]) and not loaded.forks
        if loaded.forks:  # whose collator may be meant to differ
            now = now._replace(numbers=())
        if loaded.replicas != self._group.replicas:
            saved = saved | {"opening": None, "places": []}
            is_same, (*earlier, now) = False, (self._resized(each, loaded) for each in (*earlier, now))
        restored = self._numbers.changed()
        self._workers_copy.load(saved)
        self._earlier, self._workers.has_drawn = tuple(earlier), saved["workers_draw"]
        self._opening, self._places = saved.get("opening"), tuple(map(tuple, saved.get("places", ())))
        if not (is_same or self._checks.config.streams == "state"):  # nothing would confirm the stream's state
            saved = saved | {"last_batches": []}
        starts_afresh = self._is_persistent and self._memory() is None  # so its workers' states are all they remember
        if not (starts_afresh and self._jump(now, saved)):
            self._recall(now)
            # Workers get their states as they start, which persistent ones have done in the earlier epochs.
            if (self._is_persistent and earlier) or not self._jump(now, saved):
                self._replay(now)
        self._place_now = self._jumper and self._jumper.place()
        self._numbers.put_back(restored)
        if is_same and saved["last_batches"]:
            difference = self._difference(saved["last_batches"])
            fix = "Seed its randomness, and keep its number of workers"
            self._checks.report_batches(_NAME, difference, fix, is_leader=self._group.is_leader)
        if loaded.has_same_seed:
            self._generators.put_back(saved["owned"])
        return None

    def _recall(self, now: _Pass) -> None:
        """Restore the state that the loader carries over from earlier epochs.

        It loads the stream's own state or, if that is not enough, reads those epochs again.
        """
        remembers = bool(self._earlier) and self._remembers(now)
        untouched = Attributes(self._dataset) if remembers and self._jumper and self._opening else None
        if untouched and self._jumper:
            with suppress(Exception):
                self._jumper.load_before_the_pass(self._opening)
                remembers = self._remembers(now)
        if not self._group.all_reduce_max([remembers])[0]:
            return
        if untouched and self._jumper:
            self._jumper.give_up()
            untouched.restore()
        set_epoch = getattr(self._loader, "set_epoch", lambda _: None)
        for each in self._earlier:
            set_epoch(each.epoch)
            self._replay(each)
            if self._jumper:
                self._jumper.pass_begins()
        set_epoch(now.epoch)

    def _jump(self, now: _Pass, saved: Tree) -> bool:
        """Jump to the saved position by the stream's state. Return whether every rank got the batches that it had."""
        jumper, is_trusted = self._jumper, self._checks.config.streams == "state"
        start, place = self._places[0] if len(self._places) == 2 else (0, None)
        can_jump = jumper and start > 1 and jumper.can_reach(place) and (is_trusted or saved["last_batches"])
        if self._group.all_reduce_max([not can_jump])[0] or not (jumper and place):
            return False
        untouched, numbers, generators = Attributes(self._dataset), self._numbers.changed(), self._generators.states()
        self._drop_batches()
        jumper.aim_at(place)
        # Persistent workers keep the seed that they got in the first epoch.
        first = self._earlier[0] if self._earlier and self._inner.persistent_workers else now
        self._generators.put_back(dict(first.draws).get(0, {}))
        self._fetch()
        jumper.jump()
        # Of the first window from there, a batch that was fetched ahead is still the old one. The second is right.
        self._read_on(now._replace(draws=(), shared_draws=()), at=start, is_quiet=True)
        self._pass = now
        difference = self._difference(saved["last_batches"])
        is_thin = len(self._window) * (self._inner.batch_size or 1) < SAMPLES_THAT_CONVINCE
        if is_thin and not difference and _digest_place(jumper.for_storage(jumper.place())) != saved["place_now"]:
            difference = AT_ANOTHER_POSITION
        if is_trusted or not self._group.all_reduce_max([bool(difference)])[0]:
            if self._group.is_leader:
                log.info("Resumed %s at batch %d of the epoch by loading its dataset's state_dict.", _NAME, now.done)
            return True
        if difference:
            log.warning(
                "After its dataset's state_dict was loaded, %s %s. Reading the epoch again instead.", _NAME, difference
            )
        self._drop_batches()
        jumper.give_up()
        untouched.restore()
        self._numbers.put_back(numbers)
        self._generators.put_back(generators)
        getattr(self._loader, "set_epoch", lambda _: None)(now.epoch)  # a loader that has ended counts on by itself
        self._places = ()
        return False

    def _resized(self, saved: _Pass, loaded: Loaded) -> _Pass:
        done = math.ceil(saved.done * loaded.replicas / self._group.replicas)
        return _Pass(
            saved.epoch, min(done, len(self._loader)) if self.is_indexed else done, saved.ended, saved.draws[:1]
        )

    @property
    def _skips_freely(self) -> bool:
        """Tell whether a resume can skip batches without loading them.

        It can if the sampler is known to fix its order when a pass starts. Any later random draw then affects only a
        sample's content, as an augmentation does.
        """
        return self.is_indexed and self._has_usual_sampler

    def _fetch(self) -> Any:
        if self._batches is not None:
            return next(self._batches, END)
        before = None if self._has_been_read else Attributes(self._dataset)
        keeps_a_copy = before and self._is_persistent and not is_stateful(self._dataset)
        # Workers start with the first batch.
        with signals_blocked(), self._workers_copy.being_made() if keeps_a_copy else nullcontext():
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

    def _note(self, start: int, moved: States, after: States, numbers: dict[str, Any]) -> None:
        """Record the earlier states of the random generators that one step's fetches drew from, for a replay."""
        now = self._pass
        unforeseen = {number: state for number, state in moved.items() if state != self._left_by_fetches.get(number)}
        left = {number: after[number] for number in moved}
        if unforeseen and not start:
            now = now._replace(draws=((start, unforeseen),))
        elif unforeseen and not self._skips_freely:
            for number, state in unforeseen.items():
                # A replay cannot draw on from a part of a state. If training has not drawn since, the next is whole.
                if state != self._left_after_a_part.get(number):
                    unforeseen[number] = used_part(number, state, after[number])
                    self._left_after_a_part[number], left[number] = after[number], None
            now = now._replace(shared_draws=with_note(now.shared_draws, start, unforeseen))
        self._left_by_fetches |= left
        if now.done > start:
            windows = *now.last_windows[-1:], (start, moved)
            now = now._replace(last_windows=windows, numbers=(*now.numbers[-1:], numbers))
        self._pass = now._replace(draws_later=now.draws_later or bool(start and moved))

    def _replay(self, saved: _Pass) -> None:
        """Read a pass up to its saved position. Most batches are skipped without loading, if that changes nothing."""
        self._drop_batches()
        at = 0
        if not self._workers.has_drawn and (self._skips_freely or (self.is_indexed and not saved.draws_later)):
            at = self._skipping.batches_to_skip = max(
                0, (saved.last_windows[0][0] if saved.last_windows else saved.done) - 1
            )
            vars(self._inner)[self._sampling] = self._skipping
        self._read_on(saved, at, is_quiet=self.is_indexed)

    def _read_on(self, saved: _Pass, at: int, *, is_quiet: bool) -> None:
        """Read from batch ``at`` to the saved position, with the generators in their recorded states."""
        self._pass, self._window, self._left_by_fetches = saved, [], {}
        starts = [start for start, _ in saved.last_windows] or [saved.done]
        numbers = dict(zip(starts, saved.numbers, strict=False))
        replay, batches = Replay(_NAME), self._remaining()
        notes = saved.draws, noted_in(saved.shared_draws), saved.last_windows
        for start, states in heapq.merge(*notes, key=lambda entry: entry[0]):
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
        if self._group.is_leader and not is_quiet:
            replay.report()

    def _remembers(self, saved: _Pass) -> bool:
        """Tell whether the loader carries state between epochs that only a replay of the earlier epochs can restore."""
        if self._is_persistent or isinstance(self._dataset, Iterator):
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

    def _difference(self, digests: list[dict[str, str]]) -> str | None:
        expected = Expected(0, self.done - len(digests), digests)
        return expected.difference([*map(digest_batch, self._window), {}], self._checks.config.unchecked)


class _Skipping(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands in for a sampler, and leaves out the first indices of the next pass that is read."""

    batches_to_skip = 0

    def __iter__(self) -> Iterator[Any]:
        return self._rest_of(iter(self.__wrapped__))

    def _rest_of(self, indices: Iterator[Any]) -> Iterator[Any]:
        # Only once it is read, since a loader with workers makes two iterators and drops the first.
        skipped, self.batches_to_skip = self.batches_to_skip, 0
        yield from islice(indices, skipped, None)


def _digest_place(place: Tree | None) -> str | None:
    return digest_value(place) if place else None


def _has_users_code(sampler: Any) -> bool:
    inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
    return sampler is not None and (is_users_module(type(sampler).__module__) or any(map(_has_users_code, inner)))


def _versions(batch: Any) -> list[tuple[int, int, Any]]:
    """List a batch's tensors with their version counters. The list keeps them alive, so that no id is reused."""
    if isinstance(batch, torch.Tensor):
        return [(id(batch), 0 if batch.is_inference() else batch._version, batch)]
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return [version for part in parts for version in _versions(part)]
