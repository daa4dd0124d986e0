"""Compares runs side by side: their scores, and the settings in which they differ."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from expmgr.runs.folder import RunFolder
from expmgr.runs.format.records import Owner
from expmgr.runs.format.results import distinct_values
from expmgr.runs.identity.code_diff import read_changes, read_diff
from expmgr.runs.identity.ids import differences

# A fork has these in its config, and they mean nothing to any other run.
_OF_A_FORK = ("resume.load", "resume.skip_batches")


def latest_metrics(run: RunFolder) -> dict[str, float]:
    """Return each metric's last value, as far as that is known without reading the whole journal."""
    latest: dict[str, float] = {}
    for files in run.files:
        for line in files.events:
            if line["event"] in ("checkpoint", "result"):
                latest |= line["metrics"]
        latest |= (files.last_progress or {}).get("values", {})
    # A test of earlier weights, such as the best, counts only where training has no value of that name.
    tested = {name: (value, result.step) for name, value, result in distinct_values(run.results)}
    return latest | {name: value for name, (value, step) in tested.items() if name not in latest or step >= run.step}


def best_score(run: RunFolder) -> float | None:
    """Return the best value of ``checkpoint.keep.monitor`` among the run's checkpoints."""
    scores = (line["metrics"].get(run.keep.monitor, math.nan) for line in run.saves)
    return (min if run.keep.mode == "min" else max)((score for score in scores if score == score), default=None)


def differing_keys(runs: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """List the keys whose values differ among the runs, each of which is given by its name and its settings.

    A key that only some runs have counts only among runs of one name, since other experiments have other keys anyway.
    """
    sizes, holders = Counter(name for name, _ in runs), Counter((name, key) for name, own in runs for key in own)
    values = Counter(key for key, _ in {(key, repr(value)) for _, own in runs for key, value in own.items()})
    partial = {key for (name, key), number in holders.items() if number < sizes[name]}
    return sorted(key for key, number in values.items() if number > 1 or key in partial)


def compare(first: RunFolder, second: RunFolder) -> dict[str, dict[str, list[Any]]]:
    """Return both runs' values where they differ, by section and key. Results are given even if they are equal."""
    one, other = _facts(first), _facts(second)
    compared = {
        section: {change.key: [change.old, change.new] for change in differences(one[section], other[section])}
        for section in one
    }
    results = [{"state": run.state, "step": run.step} | latest_metrics(run) for run in (first, second)]
    return compared | {
        "results": {key: [each.get(key) for each in results] for key in results[0] | results[1] if key != "epoch"}
    }


def uncommitted_changes(run: RunFolder) -> str:
    return read_diff(run.storage, _last_launch(run))


def _last_launch(run: RunFolder) -> int:
    return next((files.number for files in reversed(run.files) if files.owner.pid), 0)


def _facts(run: RunFolder) -> dict[str, Mapping[str, Any]]:
    owner, changes = run.owner or Owner(0, "", 0), uncommitted_changes(run)
    code = {"git commit": owner.git_commit, "uncommitted changes": changes and xxhash.xxh32_hexdigest(changes.encode())}
    code |= {f"uncommitted {name}": str(each) for name, each in read_changes(run.storage, _last_launch(run)).items()}
    return {
        "config": run.settings_in_effect,
        "settings": {
            key: value for key, value in owner.settings.items() if value is not None and key not in _OF_A_FORK
        },
        "code": {key: value or None for key, value in code.items()} | owner.code,
        "versions": owner.versions | {"hardware": owner.hardware, "world size": owner.world_size},
    }
