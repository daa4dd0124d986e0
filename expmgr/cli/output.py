"""Text for a terminal or a pipe. Users' text is never read as markup, and never reaches the terminal as a control."""

import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.table import Table
from rich.text import Text

from expmgr.console import printable
from expmgr.reports.report import to_json

_STYLES = {
    **dict.fromkeys(("finished", "good"), "green"),
    **dict.fromkeys(("preempted", "interrupted"), "yellow"),
    **dict.fromkeys(("failed", "lost", "damaged"), "red"),
    "running": "cyan",
    "pruned": "dim",
}
_UNLIMITED = 100_000


def say(text: str = "", style: str = "") -> None:
    _console().print(_plain(text, style), soft_wrap=True)


def complain(text: str) -> None:
    _console(stderr=True).print(_plain(f"expmgr: {text}"), soft_wrap=True)


def working(text: str) -> AbstractContextManager[object]:
    """A spinner, on a terminal only."""
    return _console(stderr=True).status(_plain(text)) if sys.stderr.isatty() else nullcontext()


def print_json(content: object) -> None:
    print(to_json(content))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], *, right: Collection[str] = (), spare: Sequence[str] = ()
) -> None:
    """Empty columns are left out, and so are the ``spare`` ones, in order, until the terminal holds the rest."""
    console, headers = _console(), [_plain(_one_line(name)) for name in columns]
    cells = [[_plain(_one_line(cell), _style(cell)) for cell in row] for row in rows]
    # By position, since a metric may have the name of another column.
    widths = {
        number: max(header.cell_len, *(row[number].cell_len for row in cells)) + 2
        for number, header in enumerate(headers)
        if any(row[number] for row in cells)
    }
    for name in spare:
        if sum(widths.values()) - 2 > console.width:
            widths.pop(columns.index(name), None)
    table = Table(box=None, pad_edge=False, header_style="bold")
    for number in widths:
        table.add_column(headers[number], justify="right" if columns[number] in right else "left", overflow="fold")
    for row in cells:
        table.add_row(*(row[number] for number in widths))
    console.print(table)


def _style(cell: str) -> str:
    return "red" if cell.startswith("stalled ") else _STYLES.get(cell, "")


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _console(*, stderr: bool = False) -> Console:
    """A pipe gets one line for each row, however long."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else _UNLIMITED)
