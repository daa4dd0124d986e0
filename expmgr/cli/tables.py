"""What ``ls`` and ``show`` print for people."""

import time
from collections.abc import Sequence

from expmgr.cli.output import print_table, say
from expmgr.reports import wording
from expmgr.runs.folder import RunFolder
from expmgr.runs.history import Attempt

_MOST_PRUNED = 8


def print_runs(runs: Sequence[RunFolder]) -> None:
    columns = ("NAME", "ID", "STATE", "STEP", "ATTEMPTS", "STEPS LOST", "GOODPUT", "UPDATED")
    rows = [
        (
            run.name,
            run.id,
            _outcome(run.attempts[-1]) if run.attempts else run.state,
            f"{run.step:,}",
            str(len(run.attempts)),
            f"{run.steps_lost:,}",
            f"{run.goodput:.0%}",
            _ago(time.time() - run.updated),
        )
        for run in runs
    ]
    print_table(columns, rows, right=columns[3:], spare=("STEPS LOST", "ATTEMPTS", "GOODPUT"))


def print_run(run: RunFolder) -> None:
    say(f"{run.name}/{run.id}", "bold")
    say(wording.headline(run))
    if run.origin:
        say(wording.fork(run.origin))
    if discarded := wording.discarded(run):
        say(discarded, "yellow")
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
        audit = [f"Audit: {wording.audit(attempt)}"] if attempt.audit else []  # too wide for a column
        remarks += [f"Attempt {attempt.number}. {remark}" for remark in (*audit, *wording.remarks(attempt))]
    if remarks:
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
    return attempt.outcome if since is None else f"stalled {_roughly(time.time() - since)}"


def _ago(seconds: float) -> str:
    return f"{_roughly(seconds)} ago" if seconds >= 60 else "just now"


def _roughly(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0) // 1:.0f} s"
