"""The parts of a Trainer that would otherwise act behind expmgr's back: loading, signals and the launcher."""

import csv
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, Trainer
from lightning.fabric.strategies.model_parallel import _load_checkpoint
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from torch.nn.parallel import DistributedDataParallel

from expmgr.platforms.signals import shielded
from expmgr.training import children, hyperparameters
from expmgr.training.internals.loops import recast
from expmgr.training.trees import map_leaves, tensors_in

Checkpoint = dict[str, Any]


@contextmanager
def connected(
    trainer: Trainer, load: Callable[[], Checkpoint], mask: Callable[[Any], Any], last_word: Callable[[str], None]
) -> Iterator[None]:
    """``load`` is called once the ranks can talk and the model is whole. It returns {} where nothing is restored."""
    with ExitStack() as stack:
        stack.enter_context(recast(trainer._checkpoint_connector, _Checkpoints, load=load, mask=mask))
        stack.enter_context(recast(trainer._signal_connector, _NoSignals))
        if type(trainer.strategy.launcher) is _SubprocessScriptLauncher:
            stack.enter_context(recast(trainer.strategy.launcher, _Launcher, last_word=last_word))
        yield


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The trainer's own list. It is set from outside the class, so a type checker does not know of it."""
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    return callbacks


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    datamodule: LightningDataModule | None = vars(trainer)["datamodule"]
    return datamodule


def spawns_ranks(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def dump_checkpoint(trainer: Trainer) -> Checkpoint:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def migrated(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    return _pl_migrate_checkpoint(checkpoint, path)


def restore_again(trainer: Trainer, checkpoint: Checkpoint) -> None:
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = checkpoint
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    # A start hook that adds a parameter group has now done so twice.
    for optimizer, saved in zip(trainer.optimizers, checkpoint.get("optimizer_states", []), strict=False):
        del optimizer.param_groups[len(saved["param_groups"]) :]
    connector.restore_optimizers_and_schedulers()
    connector._loaded_checkpoint = {}


def load_into_shards(trainer: Trainer, path: Path, *, optimizers: bool, trust_pickle: bool) -> Checkpoint:
    """As ``ModelParallelStrategy`` loads, but from a path that each rank has for itself. Returns the rest."""
    targets: dict[str, Any] = {"state_dict": trainer.strategy.model}
    if optimizers:
        targets |= {f"optimizer_{index}": optimizer for index, optimizer in enumerate(trainer.optimizers)}
    strict = trainer.lightning_module.strict_loading
    return _load_checkpoint(path, targets, strict, optimizer_states_from_list=True, weights_only=not trust_pickle)


def settle_gradient_buckets(trainer: Trainer) -> bool:
    """DDP regroups its gradients after a process's first step. With three ranks or more, that changes the order of
    the sums, so a resumed first step would round differently. Have it regroup before any step. False: it cannot."""
    ddp = trainer.strategy.model
    if not isinstance(ddp, DistributedDataParallel) or trainer.world_size < 3:
        return True
    if ddp.static_graph:
        return False
    if not ddp.find_unused_parameters:
        parameters = [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
        with torch.enable_grad():
            ddp.reducer.prepare_for_forward()
            ddp.reducer.prepare_for_backward([])
            # Backward visits these last to first, which is near the order of a real pass.
            torch.stack([p.sum().float() for p in parameters if p.requires_grad]).sum().mul(0).backward()
        ddp.reducer._rebuild_buckets()
        ddp.zero_grad()
    return True


def continue_logger(logger: Logger, version: str) -> None:
    """Have a file logger write on in the same place, where by itself it starts a new version or wipes the old."""
    if isinstance(logger, CSVLogger | TensorBoardLogger) and logger._version is None:
        logger._version = version
    if isinstance(logger, CSVLogger) and logger._experiment is None:
        logger._experiment = _ContinuedCsv(logger.log_dir)


@contextmanager
def logged_hyperparameters(owner: Any, change: Callable[[Any], Any]) -> Iterator[None]:
    """For the block, change the copy of a module's hyperparameters that loggers are given."""
    original = vars(owner).get("_hparams_initial") if owner is not None else None
    if original:
        owner._hparams_initial = change(original)
    try:
        yield
    finally:
        if original:
            owner._hparams_initial = original


class _ContinuedCsv(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])


class _Checkpoints(_CheckpointConnector):
    load: Callable[[], Checkpoint]
    mask: Callable[[Any], Any]

    def dump_checkpoint(self, weights_only: bool | None = None) -> Checkpoint:
        """The user's own checkpoints land in the run folder too."""
        checkpoint = super().dump_checkpoint(weights_only)
        return checkpoint | {key: self.mask(checkpoint[key]) for key in hyperparameters.KEYS if key in checkpoint}

    def _select_ckpt_path(self, *_: Any, **__: Any) -> None:
        """Never a stray ``hpc_ckpt_*``: the run decides where it goes on from."""

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._ckpt_path, self._loaded_checkpoint = None, self.load()

    def restore_optimizers(self) -> None:
        """On a CPU the optimizer adopts the mapped file's tensors, which would pin the file on disk for good."""
        mapped = {tensor.data_ptr() for tensor in tensors_in(self._loaded_checkpoint.get("optimizer_states"))}
        super().restore_optimizers()

        def own(leaf: Any) -> Any:
            return leaf.clone() if type(leaf) is torch.Tensor and leaf.data_ptr() in mapped else leaf

        for optimizer in self.trainer.optimizers:
            for state in optimizer.state.values():
                if isinstance(state, dict):
                    state.update(map_leaves(state, own))


class _NoSignals(_SignalConnector):
    """Lightning's handlers save in mid-step, requeue, and hang a job when only one rank is signalled."""

    def register_signal_handlers(self) -> None:
        pass


class _Launcher(_SubprocessScriptLauncher):
    last_word: Callable[[str], None]

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if not self.cluster_environment.creates_processes_externally:
            os.environ[children.LAUNCHER_PID] = str(os.getpid())
            with shielded():  # a notice waits until the child has its handlers
                self._call_children_scripts()
            children.adopt(self.procs, self.last_word)
        children.follow_launcher()
        _set_num_threads_if_needed(num_processes=self.num_processes)
        return function(*args, **kwargs)
