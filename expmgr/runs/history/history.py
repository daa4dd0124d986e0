"""Works out what happened to a run from its journals, without any I/O."""

import marshal
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from expmgr.config.schema import Settings
from expmgr.config.tree import flatten
from expmgr.runs.format.journal import Line
from expmgr.runs.format.manifest import parse_name
from expmgr.runs.format.records import Owner
from expmgr.runs.identity.ids import differences

# An attempt of an earlier release lacks the later keys, which is no change of settings.
_DEFAULTS = flatten(asdict(Settings()))
_TROUBLE = {"warning", "stalled", "error"}  # the events that give a warning


@dataclass(frozen=True)
class AttemptFiles:
    """Holds one attempt's records, as read from its folder."""

    number: int
    owner: Owner
    events: list[Line]
    last_progress: Line | None = None  # these three matter only without an `ended` event
    last_heartbeat: float = 0.0
    alive: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """Describes a committed checkpoint. ``path`` is its ``state.ckpt``, and None once it is no longer kept."""

    name: str
    step: int
    attempt: int
    reason: str
    parent: str | None
    path: str | None
    epoch: int
    metrics: dict[str, float]
    exact: bool
    size: int
    created: float
    finite: bool = True  # false once training has diverged to NaN or infinity
    incremental: bool = False  # its file holds only what had changed, and only expmgr can load it


@dataclass(frozen=True)
class Attempt:
    """Describes one launch. Times are seconds since the epoch, and steps are None if training was never reached."""

    number: int
    outcome: str  # running, finished, preempted, interrupted, failed, pruned or lost
    started: float
    ended: float  # or when it was last heard from
    host: str
    job_id: str | None
    world_size: int
    first_step: int | None = None
    last_step: int | None = None
    resumed_from: str | None = None
    training_started: float | None = None
    notice: str | None = None
    notice_time: float | None = None
    notice_to_checkpoint_seconds: float | None = None
    steps_lost: int = 0  # trained here, and to be trained again
    kept_seconds: float = 0.0  # spent on the other steps
    error: str | None = None
    inexact: list[str] = field(default_factory=list)  # why this attempt may depart from an uninterrupted run
    audit: dict[str, Any] | None = None  # of a resume: how many values were `checked`, and the paths that `differs`
    proof: str | None = None  # how the first resumed step compared: exact, close or differs
    skipped: dict[str, str] = field(default_factory=dict)  # damaged checkpoints, and what was wrong
    changed_config: list[str] = field(default_factory=list)  # an extension
    changed_settings: list[str] = field(default_factory=list)
    changed_code: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # failed saves, stalls, other ranks' errors
    stalled_since: float | None = None  # of a running attempt that has stopped making progress
    refused: bool = False  # it has failed a check that it is the same run, and `error` says which
    edits: list[str] = field(default_factory=list)  # how the launch differs from the one that wrote its checkpoint


def attempts_of(files: Sequence[AttemptFiles]) -> list[Attempt]:
    return _with_all_losses(_before_losses(files), files)


def running_totals(files: Sequence[AttemptFiles], first: int = 0) -> Iterator[tuple[Attempt, dict[str, float]]]:
    """Yield each ended attempt from number ``first`` on, with the run's totals at its end. Those never change."""
    attempts = _before_losses(files)
    for end, attempt in enumerate(attempts, 1):
        if attempt.number >= first and attempt.outcome != "running":
            so_far = _with_all_losses(attempts[:end], files)
            yield (
                attempt,
                {
                    "preemptions": outcomes(so_far, "preempted"),
                    "attempts_lost": outcomes(so_far, "lost"),
                    "steps_lost": sum(earlier.steps_lost for earlier in so_far),
                    "goodput": goodput(so_far),
                },
            )


def state(attempts: Sequence[Attempt]) -> str:
    """Return the last attempt's outcome, or ``new``. A refused attempt does not make a finished run unfinished."""
    if (last := next((each.outcome for each in reversed(attempts) if not each.refused), "")) in ("finished", "pruned"):
        return last
    return attempts[-1].outcome if attempts else "new"


def inexact_reasons(files: Sequence[AttemptFiles]) -> list[str]:
    """Return why the run as it now stands may differ from an uninterrupted one.

    The journals are followed back through each resume. What an attempt found after the checkpoint that the run went on
    from was discarded with those steps.
    """
    reasons: list[Line] = []
    has_met_the_end, wanted = False, None
    for attempt in reversed(files):
        lines, started = attempt.events, last_event(attempt, "started")
        saves = {line["name"]: end for end, line in enumerate(lines) if line.get("event") == "checkpoint"}
        if has_met_the_end:
            if not ((parsed := parse_name(wanted or "")) and parsed[1] == attempt.number):
                continue
            lines = lines[: saves.get(wanted)]
        elif not (started or saves):
            continue
        elif not (attempt.alive or last_event(attempt, "ended").get("outcome") == "finished"):
            lines = lines[: max(saves.values(), default=0)]
        reasons[:0] = lines
        has_met_the_end, wanted = True, started.get("resumed_from")
    return list(dict.fromkeys(line["reason"] for line in reasons if line.get("event") == "inexact"))


def outcomes(attempts: Collection[Attempt], outcome: str) -> int:
    return sum(attempt.outcome == outcome for attempt in attempts)


def unpruned(files: Sequence[AttemptFiles]) -> set[str]:
    """Return the checkpoints that the journals saw committed, and not removed since."""
    committed = {line["name"] for attempt in files for line in events(attempt, "checkpoint")}
    return committed - pruned(files)


def pruned(files: Sequence[AttemptFiles]) -> set[str]:
    return {name for attempt in files for line in events(attempt, "pruned") for name in line["names"]}


def built_on(files: Sequence[AttemptFiles]) -> set[str]:
    """Return the checkpoints that were resumed from and their ancestors, except those that were found damaged."""
    starts = [line for attempt in files for line in events(attempt, "started")]
    parents = {line["name"]: line.get("parent") for attempt in files for line in events(attempt, "checkpoint")}
    found: set[str] = set()
    for name in (line.get("resumed_from") for line in starts):
        while name and name not in found:
            found.add(name)
            name = parents.get(name)
    return found - {name for line in starts for name in line.get("skipped", {})}


def changed_code(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return sorted(module for module in old.keys() & new.keys() if old[module] != new[module])


def goodput(attempts: Collection[Attempt]) -> float:
    """Return the share of the attempts' time that went into steps that were kept."""
    total = sum(attempt.ended - attempt.started for attempt in attempts)
    return min(1.0, sum(attempt.kept_seconds for attempt in attempts) / total) if total > 0 else 0.0


def fruitless_streak(attempts: Sequence[Attempt]) -> int:
    """Count the latest attempts in a row that began training and kept no progress."""
    streak = 0
    for attempt in reversed(attempts):
        if attempt.training_started is None or attempt.first_step is None or attempt.last_step is None:
            continue
        if attempt.last_step - attempt.steps_lost > attempt.first_step or attempt.outcome == "finished":
            break
        streak += 1
    return streak


def events(attempt: AttemptFiles, kind: str) -> list[Line]:
    return [line for line in attempt.events if line.get("event") == kind]


def last_event(attempt: AttemptFiles, kind: str) -> dict[str, Any]:
    return next((line for line in reversed(attempt.events) if line.get("event") == kind), {})


def _before_losses(files: Sequence[AttemptFiles]) -> list[Attempt]:
    attempts, before = [], None
    for now in files:
        # An owner file that cannot be read tells nothing of what changed, and a refused attempt has changed nothing.
        attempts.append(_attempt(now, before if now.owner.pid else None))
        before = now if now.owner.pid and not attempts[-1].refused else before
    return attempts


def _with_all_losses(attempts: Sequence[Attempt], files: Sequence[AttemptFiles]) -> list[Attempt]:
    settled = list(attempts)
    next_start: int | None = None  # the lowest step from which a later attempt went on
    for index in reversed(range(len(settled))):
        settled[index] = _with_losses(settled[index], files[index], next_start)
        starts = [step for step in (settled[index].first_step, next_start) if step is not None]
        next_start = min(starts, default=None)
    return settled


def _attempt(files: AttemptFiles, previous: AttemptFiles | None) -> Attempt:
    owner, before = files.owner, (previous or files).owner
    last = {line.get("event"): line for line in files.events}
    started, training, ended = last.get("started", {}), last.get("training", {}), last.get("ended", {})
    notice, saved, audit = last.get("notice", {}), last.get("checkpoint", {}), last.get("audit", {})
    progress = ended or files.last_progress or {}
    first_step = training.get("step", started.get("step"))
    steps = [step for step in (first_step, progress.get("step"), saved.get("step")) if step is not None]
    heard = [owner.started, files.last_heartbeat, progress.get("time", 0), *[line["time"] for line in files.events]]
    last_heard: float = ended["time"] if ended else max(heard)
    saved_after_notice = notice and saved and saved["time"] >= notice["received"]
    unended = "running" if files.alive else "finished" if saved.get("reason") == "final" else "lost"
    unchecked = {"checked": 0, "differs": []} if started.get("resumed_from") else None
    trained = max(progress.get("trained", 0.0), saved.get("trained", 0.0))
    return Attempt(
        number=files.number,
        outcome=ended.get("outcome", unended),
        started=owner.started,
        # The clock may have been set back meanwhile, but no attempt is shorter than its training.
        ended=max(last_heard, owner.started + trained),
        host=owner.host,
        job_id=owner.job_id,
        world_size=owner.world_size,
        first_step=first_step,
        last_step=max(steps, default=None),
        resumed_from=started.get("resumed_from"),
        training_started=training.get("time"),
        notice=notice.get("source"),
        notice_time=notice.get("received"),
        notice_to_checkpoint_seconds=saved["time"] - notice["received"] if saved_after_notice else None,
        kept_seconds=trained,
        error=ended.get("error"),
        inexact=[line["reason"] for line in events(files, "inexact")],
        audit={key: value for key, value in audit.items() if key not in ("event", "time")} or unchecked,
        proof=last.get("proof", {}).get("verdict"),
        skipped=started.get("skipped", {}),
        changed_config=_changes(before.identity, owner.identity, {}),
        changed_settings=_changes(before.settings, owner.settings, _DEFAULTS),
        changed_code=changed_code(before.code, owner.code),
        warnings=list(_warnings(files, ended.get("error") or "")) if _TROUBLE & last.keys() else [],
        stalled_since=_stalled_since(files) if files.alive and not ended else None,
        refused="refused" in last and ended.get("outcome") == "failed",
        edits=last.get("edited", {}).get("edits", []),
    )


def _changes(old: dict[str, Any], new: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """Describe the differences between two records. If either is empty it was damaged, and none are reported."""
    # Their bytes are compared, since 1 == 1.0 == True.
    if not (old and new) or old is new or marshal.dumps(old, 2) == marshal.dumps(new, 2):
        return []
    return [str(change) for change in differences(defaults | old, defaults | new)]


def _stalled_since(files: AttemptFiles) -> float | None:
    last = next((line for line in reversed(files.events) if line.get("event") in ("stalled", "progressing")), {})
    return last["since"] if last.get("event") == "stalled" else None


def _warnings(files: AttemptFiles, first_cause: str) -> Iterator[str]:
    # Several ranks can raise the same error. The first cause is told once, as the attempt's own.
    alike = [line for line in events(files, "error") if line["message"] in first_cause]
    told = min(alike, key=lambda line: f"rank {line['rank']}" not in first_cause.lower(), default=None)
    for line in files.events:
        where = "" if line.get("step") is None else f" at step {line['step']}"
        if line.get("event") == "warning":
            yield line["message"]
        elif line.get("event") == "stalled":
            yield f"Stalled{where}, with no progress for {line['seconds']:.0f} s"
        elif line.get("event") == "error" and line is not told:
            yield f"Rank {line['rank']} raised{where}: {line['message']}"


def _with_losses(attempt: Attempt, files: AttemptFiles, next_start: int | None) -> Attempt:
    if attempt.first_step is None or attempt.last_step is None:
        return attempt
    saves = events(files, "checkpoint")
    if next_start is None:
        if attempt.outcome in ("running", "finished", "pruned"):
            return attempt
        next_start = max((save["step"] for save in saves), default=attempt.first_step)
    kept_step = min(max(next_start, attempt.first_step), attempt.last_step)
    if kept_step == attempt.last_step and kept_step > attempt.first_step:
        return attempt
    kept_seconds = max((save["trained"] for save in saves if save["step"] <= kept_step), default=0.0)
    return replace(attempt, steps_lost=attempt.last_step - kept_step, kept_seconds=kept_seconds)
