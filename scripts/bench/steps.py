"""What protection costs a step as short as a GPU's host sees it."""

import time
from functools import partial
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

from scripts.bench.subject import QUIET, manager_in, stock_trainer
from scripts.bench.table import Results

SHAPES = {"plain": {}, "53 BatchNorms and 5 metrics": {"norms": 53, "metrics": 5}, "a 32 MB queue": {"queue": 65536}}
STEP_SECONDS, WARM_UP, STEPS = 0.004, 70, 170


class Model(lightning.LightningModule):
    """The BatchNorms are idle, as they are for a host that has handed them to its GPU."""

    def __init__(self, depth: int, norms: int = 0, metrics: int = 1, queue: int = 1) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(depth)))
        self.idle = torch.nn.ModuleList(torch.nn.BatchNorm2d(64) for _ in range(norms))
        self.register_buffer("queue", torch.zeros(queue, 128))
        self.names, self.clock = [f"loss{number}" for number in range(metrics)], Clock()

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
    """The mean, by the wall: a median would hide work that is done only now and then, or in another thread."""

    def tick(self, index: int) -> None:
        if index == WARM_UP:
            self.began = time.perf_counter()
        elif index == STEPS - 1:
            self.seconds = (time.perf_counter() - self.began) / (index - WARM_UP)


def _data() -> DataLoader:
    return DataLoader(torch.ones(64 * STEPS, 256), 64, shuffle=True)


def _lightning(model: Model, root: Path | None) -> None:
    if root is None:
        return stock_trainer(max_epochs=1).fit(model, _data())
    manager = manager_in(root)
    return manager.fit(manager.trainer(max_epochs=1, **QUIET), model, _data())


def _loop(model: Model, root: Path | None) -> None:
    optimizer = model.configure_optimizers()

    def train(batches, step) -> None:
        for index, x in enumerate(batches):
            loss = model(x, index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step(**dict.fromkeys(model.names, loss))

    if root is None:
        return train(_data(), lambda **_: None)
    with manager_in(root).loop(model=model, optimizer=optimizer) as loop:
        return train(loop.batches(_data()), loop.step)


def run(results: Results, scratch: Path, rounds: int) -> None:
    """Each figure is a fit under expmgr over the mean of the plain ones before and after it."""
    threads, roots = torch.get_num_threads(), (scratch / str(number) for number in range(10**6))
    torch.set_num_threads(1)

    def seconds(front_end, depth: int, shape: dict, root: Path | None = None) -> float:
        front_end(model := Model(depth, **shape), root)
        return model.clock.seconds

    for name, front_end in {"Lightning": _lightning, "a bare loop": _loop}.items():
        shallow, deep = (seconds(front_end, depth, {}) for depth in (2, 8))
        depth, ratios = max(1, round(2 + 6 * (STEP_SECONDS - shallow) / (deep - shallow))), {}
        for label, shape in SHAPES.items():
            measure = partial(seconds, front_end, depth, shape)
            plain, samples = [measure()], []
            for _ in range(3 * rounds):
                ours = measure(next(roots))
                plain.append(measure())
                samples.append(2 * ours / sum(plain[-2:]))
            ratios[f"expmgr, {label}, on {1000 * sorted(plain)[len(plain) // 2]:.1f} ms"] = samples
        results.add(f"A short step against {name}", "times", ratios)
    torch.set_num_threads(threads)
