"""A run's place among the runs that it was forked from and into."""

from collections.abc import Sequence
from typing import NamedTuple

from expmgr.runs.folder import RunFolder

_MOST_DRAWN = 30


class Relative(NamedTuple):
    label: str
    page: str  # its address in MLflow's UI
    forked_at: int | None  # the step of its own source that it started from
    id: str  # MLflow's


class Family(NamedTuple):
    source: Relative | None = None
    forks: Sequence[Relative] = ()


class Node(NamedTuple):
    depth: int
    label: str
    note: str
    is_this_run: bool = False


def tree(run: RunFolder, family: Family) -> list[Node]:
    """From the top down, each node below its source. Empty for a run with no relatives."""
    nodes, note = [], "this run"
    if origin := run.origin:
        nodes.append(Node(0, f"{origin.run_name}/{origin.run_id}" if origin.run_id else origin.path, "source"))
        taken = {"weights": "the weights", "state": "the state"}.get(origin.load, "everything")
        note += f", with {taken}" + (f" of step {origin.step:,}" if origin.step is not None else "")
    depth = len(nodes)
    nodes.append(Node(depth, run.label, note, is_this_run=True))
    for fork in sorted(family.forks, key=lambda fork: fork.forked_at or 0)[:_MOST_DRAWN]:
        nodes.append(
            Node(depth + 1, fork.label, "fork" if fork.forked_at is None else f"fork at step {fork.forked_at:,}")
        )
    if len(family.forks) > _MOST_DRAWN:
        nodes.append(Node(depth + 1, "", f"and {len(family.forks) - _MOST_DRAWN:,} more forks"))
    return nodes if len(nodes) > 1 else []
