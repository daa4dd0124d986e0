"""Runs one ``trainer.train`` under expmgr, with a mixin on the Trainer and one on its callback handler."""

import inspect
from typing import TYPE_CHECKING, Any
from unittest import mock

import transformers

from expmgr.frontends.patching import recast
from expmgr.frontends.transformers import folders, naming, support
from expmgr.frontends.transformers.driver import Driver
from expmgr.frontends.transformers.reporters import Results
from expmgr.interpreter.selftest import FOR_THE_TRAINER
from expmgr.session import Experiment, open_session

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def fit(experiment: Experiment, trainer: Any, /, *arguments: Any, **options: Any) -> Any:
    checkpoint = experiment.spec.settings.checkpoint
    loads_folders = checkpoint.model_folders and not trainer.is_deepspeed_enabled
    support.refuse_unsupported(trainer, saves=checkpoint.enabled or loads_folders)
    resume_from, arguments, options = _without_the_checkpoint(trainer, arguments, options)
    naming.name_run(experiment, trainer, folders.folder_to_fork_from(resume_from, trainer.args))
    folders.refuse_to_fork_from_a_model_folder(experiment)
    args, handler = trainer.args, trainer.callback_handler
    # The first would take over SIGTERM, and the second start an MLflow run of its own in each attempt.
    replaced = ["JITCheckpointCallback", *["MLflowCallback"] * experiment.spec.settings.mlflow.enabled]
    handler.callbacks[:] = [c for c in handler.callbacks if type(c).__name__ not in replaced and type(c) is not Results]
    ranks = {"world_size": args.world_size, "local_rank": args.local_process_index}
    with open_session(experiment, **ranks, needs=FOR_THE_TRAINER) as session:
        with (
            Driver(trainer, session) as driver,
            recast(trainer, ManagedTrainer, _expmgr=driver),
            recast(handler, _Handler, _expmgr=driver),
            # The reader restores its own position.
            mock.patch.object(transformers.trainer, "skip_first_batches", lambda loader, _: loader),
            mock.patch.object(args, "ignore_data_skip", False),
        ):
            try:
                result = trainer.train(*arguments, **options)
            except BaseException as error:
                session.close(error)
                raise
        if not driver.has_ended:
            raise support.has_its_own_loop(trainer)
    handler.callbacks.append(Results(session.outputs, driver.loaded_step or trainer.state.global_step))
    return result


def _without_the_checkpoint(
    trainer: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Return ``resume_from_checkpoint``, and the arguments for ``train`` with None in its place."""
    name = "resume_from_checkpoint"
    if name in options:
        takes_it = name in inspect.signature(trainer.train).parameters
        return options.pop(name), arguments, options | ({name: None} if takes_it else {})
    methods = (vars(kind)["train"] for kind in type(trainer).__mro__ if "train" in vars(kind))
    for parameters in (inspect.signature(method).parameters for method in methods):
        positional = [key for key, each in parameters.items() if each.kind < each.VAR_POSITIONAL][1:]
        if name in positional[: len(arguments)]:
            at = positional.index(name)
            return arguments[at], (*arguments[:at], None, *arguments[at + 1 :]), options
        if positional:  # only a method that takes nothing by name is sure to pass its arguments on
            break
    return None, arguments, options


class _Handler(_Base):  # type: ignore[misc]
    """Surrounds each event ``on_X`` with the driver's ``before_X`` and ``after_X``, where it has them."""

    _expmgr: Driver

    def call_event(self, event: str, args: Any, state: Any, control: Any, **given: Any) -> Any:
        driver = self._expmgr
        if not (driver.has_begun or event == "on_train_begin"):  # a subclass's `train` may evaluate or log first
            return super().call_event(event, args, state, control, **given)
        if getattr(driver, f"before_{event.removeprefix('on_')}", bool)() is not Driver.SKIP:
            control = driver.trainer.control = super().call_event(event, args, state, control, **given)
            getattr(driver, f"after_{event.removeprefix('on_')}", dict)(**given)
        return control


class ManagedTrainer(_Base):  # type: ignore[misc]
    """Tells the driver of the events that no callback hears of, and lets it wrap saving and loading."""

    _expmgr: Driver

    def get_train_dataloader(self) -> Any:
        return self._expmgr.training_loader(super().get_train_dataloader())

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._expmgr.evaluation_loader(super().get_eval_dataloader(*args, **kwargs))

    def get_resumed_dataloader(self, dataloader: Any, *_: Any, **__: Any) -> Any:
        return dataloader

    def get_batch_samples(self, _: Any, *args: Any, **kwargs: Any) -> Any:
        with self._expmgr.window() as batches:
            return super().get_batch_samples(batches, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._expmgr.batch_begins(inputs)
        return super().training_step(model, inputs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *args: Any, learning_rate: Any = None) -> None:
        if self._expmgr.loads_the_finished_run(loss):
            return
        with self._expmgr.logging(loss, grad_norm, learning_rate) as place:
            super()._maybe_log_save_evaluate(loss, place.grad_norm, *args, learning_rate=place.learning_rate)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._expmgr.is_on_its_way_back:  # `eval_on_start` has been done
            return {}
        with self._expmgr.evaluation():
            return super()._evaluate(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # Looked up late, since the Trainer's own method is replaced while a folder is written.
        self._expmgr.save(lambda: super(ManagedTrainer, self)._save_checkpoint(*args, **kwargs))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        written = self._expmgr.folders
        super()._push_from_checkpoint(written.current if written.publish() else checkpoint_folder)

    def _load_rng_state(self, _: Any) -> None:
        """Do nothing, since the generators have been restored with everything else."""

    def _load_best_model(self) -> None:
        self._expmgr.load_best(super()._load_best_model)

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._expmgr.has_ended and "train_runtime" in logs:
            self._expmgr.count_earlier_attempts(logs)
        super().log(logs, *args, **kwargs)
