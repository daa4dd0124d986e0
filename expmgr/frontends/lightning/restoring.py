"""Has Lightning load the run's checkpoint: first where it always loads one, and again after the start hooks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from expmgr.checkpoints.reading import CheckpointFile, LightningShards, loading
from expmgr.errors import ConfigError, ExpmgrError
from expmgr.frontends.lightning import hyperparameters, versions
from expmgr.frontends.lightning.compat import (
    CheckpointConnector,
    Trainer,
    callbacks_of,
    fabric_of,
    is_a,
    overrides,
    package_of,
    reloads_loaders,
)
from expmgr.session import Session
from expmgr.state.training import KEY, Flattening, Loaded, Training
from expmgr.state.trees import Tree, map_leaves

_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")


def model_of(trainer: Trainer) -> Any:
    """Return the module that has the weights. Under FSDP1 that is the outermost wrapper."""
    return trainer.strategy.model if is_a(trainer.strategy, "FSDPStrategy") else trainer.lightning_module


def load_weights(trainer: Trainer, checkpoint: Tree, flattening: Flattening) -> None:
    """Load the model. The strategies for DeepSpeed and FSDP1 do that only as they read a file of their own."""
    strict = trainer.lightning_module.strict_loading
    if type(flattening) is Flattening:
        trainer.strategy.load_model_state_dict(checkpoint, strict=strict)
    else:
        flattening.load(model_of(trainer), checkpoint["state_dict"], strict=strict)


def migrated(trainer: Trainer, checkpoint: Tree, path: Path | str) -> Tree:
    return dict(package_of(trainer).utilities.migration.utils._pl_migrate_checkpoint(checkpoint, path))


class RunCheckpoints(CheckpointConnector):
    """Makes Lightning restore from the run's checkpoint, and from nothing else."""

    session: Session
    start: Callable[[], Tree]  # returns what to restore. It is called once the ranks have met and the model is set up
    mask: Callable[[Any], Any]
    training: Training
    built_groups: Sequence[int] = ()  # how many each optimizer had before any start hook
    defers_weights: bool = False
    deferred: Tree | None = None  # the checkpoint whose weights are still to be loaded
    has_misfits: bool = False  # something has failed to load
    is_second_load: bool = False

    def first_checkpoint(self) -> Tree:
        """Return the checkpoint for Lightning to restore from, or {} if there is none."""
        if (loaded := self.session.now.loaded) is None:
            return {}
        if loaded.header["frontend"] != self.training.frontend:
            raise ConfigError("resume.checkpoint", f"{loaded.name} is not a Lightning checkpoint. Name one that is.")
        checkpoint = self._for_lightning(loaded)
        if loaded.load == "weights":
            try:
                load_weights(self.trainer, checkpoint, self.training.flattening)
            except RuntimeError as error:
                problem = f"the weights of {loaded.name} do not fit this model. {error}"
                raise ConfigError("resume.checkpoint", problem) from None
            return {}
        if "lr_schedulers" not in checkpoint:
            raise ConfigError("resume.checkpoint", f"{loaded.name} holds only weights. Add resume.load=weights.")
        self.defers_weights = self._may_defer_weights(loaded)
        return checkpoint

    def load_deferred_weights(self) -> None:
        checkpoint, self.deferred, self.defers_weights = self.deferred, None, False
        if checkpoint:
            with self._fitting("model"):
                load_weights(self.trainer, checkpoint, self.training.flattening)

    def load_late(self, checkpoint: Tree) -> None:
        """Restore everything that Lightning would have restored, had the run been chosen before its start-up."""
        with self._restoring(checkpoint):
            self.restore_training_state()

    def load_again(self, loaded: Loaded) -> None:
        """Load the state dicts a second time, if start hooks may have changed the objects or the first load failed."""
        if self.has_misfits or (self._has_start_hooks() and not loaded.is_finished):
            checkpoint, self.is_second_load, self.defers_weights = self._for_lightning(loaded), True, False
            if any(key.endswith("_orig") for key in checkpoint.get("state_dict", ())):  # saved with its pruning masks
                self.training.prune_again(loaded)
            with self._restoring(checkpoint):
                # A start hook that adds a parameter group has now done so twice.
                states = checkpoint.get("optimizer_states", [])
                for optimizer, saved, built in zip(self.trainer.optimizers, states, self.built_groups, strict=False):
                    del optimizer.param_groups[max(built, len(saved.get("param_groups", optimizer.param_groups))) :]
                self.training.regroup(loaded)
                self.restore_optimizers_and_schedulers()
        self.training.prune_again(loaded)

    def unmasked_checkpoint(self) -> Tree:
        return super().dump_checkpoint(False)

    def dump_checkpoint(self, weights_only: bool | None = None) -> Tree:
        """Mask the secrets in the hyperparameters, since the user's own checkpoints land in the run folder too."""
        checkpoint = super().dump_checkpoint(weights_only)
        return checkpoint | {key: self.mask(checkpoint[key]) for key in hyperparameters.KEYS if key in checkpoint}

    def _select_ckpt_path(self, *_: Any, **__: Any) -> None:
        """Select no path, so that a stray ``hpc_ckpt_*`` file is never loaded. The run decides where it resumes."""

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._ckpt_path, self._loaded_checkpoint = None, self.start()

    def restore_model(self) -> None:
        checkpoint, module = self._loaded_checkpoint, self.trainer.lightning_module
        if not checkpoint:
            return
        package_of(module).trainer.call._call_lightning_module_hook(self.trainer, "on_load_checkpoint", checkpoint)
        # What a save hook left out stays as it was built. The audit restores whatever of that has moved.
        weights = checkpoint.get("state_dict")
        if weights is not None and (left_out := set(checkpoint[KEY]["left_out"]) - weights.keys()):
            built = self.training.flattening.state_of(model_of(self.trainer))
            weights.update((name, tensor) for name, tensor in built.items() if name in left_out)
        self.deferred = checkpoint
        if not self.defers_weights:
            self.load_deferred_weights()

    def restore_optimizers_and_schedulers(self) -> None:
        if self._loaded_checkpoint and self.training.flattening.layout:  # where Lightning leaves it to the strategy
            self.restore_optimizers()
        super().restore_optimizers_and_schedulers()

    def restore_optimizers(self) -> None:
        if is_a(self.trainer.strategy, "ModelParallelStrategy"):  # which has loaded them already
            return
        states = self._loaded_checkpoint.get("optimizer_states")
        self.built_groups = self.built_groups or [len(each.param_groups) for each in self.trainer.optimizers]
        with self._fitting("optimizers"), self.training.loading_optimizers(states):
            if self.training.flattening.layout:
                for optimizer, state in zip(self.training.optimizers.values(), states or (), strict=True):
                    self.training.flattening.load(optimizer, state)
            else:
                super().restore_optimizers()

    def restore_loops(self) -> None:
        """Restore the loops' counters. They may be past ``max_epochs`` as built, if a callback has raised that."""
        loaded = self.session.now.loaded
        is_its_own = loaded and not (loaded.forks or loaded.extends)
        with mock.patch.object(self.trainer.fit_loop, "max_epochs", -1) if is_its_own else nullcontext():
            super().restore_loops()

    def restore_lr_schedulers(self) -> None:
        with self._fitting("schedulers"):
            super().restore_lr_schedulers()

    def restore_callbacks(self) -> None:
        with self._fitting("callbacks"):
            super().restore_callbacks()

    def restore_datamodule(self) -> None:
        with self._fitting("datamodule"):
            super().restore_datamodule()

    @contextmanager
    def _restoring(self, checkpoint: Tree) -> Iterator[None]:
        """Restore the model, the datamodule and the callbacks, and let the block restore more from the checkpoint."""
        self._loaded_checkpoint = checkpoint
        self.restore_model()
        self.restore_datamodule()
        self.restore_callbacks()
        yield
        self._loaded_checkpoint = {}

    @contextmanager
    def _fitting(self, name: str) -> Iterator[None]:
        """Handle an error from the block, which loads the saved state of the objects called ``name``.

        A failure in the first load only schedules a second one, since a start hook may still give the objects their
        saved structure.
        """
        loaded = self.session.now.loaded
        if loaded and self.is_second_load and name != "model":
            with self.training.fitting(name, loaded):
                yield
            return
        try:
            yield
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            if loaded is None or loaded.stage is None:  # there will be no second load
                raise
            if self.is_second_load:
                raise ExpmgrError(
                    f"{loaded.name} does not fit the model that this launch has built. If training changes its form, "
                    "have on_load_checkpoint or a start hook do the same. If the code has changed, go back to it, or "
                    f"set run.tag for a new run. {type(error).__name__}: {error}"
                ) from error
            self.has_misfits = True

    def _for_lightning(self, loaded: Loaded) -> Tree:
        trainer, file = self.trainer, self.session.start.file
        assert file
        checkpoint = map_leaves(loaded.checkpoint | {KEY: {}}, lambda leaf: leaf)  # hooks may edit it
        checkpoint[KEY] = {"left_out": loaded.header.get("left_out", ())}
        if is_a(trainer.strategy, "ModelParallelStrategy"):
            self._load_into_shards(file, loaded)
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
        return migrated(trainer, checkpoint, file.path)

    def _load_into_shards(self, file: CheckpointFile, loaded: Loaded) -> None:
        """Load a checkpoint as ``ModelParallelStrategy`` does, but from a path that may differ on each rank."""
        model, optimizers = self.trainer.strategy.model, self.trainer.optimizers if loaded.load != "weights" else []
        strict, group = self.trainer.lightning_module.strict_loading, self.session.ranks.group
        if file.is_sharded and (was := loaded.header.get("flattened_as")):
            raise ExpmgrError(
                f"{loaded.name} was sharded by {was}, and ModelParallelStrategy cannot load those shards. "
                "Merge them into one file with `expmgr export`, and load that file."
            )
        if file.is_sharded:
            LightningShards.load_into(file, loaded.header, model, optimizers, group, strict=strict)
            return
        targets = {"state_dict": model, **{f"optimizer_{index}": each for index, each in enumerate(optimizers)}}
        load = fabric_of(self.trainer).strategies.model_parallel._load_checkpoint
        with loading(trust_pickle=file.trust_pickle):
            load(file.path, targets, strict, optimizer_states_from_list=True, **versions.unpickling_freely(load))

    def _may_defer_weights(self, loaded: Loaded) -> bool:
        """Tell whether loading the weights can wait until after the start hooks.

        The hooks then see the freshly built weights, as they did in the first launch.
        """
        weights, trainer = loaded.checkpoint.get("state_dict", {}), self.trainer
        if loaded.forks or loaded.is_finished or reloads_loaders(trainer) or self.training.is_sharded:
            return False
        began_elsewhere = self.session.spec.settings.resume.checkpoint is not None
        index = self.training.index
        tensors = {name: value for name, value in weights.items() if torch.is_tensor(value)}
        fits = index.is_materialised() and not any(map(torch.nn.parameter.is_lazy, tensors.values()))
        fits = fits and all(tensors.get(name, own).shape == own.shape for name, own in index.parameters.items())
        return fits and not began_elsewhere and self._has_start_hooks()

    def _has_start_hooks(self) -> bool:
        theirs = (each for each in callbacks_of(self.trainer) if not getattr(each, "belongs_to_expmgr", False))
        owners = self.trainer.lightning_module, *(c for c in theirs if not is_a(c, "ProgressBar", "ModelSummary"))
        return any(overrides(owner, hook) for owner in owners for hook in _START_HOOKS)
