"""Records in a run what ``trainer.test`` and ``trainer.validate`` measure and log on that run's weights."""

import functools
import inspect
import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from expmgr.checkpoints.reading import loading, read_from_a_run
from expmgr.errors import ExpmgrError
from expmgr.frontends.lightning import loggers, own_loggers, restoring
from expmgr.frontends.lightning.compat import CheckpointConnector, Trainer, callbacks_of, is_a, package_of
from expmgr.frontends.patching import patch_while_alive, recast
from expmgr.session import Experiment, Outputs
from expmgr.state.training import Fsdp1, Partitions
from expmgr.state.trees import first_unequal_path, to_device

log = logging.getLogger(__name__)


@dataclass
class _Subject:
    """Tracks which run the weights in a trainer's model belong to. Nothing is recorded if they belong to none."""

    experiment: Experiment
    is_named: bool  # a callback names its run only as a fit begins
    fitted: Outputs | None = None
    outputs: Outputs | None = None  # of the run whose weights they are
    step: int | None = None
    others: dict[str, Outputs] = field(default_factory=dict)  # by folder, the runs whose checkpoints it has loaded


_subjects: weakref.WeakKeyDictionary[Trainer, _Subject] = weakref.WeakKeyDictionary()


def record_results(trainer: Trainer, experiment: Experiment, fitted: Outputs | None = None) -> None:
    """Record this trainer's evaluations from now on.

    Unless the trainer has just ``fitted`` a run, an evaluation is recorded only if its ``ckpt_path`` lies in a run.
    """
    record_evaluations(trainer, package_of(trainer).Trainer)
    _subjects[trainer] = _Subject(experiment, True, fitted, fitted, trainer.global_step if fitted else None)


def record_evaluations(user: object, trainer_class: type) -> None:
    """Patch the Trainer class's ``test``, ``validate`` and ``predict`` so that results are recorded in the run.

    The patch lasts until ``user`` is garbage-collected. It does not affect trainers that expmgr does not manage.
    """
    for stage in ("test", "validate", "predict"):
        patch_while_alive(user, trainer_class, stage, functools.partial(_recording, stage=stage))


def _recording(plain: Any, stage: str) -> Any:
    @functools.wraps(plain)
    def evaluate(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        if trainer not in _subjects:
            for callback in callbacks_of(trainer):
                if isinstance(experiment := vars(callback).get("_experiment"), Experiment):  # a CheckpointCallback's
                    _subjects[trainer] = _Subject(experiment, is_named=False)
        if trainer not in _subjects or isinstance(trainer._checkpoint_connector, restoring.RunCheckpoints):
            return plain(trainer, *args, **kwargs)
        subject, call = _subjects[trainer], inspect.signature(plain).bind(trainer, *args, **kwargs)
        holder, model = None, call.arguments.get("model")
        if given := call.arguments.get("ckpt_path"):
            call.arguments["ckpt_path"] = path = _resolved(os.fspath(given), trainer, subject)
            holder = _run_holding(path, subject)
            subject.outputs = holder or (subject.fitted if _was_saved_by(trainer, path) else None)
        elif model is not None and getattr(model, "_orig_mod", model) is not trainer.lightning_module:
            subject.outputs, subject.step = subject.fitted, _step_of(model, subject) if trainer.is_global_zero else None
        if (outputs := subject.outputs) is None:
            return plain(*call.args, **call.kwargs)
        with _attached(trainer, subject, outputs, from_a_run=holder is not None):
            results = plain(*call.args, **call.kwargs)
        if stage != "predict" and trainer.is_global_zero and results and subject.step is not None:
            values = (item for each in results for item in each.items())
            outputs.record(stage, subject.step, {name: float(v) for name, v in values if isinstance(v, int | float)})
        outputs.publish()
        return results

    return evaluate


def _resolved(path: str, trainer: Trainer, subject: _Subject) -> str:
    """Resolve "best" and "last" to the run's own checkpoints, unless the trainer has a ``ModelCheckpoint``."""
    if path not in ("best", "last") or trainer.checkpoint_callback or not subject.is_named:
        return path
    if path == "best":
        return subject.experiment.best_checkpoint()
    latest = subject.experiment.open_run().latest_checkpoint
    return str(latest.path) if latest else path


def _was_saved_by(trainer: Trainer, path: str) -> bool:
    """Tell whether one of the user's own ``ModelCheckpoint`` callbacks has saved this file in this run."""
    savers = [vars(callback) for callback in trainer.checkpoint_callbacks]
    saved = [own.get(name) for own in savers for name in ("best_model_path", "last_model_path")]
    saved += [file for own in savers for file in own.get("best_k_models", ())]
    return path in ("best", "last") or os.path.realpath(path) in map(os.path.realpath, filter(None, saved))


def _step_of(model: Any, subject: _Subject) -> int | None:
    """Return the step of the run's best or last checkpoint if this model has its weights, and else None.

    A model other than the fitted one may have been loaded from the run, or be a baseline or a teacher.
    """
    if subject.fitted is None:
        return None
    run, weights = subject.fitted.open_run(), dict(model.state_dict())
    for checkpoint in filter(None, (run.best_checkpoint, run.latest_checkpoint)):
        with suppress(ExpmgrError, OSError):
            saved = read_from_a_run(str(checkpoint.path), subject.experiment.spec)["state_dict"]
            if first_unequal_path(to_device(weights, "cpu"), dict(saved)) is None:
                return checkpoint.step
    log.info("These scores are not recorded, since the weights are neither the run's best nor its last.")
    return None


def _run_holding(path: str, subject: _Subject) -> Outputs | None:
    if (outputs := subject.experiment.outputs_of_checkpoint(path)) is None:
        return None
    if subject.fitted and subject.fitted.run.url == outputs.run.url:
        return subject.fitted
    return subject.others.setdefault(outputs.run.url, outputs)


@contextmanager
def _attached(trainer: Trainer, subject: _Subject, outputs: Outputs, *, from_a_run: bool) -> Iterator[None]:
    own_loggers.keep_in_one_place(trainer, subject.experiment)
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
        if self.from_a_run and checkpoint_path and not is_a(self.trainer.strategy, "ModelParallelStrategy"):
            state = read_from_a_run(path := os.fspath(checkpoint_path), self.subject.experiment.spec)
            self._ckpt_path, self._loaded_checkpoint = checkpoint_path, restoring.migrated(self.trainer, state, path)
        else:
            is_trusted = self.subject.experiment.spec.settings.resume.trust_pickle or not self.from_a_run
            with loading(trust_pickle=is_trusted):
                super().resume_start(checkpoint_path, *args, **kwargs)
        self.subject.step = self._loaded_checkpoint.get("global_step", self.subject.step)

    def restore_model(self) -> None:
        super().restore_model()
        trainer, checkpoint = self.trainer, self._loaded_checkpoint
        if self.from_a_run and is_a(trainer.strategy, "DeepSpeedStrategy"):
            restoring.load_weights(trainer, checkpoint, Partitions())
        elif self.from_a_run and is_a(trainer.strategy, "FSDPStrategy"):
            fsdp = Fsdp1({"state_dict": restoring.model_of(trainer)})
            weights = fsdp.split(restoring.model_of(trainer), checkpoint["state_dict"])
            restoring.load_weights(trainer, {"state_dict": weights}, fsdp)
