"""The whole training state at a boundary: Lightning's checkpoint, and under one key what Lightning leaves out."""

import logging
from typing import Any

import torch
from lightning import Trainer
from torch.distributed.fsdp import FSDPModule
from torchmetrics import Metric

from expmgr.config.secrets import Secrets
from expmgr.runs.manifest import Stage
from expmgr.training import hyperparameters
from expmgr.training.internals import connectors, progress
from expmgr.training.internals.connectors import callbacks_of, datamodule_of
from expmgr.training.loaders.feed import Loaders
from expmgr.training.randomness import capture_rng, restore_rng
from expmgr.training.ranks import Ranks
from expmgr.training.trees import LazyCopier, copied, is_plain, portable, tensors_in, to_device

log = logging.getLogger(__name__)

KEY = "expmgr"

# A buffer or a callback's state beyond this is taken to be the same on every rank, as a copy of the weights is.
_MOST_BYTES_PER_RANK = 1 << 20


class TrainingState:
    def __init__(self, trainer: Trainer, ranks: Ranks, loaders: Loaders | None, seed: int, secrets: Secrets) -> None:
        self.trainer, self._ranks, self._loaders = trainer, ranks, loaders
        self._seed, self._secrets = seed, secrets
        self.modules: dict[str, torch.nn.Module] = {}
        self.parameters: dict[str, torch.nn.Parameter] = {}
        self.validation_metrics: set[str] = set()
        self._metrics: dict[str, Metric] = {}
        self._epoch_rng: dict[str, Any] = {}
        self._dropped: set[str] = set()
        self._copier = LazyCopier()
        # Lightning's manual has a module collect its steps' outputs in a list, for the end of the epoch.
        self._collections = [name for name, value in vars(trainer.lightning_module).items() if _is_empty_list(value)]

    @property
    def limits(self) -> tuple[int, int | None]:
        return self.trainer.max_steps, self.trainer.max_epochs

    def survey(self) -> None:
        """Walking a large model costs too much for every step, so it is done once an epoch."""
        model = self.trainer.lightning_module
        for module in model.modules():
            # A validation leaves gathered weights in place of the shards, and their memory is freed later.
            if isinstance(module, FSDPModule):
                module.reshard()
        self.modules, self.parameters = dict(model.named_modules()), dict(model.named_parameters())
        self._metrics = {name: module for name, module in self.modules.items() if isinstance(module, Metric)}

    def note_epoch_start(self) -> None:
        self._epoch_rng = capture_rng(self._device)

    def moving_parts(self) -> dict[str, Any]:
        """Copies of all that expmgr adds which a batch or a validation can change."""
        model = self.trainer.lightning_module
        return {
            "rng": capture_rng(self._device),
            "loaders": self._loaders.state() if self._loaders else None,
            "logging": progress.capture_logging(self.trainer, self._metrics, self._copier),
            "collections": {
                name: list(items) for name in self._collections if type(items := getattr(model, name)) is list
            },
            "should_stop": self.trainer.should_stop,
            "eval_mode": [name for name, module in self.modules.items() if not module.training],
            "loader_epochs": progress.loader_epochs(self.trainer),
        }

    def dump(self) -> dict[str, Any]:
        """Lightning's own part. Its tensors are the live ones."""
        checkpoint = connectors.dump_checkpoint(self.trainer)
        for key in hyperparameters.KEYS:
            if key in checkpoint:
                checkpoint[key] = hyperparameters.plain_hyperparameters(checkpoint[key], self._secrets, self._drop)
        # In place of OmegaConf's class. Given any string, Lightning loads them as a dict with attribute access.
        checkpoint |= {key: "AttributeDict" for key in hyperparameters.TYPE_KEYS if key in checkpoint}
        return checkpoint

    def complete(self, checkpoint: dict[str, Any], stage: Stage, moving: dict[str, Any]) -> dict[str, Any]:
        """Add expmgr's part. Every rank calls this, and rank 0's result is the checkpoint."""
        own = moving | {"epoch_rng": self._epoch_rng, "buffers": self._own_buffers(checkpoint)}
        own["collections"] = {name: items for name, items in own["collections"].items() if is_plain(items)}
        if not self.trainer.lightning_module.automatic_optimization:  # the user decides when gradients are cleared
            own["gradients"] = {name: p.grad for name, p in self.parameters.items() if type(p.grad) is torch.Tensor}
        if not self._ranks.is_leader:
            own |= self._unlike_the_leader(checkpoint)
        return checkpoint | {
            KEY: {
                "stage": stage.name.lower(),
                "seed": self._seed,
                "limits": self.limits,
                "frozen": [name for name, parameter in self.parameters.items() if not parameter.requires_grad],
                "validation_metrics": sorted(self.validation_metrics),
                "ranks": self._ranks.gather(to_device(portable(own), "cpu")),
            }
        }

    def adopt_seeds(self, saved: dict[str, Any]) -> None:
        loaders = self._own(saved)["loaders"]
        if self._loaders and loaders and saved["seed"] == self._seed:
            self._loaders.adopt_seeds(loaders)

    def rewind_to_epoch_start(self, saved: dict[str, Any]) -> None:
        """The hooks that start an epoch are about to run again, and should draw the numbers that they drew."""
        if rng := self._own(saved)["epoch_rng"]:
            restore_rng(rng, self._device)

    def restore(self, saved: dict[str, Any]) -> bool:
        """Put back what ``complete`` added. Tell whether the loaders have their place."""
        own, trainer = self._own(saved), self.trainer
        self.restore_metrics(saved)
        trainer.should_stop = own["should_stop"] and saved["stage"] != "final"
        self._restore_model(saved, own)
        if (datamodule := datamodule_of(trainer)) and "datamodule" in own:
            datamodule.load_state_dict(own["datamodule"])
        for callback in callbacks_of(trainer):
            if callback.state_key in own.get("callbacks", {}):
                callback.load_state_dict(copied(own["callbacks"][callback.state_key]))
        feed, place = self._loaders and self._loaders.feed, own["loaders"] and own["loaders"]["feed"]
        if feed and place:
            feed.load(place, len(saved["ranks"]))
            if len(saved["ranks"]) != self._ranks.size:
                progress.move_to_batch(trainer, feed.done)
        if saved["seed"] == self._seed:  # a fork with a seed of its own is meant to differ
            restore_rng(own["rng"], self._device)
        return bool(feed and place)

    def restore_metrics(self, saved: dict[str, Any]) -> None:
        self.survey()
        self.validation_metrics = set(saved["validation_metrics"])
        progress.restore_logging(self.trainer, self._metrics, self._own(saved)["logging"])

    def loader_epochs(self, saved: dict[str, Any]) -> tuple[float, float]:
        train, validation = self._own(saved)["loader_epochs"]
        return train, validation

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device

    def _own(self, saved: dict[str, Any]) -> dict[str, Any]:
        own: dict[str, Any] = saved["ranks"][self._ranks.rank % len(saved["ranks"])]
        return own

    def _restore_model(self, saved: dict[str, Any], own: dict[str, Any]) -> None:
        """A hook in an earlier epoch may have frozen or thawed part of the model, and will not run again."""
        eval_mode, frozen = set(own["eval_mode"]), set(saved["frozen"])
        for name, module in self.modules.items():
            module.training = name not in eval_mode
        for name, parameter in self.parameters.items():
            if not saved.get("forked"):
                parameter.requires_grad_(name not in frozen)
            if name in own.get("gradients", {}):
                parameter.grad = own["gradients"][name].to(parameter.device, copy=True)
        for name in own["collections"].keys() & self._collections:
            setattr(self.trainer.lightning_module, name, to_device(own["collections"][name], self._device))
        for name, value in own.get("buffers", {}).items():
            self.trainer.lightning_module.get_buffer(name).copy_(value)

    def _unlike_the_leader(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Lightning gives every rank what rank 0 saved. These parts can be a rank's own."""
        callbacks = checkpoint["callbacks"].items()
        own: dict[str, Any] = {"callbacks": {key: state for key, state in callbacks if _is_small(state)}}
        if (key := type(datamodule_of(self.trainer)).__qualname__) in checkpoint:
            own["datamodule"] = checkpoint[key]
        return own

    def _own_buffers(self, checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Unless DDP keeps them equal, each rank has its own running statistics, and a checkpoint only one rank's."""
        if self._ranks.size == 1 or getattr(self.trainer.strategy.model, "broadcast_buffers", False):
            return {}
        buffers = (
            (name, checkpoint["state_dict"].get(name)) for name, _ in self.trainer.lightning_module.named_buffers()
        )
        return {name: buffer for name, buffer in buffers if type(buffer) is torch.Tensor and _is_small(buffer)}

    def _drop(self, name: str) -> None:
        if name not in self._dropped and self._ranks.is_leader:
            self._dropped.add(name)
            log.info(
                "Hyperparameter %r is an object, so checkpoints leave it out. Pass it to load_from_checkpoint.", name
            )


def _is_empty_list(value: Any) -> bool:
    return type(value) is list and not value


def _is_small(state: Any) -> bool:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(state)) <= _MOST_BYTES_PER_RANK
