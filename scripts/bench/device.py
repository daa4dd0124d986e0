"""Saves and steps of a large state on a GPU, beside the limits and torch's own. A CPU gets a small state."""

import os
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import expmgr
from expmgr.state.trees import size_of, tensors_in
from scripts.bench.disk import payload, timed, write_raw
from scripts.bench.subject import manager_in
from scripts.bench.table import Results

ON_A_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_A_GPU else "cpu"
# With AdamW's moments the state is 12 GB, or 50 MB.
WIDTH, LAYERS, ROWS = (4096, 60, 8192) if ON_A_GPU else (1024, 4, 32)
EARLY_SAVE, SAVE_AT, AFTER = 20, 120 if ON_A_GPU else 60, 10
SECTION = "On the device"


class Training:
    def __init__(self) -> None:
        with torch.device(DEVICE):
            self.model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
            self.rows = torch.randn(ROWS, WIDTH)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def step(self) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_A_GPU):
            loss = self.model(self.rows).float().square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def state(self) -> dict:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}


def now() -> float:
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def step_and_pause(training: Training, after_step: Callable[[int, torch.Tensor], None]) -> tuple[float, float]:
    """The usual step's seconds, and those that the save at ``SAVE_AT`` adds to the steps after it."""
    times = []
    while len(times) < SAVE_AT + AFTER:
        times.append(now())
        after_step(len(times), training.step())
    times.append(now())
    usual = statistics.median(times[step] - times[step - 1] for step in range(SAVE_AT - 20, SAVE_AT))
    return usual, times[-1] - times[SAVE_AT - 1] - (AFTER + 1) * usual


def with_expmgr(root: Path) -> tuple[float, float, float]:
    """Also returns the seconds from a notice until its checkpoint is durable."""
    training, saves = Training(), {"every_steps": SAVE_AT, "every_seconds": None, "keep": {"last": 1}}
    manager = manager_in(root, checkpoint=saves, preemption={"grace_seconds": 600})
    with suppress(expmgr.Preempted), manager.loop(model=training.model, optimizer=training.optimizer) as loop:
        measured = step_and_pause(training, lambda _, loss: loop.step(loss=loss))
        while manager.run.latest_checkpoint.step < SAVE_AT:
            time.sleep(0.1)
        loss = training.step()
        now()
        os.kill(os.getpid(), signal.SIGTERM)
        loop.step(loss=loss)
        loop.step(loss=training.step())
    return *measured, manager.run.attempts[-1].notice_to_checkpoint_seconds


def with_torch(folder: Path) -> float:
    """The pause for ``async_save`` with pinned staging, whose buffers an earlier save has made."""
    training, pending = Training(), []
    stager = DefaultStager(StagingOptions(ON_A_GPU, False, True, ON_A_GPU))

    def wait_until_staged(*_: object) -> None:
        for save in pending:
            save.staging_completion.result()

    def save_if_due(step: int, _: torch.Tensor) -> None:
        if step in (EARLY_SAVE, SAVE_AT):
            writer = dcp.FileSystemWriter(folder, overwrite=True)
            pending.append(dcp.async_save(training.state(), storage_writer=writer, async_stager=stager, no_dist=True))
        if step == EARLY_SAVE:
            pending.pop().upload_completion.result()

    training.optimizer.register_step_pre_hook(wait_until_staged)
    pause = step_and_pause(training, save_if_due)[1]
    pending.pop().upload_completion.result()
    stager.close()
    return pause


def limits(file: Path) -> tuple[int, float, float, float]:
    """The state's bytes, and the seconds of a bare step, of a copy to pinned memory and of a raw write."""
    training = Training()
    step, state = step_and_pause(training, lambda *_: None)[0], training.state()
    buffer = torch.empty(WIDTH, WIDTH, pin_memory=ON_A_GPU)
    began = now()
    for tensor in tensors_in(state):
        buffer.view(-1)[: tensor.numel()].copy_(tensor.view(-1), non_blocking=True)
    copy, data, writes = now() - began, payload(size_of(state)), []
    for mode in ("direct", "early write-back"):
        with suppress(OSError):  # not every file system offers direct writes
            writes.append(timed(lambda mode=mode: write_raw(file, data, mode)))
        file.unlink(missing_ok=True)
    return size_of(state), step, copy, min(writes)


def run(results: Results, scratch: Path, rounds: int) -> None:
    roots = (scratch / str(number) for number in range(rounds))

    def measure() -> dict[str, float]:
        size, bare_step, copy, write = limits(scratch / "raw")
        step, pause, notice = with_expmgr(next(roots))
        return {
            "state, in GB": size / 1e9,
            "a bare step, in s": bare_step,
            "expmgr's step, as a multiple of that": step / bare_step,
            "a copy to the host, in s": copy,
            "a raw write, in s": write,
            "expmgr's save on a notice, as a multiple of the slower": notice / max(copy, write),
            "expmgr's pause for its first background save, in s": pause,
            "async_save's pause for its second, in s": with_torch(scratch / "torch"),
        }

    results.interleave(SECTION, "as named", rounds, {"": measure})
