"""Bridges ``lightning.pytorch`` and ``pytorch_lightning``, neither of which accepts the other's classes.

This front end imports neither for itself. It finds the package from the trainer at hand, and writes each subclass as a
mixin that ``extended`` joins to that package's class. A type checker is shown ``lightning.pytorch``.
"""

from abc import ABC
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.trainer.connectors import checkpoint_connector, logger_connector, signal_connector

    Callback = pl.Callback
    LightningDataModule = pl.LightningDataModule
    LightningModule = pl.LightningModule
    Trainer = pl.Trainer
    RichProgressBar = pl.callbacks.RichProgressBar
    Logger = pl.loggers.Logger
    DummyLogger = pl.loggers.logger.DummyLogger
    ExperimentWriter = pl.loggers.csv_logs.ExperimentWriter
    FitLoop = pl.loops.fit_loop._FitLoop
    EpochLoop = pl.loops.training_epoch_loop._TrainingEpochLoop
    EvaluationLoop = pl.loops.evaluation_loop._EvaluationLoop
    DataFetcher = pl.loops.fetchers._DataFetcher
    ScriptLauncher = pl.strategies.launchers._SubprocessScriptLauncher
    CheckpointConnector = checkpoint_connector._CheckpointConnector
    SignalConnector = signal_connector._SignalConnector
    LoggerConnector = logger_connector.logger_connector._LoggerConnector
    ResultMetadata = logger_connector.result._Metadata
else:
    Callback = LightningDataModule = LightningModule = Trainer = RichProgressBar = ExperimentWriter = object
    DummyLogger = EvaluationLoop = DataFetcher = FitLoop = EpochLoop = CheckpointConnector = object
    LoggerConnector = ResultMetadata = SignalConnector = object
    Logger = ScriptLauncher = ABC  # `recast` needs a mixin to descend from what the class itself does

NEW, OLD = "lightning.pytorch", "pytorch_lightning"

_FABRIC = {NEW: "lightning.fabric", OLD: "lightning_fabric"}
_SPELLINGS = {NEW: NEW, OLD: OLD, "lightning_fabric": OLD, "lightning": NEW}


def package_name(dotted_names: Iterable[str]) -> str | None:
    """Return the Lightning package of the first of these names that belongs to one, or None."""
    found = (package for name in dotted_names for start, package in _SPELLINGS.items() if name.startswith(f"{start}."))
    return next(found, None)


def package_name_of(item: object) -> str | None:
    return package_name(base.__module__ for base in type(item).__mro__)


def package_of(item: object) -> Any:
    """Return the package that a trainer, a loop or a module comes from."""
    kind: type = type(item)
    return _package_of_class(kind)


def fabric_of(item: object) -> Any:
    return import_module(_FABRIC[package_of(item).__name__])


def in_package(dotted_name: str, package: str) -> str:
    """Translate the name of one of Lightning's classes to ``package``. Any other name is left as it is."""
    other = NEW if package == OLD else OLD
    return package + dotted_name.removeprefix(other) if dotted_name.startswith(f"{other}.") else dotted_name


def is_a(item: object, *names: str) -> bool:
    """Tell whether an object is an instance of a class with one of these names, in either Lightning package."""
    return any(base.__name__ in names and package_name([base.__module__]) for base in type(item).__mro__)


def overrides(item: object, hook: str) -> bool:
    """Tell whether a module or a callback defines this hook itself."""
    return bool(package_of(item).utilities.model_helpers.is_overridden(hook, item))


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the trainer's own list of callbacks. A type checker does not know of it, as it is set from outside."""
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    return callbacks


def callbacks_among(trainer: Trainer, *kinds: str) -> list[Any]:
    """List the trainer's callbacks that are instances of Lightning's classes with these names."""
    return [callback for callback in callbacks_of(trainer) if is_a(callback, *kinds)]


def datamodule_of(trainer: Trainer) -> "LightningDataModule | None":
    datamodule: LightningDataModule | None = vars(trainer).get("datamodule")
    return datamodule


def reloads_loaders(trainer: Trainer) -> bool:
    return bool(vars(trainer)["reload_dataloaders_every_n_epochs"])


@cache
def _package_of_class(kind: type) -> Any:
    return import_module(package_name(base.__module__ for base in kind.__mro__) or NEW)
