"""Defines what the commands share: their common options, and the runs that those name."""

import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

import click

from expmgr.cli.output import complain
from expmgr.console import printable
from expmgr.errors import EXIT_FAILED, ExpmgrError
from expmgr.platforms import detect_platform
from expmgr.storage import Storage, open_storage

T = TypeVar("T")

RUN_HELP = "RUN is a run's folder, its id, NAME/ID, or the start of an id."

run_argument = click.argument("name", metavar="RUN")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
root_option = click.option(
    "--root",
    callback=lambda _context, _option, given: open_storage(given or detect_platform().default_root),
    help="The runs' folder or bucket, as in run.root.",
)


def runs_command(function: Callable[..., None]) -> click.Command:
    """Make a command that takes ``--root`` and ``--json`` after its own options."""
    command = json_option(root_option(click.command()(function)))
    command.epilog = RUN_HELP if any(isinstance(each, click.Argument) for each in command.params) else None
    return command


def readable_runs(root: Storage, read: Callable[[Storage], Iterable[T | ExpmgrError]]) -> tuple[list[T], bool]:
    """Return the runs that can be read, and whether those are all. The others' errors are printed."""
    found = list(read(root))
    errors = [error for error in found if isinstance(error, ExpmgrError)]
    for error in errors:
        complain(str(error))
    if not found:
        complain(f"No runs in {root.url}. --root names another root.")
    return [run for run in found if not isinstance(run, ExpmgrError)], not errors


def exit_unless(ok: bool) -> None:
    if not ok:
        sys.exit(EXIT_FAILED)


def confirm(question: str, otherwise: str) -> None:
    """Raise unless the user answers yes. ``otherwise`` tells what to do where nobody can answer."""
    try:
        agreed = click.confirm(printable(question), err=True)
    except click.Abort:
        raise ExpmgrError(f"Nothing was deleted, since the prompt got no answer. To skip it, {otherwise}.") from None
    if not agreed:
        raise ExpmgrError("Nothing was deleted.")
