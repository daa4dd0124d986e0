"""Prints to a terminal or a pipe. A user's text is never read as markup, or sent to the terminal as a control."""

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from rich.cells import cell_len
from rich.style import Style

from expmgr.console import printable
from expmgr.reports.report import to_json

_STYLES = {
    **dict.fromkeys(("finished", "good"), "green"),
    **dict.fromkeys(("preempted", "interrupted", "refused"), "yellow"),
    **dict.fromkeys(("failed", "lost", "damaged"), "red"),
    "running": "cyan",
    "pruned": "dim",
}
_GAP = "  "


def say(text: str = "", style: str = "") -> None:
    print(_styled(printable(text), style if _has_colours() else ""), flush=True)


def complain(text: str) -> None:
    print(printable(f"expmgr: {text}"), file=sys.stderr, flush=True)


def working(text: str) -> AbstractContextManager[object]:
    """Return a context that shows a spinner, on a terminal only."""
    from rich.console import Console
    from rich.text import Text

    return Console(stderr=True).status(Text(printable(text))) if sys.stderr.isatty() else nullcontext()


def print_json(content: object) -> None:
    print(to_json(content))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], *, right: Collection[str] = (), spare: Sequence[str] = ()
) -> None:
    """Print a table. Empty columns are left out, and so are the ``spare`` ones, in order, until the rest fits.

    A pipe gets one line for each row, however long.
    """
    lines = [[printable(cell.replace("\n", "\\n")) for cell in row] for row in (columns, *rows)]
    # By position, since a metric may have the name of another column.
    widths = {
        number: max(map(cell_len, column)) for number, column in enumerate(zip(*lines, strict=True)) if any(column[1:])
    }
    for name in spare:
        if _is_too_wide(widths):
            widths.pop(columns.index(name), None)
    to_the_right, has_colours = {number for number in widths if columns[number] in right}, _has_colours()
    if _is_too_wide(widths):
        return _print_folded(lines, widths, to_the_right)

    # Where nothing has to be folded, padding the cells is many times quicker than rich's layout.
    def padded(row: list[str], number: int) -> str:
        cell, padding = row[number], " " * (widths[number] - cell_len(row[number]))
        text = padding + cell if number in to_the_right else cell + padding
        return _styled(text, "bold" if row is lines[0] else _style(cell)) if has_colours else text

    return print("\n".join(_GAP.join([padded(row, number) for number in widths]) for row in lines), flush=True)


def _print_folded(lines: list[list[str]], shown: Collection[int], right: Collection[int]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for number in shown:
        table.add_column(Text(lines[0][number]), justify="right" if number in right else "left", overflow="fold")
    for row in lines[1:]:
        table.add_row(*(Text(row[number], _style(row[number])) for number in shown))
    Console().print(table)


def _is_too_wide(widths: dict[int, int]) -> bool:
    total = sum(widths.values()) + len(_GAP) * (len(widths) - 1)
    return sys.stdout.isatty() and total > shutil.get_terminal_size().columns


def _style(cell: str) -> str:
    return "red" if cell.startswith("stalled ") else _STYLES.get(cell, "")


def _styled(text: str, style: str) -> str:
    return Style.parse(style).render(text) if style else text


def _has_colours() -> bool:
    is_terminal = sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
