"""Runs one Hydra job, as a script like any user's whose model and data come from the config."""

import logging
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig

from expmgr import ExperimentManager
from expmgr.config import hydra_job, plain
from expmgr.config.checks import parse_settings, unknown_key, unknown_trainer_keys
from expmgr.config.overrides import with_overrides
from expmgr.config.references import sources
from expmgr.config.schema import Settings, default_config
from expmgr.config.secrets import Secrets
from expmgr.config.tree import flatten, is_under
from expmgr.errors import EXIT_FAILED, ConfigError, Diverged, ExpmgrError, RankError
from expmgr.launch import startup_signals, sweeps
from expmgr.launch.logs import report, scrubbed_logs
from expmgr.platforms.monitor import has_peers
from expmgr.runs.folder import open_folder
from expmgr.runs.identity.resolution import final_metrics
from expmgr.tracking import publisher


def run_job(config: DictConfig) -> float | None:
    """Train, or find the run finished. Return the monitored metric's last value, for a sweeper."""
    with _reported():
        try:
            return _run(config)
        except Diverged as error:
            if (worst := sweeps.worst_score()) is None:
                raise
            _report_once(error)
            return worst


def _run(config: DictConfig) -> float | None:
    resolved, unresolved = plain.resolved_and_not(config)
    variables = [name for name in unresolved if name not in default_config()]
    mistakes = [*_unused(variables, unresolved), *unknown_trainer_keys(resolved)]
    settings = parse_settings(plain.decoded(with_overrides(resolved)), mistakes)
    secrets = Secrets.find(resolved, settings.run.secrets)
    with scrubbed_logs(secrets):
        with startup_signals.leaving_at_once(settings):
            if not resolved["model"]:
                raise ConfigError("model._target_", "is not set. Choose an experiment, such as +exp=llm.")
            if settings.mlflow.enabled and _is_first_rank():
                publisher.start_ahead(settings.mlflow.tracking_uri)
            manager = ExperimentManager.from_config(config, ignore=variables)
            sweeps.refuse_shared_id(_location(manager), secrets)
            _quieten_lightning()
            trainer = manager.trainer()
            finished = manager.is_finished(trainer)
            parts = None if finished and _is_tested(manager, settings) else _build(config)
        if parts:
            with _in_users_code():
                _train_and_test(manager, trainer, *parts, settings.run.test)
    monitor = settings.checkpoint.keep.monitor
    return final_metrics(open_folder(_location(manager))).get(monitor) if monitor else None


def _location(manager: ExperimentManager) -> str:
    """Return the location of the run that was last named or chosen. Unlike ``manager.path``, it is never a link."""
    return manager._experiment.spec.storage.url


def _train_and_test(manager: ExperimentManager, trainer: Any, model: Any, data: Any, weights: str | None) -> None:
    from expmgr.frontends.lightning.compat import overrides

    if weights and not overrides(model, "test_step"):
        raise ConfigError("run.test", f"{type(model).__name__} has no test_step. Give it one, or remove run.test.")
    manager.fit(trainer, model, datamodule=data)
    if weights:
        trainer.test(model, datamodule=data, ckpt_path=manager.best_checkpoint if weights == "best" else None)


def _is_tested(manager: ExperimentManager, settings: Settings) -> bool:
    """Tell whether the test that ``run.test`` asks for is already on record, or none is asked for."""
    if settings.run.test is None:
        return True
    run = open_folder(_location(manager))
    step = best.step if settings.run.test == "best" and (best := run.best_checkpoint) else run.step
    return any((result.stage, result.step) == ("test", step) for result in run.results)


def _unused(variables: list[str], unresolved: dict[str, Any]) -> list[ConfigError]:
    """Return an error for each added top-level key that nothing interpolates, since it is probably misspelt."""
    templates = flatten(unresolved)
    used = {source for key in templates for source in sources(templates, key)}
    return [unknown_key(name, default_config()) for name in variables if not any(is_under(s, [name]) for s in used)]


def _build(config: DictConfig) -> tuple[Any, Any]:
    from expmgr.frontends.lightning.building import build

    with _in_users_code():
        model = build("model", config.model, "LightningModule")
        return model, build("data", config.data, "LightningDataModule") if config.data else None


def _quieten_lightning() -> None:
    """Silence Lightning's advertisements, and its warnings about what expmgr has arranged on purpose."""
    for trainer, fabric in (("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric")):
        for name in (f"{trainer}.utilities.rank_zero", f"{fabric}.utilities.distributed"):
            logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*does not have many workers.*")
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\).*")
    warnings.filterwarnings("ignore", "The `srun` command is available.*")


@contextmanager
def _in_users_code() -> Iterator[None]:
    """Tag errors from this block as the user's, so that an OmegaConf or YAML error keeps its traceback."""
    try:
        yield
    except ExpmgrError:
        raise
    except Exception as error:
        vars(error)["in_users_code"] = True
        raise


@contextmanager
def _reported() -> Iterator[None]:
    """Report a job's error. A sweep goes on to its next job, unless the error may have left ranks out of step."""
    try:
        yield
    except ExpmgrError as error:
        _report_once(error)
        if hydra_job.sweep_label() and (isinstance(error, Diverged) or not has_peers()):
            raise ExpmgrError("a job of the sweep has failed; see above.") from error
        raise SystemExit(EXIT_FAILED) from error
    except Exception as error:
        if not has_peers():
            raise
        traceback.print_exc()
        raise SystemExit(EXIT_FAILED) from error


def _report_once(error: ExpmgrError) -> None:
    if _is_first_rank() or isinstance(error, RankError):
        report(str(error))


def _is_first_rank() -> bool:
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
