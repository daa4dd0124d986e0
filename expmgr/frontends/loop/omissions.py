"""Detects state that a script trains with but has not given to its loop, and that a resume would therefore lose."""

import weakref
from collections.abc import Callable, Iterator

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from expmgr.frontends.loop.training import LoopTraining
from expmgr.interpreter.iterators import all_of
from expmgr.state.trees import tensors_in

Places = dict[weakref.ref[_BaseDataLoaderIter], int]


class Omissions:
    """Tracks which optimizers have stepped since the last ``loop.step``. Reports each omission once."""

    def __init__(self, training: LoopTraining, report: Callable[[str], None]) -> None:
        self._training, self._report = training, report
        self._stepped: list[torch.optim.Optimizer] = []
        self._reported: set[str] = set()
        self._is_first_step = True
        self._is_held = False  # the optimizers' state is in that of another object, such as a bundle of them
        self._loaders: Places | None = None  # at the first step outside the loop's iterators

    @property
    def has_uncounted_step(self) -> bool:
        return bool(self._stepped)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer.state or optimizer in self._training.optimizers.values():
            self._stepped.append(optimizer)

    def check_step(self, *, inside_iterators: bool) -> None:
        found = [*self._in_optimizers()] if self._is_first_step else []
        if self._is_first_step and self._stepped and not self._training.optimizers:
            states = [each.state_dict() for each in self._training.others().values()]
            held, own = set(map(id, tensors_in(states))), tensors_in(list(self._stepped[0].state.values()))
            self._is_held = bool(own) and held.issuperset(map(id, own))
        # One that steps beside a known one may be a part of that, or be made anew for each step.
        if self._stepped and not (self._is_held or self._a_saved_one_has_stepped()):
            found.append(f"the {type(self._stepped[0]).__name__} that steps is not saved. Pass it to manager.loop")
        if inside_iterators:
            self._loaders = self._loaders and {}
        elif self._loaders is None:
            self._loaders = _places_of_loaders()
        elif any(getattr(loader(), "_num_yielded", place) != place for loader, place in self._loaders.items()):
            found.append("a DataLoader is read directly, and would start over. Read it through loop.batches")
        self._is_first_step, self._stepped = False, []
        for omission in found:
            if omission not in self._reported:
                self._reported.add(omission)
                self._report(omission)

    def _a_saved_one_has_stepped(self) -> bool:
        stepped, training = self._stepped.__contains__, self._training
        return any(map(stepped, training.optimizers.values())) or any(map(stepped, training.others().values()))

    def _in_optimizers(self) -> Iterator[str]:
        others = [*self._training.others().values(), *self._training.frame.values.values()]
        parts = [*others, *(part for other in others for part in getattr(other, "__dict__", {}).values())]
        for name, optimizer in self._training.optimizers.items():
            if hasattr(optimizer.step, "_wrapped_by_lr_sched") and not any(isinstance(p, LRScheduler) for p in parts):
                yield f"the scheduler of {name} is not saved. Pass it to manager.loop"


def _places_of_loaders() -> Places:
    """Return the position of every open DataLoader iterator."""
    return {weakref.ref(iterator): getattr(iterator, "_num_yielded", 0) for iterator in all_of(_BaseDataLoaderIter)}
