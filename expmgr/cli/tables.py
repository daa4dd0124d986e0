"""Formats what the commands print for people."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from expmgr.cli.listing import Entry
from expmgr.cli.output import complain, print_table, say
from expmgr.console import count
from expmgr.reports import comparison, family, wording
from expmgr.reports.standing import standing
from expmgr.runs.folder import RunFolder
from expmgr.runs.history.history import Attempt
from expmgr.runs.identity.code_diff import DIFF_FILE

_MOST_PRUNED = 8
_MOST_SETTINGS, _LONGEST_VALUE = 6, 32
_MOST_LINES = 80


def print_runs(entries: Sequence[Entry], settings: Sequence[Mapping[str, Any]], metrics: Sequence[str]) -> None:
    """Print a table of runs with ``metrics``, by default the monitored ones, and the ``settings`` that differ."""
    monitored = list(dict.fromkeys(filter(None, (entry.facts["monitor"] for entry in entries))))
    names = metrics or monitored
    scores = [column for name in names for column in (name, f"best {name}")]
    spare = ("STEPS LOST", "ATTEMPTS", "GOODPUT", "UPDATED")
    columns = ["NAME", "ID", "STATE", "STEP", *scores, "ATTEMPTS", "STEPS LOST", "GOODPUT", "UPDATED", "SETTINGS"]
    rows = []
    for entry, own in zip(entries, settings, strict=True):
        run = entry.facts
        row = [run["name"], run["id"], _outcome(entry.running) if entry.running else entry.state, f"{run['step']:,}"]
        for name in names:
            row += [_score(entry.metrics.get(name)), _score(run["best"] if name == run["monitor"] else None)]
        row += [str(run["attempts"]), f"{run['steps_lost']:,}", f"{run['goodput']:.0%}"]
        row.append(_ago(time.time() - run["updated"]))
        shown = {key: _shortened(wording.setting(value)) for key, value in [*own.items()][:_MOST_SETTINGS]}
        more = f" and {len(own) - len(shown)} more" if len(own) > len(shown) else ""
        rows.append([*row, wording.settings(shown) + more])
    print_table(columns, rows, right=columns[3:-1], spare=spare)


def print_comparison(first: RunFolder, second: RunFolder) -> None:
    labels = [run.label for run in (first, second)]
    labels = [first.path, f"{second.path} "] if labels[0] == labels[1] else labels
    sections = comparison.compare(first, second)
    for section, differing in sections.items():
        if differing:
            show = _score if section == "results" else lambda value: "" if value is None else wording.setting(value)
            rows = [(key, *(show(value) or "(none)" for value in values)) for key, values in differing.items()]
            print_table((section.upper(), *labels), rows)
            say()
    if same := [section for section, differing in sections.items() if not differing]:
        say(f"The same in both: {', '.join(same)}.")
    if "uncommitted changes" in sections["code"]:
        for label, run in zip(labels, (first, second), strict=True):
            if lines := comparison.uncommitted_changes(run).expandtabs().splitlines():
                say(f"\nUncommitted changes of {label}", "bold")
                say("\n".join(lines[:_MOST_LINES]))
                if len(lines) > _MOST_LINES:
                    say(f"and {len(lines) - _MOST_LINES:,} more lines, in its last attempt's {DIFF_FILE}", "dim")


def print_removal(run: RunFolder, size: int, forks: Sequence[RunFolder], *, stderr: bool) -> None:
    tell = complain if stderr else say
    tell(f"{run.path}: {count(len(run.checkpoints), 'checkpoint')}, {wording.size(size)}. {wording.headline(run)}")
    for fork in forks:
        fate = "has checkpoints of its own, and stays" if fork.checkpoints else "has no checkpoint, and needs this run"
        tell(f"Its fork {fork.label} {fate}.")


def print_run(run: RunFolder) -> None:
    say(run.label, "bold")
    say(wording.headline(run))
    if refusal := standing(run).refusal:
        say(f"{wording.refusal(refusal)}\n{refusal.message}", "yellow")
    for text in family.origins(run):
        say(text)
    for warning in filter(None, (wording.replaced(run), wording.discarded(run))):
        say(warning, "yellow")
    for result in wording.results(run):
        say(result)
    if run.attempts:
        say()
        _print_attempts(run)
    if run.lineage:
        say()
        _print_lineage(run)
    say()
    for name, problem in run.catalog.damaged.items():
        say(f"Damaged: {name}: {problem}", "red")
    say(f"Folder: {run.path}")
    latest, best, monitor = run.latest_checkpoint, run.best_checkpoint, run.keep.monitor
    say(f"Latest: {latest.path if latest else 'no checkpoint'}")
    say(f"Best:   {best.path if best else 'none has a score' if monitor else 'checkpoint.keep.monitor is not set'}")


def _print_attempts(run: RunFolder) -> None:
    columns = ("#", "OUTCOME", "STEPS", "LOST", "RESUMED FROM", "NOTICE", "TIME", "STARTED (UTC)", "HOST")
    rows = [
        (
            str(attempt.number),
            _outcome(attempt),
            wording.steps(attempt),
            f"{attempt.steps_lost:,}",
            attempt.resumed_from or "",
            wording.notice(attempt),
            wording.duration(attempt.ended - attempt.started),
            wording.moment(attempt.started),
            wording.place(attempt),
        )
        for attempt in run.attempts
    ]
    print_table(columns, rows, right=("#", "LOST", "TIME"), spare=("STARTED (UTC)", "HOST", "TIME"))
    remarks = []
    for attempt in run.attempts:
        # These are too wide for a column.
        audit = [f"Proof: {wording.proof(attempt)}. Audit: {wording.audit(attempt)}"] if attempt.audit else []
        remarks += [f"Attempt {attempt.number}. {remark}" for remark in (*audit, *wording.remarks(attempt))]
    if remarks := [*remarks, *wording.earlier_refusals(run)]:
        say("\n".join(["", *remarks]))


def _print_lineage(run: RunFolder) -> None:
    rows = [
        (
            checkpoint.name,
            wording.reason(checkpoint),
            checkpoint.parent or "",
            fate,
            wording.size(checkpoint.size),
            wording.scores(checkpoint.metrics, run.keep.monitor, most=2),
        )
        for checkpoint, fate in wording.lineage_rows(run, _MOST_PRUNED)
    ]
    columns = ("CHECKPOINT", "REASON", "PARENT", "NOW", "SIZE", "METRICS")
    print_table(columns, rows, right=["SIZE"], spare=("METRICS", "SIZE"))
    if hidden := len(run.lineage) - len(rows):
        say(f"and {hidden:,} more, all pruned, which --json lists", "dim")


def _outcome(attempt: Attempt) -> str:
    since = attempt.stalled_since
    return wording.outcome(attempt) if since is None else f"stalled {_roughly(time.time() - since)}"


def _score(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _shortened(text: str) -> str:
    """Shorten a value from the front, since the end of a path or of a class's name says most."""
    return text if len(text) <= _LONGEST_VALUE else "…" + text[1 - _LONGEST_VALUE :]


def _ago(seconds: float) -> str:
    return f"{_roughly(seconds)} ago" if seconds >= 60 else "just now"


def _roughly(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0) // 1:.0f} s"
