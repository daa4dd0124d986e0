"""The Markdown at the top of a run's page in MLflow, and of each attempt's."""

import re
from collections.abc import Iterable, Iterator, Mapping

from expmgr.console import count
from expmgr.reports import wording
from expmgr.reports.family import Family, Relative
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.artifacts import HISTORY_PAGE
from expmgr.runs.history.history import Attempt
from expmgr.tracking.limits import fit_value

_COLUMNS = ("Attempt", "Outcome", "Steps", "Lost", "Notice", "Resumed from", "Proof", "Audit", "Time", "Host")
# Character references, because the UI's renderer honours a backslash before only some of these.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#!:@$]|(?<=www)\.", re.IGNORECASE)
_LONGEST_TEXT = 300
_MOST_FORKS = 20


def describe_run(run: RunFolder, page: str, attempt_pages: Mapping[int, str], family: Family, room: int) -> str:
    """Until it is expanded, the UI shows a few lines and takes clicks only on the first. So the newest leads.

    ``page`` is the run's address in the UI. Where there is no room for every attempt, the oldest are left out.
    """
    timeline = f"[Open the timeline]({page}/artifacts/{HISTORY_PAGE})"
    lines = [" · ".join([timeline, *_links(run, family)]), f"**{wording.headline(run)}**"]
    if run.attempts:
        lines.append(_newest(run.attempts[-1]))
    head = ["  \n".join(lines)]
    texts = (wording.fork(run.origin) if run.origin else "", wording.replaced(run), wording.discarded(run))
    notes = [escape(text) for text in texts if text]
    rows: list[str] = []
    remarks: list[str] = []

    def compose(rows: list[str], remarks: list[str]) -> str:
        left_out = len(run.attempts) - len(rows)
        more = f"The timeline also has {count(left_out, 'earlier attempt')}." if left_out else ""
        table = _table(rows) if rows else ""
        return "\n\n".join(filter(None, [*head, table, more, *notes, "\n".join(remarks)]))

    for attempt in reversed(run.attempts):
        noted = "; ".join(wording.remarks(attempt))
        more_rows = [*rows, _attempt_row(attempt, attempt_pages[attempt.number])]
        more_remarks = [*remarks, f"- Attempt {attempt.number}. {escape(noted)}"] if noted else remarks
        if len(compose(more_rows, more_remarks)) > room:
            break
        rows, remarks = more_rows, more_remarks
    return compose(rows, remarks)


def describe_attempt(attempt: Attempt, room: int) -> str:
    table = _table([_attempt_row(attempt, None)])
    return "\n".join(["", "", table, "", *(f"- {escape(remark)}" for remark in wording.remarks(attempt))]).rstrip()


def _links(run: RunFolder, family: Family) -> Iterator[str]:
    def link(relative: Relative) -> str:
        return f"[{escape(relative.label.removeprefix(f'{run.stored.name}/'))}]({relative.page})"

    if family.source:
        yield f"Source: {link(family.source)}"
    if forks := family.forks:
        more = f" and {len(forks) - _MOST_FORKS:,} more" * (len(forks) > _MOST_FORKS)
        yield f"Forks: {', '.join(map(link, forks[-_MOST_FORKS:]))}{more}"


def _newest(attempt: Attempt) -> str:
    if attempt.error:
        return f"**Error:** {escape(attempt.error)}"
    facts = (
        wording.steps(attempt) and f"steps {wording.steps(attempt)}",
        wording.notice(attempt),
        attempt.proof and f"proof {attempt.proof}",
        wording.audit(attempt),
    )
    return f"Attempt {attempt.number} on {escape(', '.join(filter(None, [wording.place(attempt), *facts])))}."


def escape(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", fit_value(" ".join(text.split()), _LONGEST_TEXT))


def _attempt_row(attempt: Attempt, page: str | None) -> str:
    cells = (
        attempt.outcome,
        wording.steps(attempt),
        f"{attempt.steps_lost:,}",
        wording.notice(attempt),
        attempt.resumed_from or "",
        wording.proof(attempt),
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
