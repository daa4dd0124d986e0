"""Implements the commands that only read runs."""

from typing import Annotated

import typer

from expmgr.cli import checking, listing, tables
from expmgr.cli.options import AsJson, Root, RunName, exit_unless, open_root, readable_runs
from expmgr.cli.output import complain, print_json, print_table, say
from expmgr.console import count
from expmgr.reports import comparison, report
from expmgr.runs import finding


def ls(
    metric: Annotated[list[str] | None, typer.Option(help="Show this metric, in place of the monitored one.")] = None,
    sort: Annotated[
        str, typer.Option(help="A metric, a setting, best or step. -KEY puts the highest first.")
    ] = "updated",
    name: Annotated[str | None, typer.Option(help="Only runs of this name, or pattern.")] = None,
    state: Annotated[str | None, typer.Option(help="Only runs in this state.")] = None,
    where: Annotated[list[str] | None, typer.Option(help="As in model.lr=1e-3 or 'val_loss<0.5'.")] = None,
    root: Root = None,
    as_json: AsJson = False,
) -> None:
    """List and compare the runs, the last active at the bottom."""
    runs, all_read = readable_runs(open_root(root), listing.read_entries)
    conditions = [*(where or []), *(f"{key}={value}" for key, value in (("name", name), ("state", state)) if value)]
    entries = listing.select(runs, conditions, sort, metric or [])
    keys = comparison.differing_keys([(entry.facts["name"], entry.settings) for entry in entries])
    settings = [{key: entry.settings[key] for key in keys if key in entry.settings} for entry in entries]
    if as_json:
        print_json(
            [e.facts | {"metrics": e.metrics, "settings": own} for e, own in zip(entries, settings, strict=True)]
        )
    elif entries:
        sorted_by = [key for key in [sort.removeprefix("-")] if any(key in entry.metrics for entry in entries)]
        tables.print_runs(entries, settings, list(dict.fromkeys([*(metric or []), *sorted_by])))
    elif runs:
        complain(f"None of the {count(len(runs), 'run')} matches.")
    exit_unless(all_read)


def diff(first: RunName, second: RunName, root: Root = None, as_json: AsJson = False) -> None:
    """Compare two runs' config, code, versions and results."""
    one, other = (finding.find(name, open_root(root)) for name in (first, second))
    if as_json:
        print_json({"runs": [report.overview(one), report.overview(other)]} | comparison.compare(one, other))
    else:
        tables.print_comparison(one, other)


def show(name: RunName, root: Root = None, as_json: AsJson = False) -> None:
    """Show a run's attempts and checkpoints."""
    run = finding.find(name, open_root(root))
    if as_json:
        print_json(report.full_report(run))
    else:
        tables.print_run(run)


def verify(name: RunName, root: Root = None, as_json: AsJson = False) -> None:
    """Check every checkpoint against its digests.

    Exits with 1 if any is damaged.
    """
    run = finding.find(name, open_root(root))
    problems = checking.check_all(run)
    good = [checkpoint for checkpoint, problem in problems.items() if problem is None]
    ok = len(good) == len(problems)
    if as_json:
        checkpoints = [{"name": key, "ok": not problem, "problem": problem} for key, problem in problems.items()]
        print_json({"id": run.id, "ok": ok, "resume_from": good[-1] if good else None, "checkpoints": checkpoints})
    elif problems:
        rows = [(key, "damaged" if problem else "good", problem or "") for key, problem in sorted(problems.items())]
        print_table(("CHECKPOINT", "RESULT", "PROBLEM"), rows)
        say(
            f"The newest good one is {good[-1]}."
            if good
            else "None is good. Restore one, or set run.tag to start anew."
        )
    else:
        say(f"{run.label} has no checkpoints.")
    exit_unless(ok)
