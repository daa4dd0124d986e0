"""Defines what the commands share: their common options, and the runs that those name."""

from collections.abc import Callable, Iterable
from typing import Annotated, TypeVar

import typer

from expmgr.cli.output import complain
from expmgr.console import printable
from expmgr.errors import EXIT_FAILED, ExpmgrError
from expmgr.platforms import detect_platform
from expmgr.storage import Storage, open_storage

T = TypeVar("T")

RUN_HELP = "A run's folder, its id, NAME/ID, or the start of an id."

RunName = Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)]
Root = Annotated[str | None, typer.Option(help="The runs' folder or bucket, as in run.root.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def open_root(root: str | None) -> Storage:
    return open_storage(root or detect_platform().default_root)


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
        raise typer.Exit(EXIT_FAILED)


def confirm(question: str, otherwise: str) -> None:
    """Raise unless the user answers yes. ``otherwise`` tells what to do where nobody can answer."""
    try:
        agreed = typer.confirm(printable(question), err=True)
    except typer.Abort:
        raise ExpmgrError(f"Nothing was deleted, since the prompt got no answer. To skip it, {otherwise}.") from None
    if not agreed:
        raise ExpmgrError("Nothing was deleted.")
