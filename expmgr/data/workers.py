"""Looks after a loader's worker processes, which must survive a notice and restart as they first started."""

import multiprocessing
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import RawValue
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from expmgr.data.checks import DataChecks
from expmgr.interpreter.workers import exit_with_parent
from expmgr.objects import attributes_of
from expmgr.platforms.signals import listened_for, obey_only_when
from expmgr.state.audit import EarlierValues

_WORKER_OPTIONS = (
    *("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context"),
    *("pin_memory", "timeout"),
)


class WorkerShield:
    """Holds a flag that a loader's workers share. While it is set, they ignore the signals that mean a notice."""

    def __init__(self) -> None:
        self._is_up = RawValue("b", True)

    def lower(self) -> None:
        """Let the workers obey signals again. Call it before dropping them, since torch ends them with SIGTERM."""
        self._is_up.value = False

    @contextmanager
    def lowered(self) -> Iterator[None]:
        self.lower()
        yield
        self._is_up.value = True

    def loader_options(self, loader: Any) -> dict[str, Any]:
        """Return DataLoader arguments that pass ready-made batches through, with the worker settings of ``loader``."""
        theirs = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        if loader.num_workers and theirs["prefetch_factor"] is None:  # a hook has added the workers
            del theirs["prefetch_factor"]
        elif not loader.num_workers:
            theirs |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
        return theirs | {"batch_size": None, "collate_fn": unchanged, "worker_init_fn": self.worker_init_fn(loader)}

    def worker_init_fn(self, loader: Any) -> Callable[[int], None]:
        return _WorkerStart(loader.dataset, loader.worker_init_fn, listened_for(), self._is_up)


class WorkersCopy:
    """Remembers the dataset and the collator as they were when persistent workers copied them.

    A hook's later changes never reach those workers, so they must not reach the ones that a resume starts either.
    """

    def __init__(self, loaders: Sequence[Any], checks: DataChecks, name: str) -> None:
        self._checks, self._name, self._has_warned = checks, name, False
        self._loaders, self._roots = loaders, dict[str, object]()
        for number, loader in enumerate(loaders):
            for part in ("dataset", "collate_fn"):
                self._roots[f"{part}_{number}" if number else part] = _opened(getattr(loader, part, None))
        self.forget()

    def forget(self) -> None:
        self._earlier: EarlierValues | None = None
        self.state: dict[str, Any] = {}  # as of the last `capture`

    @contextmanager
    def being_made(self) -> Iterator[None]:
        """Put the dataset and the collator back as the run's first workers copied them, for this block.

        Start the workers inside it.
        """
        with self._earlier.put_back() if self._earlier else nullcontext():
            self._earlier = self._earlier or self._remember(None)
            yield

    def capture(self) -> dict[str, Any]:
        if self._earlier:
            stored, lost = self._earlier.for_storage()
            self.state = {"workers_copy": stored, "stale": lost}
            if lost and not self._has_warned:
                self._has_warned = True
                self._checks.warn(f"A resume will be refused, since {self._problem(lost)}.")
        return self.state

    def load(self, saved: Mapping[str, Any], *, is_checked: bool = False) -> None:
        """Load the values that the run's first workers had copied. Call it once the dataset is restored.

        ``is_checked`` says that the resume will also compare a batch with the saved digest.
        """
        if "workers_copy" in saved and not self._checks.forks:
            self._earlier = self._remember(saved["workers_copy"])
            self.capture()
        if saved.get("stale") and ("workers_copy" in saved or not is_checked):
            self._checks.departs(self._problem(saved["stale"]))

    def _remember(self, stored: Mapping[str, Any] | None) -> EarlierValues:
        """Snapshot the dataset's and the collator's attributes, with the ``stored`` values taking precedence.

        Workers that are not forked get a pickle, for which torch moves every tensor to shared memory.
        """
        contexts = (getattr(loader, "multiprocessing_context", None) or multiprocessing for loader in self._loaders)
        default = multiprocessing.get_all_start_methods()[0]
        is_pickled = any((each.get_start_method(allow_none=True) or default) != "fork" for each in contexts)
        return EarlierValues(self._roots, self._checks.rules, stored, shares_tensors=is_pickled)

    def _problem(self, paths: Sequence[str]) -> str:
        return (
            f"the persistent workers of {self._name} have not seen a change to {', '.join(paths)}, whose earlier value "
            "cannot be saved. Set persistent_workers=False"
        )


@dataclass(frozen=True)
class _WorkerStart:
    """Serves as a ``worker_init_fn``. It makes the worker outlive a notice, and then calls the user's own."""

    dataset: Any = field(compare=False)
    users_own: Callable[[int], None] | None
    signals: frozenset[Any]
    is_shielded: Any

    def __call__(self, worker_id: int) -> None:
        obey_only_when(lambda: not self.is_shielded.value, self.signals)
        exit_with_parent()
        # The user's code expects its own dataset there, and the record refuses plain assignment.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.users_own:
            self.users_own(worker_id)


def _opened(item: object) -> object:
    """Return a stream's attributes as a namespace, since the audit skips streams. Other objects are unchanged."""
    if not isinstance(item, IterableDataset):
        return item
    view = Namespace()
    view.__dict__ = attributes_of(item)
    return view


def unchanged(batch: Any) -> Any:
    return batch
