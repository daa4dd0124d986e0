"""Saves a dataset that an epoch has generated with the model, since later weights would generate another."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from expmgr.data.feed import reachable
from expmgr.state.training import Loaded, Part
from expmgr.state.trees import Copy, Tree, copied, leaves_by_path

_MOST_BYTES = 1 << 30


class Rollouts(Part):
    """Keeps the rows of a dataset that the model has generated at an epoch's start, as in reinforcement learning."""

    name = "rollouts"

    def __init__(self) -> None:
        self._hook: RemovableHandle | None = None
        self._earlier: dict[int, object] = {}
        self._has_run = False
        self._rows: dict[int, list[Tree]] = {}  # by the number of the call of `loop.batches`, for each of its loaders
        self._saved: dict[int, list[Tree]] = {}

    def epoch_starts(self, variables: Iterable[object]) -> None:
        self.close()
        roots = (each for each in variables if not type(each).__module__.startswith("expmgr."))
        self._earlier, self._has_run, self._rows = {id(each): each for each in reachable(roots)}, False, {}
        self._hook = register_module_forward_pre_hook(self._note_run)

    def pass_begins(self, call: int, loaders: Sequence[Any], *, is_resumed: bool) -> None:
        """Record the generated rows of a training pass or, on a resume, replace them with the saved ones."""
        datasets = [getattr(loader, "dataset", loader) for loader in loaders]
        if is_resumed and call in self._saved:
            self._rows[call] = self._saved.pop(call)
            for dataset, rows in zip(datasets, copied(self._rows[call]), strict=False):
                _put_back(dataset, rows)
        elif self._has_run and any(rows := [self._new_rows(dataset) for dataset in datasets]):
            self._rows[call] = copied(rows)
        self.close()

    def epoch_ends(self) -> None:
        self.close()
        self._earlier, self._has_run = {}, False

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    def mark(self, keep: Copy) -> dict[int, list[Tree]]:
        return self._rows

    def prepare(self, saved: dict[int, list[Tree]] | None, loaded: Loaded) -> None:
        self._saved = copied(saved or {})

    def _note_run(self, *_: object) -> None:
        self._has_run = True
        self.close()

    def _new_rows(self, dataset: Any) -> Tree:
        if id(dataset) in self._earlier:
            return {}
        parts = {"": dataset} if isinstance(dataset, list | torch.Tensor) else getattr(dataset, "__dict__", {})
        rows, size = {}, 0
        for name, value in parts.items():
            leaves = leaves_by_path(value).values()
            is_plain = all(type(leaf) in (torch.Tensor, np.ndarray) for leaf in leaves)
            if (
                leaves
                and is_plain
                and id(value) not in self._earlier
                and any(id(x) not in self._earlier for x in leaves)
            ):
                rows[name], size = value, size + sum(leaf.nbytes for leaf in leaves)
        return rows if size <= _MOST_BYTES else {}


def _put_back(dataset: Any, rows: Tree) -> None:
    if "" not in rows:
        getattr(dataset, "__dict__", {}).update(rows)
    elif isinstance(dataset, list):
        dataset[:] = rows[""]
    else:
        dataset.data = rows[""]
