"""The Markdown at the top of a run's page in MLflow, and of each attempt's."""

import re
from collections.abc import Iterable, Mapping

from expmgr.console import count
from expmgr.reports import wording
from expmgr.runs.folder import RunFolder
from expmgr.runs.history import Attempt
from expmgr.tracking.limits import TAG_LENGTH, fit_value

HISTORY_PAGE = "history.html"

_COLUMNS = ("Attempt", "Outcome", "Steps", "Lost", "Notice", "Resumed from", "Audit", "Time", "Host")
# Character references, because the UI's renderer honours a backslash before only some of these.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#!:@$]|(?<=www)\.", re.IGNORECASE)
_LONGEST_TEXT = 300


def describe_run(run: RunFolder, page: str, attempt_pages: Mapping[int, str]) -> str:
    """``page`` is the run's address in the UI. Where a tag cannot hold every attempt, the oldest are left out."""
    head = [f"**{wording.headline(run)}** [Open the timeline]({page}/artifacts/{HISTORY_PAGE})"]
    if run.origin:
        head.append(escape(wording.fork(run.origin)))
    if discarded := wording.discarded(run):
        head.append(escape(discarded))
    rows: list[str] = []
    remarks: list[str] = []

    def compose(rows: list[str], remarks: list[str]) -> str:
        left_out = len(run.attempts) - len(rows)
        more = f"The timeline also has {count(left_out, 'earlier attempt')}." if left_out else ""
        table = _table(rows) if rows else ""
        return "\n\n".join(filter(None, [*head, table, more, "\n".join(remarks)]))

    for attempt in reversed(run.attempts):
        noted = "; ".join(wording.remarks(attempt))
        more_rows = [_attempt_row(attempt, attempt_pages[attempt.number]), *rows]
        more_remarks = [f"- Attempt {attempt.number}. {escape(noted)}", *remarks] if noted else remarks
        if len(compose(more_rows, more_remarks)) > TAG_LENGTH:
            break
        rows, remarks = more_rows, more_remarks
    return compose(rows, remarks)


def describe_attempt(attempt: Attempt) -> str:
    table = _table([_attempt_row(attempt, None)])
    return "\n".join([table, "", *(f"- {escape(remark)}" for remark in wording.remarks(attempt))]).rstrip()


def escape(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", fit_value(" ".join(text.split()), _LONGEST_TEXT))


def _attempt_row(attempt: Attempt, page: str | None) -> str:
    cells = (
        attempt.outcome,
        wording.steps(attempt),
        f"{attempt.steps_lost:,}",
        wording.notice(attempt),
        attempt.resumed_from or "",
        wording.audit(attempt),
        wording.duration(attempt.ended - attempt.started),
        wording.place(attempt),
    )
    return _row([f"[{attempt.number}]({page})" if page else str(attempt.number), *map(escape, cells)])


def _table(rows: Iterable[str]) -> str:
    return "\n".join([_row(_COLUMNS), "|" + ":--|" * len(_COLUMNS), *rows])


def _row(cells: Iterable[str]) -> str:
    """The UI leaves no room between columns."""
    return f"| {'&emsp; | '.join(cells)} |"
