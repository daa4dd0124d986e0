"""Resumes an IterableDataset, or any other iterable of batches, from its own state or else by reading it again."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from expmgr.console import count
from expmgr.data.attributes import Attributes
from expmgr.data.checks import AT_ANOTHER_POSITION, SAMPLES_THAT_CONVINCE, Expected, Fields, is_short
from expmgr.data.digests import Contents
from expmgr.data.draws import Generators
from expmgr.data.inspection import can_report_state, is_stateful, stated_length
from expmgr.data.source import END, Fetched, LoaderContext, Memory, Pass, Replay, Source, fields_of
from expmgr.data.stream import StreamReader, own_states
from expmgr.state.digests import digest_value
from expmgr.state.trees import copied

log = logging.getLogger(__name__)

_LENGTHS_KEPT = 4
# A good stream may describe one position in two ways, so another state alone leads only to a short replay.
_MOST_REPLAYED_ON_DOUBT = 10_000

# Brings a stream to some point of the saved pass. Returns the batches from there, and how many came before.
Route = Callable[[], tuple[Iterator[Any], int]]


class _Reached(NamedTuple):
    """Holds the position of the last batch that was handed out, and the stream's state around it."""

    place: Pass
    state: Any  # after it
    state_before: Any = None  # unless it was the first of its pass


class _Arrival(NamedTuple):
    """Holds the result of one way to reach the saved position: the batches from there on, and how they differ."""

    batches: Iterator[Fetched]  # from the saved position on
    difference: str | None = None
    doubtful: bool = False  # the batches are right, but the stream has not come to the state that it had after them


class StreamedSource(Source):
    """Tracks the position in a stream.

    A resume tries the ways to return to it, cheapest first, until the next batches are the expected ones.
    """

    _memory: Memory

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        super().__init__(loader, context)
        self._mode = context.checks.config.streams
        self._reader = StreamReader(loader, context, self._shield)
        self._items, self.workers_copy = self._reader.items, self._reader.workers_copy
        self._stateful = can_report_state(self._items)
        is_hidden = self._reader.is_persistent or isinstance(self._items, Iterator)
        visible = None if self._stateful or is_hidden else Contents(self._items, memory=True, generators=True)
        self._memory = Memory(visible, is_hidden)
        if context.resumable:
            sizes = {} if (size := stated_length(self._items)) is None else {"size": size}
            self._describe_data(sizes, None if is_stateful(self._items) else Contents(self._items))
        self._last: _Reached | None = None  # of the previous pass, until this one yields
        # How this pass began: `_last` as it was, and the stream's state if that was changed between the passes.
        self._opening: dict[str, Any] | None = None
        self._state_at_end: Any = None
        self._lengths: tuple[int, ...] = ()  # of the last few passes
        self._watched_passes = self._loaded_at = 0
        self._remainder: int | None = None
        self._replayed = Replay(context.name)

    def begin(self, epoch: int, cycle: int = 0) -> None:
        if self.place.epoch >= 0:
            self._lengths = (*self._lengths, self.place.done)[-_LENGTHS_KEPT:]
        self._remainder = self.place.done - self._loaded_at if self._loaded_at else None
        self._watched_passes, self._loaded_at = max(0, self._watched_passes - 1), 0
        super().begin(epoch, cycle)
        self._opening = {"last": self._last, "changed": self._changed_since_last_pass()}
        if self._reader.wraps_indexed:
            self._opening["generators"] = Generators(self._items).states(owned_only=True)
        self._reader.stream.end_pass(was_read=bool(self._reader.num_workers))

    def next(self) -> Any:
        was_over, batch = self.place.ended, super().next()
        if batch is END and not was_over and self.context.resumable:
            self._pass_ended()
        return batch

    def state(self) -> dict[str, Any]:
        own = {
            "last": self._last,
            "workers": self._reader.num_workers,
            "opening": self._opening,
            "lengths": self._lengths,
        }
        return super().state() | own

    def load(self, state: dict[str, Any], *, is_resized: bool = False) -> None:
        super().load(state, is_resized=is_resized)
        self._last, self._opening = _as_reached(state.get("last")), state.get("opening")
        self._lengths, self._watched_passes = tuple(state.get("lengths", ())), 2
        if state.get("expected") and not self._expected:  # other data or another seed: a replay would prove nothing
            self._opening = None
        if "workers" not in state:
            self._forget_place()
            self.context.checks.inexact(
                f"{self.context.name} was read by its indices, and is now read by its own iterator"
            )
        elif state["workers"] != self._reader.num_workers:
            self._forget_place()
            workers = count(self._reader.num_workers, "worker")
            self.context.checks.departs(f"{self.context.name} streams through {workers} instead of {state['workers']}")

    def resize(self, state: dict[str, Any], old_world_size: int, old_configured: int) -> None:
        super().resize(state, old_world_size, old_configured)
        self._forget_place()
        self._earlier = ()

    def finish_restored_pass(self) -> None:
        if not self._restored:
            return
        if self._has_saved_state():
            self._finish_or_replay(self._last, (*self._earlier, self.place))
            self._state_at_end = None if self._reader.num_workers else self._own_state()
        else:
            self._recall()
            if self._memory.is_hidden or self._reader.wraps_indexed or not self._reader.loaders_with_workers:
                self._replay(self.place)
        self._restored = False
        self._replayed.report()

    def close(self) -> None:
        super().close()
        self._reader.close()

    def _open(self, place: Pass) -> Iterator[Fetched]:
        if not self._restored:
            return self._reader.with_states(self._reader.start(place))
        self._restored = False
        arrival = self._arrive()
        self._replayed.report()
        if arrival.difference or self._expected:
            self._report(arrival.difference, "Seed the stream, and set what it depends on at each epoch's start")
        elif self._has_saved_state() and self.context.rank == 0:
            log.info(
                "The restored position of %s is unchecked: the checkpoint records no batch to compare with.",
                self.context.name,
            )
        return arrival.batches

    def _handed_out(self, fetched: Fetched) -> None:
        before = self._last.state if self._last and self.place.done > 1 else None
        self._last, self._state_at_end = _Reached(self.place, fetched.state, before), None

    def _state_after_last(self) -> Any:
        return self._last.state if self._last else None

    def _batches_to_check(self) -> int:
        """Return the number of workers, since each has its own state and one batch of each must be checked."""
        return max([1, *(loader.num_workers for loader in self._reader.loaders_with_workers)])

    def _expect(self, state: dict[str, Any], coming: Sequence[Fetched]) -> Expected:
        expected = super()._expect(state, coming)
        before = state["last"].state if expected.done and state["last"] else None
        return expected._replace(state_before=before, state_after=_digest_state(coming))

    def _arrive(self) -> _Arrival:
        """Try each way to reach the saved position, cheapest first, until the batches there are the expected ones."""
        *routes, last_resort = self._routes()
        untouched = Attributes(self._items) if routes else None
        for route in routes:
            try:
                arrival = self._follow(route)
                if not (arrival.difference or arrival.doubtful):
                    return arrival
                why = arrival.difference or AT_ANOTHER_POSITION
                del arrival
            except Exception as error:
                why = f"raises {type(error).__name__}"
            log.warning(
                "After its position was restored, %s %s. "
                "Trying another way to reach that position, which may read earlier batches again.",
                self.context.name,
                why,
            )
            assert untouched
            self._start_over(untouched)
        return self._follow(last_resort)

    def _routes(self) -> list[Route]:
        """List the ways to reach the saved position, such as loading a state or replaying the pass, cheapest first.

        The last is used if no other gives the right batches.
        """
        expected, saved = self._expected, self._last.state if self._last and self.place.done else None
        by_state = partial(self._from_state, saved, self.place.done) if saved else self._from_opening
        # New workers would have forgotten their earlier passes, unless those are loaded or replayed into them.
        remembers = bool(self._earlier) and (self._reader.is_persistent or not self._reader.num_workers)
        replays: list[Route] = [self._from_pass_start, *[self._from_first_pass] * remembers]
        if not self._has_saved_state():
            if not self._stateful:
                may_remember = expected and self._earlier and self._reader.seeded_loaders  # as by a count in a worker
                return [self._from_memory, *[self._from_first_pass] * bool(may_remember)]
            return replays if expected else replays[-1:]
        if self._mode == "state" or not (expected or self._opening):
            if expected and expected.done != self.place.done:
                self._expected = None
            return [by_state]
        if not expected:
            return [self._from_opening]
        routes: list[Route] = []
        if expected.state_before:
            routes.append(partial(self._from_state, expected.state_before, expected.done))
        if self._opening and self._opening["last"]:
            routes.append(self._from_opening)
        return [*routes, *replays, by_state]

    def _follow(self, route: Route) -> _Arrival:
        (batches, at), expected, place = route(), self._expected, self.place
        if at < place.done and not isinstance(self._items, Sequence):
            start = f"batch {at}" if at else "the start"
            message = "%s is read again from %s of the epoch to skip %s. %s"
            skipped = count(place.done - at, "batch", "batches")
            log.warning(message, type(self._items).__name__, start, skipped, self._why_replayed())
        at += self._replayed.skip(batches, (expected or place).done - at)
        coming, difference, doubtful = [], None, False
        if expected and at == expected.done:
            coming = list(islice(self._reader.with_states(batches), len(expected.batches)))
            found = [*map(fields_of, coming), {}]
            difference = expected.difference(found, self.context.checks.config.unchecked)
            reached = _digest_state(coming)
            is_thin = (getattr(self.loader, "batch_size", None) or 1) < SAMPLES_THAT_CONVINCE
            if is_thin and place.done <= _MOST_REPLAYED_ON_DOUBT and reached and expected.state_after:
                doubtful = reached != expected.state_after
            behind = min(place.done - at, len(coming))
            coming, at = coming[behind:], at + behind
            at += self._replayed.skip(batches, place.done - at)
        if at < place.done:
            difference = f"has ended after {count(at, 'batch', 'batches')} of an epoch that had come to {place.done}"
        return _Arrival(chain(coming, self._reader.with_states(batches)), difference, doubtful)

    def _why_replayed(self) -> str:
        if self._mode == "replay":
            return "resume.streams=replay asks for that."
        if self._has_saved_state():
            return "Its state could not be confirmed. resume.streams=state trusts it, and saves that time."
        return "Give it state_dict and load_state_dict to save that time."

    def _from_state(self, state: Any, done: int) -> tuple[Iterator[Any], int]:
        # Its iterator's state does not tell of earlier passes.
        if not self._stateful and not self._reader.is_persistent:
            self._recall()
        self._loaded_at = done
        return self._reader.start(self.place, state), done

    def _from_opening(self) -> tuple[Iterator[Any], int]:
        """Start from the stream's state at the beginning of this pass, when any shuffle buffer was still empty."""
        opening = self._opening or {"last": self._last, "changed": None}
        if not self._stateful and not self._reader.is_persistent:
            return self._from_memory()
        if self._expected:
            self._finish(_as_reached(opening["last"]))
        else:
            self._finish_or_replay(_as_reached(opening["last"]), self._earlier)
        if opening["changed"] is not None and digest_value(opening["changed"]) != digest_value(self._own_state()):
            self._reader.stream.load_between_passes(opening["changed"])
        return self._from_pass_start()

    def _from_memory(self) -> tuple[Iterator[Any], int]:
        self._recall()
        return self._from_pass_start()

    def _from_first_pass(self) -> tuple[Iterator[Any], int]:
        for earlier in self._earlier:
            self._replay(earlier)
        return self._from_pass_start()

    def _from_pass_start(self) -> tuple[Iterator[Any], int]:
        self._loaded_at = 0
        return self._reader.start(self.place), 0

    def _finish(self, last: _Reached | None) -> bool:
        """Put the stream in the state that it had after the batch ``last``, and tell whether its ``state_dict`` agrees.

        The last batch is read again, since many streams apply a loaded state only as they are read.
        """
        if not last or (self._reader.num_workers and not self._reader.is_persistent):
            return True
        batches = self._reader.start(last.place, last.state_before or last.state)
        if last.state_before:
            next(batches, END)
        confirmed = digest_value(own_states(self._reader.state())) == digest_value(own_states(last.state))
        if last.place.ended:
            next(batches, END)
        self._reader.stream.end_pass()
        return confirmed

    def _finish_or_replay(self, last: _Reached | None, passes: Sequence[Pass]) -> None:
        """Call ``_finish`` for a position that no saved batch can verify, and replay ``passes`` if it is in doubt.

        A pass that was cut off may have left a full shuffle buffer, which the stream's state does not hold.
        """
        if self._mode == "state" or not (last and self._opening):
            self._finish(last)
            return
        untouched = Attributes(self._items)

        def first_batch() -> Fields:
            batch = next(self._reader.start(last.place), END)
            self._start_over(untouched)
            return fields_of(Fetched(batch))

        with suppress(Exception):
            if self._finish(last) or last.place.ended or last.place.done == stated_length(self.loader):
                return
            if first_batch() == first_batch():  # with that pass behind it and without: nothing carries over
                self._finish(last)
                return
        self._start_over(untouched)
        for earlier in passes:
            self._replay(earlier)

    def _start_over(self, untouched: Attributes) -> None:
        self._reader.reset()
        untouched.restore()

    def _pass_ended(self) -> None:
        if self._last and self._last.place[:2] == self.place[:2]:
            self._last = self._last._replace(place=self.place)
        self._state_at_end = None if self._reader.num_workers else self._own_state()
        if not self._watched_passes or self.context.checks.forks or isinstance(self._items, Iterator):
            return
        if is_short(self.place.done, self._lengths, stated=stated_length(self.loader), remainder=self._remainder):
            self.context.checks.mismatch(
                f"epoch {self.place.epoch} of {self.context.name} has {count(self.place.done, 'batch', 'batches')}, "
                f"where the one before had {self._lengths[-1]}. Unless the data has changed, set resume.streams=replay"
            )

    def _changed_since_last_pass(self) -> Any:
        """Return the stream's state if a hook has changed it since the last pass, as ``set_epoch`` does, or None."""
        if not (self.context.resumable and self._last):
            return None
        now, left = self._own_state(), self._state_at_end
        if left is None and not self._reader.num_workers:
            left = next(iter(own_states(self._last.state)), None)
        return None if digest_value(now) == digest_value(left) else now

    def _own_state(self) -> Any:
        if self._stateful and self._mode != "replay":
            with suppress(Exception):  # one that is read in workers may have none in this process
                return copied(self._items.state_dict())
        return None

    def _replay(self, earlier: Pass) -> None:
        if not isinstance(self._items, Sequence):
            log.warning(
                "Reading epoch %d of %s again, to rebuild any state that it carries from one epoch to the next.",
                earlier.epoch,
                self.context.name,
            )
            self._replayed.skip(self._reader.start(earlier), earlier.done + earlier.ended)

    def _recall(self) -> None:
        if self._stateful:  # its memory has no digest
            if self._reader.is_persistent or not self._reader.num_workers:
                for earlier in self._earlier:
                    self._replay(earlier)
        elif not self._recalls_by_generators():
            super()._recall()

    def _recalls_by_generators(self) -> bool:
        """Try to restore a loader wrapper by resetting only its random generators, and tell whether that worked.

        They are set to their states at the start of this pass, and put back if the wrapper then still differs from its
        saved digest.
        """
        states, generators = (self._opening or {}).get("generators"), Generators(self._items)
        if not (states and self._memory_digest):
            return False
        untouched = generators.states(owned_only=True)
        generators.put_back(states)
        if self._memory.visible and self._memory.visible.match(self._memory_digest):
            return True
        generators.put_back(untouched)
        return False

    def _forget_place(self) -> None:
        self._last = self._opening = self._expected = None
        self._lengths, self._memory_digest = (), 0

    def _has_saved_state(self) -> bool:
        if self._mode == "replay" or not (self._last and own_states(self._last.state)):
            return False
        # Loading an iterator's state starts new workers, which would have forgotten the passes that were replayed.
        return self._stateful or is_stateful(self.loader) or not self._reader.is_persistent


def _as_reached(saved: Any) -> _Reached | None:
    return _Reached(Pass(*saved[0]), *saved[1:]) if saved else None


def _digest_state(coming: Sequence[Fetched]) -> str | None:
    """Digest the state of the user's stream after the last of these batches. Return None if it has no state."""
    states = [own_states(fetched.state) for fetched in coming if fetched.batch is not END]
    return digest_value(states[-1]) if states and states[-1] else None
