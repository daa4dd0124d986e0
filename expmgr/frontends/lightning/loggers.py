"""Training logs to the journal, from which everything else is made. The user's own loggers go on where they were."""

import csv
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from expmgr.frontends.lightning.compat import DummyLogger, ExperimentWriter, Trainer, extended, is_a, package_of


class JournalLogger(DummyLogger):
    """Where it is the only logger, a module's ``self.logger.experiment.add_image(...)`` does nothing."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        self.record: Callable[[Mapping[str, float], int | None], None] | None = None  # set once the run is claimed

    @property
    def save_dir(self) -> str:
        return self._folder

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {}
        for name, value in metrics.items():
            with suppress(TypeError, ValueError, RuntimeError):  # text or a picture, meant for another logger
                values[str(name)] = float(value)
        if self.record:
            self.record(values, None if step is None else int(step))


@contextmanager
def journaled(trainer: Trainer, version: str) -> Iterator[JournalLogger]:
    """For the block, add the journal to the trainer's loggers: last, so that ``self.logger`` is still the user's."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        _continue(logger, version)
    journal = extended(package_of(trainer).loggers.logger.DummyLogger, JournalLogger)(trainer.default_root_dir)
    trainer.loggers = [*trainer.loggers, journal]
    try:
        yield journal
    finally:
        journal.record = None
        trainer.loggers = [logger for logger in trainer.loggers if logger is not journal]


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


def _continue(logger: Any, version: str) -> None:
    """Have a file logger write on in the same place, where by itself it starts a new version or wipes the old."""
    if (is_a(logger, "CSVLogger") or is_a(logger, "TensorBoardLogger")) and logger._version is None:
        logger._version = version
    if is_a(logger, "CSVLogger") and logger._experiment is None:
        writer = extended(package_of(logger).loggers.csv_logs.ExperimentWriter, _ContinuedCsv)
        logger._experiment = writer(logger.log_dir)


class _ContinuedCsv(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])
