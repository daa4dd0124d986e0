"""Records in the run what ``trainer.evaluate`` and ``trainer.predict`` measure after training."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from expmgr.session import Outputs

# These differ in each launch, and the run keeps one value of a result.
_TIMES = ("_runtime", "_per_second", "_preparation_time")


class Results(TrainerCallback):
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
    values = {name: v.item() if torch.is_tensor(v) and v.numel() == 1 else v for name, v in logs.items()}
    return {name: float(value) for name, value in values.items() if isinstance(value, int | float) and name != "epoch"}
