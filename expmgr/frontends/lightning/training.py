"""Adapts a Lightning Trainer to the ``Training`` interface. Its saved state is an ordinary Lightning checkpoint."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from expmgr.checkpoints.reading import LightningShards
from expmgr.frontends.lightning import hyperparameters, own_loggers, progress, weight_averaging
from expmgr.frontends.lightning.compat import (
    Trainer,
    callbacks_of,
    datamodule_of,
    is_a,
    overrides,
    package_name_of,
    reloads_loaders,
)
from expmgr.frontends.lightning.parts import DataPlace, LoggedValues, LoopCounters
from expmgr.frontends.lightning.restoring import RunCheckpoints, model_of
from expmgr.frontends.lightning.settings import LIMITS, LightningSettings
from expmgr.session import Session
from expmgr.state.rollback import CannotRollBackError, copy_sample
from expmgr.state.training import Fsdp1, Loaded, Part, Stage, Training, Value, Zero, is_an_engine
from expmgr.state.trees import Copy, Tree, copy_leaf, first_unequal_path, map_leaves

# These callbacks show, time or store the run, and keep much that is the process's own.
_ONLY_WATCHING = (
    *("ProgressBar", "ModelSummary", "Timer"),
    *("DeviceStatsMonitor", "ThroughputMonitor", "SaveConfigCallback"),
)
_LIGHTNINGS_KEYS = {
    *("epoch", "global_step", "pytorch-lightning_version", "state_dict", "loops", "callbacks", "optimizer_states"),
    *("lr_schedulers", "hparams_name", "datamodule_hparams_name", *hyperparameters.KEYS, *hyperparameters.TYPE_KEYS),
}


class LightningTraining(Training):
    """Implements ``Training``, the session's view of the objects to save and restore, for one Lightning fit."""

    frontend = "lightning"
    bookkeeping = frozenset(
        {"_trainer", "trainer", "_current_fx_name", "_metric_attributes", "_param_requires_grad_state"}
        | {"_hparams_initial", "_device_mesh", "_compiler_ctx", "_restarting"}
    )
    services = (
        r"(pytorch_)?lightning\w*\.(\w+\.)?(trainer|loggers|strategies|plugins|profilers|fabric$|core\.optimizer)"
        r"|deepspeed"
    )

    def __init__(self, trainer: Trainer, session: Session, given_data: Any) -> None:
        strategy, flattening = trainer.strategy, None
        if is_a(strategy, "DeepSpeedStrategy", "FSDPStrategy"):
            model: Any = strategy.model
            flattening = Zero(model, "trainer.strategy") if is_an_engine(model) else Fsdp1({"state_dict": model})
        super().__init__({"": trainer.lightning_module}, strategy.root_device, flattening)
        self._weight_names: list[str] = []  # in the last dump of a flattened model, before the hooks edited it
        self._trainer, self._session, self._given_data, spec = trainer, session, given_data, session.spec
        assert isinstance(trainer._checkpoint_connector, RunCheckpoints)
        self.connector, self.module = trainer._checkpoint_connector, trainer.lightning_module
        self.connector.training = self
        self.place = self.loaders = DataPlace(trainer, session)
        self.logged = LoggedValues(trainer, self)
        self._hparams = hyperparameters.StoredHyperparameters(self.module, spec.settings, spec.secrets)
        self._hook_state: Tree = {}  # a sample of what the save hooks added at the last ordinary save
        self._hook_state_is_marked = False
        self.settings = LightningSettings(trainer)

    @property
    def step(self) -> int:
        return self._trainer.fit_loop.epoch_loop.global_step

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    @property
    def is_validating(self) -> bool:
        return self._trainer.validating

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        given = [self.zero.optimizer] if self.zero else self._trainer.optimizers
        return {f"optimizers.{number}": optimizer for number, optimizer in enumerate(given)}

    @property
    def schedulers(self) -> dict[str, Any]:
        return {f"schedulers.{n}": config.scheduler for n, config in enumerate(self._trainer.lr_scheduler_configs)}

    @property
    def weight_keys(self) -> dict[str, str]:
        return {"state_dict": ""}

    @property
    def optimizer_keys(self) -> tuple[str, ...]:
        return ("optimizer_states",)

    def metrics(self, *, scored: bool = True) -> dict[str, float]:
        latest = self.logged.latest().items()
        return {name: value for name, value in latest if scored or name not in self.logged.validation_metrics}

    def audited(self) -> dict[str, object]:
        """Return the objects to audit. Datasets precede the datamodule, so their paths are the same without one."""
        trainer, loaded = self._trainer, self._session.now.loaded
        loaders = _loaders_in({"datasets.train": trainer.train_dataloader, "datasets.val": trainer.val_dataloaders})
        objects = {"model": self.module, **{name: loader.dataset for name, loader in loaders.items()}}
        if (datamodule := datamodule_of(trainer)) is not None:
            objects["datamodule"] = datamodule
            _ = datamodule.hparams  # made on first use, which a save is and a resume is not
        left_out = (*_ONLY_WATCHING, "Checkpoint") if loaded and loaded.forks else _ONLY_WATCHING
        theirs = (each for each in callbacks_of(trainer) if not getattr(each, "belongs_to_expmgr", False))
        callbacks = _numbered((f"callbacks.{type(c).__name__}", c) for c in theirs if not is_a(c, *left_out))
        return objects | self.optimizers | self.schedulers | callbacks | self.hook_states()

    def wrappers(self) -> list[object]:
        return [self._trainer.strategy.model]

    def owners(self) -> dict[tuple[Any, ...], Any]:
        if is_a(self._trainer.strategy, "ModelParallelStrategy"):  # whose loading reads straight into the live tensors
            return {}
        optimizers = {("optimizer_states", number): each for number, each in enumerate(self.optimizers.values())}
        return {("state_dict",): model_of(self._trainer), **optimizers}

    def others(self) -> dict[str, Any]:
        # Only rank 0's ModelCheckpoint saves, and the others are given its state.
        stateful = (each for each in callbacks_of(self._trainer) if not is_a(each, "ModelCheckpoint"))
        callbacks = {f"callbacks.{callback.state_key}": callback for callback in stateful}
        return callbacks | {"datamodule": datamodule} if (datamodule := datamodule_of(self._trainer)) else callbacks

    def states_of_others(self, checkpoint: Tree) -> Tree:
        states = {f"callbacks.{key}": state for key, state in checkpoint.get("callbacks", {}).items()}
        states["datamodule"], others = checkpoint.get(type(datamodule_of(self._trainer)).__qualname__), self.others()
        return {name: state for name, state in states.items() if state is not None and name in others}

    def parts(self) -> Sequence[Part]:
        trainer = self._trainer
        loader_epochs = Value("loader_epochs", lambda: progress.loader_epochs(trainer))
        return LoopCounters(trainer), self.settings, self.logged, loader_epochs

    def data(self) -> dict[str, object] | None:
        trainer, owners = self._trainer, (self.module, datamodule_of(self._trainer))
        if self._asks_for_loaders_anew() or (self._session.now.loaded and any(map(self.saves_itself, owners))):
            return None
        return _loaders_in({"train_dataloader": trainer.train_dataloader, "val_dataloader": trainer.val_dataloaders})

    def sources(self) -> list[object]:
        data = self._given_data
        return [self.module, data, getattr(data, "dataset", None), *callbacks_of(self._trainer)]

    def is_training_code(self, method: str) -> bool:
        return not method.startswith(("test_", "on_test_", "predict_", "on_predict_", "on_fit_end", "teardown"))

    def saves_itself(self, item: object) -> bool:
        if package_name_of(item) and is_a(item, "Callback", "CheckpointHooks"):
            return any(overrides(item, hook) for hook in ("on_save_checkpoint", "state_dict") if hasattr(item, hook))
        return overrides(item, "state_dict") if is_a(item, "LightningDataModule") else super().saves_itself(item)

    def dump(self) -> Tree:
        own_loggers.flush(self._trainer)
        checkpoint = self._dump()
        self._hook_state = self._sample_hook_state(checkpoint)
        return checkpoint

    def header(self, checkpoint: Tree) -> Tree:
        names = self._weight_names or self.index.state_names()
        return {
            "limits": tuple(self.settings.built[key] for key in LIMITS),
            "validation_metrics": sorted(self.logged.validation_metrics),
            "left_out": [name for name in names if name not in checkpoint["state_dict"]],
        }

    def pending_gradients(self, *, from_mark: bool) -> dict[str, torch.Tensor]:
        # Under manual optimization the user decides when they are cleared. An engine saves its own.
        if (self.module.automatic_optimization and not weight_averaging.reuses_gradients(self._trainer)) or self.zero:
            return {}
        return {name: p.grad for name, p in self.index.parameters.items() if type(p.grad) is torch.Tensor}

    def keys_at_rest(self) -> list[str]:
        """Return the key of the optimizer states, if a background save may copy them during the next batch.

        That holds only for torch's own optimizers, since another may change its state before it calls the closure.
        """
        known = all(type(optimizer).__module__.startswith("torch.optim.") for optimizer in self._trainer.optimizers)
        return ["optimizer_states"] if known and self._steps_predictably() else []

    def own_format(self, checkpoint: Tree) -> LightningShards | None:
        if not is_a(self._trainer.strategy, "ModelParallelStrategy"):
            return None
        is_sharded = any(hasattr(value, "to_local") for value in checkpoint["state_dict"].values())
        return LightningShards() if self._session.ranks.group.broadcast(is_sharded) else None

    def why_no_mark(self, *, validating: bool) -> str | None:
        if validating or self._steps_predictably():
            return None
        return "with manual optimization or LBFGS the weights can move at any time"

    def mark(self, keep: Copy, *, validating: bool) -> Tree:
        trainer = self._trainer
        states: Tree = {"callbacks": {c.state_key: state for c in callbacks_of(trainer) if (state := c.state_dict())}}
        if (datamodule := datamodule_of(trainer)) and (data_state := datamodule.state_dict()):
            states[type(datamodule).__qualname__] = data_state
        # Save hooks can be slow and have effects of their own, so they are not called at every step.
        owners = (self.module, *callbacks_of(trainer))
        self._hook_state_is_marked = validating and any(overrides(owner, "on_save_checkpoint") for owner in owners)
        if self._hook_state_is_marked:
            states |= self._added_by_hooks(self._dump())
        return dict(map_leaves(states, keep), loops={"fit_loop": progress.capture_loop(trainer.fit_loop)})

    def dump_marked(self, marked: Tree, *, weights_have_moved: bool) -> Tree:
        checkpoint = self._dump()
        begun = self._trainer.fit_loop.epoch_loop.batch_progress.total.ready
        has_begun_a_batch = begun != marked["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"]
        may_have_moved = has_begun_a_batch and not (self._hook_state_is_marked or weights_have_moved)
        if may_have_moved and (key := first_unequal_path(self._hook_state, self._sample_hook_state(checkpoint))):
            raise CannotRollBackError(f"{key!r}, which on_save_checkpoint adds, may have changed since the last step")
        return checkpoint | marked | {"loops": checkpoint["loops"] | marked["loops"]}

    def is_extended(self, header: Tree) -> bool:
        limits = self.settings.to_compare_with(header)
        return tuple(header["limits"]) != tuple(limits[key] for key in LIMITS)

    def rebuilds_data(self, loaded: Loaded) -> bool:
        return self._asks_for_loaders_anew()

    def load(self, loaded: Loaded) -> None:
        self.connector.load_again(loaded)

    def scheduler_steps(self, loaded: Loaded) -> list[int]:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        configs, saved = trainer.lr_scheduler_configs, loaded.checkpoint["lr_schedulers"]
        # Lightning steps an epoch's schedule with its last batch, which is before the epoch counts as done.
        in_epoch = loaded.stage is not Stage.FINAL and epoch_loop.batch_idx >= 0
        epochs = trainer.current_epoch + (in_epoch and epoch_loop._num_ready_batches_reached())
        steps = []
        for index, config in enumerate(configs):
            if config.reduce_on_plateau:  # it goes by scores that are no longer known, and so starts afresh
                steps.append(0)
            elif not self.module.automatic_optimization:  # only the module knows when it steps them
                steps.append((saved[index].get("last_epoch") or 0) if len(saved) == len(configs) else 0)
            else:
                steps.append((trainer.global_step if config.interval == "step" else epochs) // config.frequency)
        return steps

    def lost_on_resume(self) -> Iterator[str]:
        """Yield a message for each ``ModelCheckpoint`` whose best file is gone.

        After a kill, it is not reported if the folder has other checkpoints: a better one from the lost steps may have
        replaced it, and those steps will be trained again.
        """
        for saver in map(vars, self._trainer.checkpoint_callbacks):
            if saver.get("monitor") and (best := saver.get("best_model_path")) and not saver["_fs"].exists(best):
                files, folder = saver["_fs"], os.path.dirname(best)
                others = (
                    files.glob(f"{folder}/*{os.path.splitext(best)[1]}") if self._session.start.has_lost_steps else []
                )
                if not others:
                    yield (
                        f"{best}, which ModelCheckpoint has as its best file, is gone. Keep its folder between "
                        "launches, on a disk that every machine sees"
                    )

    def _asks_for_loaders_anew(self) -> bool:
        return self.epoch > 0 and reloads_loaders(self._trainer)

    def _steps_predictably(self) -> bool:
        """Tell whether weights and optimizer stay unchanged from a boundary until ``on_before_optimizer_step``."""
        uses_lbfgs = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self._trainer.optimizers)
        return self.module.automatic_optimization and not uses_lbfgs

    def _dump(self) -> Tree:
        own_ways = {
            "lightning_module_state_dict": self._flattened_weights,
            "optimizer_state": self._flattened_optimizer,
        }
        with mock.patch.dict(vars(self._trainer.strategy), own_ways) if self.flattening.layout else nullcontext():
            return self._hparams.put_into(self.connector.unmasked_checkpoint())

    def _flattened_weights(self) -> Any:
        state = self.flattening.state_of(model_of(self._trainer))
        self._weight_names = list(state)
        return state

    def _flattened_optimizer(self, optimizer: Any) -> Any:
        return self.flattening.state_of(self.zero.optimizer if self.zero else optimizer)

    def _added_by_hooks(self, checkpoint: Tree) -> Tree:
        others = {type(datamodule_of(self._trainer)).__qualname__, type(self._trainer.precision_plugin).__qualname__}
        return {key: value for key, value in checkpoint.items() if key not in _LIGHTNINGS_KEYS | others}

    def _sample_hook_state(self, checkpoint: Tree) -> Tree:
        added = self._added_by_hooks(checkpoint)
        return dict(map_leaves(added, lambda leaf: copy_sample(leaf) if torch.is_tensor(leaf) else copy_leaf(leaf)))


def _loaders_in(given: dict[str, Any]) -> dict[str, Any]:
    """Find the DataLoaders in each of these values, which may be a list, a dict or a ``CombinedLoader``."""
    leaves = ((name, leaf) for name, each in given.items() for leaf in tree_leaves(getattr(each, "iterables", each)))
    return _numbered((name, leaf) for name, leaf in leaves if isinstance(leaf, DataLoader))


def _numbered(named: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Return the items as a dict with unique keys, numbering repeats as ``name``, ``name2``, ``name3``."""
    found, counts = dict[str, object](), Counter[str]()
    for name, item in named:
        counts[name] += 1
        found[name if counts[name] == 1 else f"{name}{counts[name]}"] = item
    return found
