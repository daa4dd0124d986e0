"""What a background save costs the training that goes on beside it."""

import os
import shutil
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import lightning
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from expmgr.state.trees import tensors_in
from scripts.bench.disk import extra_memory, fsync, timed
from scripts.bench.subject import QUIET, Subject, batches, manager_in, stock_trainer
from scripts.bench.table import Results

EVERY, SAVES = 4, 4
FIRST = EVERY + 2  # the clock starts once each tool has made a background save, and so has its buffers
STEPS = EVERY * (SAVES + 2) - 1


class DurableIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None) -> None:
        super().save_checkpoint(checkpoint, path, storage_options)
        fsync(Path(path))


class Clock(lightning.Callback):
    """Calls ``save`` where one is due. ``paused`` tells how long expmgr has held training up so far."""

    def __init__(self, save=lambda trainer: None, paused=lambda trainer: 0.0) -> None:
        self.save, self.paused, self.own_pause, self.marks = save, paused, 0.0, {}

    def on_train_batch_start(self, trainer, *_) -> None:
        if trainer.global_step and trainer.global_step % EVERY == 0:
            self.own_pause += timed(lambda: self.save(trainer))

    def on_train_batch_end(self, trainer, *_) -> None:
        self.marks[trainer.global_step] = time.perf_counter(), self.own_pause + self.paused(trainer)

    def pauses(self) -> list[float]:
        """The pause for each save, with that for the proof of the step after it."""
        return [self.marks[step + 2][1] - self.marks[step][1] for step in range(2 * EVERY, STEPS, EVERY)]

    def total(self) -> float:
        return self.marks[STEPS][0] - self.marks[FIRST][0]


def run(results: Results, scratch: Path, size: str, rounds: int) -> None:
    target, copies = scratch / "peer", []

    def stock(save, finish=lambda: None) -> Clock:
        clock = Clock(save)
        stock_trainer(max_steps=STEPS, callbacks=[clock]).fit(Subject(size), batches(2, 65))
        finish()
        return clock

    def dump(trainer) -> dict:
        return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)

    def plain_copy(trainer) -> None:
        tensors = tensors_in(dump(trainer))
        copies[:] = copies or [torch.empty_like(tensor) for tensor in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor)

    def lightning_async() -> Clock:
        plugin = AsyncCheckpointIO(DurableIO())
        return stock(lambda trainer: plugin.save_checkpoint(dump(trainer), target), plugin.teardown)

    def dcp_async() -> Clock:
        pending = []

        def save(trainer) -> None:
            while pending:
                pending.pop().result()
            state = dump(trainer)
            parts = {"model": state["state_dict"]} | {
                str(k): v for k, v in state["optimizer_states"][0]["state"].items()
            }
            pending.append(dcp.async_save(parts, checkpoint_id=target, no_dist=True))

        return stock(save, lambda: pending.pop().result())

    def ours() -> Clock:
        clock = Clock(paused=lambda trainer: trainer.fit_loop.driver.session.now.engine.timer.paused_seconds)
        manager = manager_in(scratch / "runs", checkpoint={"every_steps": EVERY, "keep": {"last": 1}})
        manager.fit(manager.trainer(max_steps=STEPS, callbacks=[clock], **QUIET), Subject(size), batches(2, 65))
        return clock

    tools = {
        "no saves": lambda: stock(lambda trainer: None),
        "one plain copy into reused buffers": lambda: stock(plain_copy, copies.clear),
        "expmgr": ours,
        "Lightning AsyncCheckpointIO": lightning_async,
        "DCP async_save": dcp_async,
        "Lightning save_checkpoint": lambda: stock(
            lambda t: (t.save_checkpoint(target, weights_only=False), fsync(target))
        ),
    }
    pauses, totals, peaks = (defaultdict(list) for _ in range(3))

    def train(name: str) -> None:
        """The clock is not kept, since it holds its whole trainer."""
        clock = tools[name]()
        totals[name].append(clock.total())
        if name != "no saves":
            pauses[name] += clock.pauses()

    for _ in range((rounds + 1) // 2):
        for name in tools:
            peaks[name].append(extra_memory(partial(train, name)))
            shutil.rmtree(scratch)
            scratch.mkdir()
            os.sync()
    results.add(f"Pause for a background save, {size}", "s", pauses)
    results.add(f"Training time for {STEPS - FIRST} steps with {SAVES} saves, {size}", "s", totals)
    results.add(f"Peak memory of that training, {size}", "MB", peaks)
