"""Has Lightning load a checkpoint's state dicts: first where it always does, and again after the start hooks."""

import torch

from expmgr.checkpoints.reading import LightningShards
from expmgr.errors import ConfigError, ExpmgrError
from expmgr.frontends.lightning import connectors
from expmgr.frontends.lightning.compat import Trainer, callbacks_of, is_a, overrides, reloads_loaders
from expmgr.session import Session
from expmgr.state.training import KEY, Loaded, Training
from expmgr.state.trees import Tree, map_leaves

_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")


class Restorer:
    """Turns a loaded checkpoint into the one that Lightning's connector restores from."""

    def __init__(self, trainer: Trainer, training: Training, session: Session) -> None:
        self._trainer, self._training, self._session = trainer, training, session

    @property
    def is_loading_a_source(self) -> bool:
        return bool(self._session.now.loaded and self._session.now.loaded.forks)

    def first_checkpoint(self) -> Tree:
        """Return the checkpoint for Lightning to restore from, or nothing."""
        if (loaded := self._session.now.loaded) is None:
            return {}
        if loaded.header["frontend"] != self._training.frontend:
            raise ConfigError("resume.checkpoint", f"{loaded.name} is not a Lightning checkpoint. Name one that is.")
        checkpoint = self._for_lightning(loaded)
        if loaded.load == "weights":
            self._load_weights(checkpoint, loaded)
            return {}
        if "lr_schedulers" not in checkpoint:
            raise ConfigError("resume.checkpoint", f"{loaded.name} holds only weights. Add resume.load=weights.")
        connectors.of(self._trainer).defers_weights = self._may_defer_weights(loaded)
        return checkpoint

    def epoch_starts_again(self) -> None:
        if self._trainer.current_epoch > 0:
            connectors.of(self._trainer).load_deferred_weights()

    def load_again(self, loaded: Loaded) -> None:
        """Load the state dicts again, to undo what the start hooks did. It is skipped if there are no such hooks."""
        connector = connectors.of(self._trainer)
        if connector.misfits or (self._has_start_hooks() and not loaded.is_finished):
            checkpoint = self._for_lightning(loaded)
            if any(key.endswith("_orig") for key in checkpoint.get("state_dict", ())):  # saved with its pruning masks
                self._training.prune_again(loaded)
            misfits = connector.restore_again(checkpoint, lambda: self._training.regroup(loaded))
            if error := misfits.get("model"):
                raise ExpmgrError(
                    f"{loaded.name} does not fit the model that this launch has built. If training changes its form, "
                    "have on_load_checkpoint or a start hook do the same. If the code has changed, go back to it, or "
                    f"set run.tag for a new run. {type(error).__name__}: {error}"
                ) from error
            for name, error in misfits.items():
                with self._training.fitting(name, loaded):
                    raise error
        self._training.prune_again(loaded)

    def _for_lightning(self, loaded: Loaded) -> Tree:
        trainer, file = self._trainer, self._session.start.file
        assert file
        checkpoint = map_leaves(loaded.checkpoint | {KEY: {}}, lambda leaf: leaf)  # hooks may edit it
        checkpoint[KEY] = {"left_out": loaded.header.get("left_out", ()), "has_a_place": loaded.stage is not None}
        if is_a(trainer.strategy, "ModelParallelStrategy"):
            with_optimizers = loaded.load != "weights"
            if file.is_sharded and (was := loaded.header.get("flattened_as")):
                raise ExpmgrError(f"{loaded.name} was saved under {was}. Use `expmgr export` to join it.")
            if file.is_sharded:
                model, optimizers = trainer.strategy.model, trainer.optimizers if with_optimizers else []
                strict = trainer.lightning_module.strict_loading
                LightningShards.load_into(
                    file, loaded.header, model, optimizers, self._session.ranks.group, strict=strict
                )
            else:
                trust = file.trust_pickle
                connectors.load_into_shards(trainer, file.path, optimizers=with_optimizers, trust_pickle=trust)
            checkpoint["optimizer_states"] = []
        elif file.is_sharded and not loaded.header.get("flattened_as"):
            raise ExpmgrError(f"{loaded.name} is sharded. Load it with ModelParallelStrategy, which wrote it.")
        if loaded.load == "state" and "lr_schedulers" in checkpoint:  # the new ones may be of another kind
            checkpoint["lr_schedulers"] = []
        states = checkpoint.get("callbacks", {})
        for saver in (each for each in trainer.checkpoint_callbacks if "dirpath" in states.get(each.state_key, {})):
            if loaded.forks:  # it would go on to delete the source's files
                del states[saver.state_key]
            else:  # it would forget its best score where its folder has another name
                states[saver.state_key]["dirpath"] = vars(saver).get("dirpath")
        return connectors.migrated(trainer, checkpoint, file.path)

    def _load_weights(self, checkpoint: Tree, loaded: Loaded) -> None:
        try:
            connectors.load_weights(self._trainer, checkpoint, self._training.flattening)
        except RuntimeError as error:
            raise ConfigError(
                "resume.checkpoint", f"the weights of {loaded.name} do not fit this model. {error}"
            ) from None

    def _may_defer_weights(self, loaded: Loaded) -> bool:
        """Tell whether the weights can load after the start hooks, which then see those of the first launch."""
        weights, trainer = loaded.checkpoint.get("state_dict", {}), self._trainer
        if loaded.forks or loaded.is_finished or reloads_loaders(trainer) or self._training.is_sharded:
            return False
        began_elsewhere = self._session.spec.settings.resume.checkpoint is not None
        index = self._training.index
        tensors = {name: value for name, value in weights.items() if torch.is_tensor(value)}
        fits = index.is_materialised() and not any(map(torch.nn.parameter.is_lazy, tensors.values()))
        fits = fits and all(tensors.get(name, own).shape == own.shape for name, own in index.parameters.items())
        return fits and not began_elsewhere and self._has_start_hooks()

    def _has_start_hooks(self) -> bool:
        callbacks = [
            callback
            for callback in callbacks_of(self._trainer)
            if not (is_a(callback, "ProgressBar") or is_a(callback, "ModelSummary"))
            and not getattr(callback, "belongs_to_expmgr", False)
        ]
        owners = (self._trainer.lightning_module, *callbacks)
        return any(overrides(owner, hook) for owner in owners for hook in _START_HOOKS)
