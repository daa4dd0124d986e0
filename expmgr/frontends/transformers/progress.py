"""Saves where a Trainer stands: its state, its flags, and the sums that its logged losses come from."""

import json
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Trainer

from expmgr.frontends.transformers.mirrors import Mirrors
from expmgr.state.training import Loaded, Part, Saving
from expmgr.state.trees import Copy, Tree

# Of the TrainerState. Its other fields follow from the arguments, and are this launch's.
_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos", "_initial_global_step")


@dataclass
class Place:
    """Holds the Trainer's position in the epoch, and the last step's values, which ``TrainerState`` lacks."""

    epoch: int = -1
    windows: int = 0  # of batches, in this epoch
    has_ended: bool = False  # the epoch's last hooks have run
    at_start: tuple[float, int] = (0, 0)  # the state's epoch and step, as the epoch's first hooks saw them
    grad_norm: Any = None  # of the last step, which the end of an epoch may log
    learning_rate: float | None = None


class Progress(Part):
    name = "progress"

    def __init__(self, trainer: Trainer, loss: torch.Tensor, mirrors: Mirrors) -> None:
        self._trainer, self.place, self.loss = trainer, Place(), loss  # summed since the last log
        self.latest: dict[str, tuple[int, float]] = {}  # each metric's last step, and its value there
        self.earlier_seconds, self._began = 0.0, time.monotonic()
        self._mirrors = mirrors
        self.last_folder: Tree = {}  # its step, and the callbacks' states that the Trainer wrote there
        self.best_folder: Tree = {}  # its path and fingerprint, and the run's checkpoint with the same weights

    def mark(self, keep: Copy) -> Tree:
        trainer, state = self._trainer, self._trainer.state
        return {
            "place": vars(self.place) | {"grad_norm": keep(self.place.grad_norm)},
            "state": {name: getattr(state, name) for name in _STATE},
            "control": dict(vars(trainer.control)),
            "sums": {name: getattr(trainer, name, 0) for name in _SUMS},
            "loss": keep(self.loss),
            "latest": self.latest,
            "last_folder": self.last_folder,
            "best_folder": self.best_folder,
            "mirrors": self._mirrors.up_to_date(),
            "log_history": len(state.log_history),
            "seconds": self.earlier_seconds + time.monotonic() - self._began,
        }

    def capture(self, marked: Tree, saving: Saving) -> Tree:
        history = self._trainer.state.log_history[: marked["log_history"]]
        # As one text, since a long history would slow every walk over the checkpoint.
        return marked | {"log_history": _as_text(history)}

    def prepare(self, saved: Tree, loaded: Loaded) -> None:
        self.restore(saved, loaded)
        self.earlier_seconds = saved["seconds"]
        vars(self._trainer)["_initial_num_input_tokens_seen"] = self._trainer.state.num_input_tokens_seen

    def rewind(self, saved: Tree, loaded: Loaded) -> None:
        self._trainer.state.epoch, self._trainer.state.global_step = self.place.at_start

    def restore(self, saved: Tree, loaded: Loaded) -> None:
        trainer, self.place, self.latest = self._trainer, Place(**saved["place"]), dict(saved["latest"])
        vars(trainer.state).update(saved["state"], log_history=json.loads(saved["log_history"]))
        vars(trainer.control).update(saved["control"])
        vars(trainer).update(saved["sums"])
        self.loss.copy_(saved["loss"])
        self.last_folder, self.best_folder = saved.get("last_folder", {}), saved.get("best_folder", {})
        live: Any = trainer.state.stateful_callbacks
        live.update({k: v for k, v in json.loads(self.last_folder.get("callbacks", "{}")).items() if k in live})

    def note_folder(self) -> None:
        state = self._trainer.state
        self.last_folder = {"step": state.global_step, "callbacks": _as_text(state.stateful_callbacks)}

    def take_over(self, state_file: str) -> None:
        """Continue from the state in a folder that the Trainer wrote.

        As in the Trainer, the summed losses start anew.
        """
        state, theirs = self._trainer.state, vars(type(self._trainer.state).load_from_json(state_file))
        vars(state).update({name: theirs[name] for name in (*_STATE, "log_history")})
        vars(self._trainer).update(_globalstep_last_logged=state.global_step, _initial_global_step=state.global_step)


def _as_text(values: Any) -> str:
    return json.dumps(values, default=lambda value: getattr(value, "tolist", value.__str__)())
