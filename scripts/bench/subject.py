"""A model with AdamW state of a chosen size, and ways to get a live trainer for it."""

from collections.abc import Callable
from contextlib import suppress

import lightning
import torch
from torch.utils.data import DataLoader

import expmgr
from expmgr.examples.gpt import GPT

# Width and layers. The state is three times the weights, and "small tensors" has 10,000 of them.
SIZES = {"100MB": (384, 5), "1GB": (1024, 7), "4GB": (2048, 7), "small-tensors": (32, 208), "smoke": (32, 1)}
_SHAPES = SIZES | {"1GB of weights": (1728, 7)}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Subject(GPT):
    def __init__(self, size: str) -> None:
        width, layers = _SHAPES[size]
        super().__init__(context=64, width=width, layers=layers, lr=1e-4)

    def on_fit_end(self) -> None:
        """No sample."""


def batches(rows: int = 1, length: int = 9) -> DataLoader:
    return DataLoader(torch.randint(256, (1000 * rows, length), generator=torch.Generator().manual_seed(0)), rows)


def stock_trainer(**options) -> lightning.Trainer:
    return lightning.Trainer(**{"logger": False, "enable_checkpointing": False} | QUIET | options)


def manager_in(root, **sections) -> expmgr.ExperimentManager:
    return expmgr.ExperimentManager("bench", id="run", root=root, seed=0, **{"mlflow": {"enabled": False}} | sections)


class Done(BaseException):
    """Ends a fit that has served its purpose."""


def at_a_boundary(model: Subject, root, work: Callable, **checkpoint) -> None:
    """Call ``work(trainer, checkpointer)`` within expmgr's fit, after a step, with the run's first save made."""

    class Pause(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 1:
                work(trainer, trainer.fit_loop.driver.session.now.engine.checkpointer)
                raise Done

    manager = manager_in(root, checkpoint={"keep": {"last": 1}} | checkpoint)
    with suppress(Done):
        manager.fit(manager.trainer(max_steps=100, callbacks=[Pause()], **QUIET), model, batches())
