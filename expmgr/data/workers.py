"""A loader's worker processes, which must outlive a notice: the step before the save still needs its batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import RawValue
from typing import Any

from torch.utils.data import get_worker_info

from expmgr.platforms.signals import listened_for, obey_only_when

_WORKER_OPTIONS = (
    *("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context"),
    *("pin_memory", "timeout"),
)


class WorkerShield:
    """Holds a flag that a loader's workers share. While it is up, they disregard the signals that mean a notice."""

    def __init__(self) -> None:
        self._is_up = RawValue("b", True)

    def lower(self) -> None:
        """Call it before dropping the workers, since torch ends them with SIGTERM."""
        self._is_up.value = False

    @contextmanager
    def lowered(self) -> Iterator[None]:
        self.lower()
        yield
        self._is_up.value = True

    def loader_options(self, loader: Any) -> dict[str, Any]:
        """DataLoader arguments that pass ready-made batches through, with the worker settings of ``loader``."""
        theirs = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        if loader.num_workers and theirs["prefetch_factor"] is None:  # a hook has added the workers
            del theirs["prefetch_factor"]
        elif not loader.num_workers:
            theirs |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
        return theirs | {"batch_size": None, "collate_fn": unchanged, "worker_init_fn": self.worker_init_fn(loader)}

    def worker_init_fn(self, loader: Any) -> Callable[[int], None]:
        return _WorkerStart(loader.dataset, loader.worker_init_fn, listened_for(), self._is_up)


@dataclass(frozen=True)
class _WorkerStart:
    """A ``worker_init_fn`` that makes the worker outlive a notice, and then calls the user's own."""

    dataset: Any = field(compare=False)
    users_own: Callable[[int], None] | None
    signals: frozenset[Any]
    is_shielded: Any

    def __call__(self, worker_id: int) -> None:
        obey_only_when(lambda: not self.is_shielded.value, self.signals)
        # The user's code expects its own dataset there, and the record refuses plain assignment.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.users_own:
            self.users_own(worker_id)


def unchanged(batch: Any) -> Any:
    return batch
