"""Notices updates of the weights: through the optimizers' hooks, or by sampling weights where no hook runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from expmgr.frontends.loop.drilled import Drilled
from expmgr.frontends.loop.omissions import Omissions
from expmgr.frontends.loop.training import LoopTraining
from expmgr.session import Session, events
from expmgr.state.rollback import copy_sample
from expmgr.state.trees import first_unequal_path

_WATCHED_TENSORS = 4


@contextmanager
def optimizer_hooks(
    training: LoopTraining, session: Session, omissions: Omissions, drilled: Drilled | None
) -> Iterator[None]:
    """Report each optimizer's steps. These global hooks also reach one inside a wrapper that takes no hooks."""
    inner = training.inner_optimizers().items()
    handed_over = {id(optimizer): training.optimizers[name.partition(".")[0]] for name, optimizer in inner}

    def before_step(optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) in handed_over or training.is_changed_by(optimizer):
            session.at(events.UpdateBegins())
        if id(optimizer) in handed_over and drilled:
            drilled.before_update()

    def after_step(optimizer: Optimizer, *_: object) -> None:
        omissions.optimizer_stepped(handed_over.get(id(optimizer), optimizer))
        if id(optimizer) in handed_over:
            training.updated(handed_over[id(optimizer)])

    with register_optimizer_step_pre_hook(before_step), register_optimizer_step_post_hook(after_step):
        yield


class HooklessUpdates:
    """Detects an update by comparing a few weights between batches.

    That waits for the device, so it stops once the optimizers' hooks have proved to be enough.
    """

    def __init__(self, training: LoopTraining) -> None:
        self._training = training
        self._samples: list[Any] | None = None
        self._is_idle = self._accumulates = False

    def pass_begins(self) -> None:
        self._samples = None if self._accumulates else self._sample()

    def has_stepped(self, *, by_an_optimizer: bool) -> bool:
        """Tell whether the batch that has just ended took a step."""
        if zero := self._training.zero:
            return zero.has_stepped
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
