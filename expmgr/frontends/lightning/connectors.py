"""Overrides the parts of a Trainer that would otherwise act without expmgr: loading, signals and the launcher."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from expmgr.checkpoints.reading import loading
from expmgr.frontends.lightning import children, hyperparameters, versions
from expmgr.frontends.lightning.compat import (
    CheckpointConnector,
    ScriptLauncher,
    SignalConnector,
    Trainer,
    fabric_of,
    is_a,
    package_of,
)
from expmgr.frontends.patching import recast
from expmgr.platforms.signals import signals_blocked
from expmgr.state.training import KEY, Flattening, Training
from expmgr.state.trees import Tree


@contextmanager
def connected(trainer: Trainer, load: Callable[[], Tree], mask: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the trainer's checkpoint loading, signal handling and launcher for this block.

    ``load`` is called once the ranks have met and the model is set up. It returns the checkpoint, or {} if nothing is
    restored.
    """
    own = {"load": load, "mask": mask, "misfits": {}, "defers_weights": False, "deferred": None, "training": None}
    with ExitStack() as stack:
        stack.enter_context(recast(trainer._checkpoint_connector, RunCheckpoints, built_groups=[], **own))
        stack.enter_context(recast(trainer._signal_connector, _NoSignals))
        if type(trainer.strategy.launcher) is package_of(trainer).strategies.launchers._SubprocessScriptLauncher:
            stack.enter_context(recast(trainer.strategy.launcher, _Launcher))
        yield


def of(trainer: Trainer) -> "RunCheckpoints":
    assert isinstance(trainer._checkpoint_connector, RunCheckpoints)
    return trainer._checkpoint_connector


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


def unmasked_checkpoint(trainer: Trainer) -> Tree:
    return super(RunCheckpoints, of(trainer)).dump_checkpoint(False)


def load_into_shards(trainer: Trainer, path: Path, *, optimizers: bool, trust_pickle: bool) -> None:
    """Load a checkpoint as ``ModelParallelStrategy`` does, but from a path that may differ on each rank."""
    targets: dict[str, Any] = {"state_dict": trainer.strategy.model}
    if optimizers:
        targets |= {f"optimizer_{index}": optimizer for index, optimizer in enumerate(trainer.optimizers)}
    load = fabric_of(trainer).strategies.model_parallel._load_checkpoint
    strict = trainer.lightning_module.strict_loading
    with loading(trust_pickle=trust_pickle):
        load(path, targets, strict, optimizer_states_from_list=True, **versions.unpickling_freely(load))


class RunCheckpoints(CheckpointConnector):
    """Makes Lightning restore from the run's checkpoint, and from nothing else."""

    load: Callable[[], Tree]
    mask: Callable[[Any], Any]
    misfits: dict[str, Exception]  # by what could not be loaded
    built_groups: list[int]  # how many each optimizer had before any start hook
    training: Training
    defers_weights: bool
    deferred: Tree | None  # the checkpoint whose weights are still to be loaded

    def dump_checkpoint(self, weights_only: bool | None = None) -> Tree:
        """Mask the secrets in the hyperparameters, since the user's own checkpoints land in the run folder too."""
        checkpoint = super().dump_checkpoint(weights_only)
        return checkpoint | {key: self.mask(checkpoint[key]) for key in hyperparameters.KEYS if key in checkpoint}

    def _select_ckpt_path(self, *_: Any, **__: Any) -> None:
        """Select no path, so that a stray ``hpc_ckpt_*`` file is never loaded. The run decides where it resumes."""

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._ckpt_path, self._loaded_checkpoint = None, self.load()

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
        with self._perhaps_too_early("optimizers", self._loaded_checkpoint), self.training.loading_optimizers(states):
            if self.training.flattening.layout:
                for optimizer, state in zip(self.training.optimizers.values(), states or (), strict=True):
                    self.training.flattening.load(optimizer, state)
            else:
                super().restore_optimizers()

    def restore_lr_schedulers(self) -> None:
        with self._perhaps_too_early("schedulers", self._loaded_checkpoint):
            super().restore_lr_schedulers()

    def restore_callbacks(self) -> None:
        with self._perhaps_too_early("callbacks", self._loaded_checkpoint):
            super().restore_callbacks()

    def restore_datamodule(self) -> None:
        with self._perhaps_too_early("datamodule", self._loaded_checkpoint):
            super().restore_datamodule()

    def load_deferred_weights(self) -> None:
        checkpoint, self.deferred, self.defers_weights = self.deferred, None, False
        if checkpoint:
            with self._perhaps_too_early("model", checkpoint):
                load_weights(self.trainer, checkpoint, self.training.flattening)

    def restore_late(self, checkpoint: Tree) -> None:
        """Restore everything that Lightning would have restored, had the run been chosen before its start-up."""
        self._loaded_checkpoint = checkpoint
        self.restore_model()
        self.restore_datamodule()
        self.restore_callbacks()
        self.restore_training_state()
        self._loaded_checkpoint = {}

    def restore_again(self, checkpoint: Tree, before_optimizers: Callable[[], None]) -> dict[str, Exception]:
        """Load the state dicts once more, and return the errors of those that do not fit."""
        self._loaded_checkpoint, self.misfits, self.defers_weights = checkpoint, {}, False
        self.restore_model()
        self.restore_datamodule()
        self.restore_callbacks()
        # A start hook that adds a parameter group has now done so twice.
        states = checkpoint.get("optimizer_states", [])
        for optimizer, saved, built in zip(self.trainer.optimizers, states, self.built_groups, strict=False):
            del optimizer.param_groups[max(built, len(saved.get("param_groups", optimizer.param_groups))) :]
        before_optimizers()
        self.restore_optimizers_and_schedulers()
        self._loaded_checkpoint = {}
        return self.misfits

    @contextmanager
    def _perhaps_too_early(self, name: str, checkpoint: Tree) -> Iterator[None]:
        """Note a failure to load, without raising. A start hook may still give the object its saved structure.

        Loading is then tried again.
        """
        try:
            yield
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            if not checkpoint[KEY]["has_a_place"]:
                raise
            self.misfits[name] = error.with_traceback(None)


class _NoSignals(SignalConnector):
    """Turns off Lightning's signal handlers, which save in mid-step, requeue, and hang if one rank is signalled."""

    def register_signal_handlers(self) -> None:
        pass


class _Launcher(ScriptLauncher):
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            os.environ[children.LAUNCHER_PID] = str(os.getpid())
            with signals_blocked():  # a notice waits until the child has its handlers
                self._call_children_scripts()
            children.adopt(self.procs)
        fabric_of(self).utilities.distributed._set_num_threads_if_needed(num_processes=self.num_processes)
        return function(*args, **kwargs)
