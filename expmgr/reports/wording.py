"""Puts a run's history into plain text, which is the same in MLflow, on the history page and in the terminal."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from expmgr.console import count
from expmgr.reports.standing import standing
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.records import Origin
from expmgr.runs.format.refusals import Refusal
from expmgr.runs.history.curves import discarded_values
from expmgr.runs.history.history import Attempt, Checkpoint

_MOST_LISTED = 5
_DOMAIN, _LONGEST_HOST = re.compile(r"\.[a-z][\w.-]*$"), 24


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{max(seconds, 0):.{2 if seconds < 1 else 1}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def moment(timestamp: float) -> str:
    """Format a time in UTC, so that it does not depend on the machine that publishes."""
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S}"


def size(number: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if number < 999.5:
            return f"{number:.3g} {unit}"
        number /= 1000
    return f"{number:.3g} TB"


def scores(metrics: dict[str, float], first: str | None = None, most: int = 3) -> str:
    names = sorted(metrics, key=lambda name: name != first)
    return ", ".join(f"{name} {metrics[name]:.4g}" for name in names[:most])


def headline(run: RunFolder) -> str:
    if not run.attempts:
        return "Not launched yet."
    return f"{status(run).capitalize()}: {count(len(run.attempts), 'attempt')}, {totals(run)}."


def status(run: RunFolder) -> str:
    """Format the run's state and step. For a failed run that is the step that raised, not the one it resumes from."""
    state = standing(run).state
    step = run.attempts[-1].last_step if state == "failed" else None
    return f"{state} at step {step or run.step:,}"


def outcome(attempt: Attempt) -> str:
    return "refused" if attempt.refused else attempt.outcome


def refusal(refused: Refusal) -> str:
    """Return the sentence that says when and where a launch was refused."""
    return f"A launch was refused at {moment(refused.time)} UTC, on {refused.host}."


def earlier_refusals(run: RunFolder) -> list[str]:
    """Describe each refusal that came before a run was claimed, except the one that is shown as the newest."""
    _, newest, unclaimed = standing(run)
    return [f"{refusal(each)} {reason_of(each.message)}" for each in unclaimed if each != newest]


def reason_of(message: str) -> str:
    """Return a refusal's first line with the list that it introduces, and without the advice on how to go on."""
    return " ".join(re.split(r"\n(?! )", message, maxsplit=1)[0].split())


def totals(run: RunFolder) -> str:
    return f"{count(run.preemptions, 'preemption')}, {count(run.steps_lost, 'step')} lost, goodput {run.goodput:.0%}"


def source(origin: Origin) -> str:
    return f"{origin.run_name}/{origin.run_id}" if origin.run_id else origin.path


def fork(origin: Origin, lead: str = "Forked") -> str:
    checkpoint = f"{origin.checkpoint} of run " if origin.run_id else ""
    taken = "" if origin.load == "all" else f"the {origin.load} of "
    return f"{lead} from {taken}{checkpoint}{source(origin)}."


def fork_changes(run: RunFolder) -> str:
    return settings(fork_settings(run))


def fork_settings(run: RunFolder) -> dict[str, Any]:
    """Return the settings in which a fork differs from its source."""
    identity, says_where_from = run.stored.identity, ("resume.checkpoint", "resume.load")
    keys = [key for key in (run.origin.changed if run.origin else ()) if key in identity and key not in says_where_from]
    return {key: identity[key] for key in keys if key not in run.replaced_settings}


def replaced_settings(run: RunFolder) -> str:
    asked = run.stored.identity
    changes = run.replaced_settings.items()
    return "; ".join(
        f"{key} is {value} instead of {asked[key]}" if key in asked else f"{key} is {value}" for key, value in changes
    )


def replaced(run: RunFolder) -> str:
    changes = replaced_settings(run)
    return changes and f"The source's optimizer settings are in effect: {changes}."


def settings(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={text}" for name, text in short_settings(values).items())


def short_settings(values: Mapping[str, Any]) -> dict[str, str]:
    """Give each value as text, under its key's last part where that tells the key from the others."""
    last = Counter(key.rpartition(".")[2] for key in values)
    return {
        key if last[(short := key.rpartition(".")[2])] > 1 or short == "_target_" else short: setting(value)
        for key, value in values.items()
    }


def setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def results(run: RunFolder) -> list[str]:
    stages = {"test": "Tested", "validate": "Validated"}
    return [f"{stages.get(r.stage, 'Logged')} at step {r.step:,}: {scores(r.metrics, most=12)}" for r in run.results]


def steps(attempt: Attempt) -> str:
    return "" if attempt.first_step is None else f"{attempt.first_step:,} → {attempt.last_step:,}"


def place(attempt: Attempt, *, short: bool = False) -> str:
    """Say where an attempt ran: its host, job and number of ranks.

    With ``short``, the host loses its domain, and a long one its middle, since the end tells a job's pods apart.
    """
    host = _DOMAIN.sub("", attempt.host) if short else attempt.host
    if short and len(host) > _LONGEST_HOST:
        host = f"{host[: _LONGEST_HOST // 3]}…{host[-_LONGEST_HOST // 2 :]}"
    ranks = f"{attempt.world_size} ranks" if attempt.world_size > 1 else None
    return ", ".join(filter(None, (host, attempt.job_id and f"job {attempt.job_id}", ranks)))


def reason(checkpoint: Checkpoint) -> str:
    marks = {
        "incremental": checkpoint.incremental,
        "not exact": not checkpoint.exact,
        "not finite": not checkpoint.finite,
    }
    return ", ".join([checkpoint.reason, *(mark for mark, holds in marks.items() if holds)])


def notice(attempt: Attempt) -> str:
    if attempt.notice_to_checkpoint_seconds is None:
        return attempt.notice or ""
    return f"{attempt.notice}, saved in {duration(attempt.notice_to_checkpoint_seconds)}"


def audit(attempt: Attempt) -> str:
    """Say how the state after a resume compared with the state at the save."""
    if attempt.audit is None:
        return ""
    checked, differs = attempt.audit["checked"], len(attempt.audit["differs"])
    if differs:
        return f"{checked:,} checked, {differs:,} {'differs' if differs == 1 else 'differ'}"
    return f"{checked:,} checked, all match" if checked else "unchecked"


def proof(attempt: Attempt) -> str:
    """Say how the first resumed step compared with the same step before the interruption."""
    return attempt.proof or ("none" if attempt.resumed_from else "")


def differing_paths(attempt: Attempt) -> str:
    return _listed(attempt.audit["differs"]) if attempt.audit else ""


def discarded_steps(run: RunFolder) -> str:
    spans = discarded_values(run.attempts)
    return _listed([f"steps {span.first_step:,} to {span.last_step:,} of attempt {span.attempt}" for span in spans])


def discarded(run: RunFolder) -> str:
    steps = discarded_steps(run)
    return steps and f"A resume was not exact, so the curves have values from a discarded attempt: {steps}."


def remarks(attempt: Attempt) -> list[str]:
    """List everything about an attempt that was out of the ordinary."""
    return [
        *([f"Error: {attempt.error}"] if attempt.error and not attempt.refused else []),
        *([f"Refused: {reason_of(attempt.error or '')}"] if attempt.refused else []),
        *(f"Skipped {name}: {problem}" for name, problem in attempt.skipped.items()),
        *([f"Differs after the resume: {paths}"] if (paths := differing_paths(attempt)) else []),
        *(f"Not exact: {reason}" for reason in attempt.inexact if not attempt.refused),
        *(f"Config changed: {change}" for change in attempt.changed_config),
        *(f"Edited: {edit}" for edit in attempt.edits),
        *(f"Code changed: {module}" for module in attempt.changed_code),
        *(f"Setting changed: {change}" for change in attempt.changed_settings),
        *(f"Warning: {warning}" for warning in dict.fromkeys(attempt.warnings)),
    ]


def lineage_rows(run: RunFolder, most_pruned: int) -> list[tuple[Checkpoint, str]]:
    """List checkpoints with their fates: all that are kept or were resumed from, and the newest pruned ones."""
    latest, best, damaged = run.latest_checkpoint, run.best_checkpoint, run.catalog.damaged
    damaged = {name: problem for attempt in run.attempts for name, problem in attempt.skipped.items()} | damaged
    resumed = {attempt.resumed_from for attempt in run.attempts}
    recent = {checkpoint.name for checkpoint in run.lineage[-most_pruned:]}
    rows = []
    for checkpoint in run.lineage:
        if checkpoint.name in damaged:
            rows.append((checkpoint, "damaged"))
        elif checkpoint.path:
            roles = [role for role, holder in (("latest", latest), ("best", best)) if holder == checkpoint]
            rows.append((checkpoint, ", ".join(roles) or "kept"))
        elif checkpoint.name in resumed or checkpoint.name in recent:
            rows.append((checkpoint, "pruned"))
    return rows


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
