"""Detects state that a script trains with but has not given to its loop, and that a resume would therefore lose."""

import weakref
from collections.abc import Callable, Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from expmgr.frontends.loop.training import LoopTraining
from expmgr.interpreter.iterators import all_of
from expmgr.state.trees import tensors_in

Places = dict[weakref.ref[_BaseDataLoaderIter], int]


class Omissions:
    """Looks at each ``loop.step`` for an optimizer, scheduler or loader that is not saved, and reports it."""

    def __init__(self, training: LoopTraining, report: Callable[[str], None]) -> None:
        self._training, self._report = training, report
        self._is_first_step = True
        self._is_held = False  # the optimizers' state is in that of another object, such as a bundle of them
        self._loaders: Places | None = None  # at the first step outside the loop's iterators

    def check_step(self, stepped: Sequence[Optimizer], *, inside_iterators: bool) -> None:
        """Check a step in which the ``stepped`` optimizers have made their updates."""
        if self._is_first_step:
            self._is_first_step = False
            self._check_first_step(stepped)
        # One that steps beside a known one may be a part of that, or be made anew for each step.
        if stepped and not (self._is_held or self._is_one_saved(stepped)):
            self._report(f"the {type(stepped[0]).__name__} that steps is not saved. Pass it to manager.loop")
        if inside_iterators:
            self._loaders = self._loaders and {}
        elif self._loaders is None:
            self._loaders = _places_of_loaders()
        elif any(getattr(loader(), "_num_yielded", place) != place for loader, place in self._loaders.items()):
            self._report("a DataLoader is read directly, and would start over. Read it through loop.batches")

    def _check_first_step(self, stepped: Sequence[Optimizer]) -> None:
        training = self._training
        others = [*training.others().values(), *training.frame.values.values()]
        parts = [*others, *(part for other in others for part in getattr(other, "__dict__", {}).values())]
        for name, optimizer in training.optimizers.items():
            if hasattr(optimizer.step, "_wrapped_by_lr_sched") and not any(isinstance(p, LRScheduler) for p in parts):
                self._report(f"the scheduler of {name} is not saved. Pass it to manager.loop")
        if stepped and not training.optimizers:
            states = [each.state_dict() for each in training.others().values()]
            held, own = set(map(id, tensors_in(states))), tensors_in(list(stepped[0].state.values()))
            self._is_held = bool(own) and held.issuperset(map(id, own))

    def _is_one_saved(self, stepped: Sequence[Optimizer]) -> bool:
        if any(each in stepped for each in self._training.optimizers.values()) or self._is_one_found(stepped):
            return True
        self._training.frame.read()  # the script may have made the optimizer since its variables were last read
        return self._is_one_found(stepped)

    def _is_one_found(self, stepped: Sequence[Optimizer]) -> bool:
        return any(each in stepped for each in self._training.others().values())


def _places_of_loaders() -> Places:
    """Return the position of every open DataLoader iterator."""
    return {weakref.ref(iterator): getattr(iterator, "_num_yielded", 0) for iterator in all_of(_BaseDataLoaderIter)}
