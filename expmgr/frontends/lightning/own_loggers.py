"""Makes the user's own loggers continue across attempts, and show a step that is trained again only once."""

import csv
import io
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

from expmgr.frontends.lightning.compat import ExperimentWriter, Logger, Trainer, datamodule_of, is_a, package_of
from expmgr.frontends.lightning.loggers import JournalLogger
from expmgr.frontends.patching import extended, recast
from expmgr.session import Experiment

_LARGEST_SCALAR_EVENT = 1024
# The attributes of a trainer, its loggers and its savers that may have a run's id in them.
_PLACES = ("_default_root_dir", "_root_dir", "_save_dir", "_folder", "_version", "dirpath")


def keep_in_one_place(trainer: Trainer, experiment: Experiment) -> None:
    """Point the loggers at the run before they open. By itself each would start a new version, or wipe the old."""
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            _continue(logger, experiment)


def move(trainer: Trainer, old_id: str, experiment: Experiment) -> None:
    """Point the loggers and the callbacks that have been set up for one run at the run that was chosen instead."""

    def moved(path: str) -> str:
        before, found, after = f"/{path}/".rpartition(f"/{old_id}/")
        is_there = f"/{experiment.spec.id}/" in f"{os.path.realpath(path)}/"  # through the link of `manager.path`
        return f"{before}/{experiment.spec.id}/{after}"[1:-1] if found and not is_there else path

    for logger in map(vars, trainer.loggers):
        opened = logger.get("_experiment")
        if "_wandb_init" in logger and opened is not None:
            opened.finish()
            logger.update(_experiment=None, _id=None)
        elif logger.get("_version") == old_id:
            getattr(opened, "close", lambda: None)()
            logger["_experiment"] = None
    for attributes in map(vars, (trainer, *trainer.loggers, *trainer.checkpoint_callbacks)):
        attributes.update({name: moved(attributes[name]) for name in _PLACES if isinstance(attributes.get(name), str)})
    keep_in_one_place(trainer, experiment)


@contextmanager
def without_hyperparameters(trainer: Trainer) -> Iterator[None]:
    """Keep Lightning from logging hyperparameters in this block, while the loggers may still point at another run."""
    owners = [vars(owner) for owner in (trainer.lightning_module, datamodule_of(trainer)) if owner is not None]
    with ExitStack() as stack:
        for attributes in (each for each in owners if each.get("_log_hyperparams")):
            attributes["_log_hyperparams"] = False
            stack.callback(attributes.update, _log_hyperparams=True)
        yield


@contextmanager
def held_back(trainer: Trainer) -> Iterator[list[Callable[[], None]]]:
    """Keep the metrics of this block from the user's loggers, and collect the calls that would deliver them."""
    calls: list[Callable[[], None]] = []

    def hold(deliver: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        calls.append(partial(deliver, *args, **kwargs))

    with ExitStack() as stack:
        for logger in (each for each in trainer.loggers if not isinstance(each, JournalLogger)):
            stack.enter_context(mock.patch.object(logger, "log_metrics", partial(hold, logger.log_metrics)))
        yield calls


@contextmanager
def without_repeats(trainer: Trainer) -> Iterator[None]:
    """Keep the CSV and TensorBoard loggers from logging a step twice. As in the journal, the first value is kept."""
    with ExitStack() as stack:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if is_a(logger, "CSVLogger", "TensorBoardLogger"):
                stack.enter_context(recast(logger, _OnlyNewSteps, last_steps=_last_steps(logger)))
        yield


def flush(trainer: Trainer) -> None:
    """Flush TensorBoard at a save, since it buffers for two minutes and the saved steps are never trained again."""
    for logger in trainer.loggers:
        if is_a(logger, "TensorBoardLogger") and (writer := vars(logger)["_experiment"]):
            writer.flush()


def _continue(logger: Any, experiment: Experiment) -> None:
    if is_a(logger, "CSVLogger", "TensorBoardLogger") and logger._version is None:
        logger._version = experiment.spec.id
    if is_a(logger, "CSVLogger") and logger._experiment is None:
        writer = extended(package_of(logger).loggers.csv_logs.ExperimentWriter, _ContinuedCsv)
        logger._experiment = writer(logger.log_dir)
    if is_a(logger, "WandbLogger") and logger._experiment is None and logger._id is None:
        # Not the run's id: W&B never takes an id again once its run was deleted.
        logger._id = logger._wandb_init["id"] = experiment.stored_uid() or experiment.spec.fresh_uid


class _ContinuedCsv(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])


class _OnlyNewSteps(Logger):
    last_steps: dict[str, int]

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        prefix = f"{vars(self)['_prefix']}-" if vars(self).get("_prefix") else ""
        new = {k: v for k, v in metrics.items() if step is None or step > self.last_steps.get(prefix + k, step - 1)}
        if new.keys() - {"epoch"}:  # Lightning adds that to every row
            if "epoch" in metrics and is_a(self, "CSVLogger"):
                new["epoch"] = metrics["epoch"]
            super().log_metrics(new, step)  # type: ignore[safe-super]


def _last_steps(logger: Any) -> dict[str, int]:
    """Return the last step at which a logger's files have each name."""
    last: dict[str, int] = {}
    for name, step in _csv_values(logger) if is_a(logger, "CSVLogger") else _tb_values(logger):
        if step < last.get(name, step):  # what came before was another run's, in the same folder
            last.clear()
        last[name] = step
    return last


def _csv_values(logger: Any) -> Iterator[tuple[str, int]]:
    with suppress(FileNotFoundError), logger._fs.open(logger.experiment.metrics_file_path, "r", newline="") as file:
        for row in csv.DictReader(file):
            with suppress(ValueError, TypeError):  # a row that a kill has cut short
                yield from [(name, int(row["step"])) for name, value in row.items() if value]


def _tb_values(logger: Any) -> Iterator[tuple[str, int]]:
    """Yield the tag and step of each small TensorBoard event.

    TensorBoard's own reader checks every picture's bytes in Python, which would hold up a resume for minutes.
    """
    events = import_module(
        "tensorboard.compat.proto.event_pb2" if find_spec("tensorboard") else "tensorboardX.proto.event_pb2"
    )
    damage = import_module("google.protobuf.message").DecodeError
    for path in (path for path in sorted(logger._fs.find(logger.log_dir, maxdepth=1)) if "tfevents" in path):
        with logger._fs.open(path, "rb") as file, suppress(struct.error, damage):
            while True:  # a record is its length, a checksum, the event, and another checksum
                (length,) = struct.unpack("<Q4x", file.read(12))
                if length > _LARGEST_SCALAR_EVENT:
                    file.seek(min(length, 1 << 40) + 4, io.SEEK_CUR)
                else:
                    event = events.Event.FromString(*struct.unpack(f"{length}s4x", file.read(length + 4)))
                    yield from ((value.tag, event.step) for value in event.summary.value)
