"""Provides the callbacks that add expmgr to a Trainer which someone else has built.

No hook of a callback runs early enough: by ``setup`` Lightning has started the other ranks, prepared the data and
opened the loggers, and it never shows a callback ``ckpt_path``. So ``Trainer.fit`` is wrapped while one of these
callbacks exists. The wrapper hands a trainer that has them to ``managed_fit``, and leaves any other alone.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import lightning.pytorch
import pytorch_lightning

from expmgr.config import plain
from expmgr.errors import ConfigError
from expmgr.frontends.lightning import drilled, evaluation, naming, support
from expmgr.frontends.lightning.compat import callbacks_of
from expmgr.frontends.lightning.fit import FitArguments, is_managed, managed_fit
from expmgr.frontends.patching import patch_while_alive
from expmgr.session import Experiment, Run
from expmgr.state import randomness

if TYPE_CHECKING:
    _EitherCallback = lightning.pytorch.Callback
else:

    class _EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """Derives from both packages' ``Callback``, since each package's LightningCLI takes only its own."""


class _ExpmgrCallback(_EitherCallback):
    """Holds settings, and nothing else. The work is done in the wrapper around ``Trainer.fit``."""

    belongs_to_expmgr = True

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Wrap the Trainer here, since a copy or an unpickled callback skips ``__init__``."""
        callback = super().__new__(cls)
        for trainer_class in (lightning.pytorch.Trainer, pytorch_lightning.Trainer):
            patch_while_alive(callback, trainer_class, "fit", _managing)
            evaluation.record_evaluations(callback, trainer_class)
        return callback

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Refuse the transformers Trainer, which calls this hook first."""
        problem = f"{type(self).__name__} is for Lightning. Leave it out of a transformers Trainer, and replace"
        raise ConfigError("callbacks", f"{problem} trainer.train() by expmgr.ExperimentManager(...).fit(trainer).")

    on_train_begin = on_init_end

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not is_managed(trainer) and not support.is_tuning(trainer):
            problem = f"{type(self).__name__} was added after fit had begun, as configure_callbacks does."
            raise ConfigError("callbacks", f"{problem} Pass it to the Trainer, as in Trainer(callbacks=[...]).")


class CheckpointCallback(_ExpmgrCallback):
    """Names the run, saves it, and resumes it where it stopped.

    Args:
        name: Groups runs, and names the MLflow experiment.
        identity: The values that decide the result, beside the trainer's settings and the seed. With neither this nor
            ``id``, they are the classes and hyperparameters of the model and the data.
        id: The run's name, in place of a hash.
        tag: Change it to run the same thing again.
        root: A folder, or a bucket with ``s3://``, ``gs://`` or ``az://``.
        seed: Seeds Python, NumPy and torch at once. By default they are left as the script has seeded them, or get 0.
        ignore: Keys that do not decide the result, such as ``data.cache_dir``.
        save_diff: Store each attempt's uncommitted changes, with any secret that is in them.
        deterministic: Turn on all that bit-identical results need on a GPU. It does not name another run.
        pin_code: Keep the launch's code in a private store, for a restarted job and for ``expmgr resume``.
        resume: The config's section of that name.
        mlflow: The config's section of that name.
        enabled: False saves nothing.
        on_crash: After an exception, save the last boundary where that is safe.
        on_nan: What follows a save that finds weights which are not finite: ``stop`` the attempt, or ``warn``.
        background: Write periodic checkpoints while training goes on.
        incremental: Store tensors that have not changed once, and not in every checkpoint.
        keep_objects: False stores hyperparameters only as plain values, so that a safe load opens every checkpoint.
        every_steps: Optimizer steps between saves.
        every_seconds: Seconds between saves, or ``auto`` to choose them from what a save costs.
        keep: Which checkpoints stay: ``last``, ``best``, ``monitor``, ``mode`` and ``every_steps``.
    """

    def __init__(
        self,
        name: str = "default",
        *,
        identity: Mapping[str, Any] | None = None,
        id: str | int | None = None,
        tag: str | int | None = None,
        root: str | Path | None = None,
        seed: int | None = None,
        ignore: Sequence[str] = (),
        save_diff: bool = False,
        deterministic: bool = False,
        pin_code: bool = True,
        resume: Mapping[str, Any] | None = None,
        mlflow: Mapping[str, Any] | None = None,
        enabled: bool = True,
        on_crash: bool = True,
        on_nan: Literal["warn", "stop"] = "stop",
        background: bool = True,
        incremental: bool = False,
        keep_objects: bool = True,
        every_steps: int | None = None,
        every_seconds: float | str | None = "auto",
        keep: Mapping[str, Any] | None = None,
    ) -> None:
        checkpoint: dict[str, Any] = {"enabled": enabled, "on_crash": on_crash, "background": background, "keep": keep}
        checkpoint |= {"every_steps": every_steps, "every_seconds": every_seconds, "on_nan": on_nan}
        checkpoint |= {"incremental": incremental, "keep_objects": keep_objects}
        run = {"name": name, "id": id, "tag": tag, "root": root, "ignore": ignore, "save_diff": save_diff}
        run |= {"deterministic": deterministic, "pin_code": pin_code}
        config = {"seed": seed, "identity": identity or {}, "run": run, "resume": resume, "mlflow": mlflow}
        self._experiment = Experiment(plain.values(config | {"checkpoint": checkpoint}), {})
        _confine_if_drilled(self)
        self._names_itself, self._follows_seed = identity is None and id is None, seed is None
        if seed is not None or not self._experiment.found_a_seed:
            randomness.seed_everything(self._experiment.seed)

    @property
    def run(self) -> Run:
        """The history and checkpoints of the run that was last fitted, as they stand now."""
        return self._experiment.open_run()

    @property
    def best_checkpoint(self) -> str:
        """The path of the best checkpoint, for ``trainer.test(ckpt_path=...)`` or ``load_from_checkpoint``."""
        return self._experiment.best_checkpoint()


class PreemptionCallback(_ExpmgrCallback):
    """Turns a signal, a time limit or a cloud's warning into a save, a requeue and exit status 75.

    A time is a number of seconds, or a duration such as ``"10m"`` or ``"04:00:00"``.

    Args:
        enabled: False installs no signal handler, and turns off time limits and cloud notices.
        signals: The signals that announce a preemption.
        grace_seconds: The time from a notice to the kill. By default the platform's, else 30.
        max_seconds: The time limit of one attempt. The save is done before it.
        requeue: False leaves requeueing to a wrapper.
        cloud: The cloud whose metadata service is polled for a notice.
        stall_seconds: End an attempt that makes no progress for this long. None only warns.
        max_restarts: This many failed or stalled attempts in a row exit with 75 and are requeued.
    """

    def __init__(
        self,
        *,
        enabled: bool = True,
        signals: list[str | int] | str | int | None = None,
        grace_seconds: float | str | None = None,
        max_seconds: float | str | None = None,
        requeue: bool | Literal["auto"] = "auto",
        cloud: Literal["aws", "gcp", "azure"] | None = None,
        stall_seconds: float | str | None = None,
        max_restarts: int = 0,
    ) -> None:
        section: dict[str, Any] = {"enabled": enabled, "requeue": requeue, "cloud": cloud}
        section |= {"grace_seconds": grace_seconds, "max_seconds": max_seconds}
        section |= {"stall_seconds": stall_seconds, "max_restarts": max_restarts}
        section |= {} if signals is None else {"signals": signals}
        self._section = asdict(plain.checked_settings({"preemption": section}).preemption)


def callbacks_for(experiment: Experiment) -> list[Any]:
    """Make the two callbacks for a manager, which has already seeded the generators and names the run itself."""
    checkpoint = CheckpointCallback.__new__(CheckpointCallback)
    checkpoint._experiment, checkpoint._names_itself, checkpoint._follows_seed = experiment, False, False
    _confine_if_drilled(checkpoint)
    return [checkpoint, PreemptionCallback(**asdict(experiment.spec.settings.preemption))]


def _confine_if_drilled(callback: CheckpointCallback) -> None:
    if orders := callback._experiment.drill:
        for package in (lightning.pytorch, pytorch_lightning):
            patch_while_alive(
                callback, package.Trainer, "__init__", functools.partial(drilled.confining, orders=orders)
            )


def _only(trainer: Any, kind: type) -> Any:
    found = [callback for callback in callbacks_of(trainer) if isinstance(callback, kind)]
    if len(found) > 1:
        raise ConfigError("callbacks", f"the Trainer has {len(found)} of expmgr.{kind.__name__}. Keep one.")
    return found[0] if found else None


def _name_run(trainer: Any, arguments: FitArguments) -> Experiment:
    checkpoint, preemption = _only(trainer, CheckpointCallback), _only(trainer, PreemptionCallback)
    if checkpoint is None:
        problem = "PreemptionCallback alone would leave on a notice with nothing saved."
        raise ConfigError("callbacks", f"{problem} Add expmgr.CheckpointCallback(name=...) beside it.")
    experiment: Experiment = checkpoint._experiment
    sections = {"preemption": preemption._section if preemption else {"enabled": False}}
    sections |= naming.fork_from(trainer, arguments.ckpt_path, experiment)
    if checkpoint._names_itself:
        sections |= naming.describe_parts(trainer, arguments.model, arguments.data)
    if checkpoint._follows_seed and (seed := experiment.seed_in_effect()) != experiment.seed:
        sections["seeded_later"] = {"seed": seed}  # between making the callback and fit
    experiment.name_run(naming.trainer_settings(trainer), **sections)
    return experiment


def _managing(plain_fit: Any) -> Any:
    @functools.wraps(plain_fit)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        ours = any(isinstance(callback, _ExpmgrCallback) for callback in callbacks_of(trainer))
        if not ours or is_managed(trainer) or support.is_tuning(trainer):
            return plain_fit(trainer, *args, **kwargs)
        given = inspect.signature(plain_fit).bind(trainer, *args, **kwargs).arguments
        arguments = FitArguments(**{name: given[name] for name in FitArguments._fields if name in given})
        with managed_fit(_name_run(trainer, arguments), trainer, arguments):
            return plain_fit(trainer, *args, **kwargs)

    return fit
