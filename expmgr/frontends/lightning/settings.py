"""Saves the settings of Lightning's trainer, and those under which it last built its loaders."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

from expmgr.frontends.lightning.compat import Trainer
from expmgr.frontends.settings import TrainerSettings
from expmgr.state.training import Loaded
from expmgr.state.trees import Copy, Tree

LIMITS = ("epoch_loop.max_steps", "fit_loop.max_epochs")
# Lightning reads these only as it builds the training or the validation loaders.
_FOR_LOADERS = {"train": ("limit_train_batches", "val_check_interval"), "val": ("limit_val_batches",)}
_OTHERS = ("gradient_clip_val", "accumulate_grad_batches", "check_val_every_n_epoch", "val_check_batch")
_FROM_LOADERS = ("trainer.val_check_batch", "fit_loop.max_batches")  # which follow from the training loaders


class LightningSettings(TrainerSettings):
    """Watches the trainer and its loops, and keeps a copy of the settings that each kind of loader was built with."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, loop = trainer, trainer.fit_loop
        self._as_used = {kind: SimpleNamespace(**self._for_loaders(kind)) for kind in _FOR_LOADERS}
        super().__init__(
            {
                "trainer": (trainer, (*_OTHERS, *_FOR_LOADERS["train"], *_FOR_LOADERS["val"])),
                "fit_loop": (loop, ("max_epochs", "min_epochs", "max_batches")),
                "epoch_loop": (loop.epoch_loop, ("max_steps", "min_steps")),
                **{kind: (self._as_used[kind], names) for kind, names in _FOR_LOADERS.items()},
            }
        )

    def mark(self, keep: Copy) -> Tree:
        if self._trainer.fit_loop.epoch_loop.val_loop._combined_loader is None:  # they are still to be built
            vars(self._as_used["val"]).update(self._for_loaders("val"))
        return super().mark(keep)

    def prepare(self, saved: Tree | None, loaded: Loaded) -> None:
        """Restore the settings to build the loaders with. The start hooks see the trainer as the script built it."""
        self.restore({key: pair for key, pair in (saved or {}).items() if key.split(".")[0] in _FOR_LOADERS}, loaded)

    @contextmanager
    def building_loaders(self, kind: str, loop: Any, *, as_before: bool) -> Iterator[None]:
        """Note the settings with which ``loop`` builds its loaders in this block, if it does.

        With ``as_before`` it gets those that it had when the saved attempt last built them.
        """
        before, used = loop._combined_loader, vars(self._as_used[kind])
        with mock.patch.multiple(self._trainer, create=True, **used) if as_before else nullcontext():
            yield
            if loop._combined_loader is not before:
                used.update(self._for_loaders(kind))
                if kind == "train":
                    self.built |= {key: value for key, value in self.read().items() if key in _FROM_LOADERS}

    def _for_loaders(self, kind: str) -> Tree:
        """Read the settings for one kind of loader. Validation by the clock leaves ``val_check_interval`` unset."""
        return {name: getattr(self._trainer, name, None) for name in _FOR_LOADERS[kind]}
