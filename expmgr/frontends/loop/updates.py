"""Notices updates that run no optimizer's hook, as those by hand and those of a CUDA graph."""

from typing import Any

from expmgr.frontends.loop.training import LoopTraining
from expmgr.state.rollback import copy_sample
from expmgr.state.trees import first_unequal_path

_WATCHED_TENSORS = 4


class HooklessUpdates:
    """Compares a few weights from batch to batch. That waits for the device, so it stops once hooks prove enough."""

    def __init__(self, training: LoopTraining) -> None:
        self._training = training
        self._samples: list[Any] | None = None
        self._is_idle = self._accumulates = False

    def pass_begins(self) -> None:
        self._samples = None if self._accumulates else self._sample()

    def has_stepped(self, *, by_an_optimizer: bool) -> bool:
        """Tell whether the batch that has just ended took a step."""
        if by_an_optimizer:
            self._accumulates, self._samples = self._accumulates or self._is_idle, None
        if by_an_optimizer or self._accumulates:
            return by_an_optimizer
        before, self._samples = self._samples, self._sample()
        self._is_idle = before is None or first_unequal_path(before, self._samples) is None
        return not self._is_idle

    def _sample(self) -> list[Any]:
        index = self._training.index
        trained = [weights for weights in index.parameters.values() if weights.requires_grad]
        return list(map(copy_sample, trained[-_WATCHED_TENSORS:])) if index.is_materialised() else []
