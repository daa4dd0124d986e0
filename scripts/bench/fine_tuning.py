"""A model of which 1% is trained: an incremental save against a whole one."""

import itertools
import os
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from expmgr.engine.checkpointer import SaveRequest
from expmgr.runs.format.manifest import Position
from expmgr.state.trees import size_of, tensors_in
from scripts.bench.disk import timed
from scripts.bench.subject import Subject, at_a_boundary
from scripts.bench.table import Results
from tests.helpers.servers import running_s3

# These states are three times their weights, and here nearly all of the state is weights.
_LARGER = {"1GB": "1GB of weights"}


class Adapted(Subject):
    def __init__(self, size: str) -> None:
        super().__init__(size)
        self.requires_grad_(False)
        weights = sum(each.numel() for each in self.parameters())
        self.adapters = torch.nn.ParameterList(torch.randn(weights // 9900) for _ in range(100))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return sum(each.square().mean() for each in self.adapters)


def run(results: Results, scratch: Path, size: str, rounds: int) -> None:
    def measure(place: str, trainer, checkpointer) -> None:
        role, steps, written = checkpointer._role, itertools.count(2), []
        optimizer, settings = trainer.optimizers[0], role._settings

        def save(incremental: bool) -> float:
            trainer.lightning_module.training_step(None).backward()
            optimizer.step()
            role._settings = replace(settings, checkpoint=replace(settings.checkpoint, incremental=incremental))
            role._attempt._prune = lambda: None  # neither pays for removing the other's file
            seconds = timed(lambda: checkpointer.save_for_certain(SaveRequest(Position(next(steps)), "notice")))
            del role._attempt._prune
            role._attempt._prune()
            os.sync()
            newest = role._attempt.kept[-1]
            new_packs = (file.size for name, file in newest.packs.items() if name.startswith(newest.name))
            written.extend([(newest.size + sum(new_packs)) / 1e6] * incremental)
            return seconds

        rows = {"expmgr, incremental": lambda: save(True), "expmgr, whole": lambda: save(False)}
        results.interleave(f"A save on notice with 1% trainable, {size}, {place}", "s", rounds, rows)
        changed = size_of([list(trainer.lightning_module.adapters), tensors_in(optimizer.state_dict())]) / 1e6
        results.add(f"Its bytes, {place}", "MB", {"what has changed": [changed], "expmgr, incremental": written})

    for place in ("disk", "MinIO") if shutil.which("minio") and size != "smoke" else ("disk",):
        with running_s3(scratch) if place == "MinIO" else nullcontext() as server:
            os.environ.update(server.environment if server else {})
            root, model = server.new_bucket() if server else scratch / "runs", Adapted(_LARGER.get(size, size))
            at_a_boundary(model, root, lambda *given, place=place: measure(place, *given), incremental=True)
