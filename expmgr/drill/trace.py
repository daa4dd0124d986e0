"""The traces that the probe writes, and the first place where two of them part."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The environment, not the config, tells the probe what to do, so that every launch names the same run.
TRACE_FOLDER, STRIKE = "EXPMGR_DRILL_TRACE", "EXPMGR_DRILL_STRIKE"

Trace = list[dict[str, Any]]


@dataclass(frozen=True)
class Difference:
    step: int | None  # optimizer steps done before the batch that differs; None for the state at the end
    kind: str  # batch, rng, tensor, order or state
    what: str


def read_trace(folder: Path) -> Trace:
    """All ranks' batches in training order. A batch that was trained again after a kill is there twice."""
    lines = [
        json.loads(line) | {"rank": int(file.stem.removeprefix("rank"))}
        for file in sorted(folder.glob("rank*.jsonl"))
        for line in file.read_text().split("\n")[:-1]
    ]
    return sorted(lines, key=_key)


def first_divergence(expected: Trace, found: Trace) -> Difference | None:
    by_place = {_key(line): line for line in expected}
    for line in found:
        if difference := _compare(by_place.get(_key(line)), line):
            return difference
    trained = {_key(line) for line in found}
    missing = next((line for line in expected if _key(line) not in trained), None)
    return Difference(missing["step"], "order", f"{_where(missing)} was never trained") if missing else None


def _compare(expected: dict[str, Any] | None, line: dict[str, Any]) -> Difference | None:
    """In the order of cause and effect."""
    step, where = line["step"], _where(line)
    if expected is None or expected["step"] != step:
        return Difference(step, "order", f"{where} was trained out of turn")
    if expected["batch"] != line["batch"]:
        return Difference(step, "batch", f"the data in {where}")
    if name := _first_unlike(expected["generators"], line["generators"]):
        return Difference(step, "rng", f"the {name} random number generator before {where}")
    if name := _first_unlike(expected["tensors"], line["tensors"]):
        return Difference(step, "tensor", f"{name} after {where}, from the same data and random numbers")
    return None


def _first_unlike(expected: dict[str, str], found: dict[str, str]) -> str | None:
    return next((name for name in expected if expected[name] != found.get(name)), None)


def _key(line: dict[str, Any]) -> tuple[int, ...]:
    return *line["place"], line["rank"]


def _where(line: dict[str, Any]) -> str:
    epoch, batch = line["place"]
    return f"batch {batch} of epoch {epoch}" + (f" on rank {line['rank']}" if line["rank"] else "")
