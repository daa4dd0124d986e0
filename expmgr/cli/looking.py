"""Implements the commands that show runs: ``ls``, ``diff`` and ``show``."""

from collections.abc import Sequence

import click

from expmgr.cli import listing, tables
from expmgr.cli.options import exit_unless, readable_runs, run_argument, runs_command
from expmgr.cli.output import complain, print_json
from expmgr.console import count
from expmgr.reports import comparison, report
from expmgr.runs import finding
from expmgr.storage import Storage


@runs_command
@click.option("--metric", multiple=True, help="Show this metric, in place of the monitored one.")
@click.option("--sort", default="updated", show_default=True, help="A metric, a setting, best or step. -KEY descends.")
@click.option("--name", help="Only runs of this name, or pattern.")
@click.option("--state", help="Only runs in this state.")
@click.option("--where", multiple=True, help="As in model.lr=1e-3 or 'val_loss<0.5'.")
def ls(
    metric: Sequence[str],
    sort: str,
    name: str | None,
    state: str | None,
    where: Sequence[str],
    root: Storage,
    as_json: bool,
) -> None:
    """List and compare the runs, the last active at the bottom."""
    runs, all_read = readable_runs(root, listing.read_entries)
    conditions = [*where, *(f"{key}={value}" for key, value in (("name", name), ("state", state)) if value)]
    entries = listing.select(runs, conditions, sort, metric)
    keys = comparison.differing_keys([(entry.facts["name"], entry.settings) for entry in entries])
    settings = [{key: entry.settings[key] for key in keys if key in entry.settings} for entry in entries]
    if as_json:
        pairs = zip(entries, settings, strict=True)
        print_json([entry.facts | {"metrics": entry.metrics, "settings": own} for entry, own in pairs])
    elif entries:
        sorted_by = [key for key in [sort.removeprefix("-")] if any(key in entry.metrics for entry in entries)]
        tables.print_runs(entries, settings, list(dict.fromkeys([*metric, *sorted_by])))
    elif runs:
        complain(f"None of the {count(len(runs), 'run')} matches.")
    exit_unless(all_read)


@runs_command
@click.argument("first", metavar="RUN")
@click.argument("second", metavar="RUN")
def diff(first: str, second: str, root: Storage, as_json: bool) -> None:
    """Compare two runs' config, code, versions and results."""
    one, other = (finding.find(name, root) for name in (first, second))
    if as_json:
        print_json({"runs": [report.overview(one), report.overview(other)]} | comparison.compare(one, other))
    else:
        tables.print_comparison(one, other)


@runs_command
@run_argument
def show(name: str, root: Storage, as_json: bool) -> None:
    """Show a run's attempts and checkpoints."""
    run = finding.find(name, root)
    if as_json:
        print_json(report.full_report(run))
    else:
        tables.print_run(run)
