"""Keeps the loaders that a script reads, each in a *slot* numbered by its ``loop.batches`` call within an epoch."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from expmgr.data.feed import BatchFeed, Loaders
from expmgr.frontends.loop.read_ahead import ReadAhead
from expmgr.frontends.loop.wrappers import Wrappers
from expmgr.session import Session
from expmgr.state.randomness import derive_seed
from expmgr.state.training import Loaded, Part, Saving
from expmgr.state.trees import Copy, Tree, copied


class Slot:
    """Keeps the loaders of one ``loop.batches`` call across epochs, with their workers, seeds and samplers' state."""

    def __init__(self, loaders: Loaders, saved: Tree | None, saved_world_size: int, shared_seed: int) -> None:
        self._loaders, self._saved_world_size, self._shared_seed = loaders, saved_world_size, shared_seed
        self.wrappers, self._passes = Wrappers(()), 0
        self._given: Sequence[Any] = ()
        self.ahead: ReadAhead | None = None  # where the script reads through a generator
        self.trains: bool | None = saved["trains"] if saved else None  # whether the last pass took a step
        self._remade = bool(saved and saved["remade"])  # the script makes new loaders for each pass
        self._unopened = saved["feed"] if saved else None
        if saved:
            loaders.adopt_seeds(saved)

    def open(self, given: Sequence[Any], epoch: int, *, resumed: bool) -> BatchFeed:
        """Begin a pass over these loaders, or continue the saved one if ``resumed``. Return its feed of batches."""
        if not self.reads(given):
            self._remade, self._given = self._remade or bool(self._given), given
            self.wrappers = Wrappers(given)
            if self.wrappers.deal_out_one_order:
                self._loaders.seed = self._shared_seed
            self._loaders.for_training(self.wrappers.inner, "min_size", partial(_shortest, self.wrappers.inner))
        self._passes += 1
        feed, saved, self._unopened = self._loaders.feed, self._unopened, None
        assert feed
        self.wrappers.set_epoch(epoch)
        # After a single pass it is not known whether the script makes them anew, but other data tells.
        if saved and (resumed or (not self._remade and feed.has_the_data_of(saved))):
            feed.load(saved, self._saved_world_size)
        if not (saved and resumed):
            feed.begin(epoch)
        return feed

    def reads(self, given: Sequence[Any]) -> bool:
        return list(map(id, given)) == list(map(id, self._given))

    @property
    def is_settled(self) -> bool:
        """Whether the script has shown that it reads the same loaders in each pass."""
        return self._passes > 1 and not self._remade

    def batch_is_due(self) -> None:
        if self.ahead:
            self.ahead.batch_is_taken(self._loaders.state())

    def stepped(self) -> None:
        if self.ahead and self._loaders.feed:
            self.ahead.stepped(is_exhausted=self._loaders.feed.exhausted)

    def state(self) -> Tree:
        state = (self.ahead and self.ahead.place) or self._loaders.state()
        state = state | {"trains": self.trains, "remade": self._remade}
        return state | {"feed": self._unopened} if self._unopened else state

    def with_next_batches(self, state: Tree) -> Tree:
        return state if self._unopened else self._loaders.with_next_batches(state)

    def close(self) -> None:
        self._loaders.close()


class Slots(Part):
    """Holds every slot, and the saved states of those that this attempt has not reached yet."""

    name = "loaders"

    def __init__(self, seed: int, session: Session) -> None:
        self._seed, self._session = seed, session
        self._slots: dict[int, Slot] = {}
        self._saved: dict[int, Tree] = {}
        self._saved_world_size = 1

    def __getitem__(self, number: int) -> Slot:
        if number not in self._slots:
            saved, shared_seed = self._saved.get(number), self._shared_seed(number)
            self._slots[number] = Slot(self._loaders(number), saved, self._saved_world_size, shared_seed)
        return self._slots[number]

    def validation_batches(self, given: Sequence[Any], step: int) -> Iterator[Any]:
        """Yield the batches of a pass that is nested in another. It always runs whole, so its position is not saved."""
        wrappers = Wrappers(given)
        with closing(self._loaders("validation")) as loaders, wrappers.being_read():
            if wrappers.deal_out_one_order:
                loaders.seed = self._shared_seed("validation")
            plain, length = loaders.for_validation(wrappers.inner, lambda: step), _shortest(wrappers.inner)
            for done, batches in enumerate(zip(*plain, strict=False), 1):
                yield wrappers.as_the_script_expects(batches, is_last=done == length)

    def mark(self, keep: Copy) -> Tree:
        return {"seed": self._seed, "slots": self._saved | {n: slot.state() for n, slot in self._slots.items()}}

    def capture(self, marked: Tree, saving: Saving) -> Tree:
        slots = {n: self._slots[n].with_next_batches(s) if n in self._slots else s for n, s in marked["slots"].items()}
        return marked | {"slots": slots}

    def prepare(self, saved: Tree, loaded: Loaded) -> None:
        """Keep the saved positions. Each is restored when the script reaches its ``loop.batches`` call."""
        self._saved, self._saved_world_size = copied(saved["slots"]), loaded.replicas
        if loaded.has_same_seed:
            self._seed = saved["seed"]
        else:
            self._saved = {n: slot | {"seed": derive_seed(self._seed, n)} for n, slot in self._saved.items()}

    def close(self) -> None:
        for slot in self._slots.values():
            slot.close()

    def reads(self, loader: object) -> bool:
        """Tell whether a loader is read through one of the slots."""
        return any(slot.reads([loader]) for slot in self._slots.values())

    @property
    def are_settled(self) -> bool:
        return bool(self._slots) and all(slot.is_settled for slot in self._slots.values() if slot.trains)

    def forget(self) -> None:
        """Drop the slots, as if no loader had been read yet."""
        self.close()
        self._slots = {}

    def _loaders(self, key: int | str) -> Loaders:
        return self._session.loaders(derive_seed(self._seed, key))

    def _shared_seed(self, key: int | str) -> int:
        """Derive a seed that all ranks share from the run's seed, since the script may seed each rank differently."""
        return derive_seed(self._session.spec.config["seed"], key)


def _shortest(loaders: Sequence[Any]) -> int | None:
    try:
        return min(map(len, loaders))
    except (TypeError, NotImplementedError):
        return None
