"""Text for a terminal or a pipe. Users' text is never read as markup, and never reaches the terminal as a control."""

import re
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.table import Table
from rich.text import Text

from expmgr.reports.report import to_json

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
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
    console, cells = _console(), [dict(zip(columns, map(_one_line, row), strict=True)) for row in rows]
    widths = {name: max((_plain(row[name]).cell_len for row in cells), default=0) for name in columns}
    widths = {name: max(width, len(name)) + 2 for name, width in widths.items() if width}
    for name in spare:
        if sum(widths.values()) - 2 > console.width:
            widths.pop(name, None)
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in widths:
        table.add_column(name, justify="right" if name in right else "left", overflow="fold")
    for row in cells:
        table.add_row(*(_plain(row[name], _style(row[name])) for name in widths))
    console.print(table)


def _style(cell: str) -> str:
    return "red" if cell.startswith("stalled ") else _STYLES.get(cell, "")


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), style)


def _console(*, stderr: bool = False) -> Console:
    """A pipe gets one line for each row, however long."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else _UNLIMITED)
