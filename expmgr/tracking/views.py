"""Works out what MLflow should show for a run and for each attempt. The same folder always gives the same view."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from expmgr.reports import wording
from expmgr.reports.family import Family
from expmgr.reports.standing import standing
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.records import Owner
from expmgr.runs.history import history
from expmgr.runs.history.history import Attempt
from expmgr.tracking.descriptions import describe_attempt, describe_run
from expmgr.tracking.limits import OWN_METRICS, PARAM_LENGTH, TAG_LENGTH, fit_key, fit_value
from expmgr.tracking.names import run_name

UID_TAG, ATTEMPT_TAG, BRANCH_TAG, GENERATION_TAG = "expmgr.uid", "expmgr.attempt", "expmgr.branch", "expmgr.generation"
SOURCE_TAG, SOURCE_STEP_TAG, RELATIVES_TAG = "expmgr.source_uid", "expmgr.source_step", "expmgr.relatives"
NAME_TAG, CHANGES_TAG = "expmgr.name", "expmgr.fork_changes"

# FAILED is kept for errors: a run that was only stopped or refused can go on.
_STATUS = {"new": "SCHEDULED", "running": "RUNNING", "finished": "FINISHED", "failed": "FAILED"}


class Sample(NamedTuple):
    """Holds one value of a metric. MLflow stores equal samples once, so sending one again is harmless."""

    key: str
    value: float
    timestamp: int
    step: int


@dataclass(frozen=True)
class View:
    state: str
    name: str
    describe: Callable[[int], str]  # in at most so many characters
    end_time: int | None
    params: dict[str, str]
    tags: dict[str, str]
    samples: list[Sample]

    @property
    def status(self) -> str:
        return _STATUS.get(self.state, "KILLED")


def short_id(run_id: str) -> str:
    return run_id[:8]


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def run_view(run: RunFolder, page: str, attempt_pages: Mapping[int, str], family: Family, *, totals_from: int) -> View:
    """Build a run's view. Its totals have one sample for each ended attempt from number ``totals_from`` on."""
    latest, best, origin = run.latest_checkpoint, run.best_checkpoint, run.origin
    owners = [files.owner for files in reversed(run.files)]
    state, refusal, _ = standing(run)
    kept = [attempt for attempt in run.attempts if not attempt.refused]
    tags = {
        **(_source(run.owner) if run.owner else {}),
        "expmgr.id": run.stored.id,
        "expmgr.state": state,
        "expmgr.error": run.attempts[-1].error if state == "failed" else None,
        "expmgr.refusal": refusal and refusal.message,
        "expmgr.path": run.path,
        "expmgr.sweep": next((owner.sweep for owner in owners if owner.sweep), None),
        "expmgr.latest_checkpoint": latest and latest.path,
        "expmgr.best_checkpoint": best and best.path,
        "expmgr.forked_from": origin and origin.path,
        SOURCE_TAG: origin and origin.run_uid,
        SOURCE_STEP_TAG: origin and origin.step,
        CHANGES_TAG: wording.fork_changes(run),
        RELATIVES_TAG: " ".join(short_id(each.id) for each in (*family.ancestors, *family.descendants) if each.id),
        NAME_TAG: run_name(run),
        "expmgr.replaced_settings": wording.replaced_settings(run),
        "expmgr.inexact": "; ".join(history.inexact_reasons(run.files)),
        "expmgr.discarded_values": wording.discarded_steps(run),
        "expmgr.changed_config": "; ".join(change for attempt in kept for change in attempt.changed_config),
    }
    samples = [
        Sample(OWN_METRICS[name], float(value), milliseconds(attempt.ended), attempt.number)
        for attempt, totals in history.running_totals(run.files, totals_from)
        for name, value in totals.items()
    ]
    ended = (kept if state == "finished" else run.attempts)[-1].ended if run.attempts else None
    describe = partial(describe_run, run, page, attempt_pages, family)
    return _view(state, run_name(run), describe, ended, _params(run), tags, samples)


def _params(run: RunFolder) -> dict[str, Any]:
    """Return the MLflow params, which are the run's first settings, since a param can never change.

    A fork with ``resume.load=all`` has none until training starts, when the settings that it has loaded are known.
    """
    if run.origin and run.origin.load == "all" and all(attempt.training_started is None for attempt in run.attempts):
        return {}
    return run.record.identity | run.replaced_settings


def attempt_view(run: RunFolder, attempt: Attempt, owner: Owner, parent_id: str) -> View:
    facts = {
        "outcome": wording.outcome(attempt),
        "host": attempt.host,
        "job_id": attempt.job_id,
        "world_size": attempt.world_size,
        "notice": attempt.notice,
        "first_step": attempt.first_step,
        "last_step": attempt.last_step,
        "steps_lost": attempt.steps_lost,
        "resumed_from": attempt.resumed_from,
        "refusal" if attempt.refused else "error": attempt.error,
        "proof": wording.proof(attempt),
        "audit": wording.audit(attempt),
        "audit_differs": "; ".join(attempt.audit["differs"]) if attempt.audit else None,
        "inexact": None if attempt.refused else "; ".join(attempt.inexact),
        "changed_config": "; ".join(attempt.changed_config),
        "changed_settings": "; ".join(attempt.changed_settings),
        "changed_code": "; ".join(attempt.changed_code),
        "edits": "; ".join(attempt.edits),
    }
    tags = {"mlflow.parentRunId": parent_id, **_source(owner)}
    tags |= {f"expmgr.{name}": value for name, value in facts.items()}
    samples = []
    if attempt.outcome != "running" and (seconds := attempt.notice_to_checkpoint_seconds) is not None:
        samples.append(Sample(OWN_METRICS["notice_to_checkpoint_seconds"], seconds, milliseconds(attempt.ended), 0))
    params = owner.settings | {f"versions.{package}": version for package, version in owner.versions.items()}
    name, describe = run_name(run, attempt.number), partial(describe_attempt, attempt)
    return _view(wording.outcome(attempt), name, describe, attempt.ended, params, tags, samples)


def _source(owner: Owner) -> dict[str, Any]:
    """Return the MLflow tags that record the launch's command and git commit.

    MLflow's UI cuts the source name at its last slash, so slashes there are replaced by similar Unicode characters.
    """
    command = shlex.join(owner.command)
    shown = command.replace("/", "\N{DIVISION SLASH}").replace("\\", "\N{SET MINUS}")
    return {"mlflow.source.name": shown, "expmgr.command": command, "mlflow.source.git.commit": owner.git_commit}


def _view(
    state: str,
    name: str,
    describe: Callable[[int], str],
    ended: float | None,
    params: dict[str, Any],
    tags: dict[str, Any],
    samples: list[Sample],
) -> View:
    return View(
        state=state,
        name=name,
        describe=describe,
        end_time=None if ended is None or state == "running" else milliseconds(ended),
        params={fit_key(key): fit_value(value, PARAM_LENGTH) for key, value in params.items()},
        tags={key: fit_value(value, TAG_LENGTH) for key, value in tags.items() if value not in (None, "")},
        samples=samples,
    )
