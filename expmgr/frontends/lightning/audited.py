"""The objects of a fit whose attributes the audit walks, under the names that its messages give them."""

from collections.abc import Iterable
from typing import Any

from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from expmgr.frontends.lightning.compat import Trainer, callbacks_of, datamodule_of, is_a

# They show, time or store the run, and keep much that is the process's own.
_ONLY_WATCHING = (
    "ProgressBar",
    "ModelSummary",
    "Timer",
    "DeviceStatsMonitor",
    "ThroughputMonitor",
    "SaveConfigCallback",
)


def audited_objects(trainer: Trainer) -> dict[str, object]:
    """Datasets come before the datamodule, so that one which it holds has the same path as one which it does not."""
    objects: dict[str, object] = {"model": trainer.lightning_module}
    objects |= _numbered(("datasets.train", loader.dataset) for loader in _loaders(trainer.train_dataloader))
    objects |= _numbered(("datasets.val", loader.dataset) for loader in _loaders(trainer.val_dataloaders))
    if (datamodule := datamodule_of(trainer)) is not None:
        objects["datamodule"] = datamodule
        _ = datamodule.hparams  # made on first use, which a save is and a resume is not
    objects |= {f"optimizers.{index}": optimizer for index, optimizer in enumerate(trainer.optimizers)}
    objects |= {f"schedulers.{index}": config.scheduler for index, config in enumerate(trainer.lr_scheduler_configs)}
    return objects | _numbered(
        (f"callbacks.{type(c).__name__}", c) for c in callbacks_of(trainer) if _may_hold_state(c)
    )


def subject_of(trainer: Trainer, data: Any) -> dict[str, object]:
    """Beside the model, what tells this fit from another in the same process."""
    samplers = [getattr(loader.sampler, "indices", None) for loader in _loaders(data)]
    return {"model.hparams": dict(trainer.lightning_module.hparams), "data": data, "data.sampler": samplers}


def _may_hold_state(callback: object) -> bool:
    return not getattr(callback, "belongs_to_expmgr", False) and not any(is_a(callback, n) for n in _ONLY_WATCHING)


def _loaders(given: Any) -> list["DataLoader[Any]"]:
    return [loader for loader in tree_leaves(getattr(given, "iterables", given)) if isinstance(loader, DataLoader)]


def _numbered(named: Iterable[tuple[str, object]]) -> dict[str, object]:
    """The second of a name gets a 2 after it."""
    found: dict[str, object] = {}
    for name, item in named:
        found[next(free for n in range(1, len(found) + 2) if (free := name + str(n) * (n > 1)) not in found)] = item
    return found
