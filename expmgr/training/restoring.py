"""From a file on disk to a trainer that stands exactly where the saved one stood."""

from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from expmgr.config.schema import ResumeConfig
from expmgr.errors import ConfigError, ExpmgrError
from expmgr.runs.manifest import Stage
from expmgr.training import learning_rates, shards
from expmgr.training.internals import connectors, loops, progress
from expmgr.training.internals.connectors import callbacks_of
from expmgr.training.state import KEY, TrainingState
from expmgr.training.tensor_io import read_state
from expmgr.training.trees import copied

_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")
_COPIED_BY_LIGHTNING = ("state_dict", "optimizer_states", "callbacks")


class Restorer:
    def __init__(self, trainer: Trainer, path: Path, config: ResumeConfig, *, name: str, forks: bool) -> None:
        self._trainer, self._path, self._config, self._name, self._forks = trainer, path, config, name, forks
        self._saved: dict[str, Any] = {}
        self._fit_loop: dict[str, Any] = {}
        self._configured: learning_rates.Configured | None = None
        self.stage: Stage | None = None  # stays None for a file that expmgr did not write, and for weights alone

    def load(self) -> dict[str, Any]:
        """The checkpoint for Lightning to restore from."""
        if self._forks and self._config.load == "weights":
            self._load_weights()
            return {}
        self.note_configuration()  # a sharded model's optimizers are already there, and about to be loaded
        checkpoint = self._read(optimizers=True)
        if "lr_schedulers" not in checkpoint:
            raise ConfigError("resume.checkpoint", f"{self._name} holds only weights. Add resume.load=weights.")
        if KEY in checkpoint:
            self._saved = checkpoint[KEY] | {"forked": self._forks}
            self._fit_loop = copied(checkpoint["loops"]["fit_loop"])
            self.stage = Stage[self._saved["stage"].upper()]
        return checkpoint

    def note_configuration(self) -> None:
        if self._trainer.optimizers:
            self._configured = learning_rates.Configured(self._trainer)

    def prepare(self, state: TrainingState) -> None:
        """Once Lightning has restored its part, and before the start hooks run again."""
        if self._forks and self._configured:
            self._configured.warn_if_replaced()
        if self.stage is not None:
            loops.switch_off_restart(self._trainer.fit_loop)
            state.adopt_seeds(self._saved)
            loops.ask_for_loaders_as_before(self._trainer, *state.loader_epochs(self._saved))

    def rewind_to_epoch_start(self, state: TrainingState) -> None:
        state.rewind_to_epoch_start(self._saved)

    def finish(self, state: TrainingState) -> bool:
        """Undo what the start hooks did to saved state, and put back the rest. Tell whether the loaders are placed."""
        if self._has_start_hooks():
            connectors.restore_again(self._trainer, self._read(optimizers=True))
        if self._configured and not self._forks and tuple(self._saved["limits"]) != state.limits:
            self._configured.follow_new_schedules()
        progress.restore_loop(self._trainer, self._fit_loop)
        return state.restore(self._saved)

    def restore_metrics(self, state: TrainingState) -> None:
        """For a run that has finished: code after fit may read ``trainer.callback_metrics``."""
        state.restore_metrics(self._saved)

    def _read(self, *, optimizers: bool) -> dict[str, Any]:
        trust = self._config.trust_pickle
        sharded = self._path.is_dir()
        if sharded and not isinstance(self._trainer.strategy, ModelParallelStrategy):
            raise ExpmgrError(f"{self._name} is sharded. Load it with ModelParallelStrategy, which wrote it.")
        if sharded and not trust:
            shards.check_index(self._path)
        file = self._path / shards.REST_FILE if sharded else self._path
        checkpoint = read_state(file, trust_pickle=trust, name=self._name)
        if "pytorch-lightning_version" not in checkpoint:
            raise ConfigError("resume.checkpoint", f"{self._name} is not a Lightning checkpoint. Name one that is.")
        if isinstance(self._trainer.strategy, ModelParallelStrategy):
            # What it unpickles has just passed the safe load.
            connectors.load_into_shards(self._trainer, self._path, optimizers=optimizers, trust_pickle=True)
            checkpoint["optimizer_states"] = []
        # Nothing small may keep the mapped file, and so its space on disk, alive.
        checkpoint = {k: v if k in _COPIED_BY_LIGHTNING else copied(v) for k, v in checkpoint.items()}
        return connectors.migrated(checkpoint, self._path)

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
            if not isinstance(callback, ProgressBar | ModelSummary)
            and not getattr(callback, "belongs_to_expmgr", False)
        ]
        return any(
            is_overridden(hook, self._trainer.lightning_module, LightningModule)
            or any(is_overridden(hook, callback, Callback) for callback in callbacks)
            for hook in _START_HOOKS
        )
