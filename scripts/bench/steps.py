"""What protection costs a step as short as a GPU's host sees it."""

import logging
import multiprocessing
import sys
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import lightning
import torch
from torch.utils.data import DataLoader, Dataset

from scripts.bench.subject import QUIET, manager_in, stock_trainer
from scripts.bench.table import Results

SHAPES = {"plain": {}, "53 BatchNorms and 5 metrics": {"norms": 53, "metrics": 5}, "a 32 MB queue": {"queue": 65536}}
SHAPES["a Dataset class without workers"] = {"data": "rows"}
STEP_SECONDS, WARM_UP, TURN, TURNS = 0.004, 80, 10, 50
TIMED = WARM_UP + TURN * TURNS
COUNTED = 24  # further steps, which end before the snapshots' stride is next chosen from their cost
STEPS = TIMED + COUNTED + 1


class Step(NamedTuple):
    seconds: float
    calls: float  # of Python functions, on the training thread


class Model(lightning.LightningModule):
    """The BatchNorms are idle, as they are for a host that has handed them to its GPU."""

    def __init__(self, clock: "Clock", depth: int, norms: int = 0, metrics: int = 1, queue: int = 1) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(depth)))
        self.idle = torch.nn.ModuleList(torch.nn.BatchNorm2d(64) for _ in range(norms))
        self.register_buffer("queue", torch.zeros(queue, 128))
        self.names, self.clock = [f"loss{number}" for number in range(metrics)], clock

    def forward(self, x: torch.Tensor, index: int) -> torch.Tensor:
        self.clock.tick(index)
        loss = self.layers(x).square().mean()
        self.queue[index % len(self.queue)] = loss.detach()
        return loss

    def training_step(self, x: torch.Tensor, index: int) -> torch.Tensor:
        loss = self(x, index)
        for name in self.names:
            self.log(name, loss, on_step=True, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.layers.parameters(), 0.01)


class Clock:
    """Tells how long each turn of a few steps took by the wall, and waits for the next turn."""

    def __init__(self, referee: Connection) -> None:
        self._referee, self._began, self._calls = referee, 0.0, 0

    def tick(self, index: int) -> None:
        if WARM_UP <= index <= TIMED and (index - WARM_UP) % TURN == 0:
            self._referee.send(time.perf_counter() - self._began)
            self._referee.recv()
            self._began = time.perf_counter()
        if index == TIMED:
            sys.setprofile(self._count)
        elif index == TIMED + COUNTED:
            sys.setprofile(None)
            self._referee.send(self._calls)

    def _count(self, frame: object, event: str, argument: object) -> None:
        self._calls += event == "call"


class Rows(Dataset):
    """It might draw random numbers, so each batch is loaded under a seed."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index]


def _lightning(model: Model, data: DataLoader, root: Path | None) -> None:
    if root is None:
        return stock_trainer(max_epochs=1).fit(model, data)
    manager = manager_in(root)
    return manager.fit(manager.trainer(max_epochs=1, **QUIET), model, data)


def _loop(model: Model, data: DataLoader, root: Path | None) -> None:
    optimizer = model.configure_optimizers()

    def train(batches, step) -> None:
        for index, x in enumerate(batches):
            loss = model(x, index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step(**dict.fromkeys(model.names, loss))

    if root is None:
        return train(data, lambda **_: None)
    with manager_in(root).loop(model=model, optimizer=optimizer) as loop:
        return train(loop.batches(data), loop.step)


def run(results: Results, scratch: Path, rounds: int) -> None:
    roots = (scratch / str(number) for number in range(10**6))
    for name, front_end in {"Lightning": _lightning, "a bare loop": _loop}.items():
        depth, ratios, added, calls = depth_for(front_end, STEP_SECONDS), {}, {}, {}
        for label, shape in SHAPES.items():
            pairs = [in_turns(front_end, [(depth, shape, None), (depth, shape, next(roots))]) for _ in range(rounds)]
            usual = sorted(plain.seconds for plain, _ in pairs)[rounds // 2]
            row = f"expmgr, {label}, on {1000 * usual:.1f} ms"
            ratios[row] = [ours.seconds / plain.seconds for plain, ours in pairs]
            added[row] = [1e6 * (ours.seconds - plain.seconds) for plain, ours in pairs]
            calls[row] = [ours.calls - plain.calls for plain, ours in pairs]
        results.add(f"A short step against {name}", "times", ratios)
        results.add(f"Time added to a step of {name}", "µs", added)
        results.add(f"Python calls added to a step of {name}", "calls", calls)


def depth_for(front_end, step_seconds: float) -> int:
    depth = 8
    for _ in range(2):  # a step's time is not quite in proportion to the depth
        seconds = in_turns(front_end, [(depth, {}, None)] * 2)[0].seconds
        depth = max(1, round(depth * step_seconds / seconds))
    return depth


def in_turns(front_end, jobs: list[tuple[int, dict, Path | None]]) -> list[Step]:
    """Each job's mean step: a median would hide what is done only now and then. Taking turns, all meet one noise."""
    context, ends, processes = multiprocessing.get_context("forkserver"), [], []
    context.set_forkserver_preload([__name__, front_end.__module__])
    for job in jobs:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_train, args=(front_end, theirs, *job)))
        processes[-1].start()
        theirs.close()
        ours.recv()
        ends.append(ours)
    totals = [0.0] * len(jobs)
    for _ in range(TURNS):
        for number, end in enumerate(ends):
            end.send(None)
            totals[number] += end.recv()
    steps = []
    for end, process, total in zip(ends, processes, totals, strict=True):
        end.send(None)
        steps.append(Step(total / (TURN * TURNS), end.recv() / COUNTED))
        process.join()
    return steps


def _train(front_end, referee: Connection, depth: int, shape: dict, root: Path | None) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Once it has freed a large block, as a save does, glibc stops giving memory back at each step. Both jobs get that.
    bytearray(30 << 20)
    rows = torch.ones(64 * STEPS, 256)
    data = DataLoader(Rows(rows) if shape.pop("data", None) else rows, 64, shuffle=True)
    front_end(Model(Clock(referee), depth, **shape), data, root)
