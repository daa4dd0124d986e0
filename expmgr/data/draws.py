"""Tracks what a loader's batches depend on besides its position: random generators, and numeric attributes."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from multiprocessing.sharedctypes import RawValue
from typing import Any

import wrapt

from expmgr.data.inspection import owned_generators
from expmgr.data.workers import WorkerShield
from expmgr.objects import attributes_of
from expmgr.state.randomness import GLOBAL_GENERATORS, plain_state, set_plain_state

States = dict[int, Any]  # by each generator's number


class Generators:
    """Keeps a numbered list of the global random generators, and of those that can be reached from some objects."""

    def __init__(self, *owners: Any) -> None:
        self._owners, self._all = owners, list[Any](GLOBAL_GENERATORS)
        self.search()

    def __len__(self) -> int:
        return len(self._all)

    def search(self) -> None:
        """Add the generators that the objects have created since the last search.

        For example, a seeded collator may create its own in the first batch.
        """
        known = set(map(id, self._all))
        self._all += [each for each in owned_generators(*self._owners) if id(each) not in known]

    def states(self, *, owned_only: bool = False) -> States:
        first = len(GLOBAL_GENERATORS) if owned_only else 0
        return {number: plain_state(each) for number, each in enumerate(self._all[first:], first)}

    def put_back(self, states: Mapping[int, Any]) -> None:
        for number in states.keys() & range(len(self._all)):
            set_plain_state(self._all[number], states[number])


class Numbers:
    """Tracks a dataset's or a collator's numeric attributes, such as a count or a rate that a callback anneals."""

    def __init__(self, owners: Iterable[Any]) -> None:
        tables = map(attributes_of, owners)
        self._built = [(table, name, value) for table in tables for name, value in table.items() if _is_a_number(value)]

    def changed(self) -> dict[str, Any]:
        """Return the attributes whose values have changed since the objects were built."""
        now = ((f"{number} {name}", table.get(name), was) for number, (table, name, was) in enumerate(self._built))
        return {key: value for key, value, was in now if _is_a_number(value) and value != was}

    def put_back(self, changed: Mapping[str, Any]) -> None:
        for number, (table, name, was) in enumerate(self._built):
            table[name] = changed.get(f"{number} {name}", was)


class WatchedWorkers:
    """Lets a DataLoader's workers outlive a notice, and tells whether any of them has drawn a random number."""

    def __init__(self, loader: Any) -> None:
        self.shield, self._has_drawn = WorkerShield(), RawValue("b", False)
        self._loader, self._originals = loader, dict[str, Any]()
        if getattr(loader, "num_workers", 0):
            self._originals = {"worker_init_fn": loader.worker_init_fn, "collate_fn": loader.collate_fn}
            worker = _Worker(loader.dataset, loader.collate_fn, self.shield.worker_init_fn(loader), self._has_drawn)
            loader.worker_init_fn, loader.collate_fn = partial(_start_worker, worker), worker

    @property
    def has_drawn(self) -> bool:
        return bool(self._has_drawn.value)

    @has_drawn.setter
    def has_drawn(self, value: bool) -> None:
        self._has_drawn.value = value

    def close(self) -> None:
        self.shield.lower()
        for name, value in self._originals.items():
            setattr(self._loader, name, value)


class _Worker(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Wraps a ``collate_fn``. In a worker, it sets a shared flag once any random generator has been drawn from."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], start: Callable[[int], None], flag: Any) -> None:
        super().__init__(collate)
        self._self_dataset, self._self_start, self._self_has_drawn = dataset, start, flag
        self._self_generators: Generators | None = None
        self._self_is_first_batch, self._self_at_start = True, States()

    def __reduce_ex__(self, _: Any) -> Any:
        return _Worker, (self._self_dataset, self.__wrapped__, self._self_start, self._self_has_drawn)

    def __call__(self, samples: Any) -> Any:
        batch, generators = self.__wrapped__(samples), self._self_generators
        if generators and not self._self_has_drawn.value:
            if self._self_is_first_batch:
                self._self_is_first_batch = False
                generators.search()
            if generators.states() != self._self_at_start:
                self._self_has_drawn.value = True
        return batch


def _start_worker(worker: _Worker, worker_id: int) -> None:
    worker._self_start(worker_id)
    worker._self_generators = Generators(worker._self_dataset, worker.__wrapped__)
    worker._self_at_start = worker._self_generators.states()


def _is_a_number(value: Any) -> bool:
    return isinstance(value, int | float)
