"""Notices updates of the weights: through the optimizers' hooks, or by sampling weights where no hook runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from expmgr.frontends.loop.training import LoopTraining
from expmgr.session import Session, events
from expmgr.state.rollback import copy_sample
from expmgr.state.trees import first_unequal_path

_WATCHED_TENSORS = 4


class Updates:
    """Tells whether the weights have been updated since the last ``loop.step``, and by which optimizers.

    Where no optimizer's hook runs, it compares a few weights between batches. That waits for the device, so it stops
    once the hooks have proved to be enough.
    """

    def __init__(self, training: LoopTraining, session: Session) -> None:
        self._training, self._session = training, session
        self.stepped: list[Optimizer] = []  # since the last `loop.step`
        self._given: dict[int, Optimizer] = {}  # those passed to `loop`, by the id of each one that steps for them
        self._samples: list[Any] | None = None
        self._is_idle = self._accumulates = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Notice each optimizer's steps. These global hooks also reach one inside a wrapper that takes no hooks."""
        inner = self._training.inner_optimizers().items()
        self._given = {id(optimizer): self._training.optimizers[name.partition(".")[0]] for name, optimizer in inner}
        with register_optimizer_step_pre_hook(self._before_step), register_optimizer_step_post_hook(self._after_step):
            yield

    def pass_begins(self) -> None:
        self._samples = None if self._accumulates else self._sample()

    def has_stepped(self) -> bool:
        """Tell whether the batch that has just ended took a step."""
        if zero := self._training.zero:
            return zero.has_stepped
        if self.stepped:
            self._accumulates, self._samples = self._accumulates or self._is_idle, None
        if self.stepped or self._accumulates:
            return bool(self.stepped)
        before, self._samples = self._samples, self._sample()
        self._is_idle = before is None or first_unequal_path(before, self._samples) is None
        return not self._is_idle

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) in self._given or self._training.is_changed_by(optimizer):
            self._session.at(events.UpdateBegins())
        if (probe := self._session.start.probe) and id(optimizer) in self._given:
            probe.before_update(self._training.step)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if (given := self._given.get(id(optimizer))) is not None:
            self._training.updated(given)
            self.stepped.append(given)
        elif optimizer.state or optimizer in self._training.optimizers.values():
            self.stepped.append(optimizer)

    def _sample(self) -> list[Any]:
        index = self._training.index
        trained = [weights for weights in index.parameters.values() if weights.requires_grad]
        return list(map(copy_sample, trained[-_WATCHED_TENSORS:])) if index.is_materialised() else []
