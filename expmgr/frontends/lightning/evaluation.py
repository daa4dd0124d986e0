"""``trainer.test`` and ``trainer.validate`` on a run's weights: what they measure and log becomes part of the run."""

import functools
import inspect
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from expmgr.checkpoints.export import read_whole
from expmgr.errors import ExpmgrError
from expmgr.frontends.lightning import connectors, loggers, own_loggers
from expmgr.frontends.lightning.compat import CheckpointConnector, Trainer, callbacks_of, is_a, package_of, recast
from expmgr.lifecycle.experiment import Experiment
from expmgr.lifecycle.outputs import Outputs
from expmgr.runs.catalog import CHECKPOINTS
from expmgr.runs.forks import open_origin
from expmgr.runs.manifest import STATE_FILE
from expmgr.runs.run_record import read_run_record
from expmgr.storage import open_storage


@dataclass
class _Subject:
    """What is known of a trainer's weights. Nothing is recorded for those that no run has trained."""

    experiment: Experiment
    outputs: Outputs | None = None
    step: int | None = None
    others: dict[str, Outputs] = field(default_factory=dict)  # by folder, the runs whose checkpoints it has loaded


_subjects: weakref.WeakKeyDictionary[Trainer, _Subject] = weakref.WeakKeyDictionary()


def record_results(trainer: Trainer, experiment: Experiment, fitted: Outputs | None = None) -> None:
    """From now on. Unless it has just been ``fitted``, that takes a ``ckpt_path`` which lies in a run."""
    wrap_trainer_class(package_of(trainer).Trainer)
    _subjects[trainer] = _Subject(experiment, fitted, trainer.global_step if fitted else None)


@functools.cache
def wrap_trainer_class(trainer_class: Any) -> None:
    """The class and not the trainer, which must stay one that can be pickled. Other trainers pass straight through."""
    for stage in ("test", "validate"):
        setattr(trainer_class, stage, _recording(getattr(trainer_class, stage), stage))


def _recording(plain: Any, stage: str) -> Any:
    @functools.wraps(plain)
    def evaluate(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        for callback in callbacks_of(trainer) if trainer not in _subjects else ():
            if isinstance(experiment := vars(callback).get("_experiment"), Experiment):  # a CheckpointCallback's
                record_results(trainer, experiment)
        if trainer not in _subjects or isinstance(trainer._checkpoint_connector, connectors.RunCheckpoints):
            return plain(trainer, *args, **kwargs)
        subject, call = _subjects[trainer], inspect.signature(plain).bind(trainer, *args, **kwargs)
        if given := call.arguments.get("ckpt_path"):
            call.arguments["ckpt_path"] = given = _resolved(os.fspath(given), trainer, subject)
        holder = _run_holding(given, subject) if given else None
        if (outputs := holder or subject.outputs) is None:
            return plain(*call.args, **call.kwargs)
        with _attached(trainer, subject, outputs, from_a_run=holder is not None):
            results = plain(*call.args, **call.kwargs)
        subject.outputs = outputs
        if trainer.is_global_zero and results and subject.step is not None:
            metrics = {
                name: value for each in results for name, value in each.items() if isinstance(value, int | float)
            }
            outputs.record(stage, subject.step, {name: float(value) for name, value in metrics.items()})
        outputs.publish()
        return results

    return evaluate


def _resolved(path: str, trainer: Trainer, subject: _Subject) -> str:
    """Lightning's words for a checkpoint mean the run's own, unless a ``ModelCheckpoint`` has its own answer."""
    if path not in ("best", "last") or trainer.checkpoint_callback:
        return path
    if path == "best":
        return subject.experiment.best_checkpoint()
    latest = subject.experiment.open_run().latest_checkpoint
    return str(latest.path) if latest else path


def _run_holding(path: str, subject: _Subject) -> Outputs | None:
    folder, found, rest = path.rpartition(f"/{CHECKPOINTS}/")
    if not (found and rest.rstrip("/").endswith(f"/{STATE_FILE}")):
        return None
    try:
        run = open_storage(folder)
    except ExpmgrError:  # a kind of location that only Lightning can open
        return None
    if subject.outputs and subject.outputs.run.url == run.url:
        return subject.outputs
    if read_run_record(run) is None:
        return None
    return subject.others.setdefault(run.url, Outputs(run, subject.experiment.spec.settings.mlflow))


@contextmanager
def _attached(trainer: Trainer, subject: _Subject, outputs: Outputs, *, from_a_run: bool) -> Iterator[None]:
    own_loggers.keep_in_one_place(trainer, subject.experiment.spec)
    with (
        recast(trainer._checkpoint_connector, _NotingTheStep, subject=subject, from_a_run=from_a_run),
        loggers.journaled(trainer, outputs),
        outputs.catching_mlflow_calls(),
    ):
        yield


class _NotingTheStep(CheckpointConnector):
    subject: _Subject
    from_a_run: bool

    def resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        """A run's checkpoint is read as a resume reads it: checked, from any storage, and whole if incremental."""
        spec = self.subject.experiment.spec
        if self.from_a_run and checkpoint_path and not is_a(self.trainer.strategy, "ModelParallelStrategy"):
            with ExitStack() as copies:
                file = open_origin(os.fspath(checkpoint_path), "weights", spec.root, copies)[1]
                state = read_whole(file, trust_pickle=spec.settings.resume.trust_pickle, name=checkpoint_path)
            self._ckpt_path, self._loaded_checkpoint = checkpoint_path, connectors.migrated(self.trainer, state, file)
        else:
            super().resume_start(checkpoint_path, *args, **kwargs)
        self.subject.step = self._loaded_checkpoint.get("global_step", self.subject.step)
