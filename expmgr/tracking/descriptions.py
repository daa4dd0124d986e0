"""Writes the Markdown at the top of a run's page in MLflow, and of each attempt's.

An editor that was opened long ago writes its text back when it saves, and by then nobody may be publishing. So a
description never says how the run stands. It says only what has happened to each attempt, which stays true.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from expmgr.console import count
from expmgr.reports import wording
from expmgr.reports.family import Family, Relative
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.artifacts import HISTORY_PAGE
from expmgr.runs.history.history import Attempt
from expmgr.tracking.limits import fit_value

# No more than these fit beside each other. The rest of an attempt's facts follow the table.
_COLUMNS = ("Attempt", "Outcome", "Steps", "Lost", "Proof", "Time", "Host")
# Character references, because the UI's renderer honours a backslash before only some of these.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#!:@$]|(?<=www)\.", re.IGNORECASE)
_LONGEST_TEXT = 300
_MOST_FORKS = 20


def describe_run(run: RunFolder, page: str, attempt_pages: Mapping[int, str], family: Family, room: int) -> str:
    """Until it is expanded, the UI shows a few lines and takes clicks only on the first. So the newest leads.

    ``page`` is the run's address in the UI. Where there is no room for every attempt, the oldest are left out.
    """
    timeline = f"[Open the timeline]({page}/artifacts/{HISTORY_PAGE})"
    lines = [" · ".join([timeline, *_links(run, family)]), *_newest(run)]
    head = ["  \n".join(lines)]
    texts = (_fork(run), wording.replaced(run), wording.discarded(run))
    notes = [escape(text) for text in texts if text]
    rows: list[str] = []
    remarks: list[str] = []

    def compose(rows: list[str], remarks: list[str]) -> str:
        left_out = len(run.attempts) - len(rows)
        more = f"The timeline also has {count(left_out, 'earlier attempt')}." if left_out else ""
        table = _table(rows) if rows else ""
        return "\n\n".join(filter(None, [*head, table, more, *notes, "\n".join(remarks)]))

    for attempt in reversed(run.attempts):
        noted = ". ".join(remark.rstrip(".") for remark in map(escape, _remarks(attempt)))
        more_rows = [*rows, _attempt_row(attempt, attempt_pages[attempt.number])]
        more_remarks = [*remarks, f"- Attempt {attempt.number}. {noted}."] if noted else remarks
        if len(compose(more_rows, more_remarks)) > room:
            break
        rows, remarks = more_rows, more_remarks
    return compose(rows, remarks)


def describe_attempt(attempt: Attempt, room: int) -> str:
    table = _table([_attempt_row(attempt, None)])
    return "\n".join(["", "", table, "", *(f"- {escape(remark)}" for remark in _remarks(attempt))]).rstrip()


def _links(run: RunFolder, family: Family) -> Iterator[str]:
    def link(relative: Relative) -> str:
        return f"[{escape(relative.label.removeprefix(f'{run.stored.name}/'))}]({relative.page})"

    if family.ancestors:
        yield f"Source: {' ← '.join(map(link, reversed(family.ancestors)))}"
    if forks := family.descendants:
        more = f" and {len(forks) - _MOST_FORKS:,} more" if len(forks) > _MOST_FORKS else ""
        yield f"Forks: {', '.join(map(link, forks[-_MOST_FORKS:]))}{more}"


def _fork(run: RunFolder) -> str:
    changes = wording.fork_changes(run)
    return (wording.fork(run.origin) if run.origin else "") + (f" It has {changes}." if changes else "")


def _newest(run: RunFolder) -> list[str]:
    if not run.attempts:
        return []
    attempt = run.attempts[-1]
    if attempt.outcome == "running":
        lead = f"Attempt {attempt.number} started at {wording.moment(attempt.started)} UTC."
    else:
        step = attempt.last_step if attempt.outcome == "failed" else None  # where it raised, not where it would resume
        ended = attempt.outcome if attempt.outcome in ("finished", "failed") else f"was {attempt.outcome}"
        lead = f"Attempt {attempt.number} {ended} at step {step or run.step:,}. Until then: {wording.totals(run)}."
    if attempt.error:
        return [f"**{lead}**", f"**Error:** {escape(attempt.error)}"]
    facts = (wording.place(attempt), wording.notice(attempt), attempt.proof and f"proof {attempt.proof}")
    return [f"**{lead}**", f"On {escape(', '.join(filter(None, [*facts, wording.audit(attempt)])))}."]


def escape(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", fit_value(" ".join(text.split()), _LONGEST_TEXT))


def _attempt_row(attempt: Attempt, page: str | None) -> str:
    has_ended = attempt.outcome != "running"
    began = "" if attempt.first_step is None else f"from {attempt.first_step:,}"
    cells = (
        attempt.outcome if has_ended else "",
        wording.steps(attempt) if has_ended else began,
        f"{attempt.steps_lost:,}" if has_ended else "",
        wording.proof(attempt) if has_ended else attempt.proof or "",
        wording.duration(attempt.ended - attempt.started) if has_ended else "",
    )
    # A cell that wraps would lose the space after it, so only the last one may.
    unbroken = (escape(cell).replace(" ", "&nbsp;") for cell in cells)
    number = f"[{attempt.number}]({page})" if page else str(attempt.number)
    return _row([number, *unbroken, escape(wording.place(attempt, short=True))])


def _remarks(attempt: Attempt) -> list[str]:
    facts = (
        attempt.resumed_from and f"Resumed from {attempt.resumed_from}",
        wording.audit(attempt) and f"Audit: {wording.audit(attempt)}",
        wording.notice(attempt) and f"Notice: {wording.notice(attempt)}",
    )
    return [*filter(None, facts), *wording.remarks(attempt)]


def _table(rows: Iterable[str]) -> str:
    return "\n".join([_row(_COLUMNS), "|" + ":--|" * len(_COLUMNS), *rows])


def _row(cells: Iterable[str]) -> str:
    """The UI leaves no room between columns."""
    return f"| {'&emsp; | '.join(cells)} |"
