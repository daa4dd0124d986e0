"""Stores what was measured on a run's weights after training, in tests and validations. Each value is stored once."""

import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from expmgr.runs.format.records import Count, Time, checked, encode, read_object
from expmgr.storage import Storage

RESULTS = "results"

_FILE = re.compile(r"[a-z]+-[0-9]+-[0-9a-f]{8}\.json")


@dataclass(frozen=True)
class Result:
    stage: str  # test, validate, or script for what a hand-written loop logs after its block
    step: Count  # of the weights
    call: Count  # tells a script's several tests of the same weights apart
    time: Time
    metrics: dict[str, float]


def read_results(run: Storage) -> list[Result]:
    """Return the run's results, oldest first."""
    contents = (read_object(run, f"{RESULTS}/{key}") for key in run.files(RESULTS) if _FILE.fullmatch(key))
    return sorted(filter(None, (checked(content, Result) for content in contents)), key=lambda result: result.time)


def record_result(run: Storage, stage: str, step: int, call: int, metrics: Mapping[str, float]) -> dict[str, float]:
    """Store the metrics that no earlier launch has stored for this evaluation.

    Return the earlier values of the others, which are not overwritten.
    """
    same = [result for result in read_results(run) if (result.stage, result.step, result.call) == (stage, step, call)]
    stored = {name: value for result in reversed(same) for name, value in result.metrics.items() if name in metrics}
    if new := {name: value for name, value in metrics.items() if name not in stored}:
        result = Result(stage, step, call, round(time.time(), 3), new)
        run.write(f"{RESULTS}/{stage}-{step}-{uuid.uuid4().hex[:8]}.json", encode(result))
    return stored


def distinct_values(results: list[Result]) -> list[tuple[str, float, Result]]:
    """List each metric's name and value with the result that has it. The same test, made twice, counts once."""
    found: dict[tuple[str, int, str], tuple[str, float, Result]] = {}
    for result in results:
        for name, value in result.metrics.items():
            found.setdefault((name, result.step, repr(value)), (name, value, result))
    return list(found.values())
