"""Reads and moves the counters of Lightning's loops, and has those loops ask for their loaders."""

import math
from typing import Any

from expmgr.data.feed import BatchFeed
from expmgr.frontends.lightning.compat import Trainer, package_of
from expmgr.frontends.lightning.versions import move_on


def capture_loop(loop: Any, prefix: str = "") -> dict[str, Any]:
    """Return what ``loop.state_dict()`` does, at a tenth of the cost, since this runs at every step."""
    state = {f"{prefix}state_dict": loop.on_save_checkpoint()}
    loops = package_of(loop).loops
    for name, value in vars(loop).items():
        if isinstance(value, loops.progress._BaseProgress):
            state[prefix + name] = _counters(value)
        elif isinstance(value, loops._Loop):
            state |= capture_loop(value, f"{prefix}{name}.")
    return state


def move_to_batch(trainer: Trainer, feed: BatchFeed, old_replicas: int, replicas: int) -> None:
    """Rescale Lightning's batch counters to another number of ranks, keeping the same share of the epoch and run."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    earlier = (batches.total.completed - batches.current.completed) * old_replicas // replicas
    if batches.current.completed:
        move_on(batches.current, min(feed.done, feed.length or feed.done) - batches.current.completed)
    move_on(batches.total, earlier + batches.current.completed - batches.total.completed)


def loader_epochs(trainer: Trainer) -> tuple[float, float]:
    """Return the epochs in which Lightning last asked for the training and the validation loaders."""
    loop = trainer.fit_loop
    return loop._last_train_dl_reload_epoch, loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def ask_for_loaders_as_before(trainer: Trainer, train_epoch: float, val_epoch: float) -> None:
    """Have Lightning build the loaders with ``current_epoch`` set to the epoch in which it last built them.

    The ``*_dataloader`` hooks may read it.
    """
    loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    progress, epoch = loop.epoch_progress.current, trainer.current_epoch
    if math.isfinite(train_epoch):
        progress.completed = int(train_epoch)
        loop.setup_data()
    if math.isfinite(val_epoch):
        progress.completed, trainer.validating = int(val_epoch), True
        val_loop.setup_data()
        trainer.training = True
    progress.completed = epoch


def ask_for_loaders(trainer: Trainer) -> None:
    """Have Lightning ask now for the loaders that it would ask for before the start hooks."""
    loop = trainer.fit_loop
    loop.setup_data()
    if loop.epoch_loop._should_check_val_epoch() and trainer.val_dataloaders is None:
        validation_batch_counts(trainer)


def drop_loaders(trainer: Trainer) -> None:
    """Have Lightning ask for the loaders again, as if it had not yet done so."""
    loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    val_loop._combined_loader, val_loop._last_val_dl_reload_epoch = None, -math.inf
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader, loop._data_fetcher, loop._last_train_dl_reload_epoch = None, None, -math.inf


def validation_batch_counts(trainer: Trainer) -> list[float]:
    """Return the batch counts of the coming validation, asking for its loaders if Lightning has not yet done so."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True
    return trainer.fit_loop.epoch_loop.val_loop.max_batches


def _counters(progress: Any) -> dict[str, Any]:
    return {name: value if isinstance(value, int) else _counters(value) for name, value in vars(progress).items()}
