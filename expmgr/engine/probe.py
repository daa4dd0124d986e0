"""Runs inside a launch of ``expmgr drill``: it traces each batch, sends the test signal, and ends the run early."""

import json
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from expmgr.engine.role import Role
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.drill_orders import END_NOTICE, DrillOrders
from expmgr.lifecycle.group import Group
from expmgr.lifecycle.scope import AttemptScope
from expmgr.platforms.notices import Notice
from expmgr.state.digests import checksums, digest_value
from expmgr.state.randomness import capture_rng

# In the run's folder, with a file for each rank.
TRACE_FOLDER = "trace"

# Bounds for a run that comes to no boundary, and for one that takes no step.
_MOST_STEPS_PAST_THE_END = 200
_MOST_BATCHES_BEFORE_A_STEP = 1000


class Probe:
    """Writes this rank's trace file in a drill. It draws no random number, so it does not change the run.

    ``step`` is always the number of optimizer steps done so far.
    """

    def __init__(
        self, orders: DrillOrders, scope: AttemptScope, group: Group, role: Role, device: torch.device
    ) -> None:
        self.orders, self._group, self._role, self._attempt, self._device = orders, group, role, scope.number, device
        self._inbox = scope.monitor.inbox
        self._trace = Path(scope.spec.storage.url, TRACE_FOLDER, f"rank{group.rank}.jsonl")
        self._trace.parent.mkdir(exist_ok=True)
        self._line: dict[str, Any] | None = None  # of the batch in progress
        self._began = time.monotonic()
        self._last_step, self._first_step = orders.last_step, 0
        self._batches = 0

    @property
    def in_batch(self) -> bool:
        return self._line is not None

    def batch_begins(self, step: int, place: Sequence[int], batch: Any) -> None:
        """Start the batch's trace line. ``place`` begins with the epoch and ends with the batch's index."""
        if not self._batches:
            self._first_step = step
        generators = {name: digest_value(state) for name, state in capture_rng(self._device).items()}
        self._line = {"step": step, "place": place, "batch": digest_value(batch), "generators": generators}
        if (strike := self.orders.strike) and strike.moment == "update" and step >= strike.step:
            self._role.wait_until_written()  # so that the kill costs the same steps on a disk of any speed
        self._strike_if_due(step, "batch")
        self._began = time.monotonic()

    def before_update(self, step: int) -> None:
        if self.in_batch:
            self._strike_if_due(step, "update")

    def batch_ends(self, step: int, modules: Mapping[str, torch.nn.Module]) -> None:
        """Write the batch's trace line. ``modules`` are the model's parts, by the prefix of their tensors' names."""
        line, self._line = self._line, None
        assert line
        line["seconds"] = time.monotonic() - self._began
        self._write(line | {"tensors": self._digest_tensors(modules)})
        self._batches += 1
        if step > line["step"]:
            self._strike_if_due(line["step"], "update")  # where no hook has told of the update
        elif step == self._first_step and self._batches >= _MOST_BATCHES_BEFORE_A_STEP:
            raise ExpmgrError(
                f"No optimizer step was taken in {self._batches} batches. In a loop, call loop.step after each update. "
                "If the drill's epochs are too short for one, lengthen them with --steps."
            )
        self._end_if_due(step)

    def in_validation(self, step: int) -> None:
        self._write({"validation": step})
        self._strike_if_due(step, "validation")

    def _end_if_due(self, step: int) -> None:
        # With several optimizers a batch takes several steps, and counting only those would leave too few batches.
        if self._last_step is None and min(step - self._first_step, self._batches) >= self.orders.steps:
            self._last_step = step
        if self._last_step is not None and step >= self._last_step:
            self._inbox.post(Notice(END_NOTICE, deliberate=True))
            if step - self._last_step > _MOST_STEPS_PAST_THE_END:
                raise ExpmgrError(
                    f"The run has gone on for {_MOST_STEPS_PAST_THE_END} steps after a notice without coming to a "
                    "point where it can save. Read the training batches through loop.batches."
                )

    def _strike_if_due(self, step: int, moment: str) -> None:
        strike = self.orders.strike
        if not strike or moment != strike.moment or step < strike.step or self._group.rank != self._group.size - 1:
            return
        if not (receipt := Path(strike.receipt)).exists():
            receipt.write_text(str(self._attempt))
            os.kill(os.getpid(), signal.Signals[strike.signal])

    def _digest_tensors(self, modules: Mapping[str, torch.nn.Module]) -> dict[str, str]:
        tensors: dict[str, torch.Tensor] = {}
        for prefix, module in modules.items():
            tensors |= {f"weight {name}": tensor for name, tensor in module.named_parameters(prefix)}
            if self._group.is_leader:  # DDP overwrites the others' with rank 0's before it uses them
                tensors |= {f"buffer {name}": tensor for name, tensor in module.named_buffers(prefix)}
        return dict(zip(tensors, checksums(list(tensors.values())), strict=True))

    def _write(self, line: Mapping[str, Any]) -> None:
        with self._trace.open("ab", buffering=0) as trace:  # in one piece, since a kill may come at any time
            trace.write(json.dumps(line).encode() + b"\n")
