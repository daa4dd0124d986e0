"""Defines the components of a hand-written loop's state that none of the script's objects holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from expmgr.config.secrets import Secrets
from expmgr.frontends.loop.logbook import Logbook
from expmgr.frontends.loop.passes import Slots
from expmgr.state.training import Loaded, Part, Saving, masked, unmasked
from expmgr.state.trees import Copy, Tree, copied, map_leaves, update_in_place


class Cursor(NamedTuple):
    """Holds the script's position at a save: its phase, its epoch, and the ``loop.batches`` call in that epoch.

    A *phase* is one call of ``loop.epochs``, or one of ``loop.batches`` outside any.
    """

    phase: int = -1  # counts the calls of `epochs`, and of `batches` outside them
    epoch: int | None = None  # as that phase counts it; None outside any
    call: int | None = None  # of `batches` within the epoch; None at the epoch's start
    epochs_done: int = 0  # in all phases, which is what the loaders are seeded by


class Place(Part):
    """Saves the script's position. It also restores the step, the lengths of the phases and the logged values."""

    name = "cursor"

    def __init__(self, logbook: Logbook) -> None:
        self.cursor, self.step, self._logbook = Cursor(), 0, logbook
        self.lengths: dict[int, int] = {}  # the number of epochs in each phase

    def mark(self, keep: Copy) -> Cursor:
        return self.cursor

    def prepare(self, saved: Sequence[Any], loaded: Loaded) -> None:
        self.cursor = Cursor(*saved)
        self.restore(saved, loaded)

    def restore(self, saved: Sequence[Any], loaded: Loaded) -> None:
        self.step, self.lengths = loaded.header["step"], dict(loaded.header["lengths"]) | self.lengths
        self._logbook.load(loaded.header["logged"])


class ScriptValues(Part):
    """Saves ``loop.state``."""

    name = "values"

    def __init__(self, secrets: Secrets) -> None:
        self.values: Tree = {}
        self._secrets = secrets

    def mark(self, keep: Copy) -> Any:
        return map_leaves(self.values, keep)

    def capture(self, marked: Tree, saving: Saving) -> Any:
        return masked(marked, self._secrets)

    def prepare(self, saved: Tree, loaded: Loaded) -> None:
        update_in_place(self.values, unmasked(copied(saved), self.values))

    restore = prepare


class EpochGroups(Part):
    """Removes the optimizer's parameter groups that the saved epoch's start code is about to add again."""

    name = "epoch_groups"

    def __init__(self, optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
        self._optimizers, self._counts = optimizers.values(), list[int]()
        self._built = [len(optimizer.param_groups) for optimizer in self._optimizers]

    def epoch_starts(self) -> None:
        self._counts = [len(optimizer.param_groups) for optimizer in self._optimizers]

    def mark(self, keep: Copy) -> list[int]:
        return self._counts

    def rewind(self, saved: list[int], loaded: Loaded) -> None:
        for optimizer, groups, built in zip(self._optimizers, saved, self._built, strict=False):
            del optimizer.param_groups[max(groups, built) :]


class OwnCount(Part):
    """Saves the counter of a ``for`` over a ``range`` around ``loop.step``, and whether that iteration is done."""

    name = "count"
    reached: tuple[int, bool] | None = None

    def mark(self, keep: Copy) -> tuple[int, bool] | None:
        return self.reached

    def prepare(self, saved: tuple[int, bool] | None, loaded: Loaded) -> None:
        self.reached = saved

    def rest_of(self, values: range) -> range:
        if self.reached is None or self.reached[0] not in values:
            return values
        return values[values.index(self.reached[0]) + self.reached[1] :]


class StartedWorkers(Part):
    """Restarts, on a resume, the persistent workers of the loaders that the script iterates directly.

    Starting workers draws a seed from the global generator, which the model uses too. Only a loader's first pass does
    that, so the resumed pass must find them running.
    """

    name = "started_workers"

    def __init__(self, variables: Mapping[str, Any], slots: Slots) -> None:
        self._variables, self._slots = variables, slots

    def capture(self, marked: None, saving: Saving) -> list[str]:
        return [name for name, loader in self._loaders() if loader._iterator is not None]

    def restore(self, saved: list[str] | None, loaded: Loaded) -> None:
        for name, loader in self._loaders() if saved and not loaded.is_finished else ():
            if name in (saved or ()) and loader._iterator is None:
                iter(loader)

    def _loaders(self) -> Iterator[tuple[str, "DataLoader[Any]"]]:
        """Find the loaders with persistent workers, in a variable or one level inside: in a wrapper, list or dict."""
        for name, value in self._variables.items():
            table = value if isinstance(value, dict) and len(value) <= 16 else getattr(value, "__dict__", {})
            inner = enumerate(value[:16]) if isinstance(value, list | tuple) else table.items()
            for key, item in (("", value), *inner):
                is_persistent = isinstance(item, DataLoader) and item.persistent_workers
                if is_persistent and not (self._slots.reads(item) or self._slots.reads(value)):
                    yield f"{name}.{key}", item
