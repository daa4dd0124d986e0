"""The callback that a drill adds to an experiment: it traces each batch, and strikes where it is told to."""

import dataclasses
import json
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from lightning import Callback, LightningModule, Trainer

from expmgr.state.randomness import capture_rng
from expmgr.state.trees import tensor_bytes

TRACE_FOLDER, STRIKE = "EXPMGR_DRILL_TRACE", "EXPMGR_DRILL_STRIKE"


class Probe(Callback):
    """Keeps no state and draws no random number, so the run is the one that it would be without it."""

    def __init__(self) -> None:
        self._strike = json.loads(os.environ.get(STRIKE, "null"))
        self._line: dict[str, Any] = {}
        self._began = 0.0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        generators = capture_rng(trainer.strategy.root_device)
        self._line = {
            "place": [trainer.current_epoch, batch_idx],
            "step": trainer.global_step,
            "batch": _digest(batch),
            "generators": {name: _digest(state) for name, state in generators.items()},
        }
        self._maybe_strike("batch", trainer)
        self._began = time.monotonic()

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        self._maybe_strike("update", trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._line["seconds"] = time.monotonic() - self._began
        tensors: dict[str, torch.Tensor] = {f"weight {name}": tensor for name, tensor in pl_module.named_parameters()}
        tensors |= {f"buffer {name}": tensor for name, tensor in pl_module.named_buffers()}
        if not trainer.is_global_zero:  # DDP overwrites these with rank 0's before it uses them
            tensors = {name: tensor for name, tensor in tensors.items() if name.startswith("weight")}
        self._line["tensors"] = {name: _digest(tensor) for name, tensor in tensors.items()}
        with Path(os.environ[TRACE_FOLDER], f"rank{trainer.global_rank}.jsonl").open("a") as trace:
            print(json.dumps(self._line), file=trace)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self._maybe_strike("validation", trainer)

    def _maybe_strike(self, moment: str, trainer: Trainer) -> None:
        strike = self._strike
        if not strike or trainer.global_step < strike["step"] or trainer.global_rank != trainer.world_size - 1:
            return
        # An experiment may have no validation, or no hook before its update. Then a later batch will do.
        if moment == strike["moment"] or (moment == "batch" and trainer.global_step > strike["latest"]):
            self._strike = None
            os.kill(os.getpid(), signal.Signals[strike["signal"]])


def _digest(value: Any) -> str:
    digest, pending = xxhash.xxh3_64(), [value]
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            digest.update(tensor_bytes(item).numpy().data)
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            digest.update(item.tobytes())
        elif isinstance(item, Mapping | list | tuple):
            pending.extend(item.values() if isinstance(item, Mapping) else item)
        elif dataclasses.is_dataclass(item):
            pending.extend(vars(item).values())
        elif isinstance(item, int | float | str | bytes):
            digest.update(repr(item).encode())
    return digest.hexdigest()
