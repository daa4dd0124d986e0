"""Reads the per-batch traces of a drill's runs, and finds the first point at which two runs differ."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expmgr.checkpoints.reading import CheckpointFile
from expmgr.engine.probe import TRACE_FOLDER
from expmgr.runs.folder import RunFolder
from expmgr.state.training import KEY
from expmgr.state.trees import first_unequal_path

Batch = dict[str, Any]

# A Trainer's callbacks are left out, since a path or a time in them differs with no fault of the resume.
_COMPARED = {"lightning": ("global_step", "state_dict", "optimizer_states", "lr_schedulers")}


@dataclass(frozen=True)
class Difference:
    """Describes the first thing that differs between two of a drill's runs."""

    step: int | None  # optimizer steps done before the batch that differs; None for the state at the end
    kind: str  # batch, rng, tensor, order or state
    what: str


@dataclass(frozen=True)
class Trace:
    """Holds the per-batch trace of one of a drill's runs, over all its attempts and ranks."""

    batches: list[Batch]  # of all ranks, in training order. One that was trained again after a kill is there twice
    validations: list[int]  # the steps at which the last rank, which is the one that strikes, validated

    @property
    def steps(self) -> list[int]:
        """The step counts at which a batch began."""
        return sorted({batch["step"] for batch in self.batches})

    @property
    def epochs(self) -> int:
        return len({batch["place"][0] for batch in self.batches})

    @property
    def second_epoch(self) -> int | None:
        """The step at which the second epoch began, or None."""
        return next((batch["step"] for batch in self.batches if batch["place"][0] > self.batches[0]["place"][0]), None)

    @property
    def step_seconds(self) -> float:
        """The time of the longest step. The first is left out, since it also pays for warming up."""
        seconds: dict[int, float] = defaultdict(float)
        for batch in self.batches:
            seconds[batch["step"]] += batch["seconds"] if batch["rank"] == 0 else 0
        return max(list(seconds.values())[1:] or seconds.values(), default=0.0)


def read_trace(run: RunFolder) -> Trace:
    files = {int(file.stem.removeprefix("rank")): file for file in Path(run.path, TRACE_FOLDER).glob("rank*.jsonl")}
    lines = [json.loads(line) | {"rank": rank} for rank in files for line in files[rank].read_text().split("\n")[:-1]]
    validations = {line["validation"] for line in lines if "validation" in line and line["rank"] == max(files)}
    return Trace(sorted((line for line in lines if "place" in line), key=_key), sorted(validations))


def first_difference(expected: RunFolder, found: RunFolder) -> Difference | None:
    """Compare two runs' traces, and then what a trace does not show: the final state of the optimizer and schedule."""
    if difference := _first_divergence(read_trace(expected), read_trace(found)):
        return difference
    path = first_unequal_path(_final_state(expected), _final_state(found))
    return Difference(None, "state", f"{path} in the final checkpoint") if path else None


def _final_state(run: RunFolder) -> dict[str, Any]:
    assert run.latest_checkpoint and run.latest_checkpoint.path
    path = Path(run.latest_checkpoint.path)
    state = CheckpointFile(path, path.name, trust_pickle=True).read_without_shards()  # the drill has just written it
    keys = _COMPARED.get(state[KEY]["frontend"], state.keys() - {KEY})
    return {key: value for key, value in state.items() if key in keys}


def _first_divergence(expected: Trace, found: Trace) -> Difference | None:
    by_place = {_key(batch): batch for batch in expected.batches}
    for batch in found.batches:
        if difference := _compare(by_place.get(_key(batch)), batch):
            return difference
    trained = {_key(batch) for batch in found.batches}
    missing = next((batch for batch in expected.batches if _key(batch) not in trained), None)
    return Difference(missing["step"], "order", f"{_where(missing)} was never trained") if missing else None


def _compare(expected: Batch | None, batch: Batch) -> Difference | None:
    """Return the first difference in a batch. Causes (data, random numbers) are checked before effects (tensors)."""
    step, where = batch["step"], _where(batch)
    if expected is None:
        return Difference(step, "order", f"{where} was trained out of turn")
    if expected["batch"] != batch["batch"]:
        return Difference(step, "batch", f"the data in {where}")
    if name := _first_unlike(expected["generators"], batch["generators"]):
        return Difference(step, "rng", f"the {name} random number generator before {where}")
    if name := _first_unlike(expected["tensors"], batch["tensors"]):
        return Difference(step, "tensor", f"{name} after {where}, from the same data and random numbers")
    return None


def _first_unlike(expected: dict[str, str], found: dict[str, str]) -> str | None:
    return next((name for name in expected if expected[name] != found.get(name)), None)


def _key(batch: Batch) -> tuple[int, ...]:
    return batch["step"], *batch["place"], batch["rank"]


def _where(batch: Batch) -> str:
    epoch, *_, index = batch["place"]
    return f"batch {index} of epoch {epoch}" + (f" on rank {batch['rank']}" if batch["rank"] else "")
