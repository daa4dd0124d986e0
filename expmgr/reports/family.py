"""Describes a run's place among the runs that it was forked from and into."""

from collections.abc import Sequence
from typing import NamedTuple

from expmgr.reports import wording
from expmgr.runs.folder import RunFolder

_MOST_DRAWN = 30


class Relative(NamedTuple):
    label: str
    page: str  # its address in MLflow's UI
    id: str  # MLflow's
    forked_at: int | None = None  # the step of its own source that it started from
    changes: str = ""  # from that source's settings
    generation: int = 0  # 1 for a fork of this run, 2 for a fork of that


class Family(NamedTuple):
    ancestors: Sequence[Relative] = ()  # the oldest first
    descendants: Sequence[Relative] = ()  # each after its source


class Node(NamedTuple):
    depth: int
    label: str
    note: str
    page: str | None = None
    is_this_run: bool = False


def tree(run: RunFolder, family: Family) -> list[Node]:
    """List the family from the top down, each node below its source. It is empty for a run with no relatives."""
    nodes = [Node(depth, each.label, _note(each) or "source", each.page) for depth, each in enumerate(family.ancestors)]
    note = "this run"
    if origin := run.origin:
        nodes = nodes or [Node(0, f"{origin.run_name}/{origin.run_id}" if origin.run_id else origin.path, "source")]
        taken = {"weights": "the weights", "state": "the state"}.get(origin.load, "everything")
        note += f", with {taken}" + (f" of step {origin.step:,}" if origin.step is not None else "")
        note += f": {changes}" if (changes := wording.fork_changes(run)) else ""
    depth, forks = len(nodes), family.descendants
    nodes.append(Node(depth, run.label, note, is_this_run=True))
    nodes += [
        Node(depth + each.generation, each.label, _note(each) or "fork", each.page) for each in forks[:_MOST_DRAWN]
    ]
    if len(forks) > _MOST_DRAWN:
        nodes.append(Node(depth + 1, "", f"and {len(forks) - _MOST_DRAWN:,} more forks"))
    return nodes if len(nodes) > 1 else []


def _note(relative: Relative) -> str:
    place = "" if relative.forked_at is None else f"fork at step {relative.forked_at:,}"
    return ": ".join(filter(None, [place, relative.changes]))
