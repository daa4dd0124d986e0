"""Manages the callbacks that report on a Trainer, and adds one that records its scores after training."""

import os
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from expmgr.session import Outputs, Session

# These differ in each launch, and the run keeps one value of a result.
_TIMES = ("_runtime", "_per_second", "_preparation_time")


class Reporters:
    """Keeps W&B in one run over all attempts, and removes the Trainer's reporting callbacks where nothing should show.

    Progress bars and reporters are removed in ``expmgr drill``, for a finished run, and until it is known whether the
    run has finished.
    """

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session, self._variables = trainer, session, list[str]()
        self._held_out: dict[int, Any] = {}  # by their places among the callbacks
        callbacks = trainer.callback_handler.callbacks
        if session.start.probe or session.start.is_finished or not session.start.is_claimed:
            self._held_out = {place: callback for place, callback in enumerate(callbacks) if reports(callback)}
            callbacks[:] = [callback for callback in callbacks if not reports(callback)]
        else:
            self._name_the_wandb_run()

    def join_late(self) -> None:
        """Start the reporting callbacks that were held back, now that the first step has shown this to be a new run."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._name_the_wandb_run()
        with mock.patch.object(handler, "callbacks", list(self._held_out.values())):
            CallbackHandler.call_event(handler, "on_train_begin", trainer.args, trainer.state, trainer.control)
        self._put_back()

    def close(self) -> None:
        self._put_back()
        for name in self._variables:
            os.environ.pop(name, None)

    def _put_back(self) -> None:
        for place, callback in self._held_out.items():
            self._trainer.callback_handler.callbacks.insert(place, callback)
        self._held_out = {}

    def _name_the_wandb_run(self) -> None:
        if "wandb" in self._trainer.args.report_to and "WANDB_RUN_ID" not in os.environ:
            variables = {"WANDB_RUN_ID": self._session.experiment.stored_uid() or "", "WANDB_RESUME": "allow"}
            os.environ.update(variables)
            self._variables = list(variables)


class Results(TrainerCallback):
    """Records in the run what ``trainer.evaluate`` and ``trainer.predict`` measure after training."""

    def __init__(self, outputs: Outputs, step: int) -> None:
        self._outputs, self._step, self._has_the_runs_weights = outputs, step, True

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._has_the_runs_weights = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._record("validate", state, given["metrics"])

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        self._record("test", state, metrics)

    def _record(self, stage: str, state: Any, metrics: Mapping[str, Any]) -> None:
        scores = {name: value for name, value in numbers_among(metrics).items() if not name.endswith(_TIMES)}
        if scores and self._has_the_runs_weights and state.is_world_process_zero:
            self._outputs.record(stage, self._step, scores)
            self._outputs.publish()


def numbers_among(logs: Mapping[str, Any]) -> dict[str, float]:
    values = {str(name): v.item() if torch.is_tensor(v) and v.numel() == 1 else v for name, v in logs.items()}
    return {name: float(value) for name, value in values.items() if isinstance(value, int | float) and name != "epoch"}


def reports(callback: TrainerCallback) -> bool:
    is_a_bar = type(callback) in (ProgressCallback, PrinterCallback)
    return is_a_bar or type(callback).__module__.startswith("transformers.integrations")
