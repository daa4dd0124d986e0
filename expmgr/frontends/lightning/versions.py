"""Holds every difference between the versions of Lightning, and checks that this one has what expmgr builds on."""

import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Any

from expmgr.frontends.lightning.compat import Trainer, fabric_of, is_a, package_of
from expmgr.frontends.releases import missing_names, refuse_unknown_release, release_of

OLDEST, NEWEST = (2, 4), (2, 6)

# By their module or class in the trainer's package. A leading "fabric" stands for that package's Fabric.
PRIVATE_NAMES = {
    "loops.fit_loop:_FitLoop": """run done setup_data on_advance_start on_advance_end on_save_checkpoint
        _load_combined_loader_states _combined_loader _combined_loader_states_to_load _data_fetcher
        _last_train_dl_reload_epoch _restarting""",
    "loops.training_epoch_loop:_TrainingEpochLoop": """reset on_run_start advance on_advance_end update_lr_schedulers
        _should_check_val_fx _should_accumulate _accumulated_batches_reached _num_ready_batches_reached _results
        _restarting _on_before_fetch _on_after_fetch _should_check_val_epoch""",
    "loops.evaluation_loop:_EvaluationLoop": """setup_data reset _combined_loader _last_val_dl_reload_epoch _results
        _seen_batches_per_dataloader""",
    "trainer.trainer:Trainer": """_run_sanity_check _checkpoint_connector _signal_connector _logger_connector
        _accelerator_connector""",
    "trainer.connectors.checkpoint_connector:_CheckpointConnector": """dump_checkpoint resume_start restore_model
        restore_callbacks restore_optimizers restore_training_state restore_datamodule restore_lr_schedulers
        restore_optimizers_and_schedulers restore_loops _select_ckpt_path _loaded_checkpoint _ckpt_path
        _user_managed""",
    "trainer.connectors.callback_connector:_CallbackConnector": "_default_root_dir",
    "trainer.connectors.signal_connector:_SignalConnector": "register_signal_handlers",
    "trainer.connectors.accelerator_connector:_AcceleratorConnector": "_layer_sync",
    "trainer.connectors.logger_connector:_LoggerConnector": """update_train_step_metrics _callback_metrics
        _logged_metrics _progress_bar_metrics _first_loop_iter _current_fx""",
    "trainer.call": "_call_lightning_module_hook",
    "trainer.connectors.logger_connector.result": "_Sync",
    "trainer.connectors.logger_connector.result:_Metadata": "_sync sync reduce_fx metric_attribute",
    "trainer.connectors.logger_connector.result:_ResultMetric": """meta is_tensor has_reset value cumulated_batch_size
        _forward_cache _computed _update_count""",
    "trainer.connectors.logger_connector.result:_ResultCollection": "_forked_name",
    "loops.loop": "_Loop",
    "loops.fit_loop": "_parse_num_batches",
    "loops.fetchers": "_PrefetchDataFetcher",
    "loops.fetchers:_DataFetcher": "setup teardown fetched length done _start_profiler _stop_profiler",
    "utilities.combined_loader": "_SUPPORTED_MODES",
    "utilities.combined_loader:CombinedLoader": "_flattened _iterator _load_state_dicts _mode _spec",
    "utilities.migration.utils": "_pl_migrate_checkpoint",
    "core.mixins:HyperparametersMixin": "_log_hyperparams",
    "utilities.parsing:save_hyperparameters": "_hparams_initial",
    "core:LightningModule": """_trainer _current_fx_name _metric_attributes _param_requires_grad_state _compiler_ctx
        _device_mesh""",
    "loops.progress": "_BaseProgress",
    "strategies.launchers": "_MultiProcessingLauncher",
    "callbacks:BatchSizeFinder": "_early_exit",
    "callbacks:LearningRateFinder": "_early_exit",
    "strategies:ModelParallelStrategy": "_tensor_parallel_size",
    "strategies.launchers:_SubprocessScriptLauncher": "launch procs _call_children_scripts",
    "callbacks:ModelCheckpoint": "_fs",
    "callbacks:StochasticWeightAveraging": "swa_end _model_contains_batch_norm _scheduler_state",
    "callbacks:Timer": "_duration",
    "loggers.utilities": "_log_hyperparams",
    "loggers:CSVLogger": "_experiment _fs _name _prefix _root_dir _save_dir _version",
    "loggers:TensorBoardLogger": "_experiment _fs _name _prefix _root_dir _version",
    "loggers:WandbLogger": "_experiment _id _save_dir _wandb_init",
    "loggers.csv_logs:ExperimentWriter": "_check_log_dir_exists _fs metrics_keys metrics_file_path",
    "fabric.strategies.model_parallel": "_load_checkpoint",
    "fabric.utilities.distributed": "_set_num_threads_if_needed",
}
# Those that came later, by the first release that has them.
_LATER_NAMES = {
    (2, 5, 0): {"loops.fit_loop:_FitLoop": "_loaded_from_state_dict"},
    (2, 5, 2): {"loops.training_epoch_loop:_TrainingEpochLoop": "_broadcast_sigterm_tensor"},
    (2, 5, 3): {"loops.fit_loop:_FitLoop": "_resuming_from_checkpoint"},
    (2, 6, 0): {"trainer.setup:_init_debugging_flags": "_val_check_time_interval"},
}


def refuse_unknown_lightning(trainer: Trainer) -> None:
    package = package_of(trainer)
    project, version = package.__name__.partition(".")[0].replace("_", "-"), package.__version__
    missing = []
    for table in [PRIVATE_NAMES, *(table for since, table in _LATER_NAMES.items() if release_of(version) >= since)]:
        missing += missing_names({_full_path(trainer, owner): names for owner, names in table.items()})
    refuse_unknown_release(project, version, missing, OLDEST, NEWEST)


def switch_off_restart(loop: Any) -> None:
    """Turn off Lightning's own guess at where a checkpoint was taken.

    Before 2.5.3 it reads only some of these flags.
    """
    loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
    for inner in vars(loop).values():
        if is_a(inner, "_Loop"):
            switch_off_restart(inner)


def move_on(counters: Any, batches: int) -> None:
    """Advance the counters by ``batches``, as their ``increment_by`` does from Lightning 2.5 on."""
    for name, value in vars(counters).items():
        setattr(counters, name, value + batches)


def unpickling_freely(load: Callable[..., Any]) -> dict[str, bool]:
    """Return the arguments that make ``load`` use ``weights_only=False``. Before 2.6 Lightning always did."""
    return {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}


def seconds_between_validations(trainer: Trainer) -> float | None:
    """Return ``val_check_interval`` if it is a time, which Lightning allows from 2.6 on."""
    return getattr(trainer, "_val_check_time_interval", None)


def rich_bar_works(package: Any) -> bool:
    """Tell whether Lightning's rich bar works. Before 2.5.3 it raises an IndexError with rich 14.1 or later."""
    return release_of(package.__version__) >= (2, 5, 3) or release_of(metadata.version("rich")) < (14, 1)


def _full_path(trainer: Trainer, owner: str) -> str:
    package = fabric_of(trainer) if owner.startswith("fabric.") else package_of(trainer)
    return f"{package.__name__}.{owner.removeprefix('fabric.')}"
