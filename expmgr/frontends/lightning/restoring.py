"""From a file on disk to a trainer that stands exactly where the saved one stood."""

from functools import cached_property
from pathlib import Path
from typing import Any

from expmgr.checkpoints import shards
from expmgr.checkpoints.files import read_state
from expmgr.config.schema import ResumeConfig
from expmgr.engine.adapter import KEY
from expmgr.engine.forking import Fork
from expmgr.errors import ConfigError, ExpmgrError
from expmgr.frontends.lightning import connectors, loops, progress, schedules, versions
from expmgr.frontends.lightning.adapter import LightningAdapter, LightningRankState
from expmgr.frontends.lightning.compat import callbacks_of, datamodule_of, is_a, overrides
from expmgr.runs.format.manifest import Stage
from expmgr.state import structure
from expmgr.state.optimizer_settings import ConfiguredSettings
from expmgr.state.randomness import restore_rng
from expmgr.state.trees import back_on_device, copied, to_device

_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")
_COPIED_BY_LIGHTNING = ("state_dict", "optimizer_states", "callbacks")


class Restorer:
    """Owns the saved state while a resume goes through its stages, in the order of the methods here."""

    def __init__(self, adapter: LightningAdapter, path: Path, config: ResumeConfig, *, name: str, fork: Fork) -> None:
        self._adapter, self._trainer = adapter, adapter.trainer
        self._path, self._config, self._name = path, config, name
        self._fork, self._forks = fork, fork.load is not None
        self._saved_schedules: list[int | None] = []
        self._saved: dict[str, Any] = {}
        self._fit_loop: dict[str, Any] = {}
        self._configured: ConfiguredSettings | None = None
        self.stage: Stage | None = None  # stays None for a file that expmgr did not write, and for weights alone

    def load(self) -> dict[str, Any]:
        """The checkpoint for Lightning to restore from."""
        if self._fork.load == "weights":
            self._load_weights()
            return {}
        self.note_configuration()  # a sharded model's optimizers are already there, and about to be loaded
        checkpoint = self._read(optimizers=True)
        if "lr_schedulers" not in checkpoint:
            raise ConfigError("resume.checkpoint", f"{self._name} holds only weights. Add resume.load=weights.")
        if KEY in checkpoint:
            self._saved, self._fit_loop = checkpoint[KEY], copied(checkpoint["loops"]["fit_loop"])
            self.stage = Stage[self._saved["stage"].upper()]
        return checkpoint

    def note_configuration(self) -> None:
        if self._trainer.optimizers:
            self._configured = schedules.configured_settings(self._trainer)

    def prepare(self) -> None:
        """Once Lightning has restored its part, and before the start hooks run again."""
        if self._fork.load == "all" and self._configured:
            self._fork.keep_loaded_settings(self._configured)
        if self.stage is None:
            self._take_new_settings()
        if self.stage is not None:
            self._adapter.audit.note_loading(self._own)
            self._adapter.audit.restore(self._own)  # the loaders and the start hooks may go by these attributes
            versions.switch_off_restart(self._trainer.fit_loop)
            if self._adapter.loaders and self._own.loaders and self._has_same_seed:
                self._adapter.loaders.adopt_seeds(self._own.loaders)
            loops.ask_for_loaders_as_before(self._trainer, *self._own.loader_epochs)

    def rewind_to_epoch_start(self) -> None:
        """The hooks that start an epoch are about to run again, and should draw the numbers that they drew."""
        self._adapter.audit.restore(self._own)
        if self._own.epoch_rng:
            restore_rng(self._own.epoch_rng, self._adapter.device)

    def finish(self) -> bool:
        """Undo what the start hooks did to saved state, and put back the rest. Tell whether the loaders are placed."""
        adapter, trainer, own = self._adapter, self._trainer, self._own
        self._load_again(always=self._has_start_hooks())
        progress.restore_loop(trainer, self._fit_loop)
        self._restore_metrics()
        trainer.should_stop = own.should_stop and self.stage is not Stage.FINAL
        adapter.index.restore(own, None if self._forks else self._saved["frozen"])
        for name, outputs in own.collections.items():
            if type(getattr(trainer.lightning_module, name, None)) is list:
                setattr(trainer.lightning_module, name, to_device(outputs, adapter.device))
        if (datamodule := datamodule_of(trainer)) and own.datamodule is not None:
            datamodule.load_state_dict(own.datamodule)
        for callback in callbacks_of(trainer):
            if callback.state_key in own.callbacks and not is_a(callback, "ModelCheckpoint"):  # that is rank 0's
                callback.load_state_dict(copied(own.callbacks[callback.state_key]))
        adapter.audit.restore(own)
        if (extended := tuple(self._saved["limits"]) != adapter.limits) and self._configured and not self._forks:
            schedules.lengthen(trainer, self._configured)
        self._take_new_settings()
        adapter.audit.conclude(own, len(self._saved["ranks"]), extended=extended)
        placed = self._place_loaders()
        self._restore_generators()
        return placed

    def restore_finished(self) -> None:
        """For a run that has finished: code after fit finds the metrics, attributes and generators that it would."""
        self._load_again(always=False)
        self._restore_metrics()
        self._adapter.audit.note_loading(self._own)
        self._adapter.audit.restore(self._own)
        self._restore_generators()

    @cached_property
    def _own(self) -> LightningRankState:
        return LightningRankState.of_rank(self._saved, self._adapter.group.rank, self._adapter.device)

    @property
    def _has_same_seed(self) -> bool:
        """A fork with a seed of its own is meant to differ."""
        return bool(self._saved["seed"] == self._adapter.seed)

    def _take_new_settings(self) -> None:
        if self._fork.load == "state" and self._configured:
            in_epoch = self.stage is not Stage.FINAL and self._trainer.fit_loop.epoch_loop.batch_idx >= 0
            steps = schedules.steps_so_far(self._trainer, self._saved_schedules, in_epoch=in_epoch)
            self._fork.take_new_settings(self._configured, steps)

    def _load_again(self, *, always: bool) -> None:
        trainer, index, form = self._trainer, self._adapter.index, self._saved.get("structure", {})
        index.refresh()
        if always or connectors.is_only_partly_restored(trainer):
            checkpoint = self._read(optimizers=True)
            if any(key.endswith("_orig") for key in checkpoint.get("state_dict", ())):  # saved with its masks
                structure.prune_again(index, form)
            misfits = connectors.restore_again(
                trainer, checkpoint, lambda: structure.regroup(index, trainer.optimizers, form)
            )
            if misfits:
                raise ExpmgrError(
                    f"{self._name} does not fit the model or optimizer that this launch has built. If training changes "
                    "their form, have on_load_checkpoint or a start hook do the same. If the code has changed, go back "
                    f"to it, or set run.tag for a new run. {type(misfits[0]).__name__}: {misfits[0]}"
                ) from misfits[0]
        structure.prune_again(index, form)

    def _restore_generators(self) -> None:
        if self._has_same_seed:
            restore_rng(self._own.rng, self._adapter.device)

    def _restore_metrics(self) -> None:
        adapter, own = self._adapter, self._own
        # Release 0.1 did not record where each tensor was.
        logging = to_device(own.logging, adapter.device) if own.on_device is None else copied(own.logging)
        adapter.index.refresh()
        adapter.validation_metrics = set(self._saved["validation_metrics"])
        adapter.index.restore_metrics(logging["metrics"])
        progress.restore_logging(self._trainer, adapter.index.metrics, logging)

    def _place_loaders(self) -> bool:
        loaders, saved, old_size = self._adapter.loaders, self._own.loaders, len(self._saved["ranks"])
        if not (loaders and loaders.feed and saved and saved["feed"]):
            return False
        loaders.feed.load(saved["feed"], old_size)
        if old_size != self._adapter.group.size:
            progress.move_to_batch(self._trainer, loaders.feed.done)
        return True

    def _read(self, *, optimizers: bool) -> dict[str, Any]:
        trust, sharded = self._config.trust_pickle, self._path.is_dir()
        shards_weights = is_a(self._trainer.strategy, "ModelParallelStrategy")
        if sharded and not shards_weights:
            raise ExpmgrError(f"{self._name} is sharded. Load it with ModelParallelStrategy, which wrote it.")
        if sharded and not trust:
            shards.check_index(self._path)
        file = self._path / shards.REST_FILE if sharded else self._path
        checkpoint = read_state(file, trust_pickle=trust, name=self._name)
        if "pytorch-lightning_version" not in checkpoint:
            raise ConfigError("resume.checkpoint", f"{self._name} is not a Lightning checkpoint. Name one that is.")
        if shards_weights:
            connectors.load_into_shards(self._trainer, self._path, optimizers=optimizers, trust_pickle=trust)
            checkpoint["optimizer_states"] = []
        # Nothing small may keep the mapped file, and so its space on disk, alive.
        checkpoint = {k: v if k in _COPIED_BY_LIGHTNING else copied(v) for k, v in checkpoint.items()}
        if self._fork.load == "state" and "lr_schedulers" in checkpoint:  # the new ones may be of another kind
            self._saved_schedules = [state.get("last_epoch") for state in checkpoint["lr_schedulers"]]
            checkpoint["lr_schedulers"] = []
        if KEY in checkpoint:
            checkpoint[KEY]["is_own"] = not self._forks
            checkpoint = back_on_device(checkpoint, checkpoint[KEY].get("on_device", ()), self._adapter.device)
        return connectors.migrated(self._trainer, checkpoint, self._path)

    def _load_weights(self) -> None:
        checkpoint = self._read(optimizers=False)
        try:
            self._trainer.strategy.load_model_state_dict(
                checkpoint, strict=self._trainer.lightning_module.strict_loading
            )
        except RuntimeError as error:
            raise ConfigError(
                "resume.checkpoint", f"the weights of {self._name} do not fit this model. {error}"
            ) from None

    def _has_start_hooks(self) -> bool:
        """Loading twice costs time, so it is skipped where no hook could have changed anything."""
        callbacks = [
            callback
            for callback in callbacks_of(self._trainer)
            if not (is_a(callback, "ProgressBar") or is_a(callback, "ModelSummary"))
            and not getattr(callback, "belongs_to_expmgr", False)
        ]
        return any(
            overrides(owner, hook) for owner in (self._trainer.lightning_module, *callbacks) for hook in _START_HOOKS
        )
