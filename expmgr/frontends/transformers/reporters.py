"""Keeps W&B to one run over all attempts, and every reporter out of a drill or a run that has finished."""

import os
from typing import Any
from unittest import mock

from transformers.trainer_callback import CallbackHandler

from expmgr.frontends.transformers.training import reports
from expmgr.session import Session


class Reporters:
    """Manages the Trainer's bars and reporters for one fit. They are also held back until the run is known."""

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
        """Let the reporters begin, now that the first step has started a new run."""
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
