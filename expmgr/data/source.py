"""Defines what all kinds of loader share: a position within a pass, and how a resume returns to it."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from expmgr.console import count
from expmgr.data.checks import DataChecks, Expected, Fields
from expmgr.data.digests import Contents, differ_only_by_rounding, digest_batch
from expmgr.data.regrouping import Regrouping
from expmgr.data.workers import WorkersCopy, WorkerShield

log = logging.getLogger(__name__)

END: Any = object()

# A save may be racing a kill, so it does not wait for a batch that is likely to take longer than this.
_MOST_SECONDS_AHEAD = 3.0
_SECONDS_BETWEEN_REPORTS = 10.0


class Pass(NamedTuple):
    """Holds a position in one pass through a loader. A short loader beside a long one makes several an epoch."""

    epoch: int
    cycle: int = 0
    done: int = 0  # batches
    ended: bool = False


class Fetched(NamedTuple):
    """Holds a batch as it was read, with the stream's state after it."""

    batch: Any  # or END
    state: Any = None  # a stream's, after this batch


@dataclass(frozen=True)
class LoaderContext:
    """Holds what a ``Source`` needs besides its loader: the seed, the rank, the checks, and a name for messages."""

    seed: int
    rank: int
    world_size: int
    checks: DataChecks
    name: str = "the training loader"
    resumable: bool = True  # a validation always runs whole, so its loaders keep no position
    # Digests of the generators that the loader owns, as first seen, so that the user's own seeds still count.
    salts: dict[str, int] = field(default_factory=dict)
    configured_ranks: int | None = None  # whose batches these ranks read, where those are others
    seeds_wrapped: bool = True  # the batches of a persistent loader inside a wrapper. Runs before 0.4 do not
    configured_order: dict[str, Any] | None = None  # as the checkpoint describes their sampler


class Memory(NamedTuple):
    """Describes the state that a sampler or stream may carry from one pass to the next, such as a count of passes."""

    visible: Contents | None  # what a digest can see of it
    is_hidden: bool = False  # in persistent workers, or in an iterator


class Replay:
    """Skips batches by reading and discarding them, and logs its progress and its cost, since that can take long."""

    def __init__(self, name: str) -> None:
        self._name, self._batches, self._seconds = name, 0, 0.0

    def skip(self, batches: Iterator[Any], number: int) -> int:
        """Read and discard up to ``number`` batches, and return how many were read."""
        began = reported = time.monotonic()
        skipped = 0
        for skipped, _ in enumerate(islice(batches, number), 1):
            if (now := time.monotonic()) - reported >= _SECONDS_BETWEEN_REPORTS:
                reported, left = now, (now - began) * (number - skipped) / skipped
                log.info("Skipped %d of %d batches of %s, about %.0f s to go.", skipped, number, self._name, left)
        self._batches += skipped
        self._seconds += time.monotonic() - began
        return skipped

    def report(self) -> None:
        if self._batches:
            message = "Reading %s of %s again took %.1f s. That cost grows with the number of batches to skip."
            log.info(message, count(self._batches, "batch", "batches"), self._name, self._seconds)
        self._batches, self._seconds = 0, 0.0


class Source(ABC):
    """Tracks the position in one loader, and finds it again on a resume. Nothing starts until a batch is asked for.

    A sampler or stream may carry state from one pass to the next, such as a count of epochs. A resume rebuilds that
    state by replaying the earlier passes.
    """

    workers_copy: WorkersCopy
    _memory: Memory | None  # None if the loader is known to have none

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        self.loader, self.context, self._shield = loader, context, WorkerShield()
        self.place = Pass(-1)
        self._earlier: tuple[Pass, ...] = ()
        self._memory_digest: Any = 0  # from the start of this pass, or 0
        self._batches: Iterator[Fetched] | None = None
        self._ahead: deque[Fetched | Exception] = deque()  # read by a save, and not yet handed out
        self._expected: Expected | None = None  # the batches that followed the last save in this pass
        self._seconds = {"first": math.inf, "next": 0.0}  # latest time to fetch a first and a later batch
        self._restored = False
        self.regrouping: Regrouping | None = None
        self._data: dict[str, Any] = {}  # what a resume compares
        self._content: Contents | None = None

    def begin(self, epoch: int, cycle: int = 0) -> None:
        if self._restored:
            self.finish_restored_pass()
            if self._memory:
                self._set_epoch(epoch)
        if self.context.resumable:
            if self.place.epoch >= 0 and self._memory:
                self._earlier += (self.place,)
            self._memory_digest = self._memory.visible.digest() if self._memory and self._memory.visible else 0
        with self._shield.lowered():
            self.place, self._batches, self._expected = Pass(epoch, cycle), None, None
            self._ahead.clear()

    def next(self) -> Any:
        """Return the next batch, or END."""
        if self.place.ended:
            return END
        fetched = self._ahead.popleft() if self._ahead else self._fetch()
        if isinstance(fetched, Exception):
            raise fetched
        if fetched.batch is END:
            self.place = self.place._replace(ended=True)
        else:
            self.place = Pass(self.place.epoch, self.place.cycle, self.place.done + 1)
            self._handed_out(fetched)
        return fetched.batch

    def state(self) -> dict[str, Any]:
        """Return the position to save. This runs at every step, so immutable parts are shared and not copied."""
        own = {"place": self.place, "earlier": self._earlier, "memory": self._memory_digest, "data": self._data}
        return own | {"expected": self._expected} | self.workers_copy.state

    def with_next_batches(self, state: dict[str, Any], held: Sequence[Any], most: float) -> dict[str, Any]:
        """Add to ``state`` the digests of the batches that follow it, for a resume to check.

        ``held`` are batches that the feed has taken and not yet used. More are read early, up to ``most`` in all.
        ``next`` later hands those out, or raises the error that reading them gave.
        """
        if self._restored or Pass(*state["place"])[:2] != self.place[:2]:
            return state
        wanted, began = min(most, self._batches_to_check()) - len(held), time.monotonic()
        while len(self._ahead) < wanted and self._can_read_ahead(time.monotonic() - began):
            try:
                self._read_ahead()
            except Exception as error:
                self._ahead.append(error)
        coming = [Fetched(batch, self._state_after_last()) for batch in held]
        coming += [fetched for fetched in self._ahead if isinstance(fetched, Fetched)]
        # Fewer would vouch for some of the workers only.
        if coming and (len(coming) >= min(most or math.inf, self._batches_to_check()) or coming[-1].batch is END):
            try:
                self._expected = self._expect(state, coming)
            except Exception as error:  # a check must not cost the checkpoint
                log.warning(
                    "A resume from this checkpoint cannot check that %s gives the same batches, "
                    "since recording them failed with %r. The save goes on.",
                    self.context.name,
                    error,
                )
        return state | {"expected": self._expected}

    def load(self, state: dict[str, Any], *, is_resized: bool = False) -> None:
        self.place, self._memory_digest = Pass(*state["place"]), state["memory"]
        self._earlier = tuple(Pass(*earlier) for earlier in state["earlier"])
        self._batches, self._restored = None, True
        expected = Expected(*state["expected"]) if state.get("expected") else None
        if is_resized:  # a script may divide its batch among the ranks, which the front end judges
            state = state | {"data": {what: old for what, old in state["data"].items() if what != "batch size"}}
        changes = self.changes_since(state)
        self._expected = expected if expected and expected.seed == self.context.seed and not changes else None
        for change in changes:
            self.context.checks.departs(change)
        self.workers_copy.load(state, is_checked=bool(self._expected and self._expected.done == self.place.done))

    def changes_since(self, state: dict[str, Any]) -> list[str]:
        """Describe how the data differs from the data in a saved state."""
        changes = []
        for what, old in state["data"].items():
            new, subject = self._data.get(what, old), f"the {what} of the data in {self.context.name}"
            if what not in ("content", "outline") and new != old:
                changes.append(f"{subject} has changed from {old} to {new}")
            elif what == "content" and new != old and self._content and not self._content.match(old, new):
                outlines = (data.get("outline") for data in (state["data"], self._data))
                checks = self.context.checks
                if not (checks.is_changed() or (checks.rounds and differ_only_by_rounding(*outlines))):
                    changes.append(f"{subject} has changed")
        return changes

    def resize(self, state: dict[str, Any], old_world_size: int, old_configured: int) -> None:
        """Adapt the position that ``load`` has set to another number of ranks, keeping the same share of the epoch."""
        self.context.checks.refuse_resize(
            f"now has another number of ranks, and {self.context.name} cannot be split among them"
        )
        self._expected = None
        self.place = self.place._replace(done=self.place.done * old_world_size // self.context.world_size)
        self.context.checks.inexact(f"{self.context.name} may repeat or skip samples in the rest of this epoch")

    @abstractmethod
    def finish_restored_pass(self) -> None:
        """Bring the loader to the state that an uninterrupted run would have after the pass that was resumed.

        This is needed when training moves on from that pass without reading a batch, as after a save at an epoch's end.
        """

    def close(self) -> None:
        self._shield.lower()
        self._batches = None
        self._ahead.clear()

    def _describe_data(self, sizes: dict[str, Any], content: Contents | None) -> None:
        """Record the data's sizes and digests, for a resume to compare. Call it before anything has been read."""
        self._content = content
        self._data = sizes | ({"content": content.digest(), "outline": content.outline()} if content else {})

    def _fetch(self) -> Fetched:
        began, kind = time.monotonic(), "first" if self._batches is None else "next"
        if self._batches is None:
            self._batches = self._open(self.place)
        fetched = next(self._batches, None) or Fetched(END)
        self._seconds[kind] = time.monotonic() - began
        return fetched

    def _can_read_ahead(self, spent: float) -> bool:
        stopped = self._ahead and (isinstance(last := self._ahead[-1], Exception) or last.batch is END)
        likely = self._seconds["first" if self._batches is None else "next"]
        return not (self.place.ended or stopped) and spent + likely <= _MOST_SECONDS_AHEAD

    def _read_ahead(self) -> None:
        self._ahead.append(self._fetch())

    def _expect(self, state: dict[str, Any], coming: Sequence[Fetched]) -> Expected:
        return Expected(self.context.seed, state["place"].done, [fields_of(fetched) for fetched in coming])

    def _report(self, difference: str | None, fix: str) -> None:
        self.context.checks.report_batches(self.context.name, difference, fix, is_leader=self.context.rank == 0)

    def _recall(self) -> None:
        """Restore the state that a sampler or stream carries between passes, by replaying the earlier ones.

        It stops once that state matches its saved digest.
        """
        memory, always = self._memory or Memory(None)

        def is_as_it_was() -> bool:
            return not always and (not (memory and self._memory_digest) or memory.match(self._memory_digest))

        if is_as_it_was():
            return
        for earlier in self._earlier:
            self._set_epoch(self.place.epoch)
            if is_as_it_was():
                return
            self._set_epoch(earlier.epoch)
            self._replay(earlier)
        self._set_epoch(self.place.epoch)
        if not always and not is_as_it_was():
            problem = "holds state that a replay of its earlier epochs did not restore"
            self.context.checks.inexact(f"{self.context.name} {problem}")

    def _set_epoch(self, epoch: int) -> None:
        for owner in (self.loader, getattr(self.loader, "batch_sampler", None)):
            if callable(set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None)):
                set_epoch(epoch)

    def _batches_to_check(self) -> int:
        return 1

    def _handed_out(self, fetched: Fetched) -> None:
        return None

    def _state_after_last(self) -> Any:
        return None

    @abstractmethod
    def _open(self, place: Pass) -> Iterator[Fetched]:
        """Return the pass's batches from ``place.done`` on."""

    @abstractmethod
    def _replay(self, earlier: Pass) -> None: ...


def fields_of(fetched: Fetched) -> Fields:
    return {} if fetched.batch is END else digest_batch(fetched.batch)
