"""The transformers Trainer under expmgr, beside the plain one: a step, the pause for a save, and a late resume."""

import itertools
import os
import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from scripts.bench import steps
from scripts.bench.disk import evict
from scripts.bench.subject import manager_in
from scripts.bench.table import Results

STEP_SECONDS = 0.02
WEIGHTS, WINDOW = 83_000_000, 500  # with AdamW's moments, a state of 1 GB
LAST_SAVE = 8


class Counting(torch.nn.Module):
    def __init__(self, model: steps.Model) -> None:
        super().__init__()
        self.layers, self.queue, self.forward_of, self.batches = model.layers, model.queue, model.forward, 0

    def forward(self, x: torch.Tensor) -> dict:
        self.batches += 1
        return {"loss": self.forward_of(x, self.batches - 1)}


class Ballasted(torch.nn.Module):
    """Has a large state and cheap batches, so that a run gets far into an epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)
        self.ballast = torch.nn.ParameterList(torch.zeros(WEIGHTS // 100) for _ in range(100))

    def forward(self, x: torch.Tensor) -> dict:
        return {"loss": self.layer(x).square().mean()}


class Rows(Dataset):
    def __len__(self) -> int:
        return 8 * WINDOW * 10

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full([16], index / len(self))


class Stream(IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(len(Rows())))


class Stopped(Exception):
    pass


class Timing(TrainerCallback):
    """Gives the ballast gradients, and notes when each step begins and ends. It leaves a step after the last save."""

    times: list[tuple[str, int, float]] = []  # noqa: RUF012 - a resume restores the earlier ones too

    def __init__(self) -> None:
        self.times.clear()

    def on_step_begin(self, args, state, control, **_):
        self.times.append(("begin", state.global_step, time.perf_counter()))
        if state.global_step > LAST_SAVE:
            raise Stopped

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        for weights in model.ballast:
            weights.grad = torch.ones_like(weights)

    def on_step_end(self, args, state, control, **_):
        self.times.append(("end", state.global_step, time.perf_counter()))


def _stacked(rows: list) -> dict:
    return {"x": torch.stack(rows)}


def _trainer(model: torch.nn.Module, data, folder, *callbacks, **arguments) -> Trainer:
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "remove_unused_columns": False}
    trainer = Trainer(
        model, TrainingArguments(str(folder), **quiet, **arguments), _stacked, data, callbacks=[*callbacks]
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _short_steps(model: steps.Model, data: DataLoader, root: Path | None) -> None:
    options = {"per_device_train_batch_size": 64, "num_train_epochs": 1, "save_strategy": "no", "optim": "sgd"}
    trainer = _trainer(Counting(model), data.dataset, root or os.curdir, **options)
    manager_in(root).fit(trainer) if root else trainer.train()


def _launch(data, folder: Path, *, ours: bool) -> float:
    """Train until the step after the last save is done, as if killed there, and return when the call began."""
    resumes = folder.exists()
    if resumes:
        os.sync()  # the Trainer's saves are not durable, and a resume on another machine finds no cache
        for file in filter(Path.is_file, folder.rglob("*")):
            evict(file)
    manager = ours and manager_in(folder, checkpoint={"on_crash": False})
    options = {"gradient_accumulation_steps": WINDOW, "max_steps": 10, "save_steps": 2, "save_total_limit": 2}
    trainer = _trainer(Ballasted(), data, folder, Timing(), **options)
    began = time.perf_counter()
    with suppress(Stopped):
        manager.fit(trainer) if manager else trainer.train(resume_from_checkpoint=resumes)
    return began


def _pauses_and_resume(data, folder: Path, ours: bool) -> dict[str, float]:
    # Both launches come from one line. From a later one, the statements between would count as an edit of the script.
    launches = [(_launch(data, folder, ours=ours), [*Timing.times]) for _ in range(2)]
    shutil.rmtree(folder)
    (_, first), (began, second) = launches
    at = {(event, step): when for event, step, when in first}
    # From the end of a step to that of the next, less the same for a step without a save.
    cycles = {step: at["end", step + 1] - at["end", step] for step in range(3, 8)}
    step, ended = next((step, when) for event, step, when in second if event == "end" and when > began)
    assert step == LAST_SAVE + 1, f"it has resumed from step {step - 1}"
    return {
        ", a save's pause": at["begin", 6] - at["end", 6],
        ", all that a save adds to the next step": cycles[6] - cycles[3],
        f", a resume at batch {LAST_SAVE * WINDOW:,}, until its first step is done": ended - began,
    }


def run(results: Results, scratch: Path, rounds: int) -> None:
    depth, roots = steps.depth_for(_short_steps, STEP_SECONDS), (scratch / str(n) for n in itertools.count())
    pairs = [steps.in_turns(_short_steps, [(depth, {}, None), (depth, {}, next(roots))]) for _ in range(rounds)]
    usual = sorted(plain.seconds for plain, _ in pairs)[rounds // 2]
    ratios = [ours.seconds / plain.seconds for plain, ours in pairs]
    results.add("A step against the plain Trainer", "times", {f"expmgr, on {1000 * usual:.1f} ms": ratios})
    for title, data in {"a dataset": Rows(), "a stream": Stream()}.items():
        rows = {
            name: partial(_pauses_and_resume, data, scratch / name, name == "expmgr") for name in ("Trainer", "expmgr")
        }
        results.interleave(f"A state of 1 GB, on {title}", "s", rounds, rows)
