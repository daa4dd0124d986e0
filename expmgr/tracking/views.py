"""What MLflow should show for a run and for each attempt. The same folder always gives the same view."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from expmgr.reports import wording
from expmgr.runs import history
from expmgr.runs.folder import RunFolder
from expmgr.runs.history import Attempt
from expmgr.runs.records import Owner
from expmgr.tracking.descriptions import describe_attempt, describe_run
from expmgr.tracking.limits import OWN_METRICS, PARAM_LENGTH, TAG_LENGTH, fit_key, fit_value

UID_TAG, ATTEMPT_TAG = "expmgr.uid", "expmgr.attempt"

# FAILED is kept for errors: a run that was only stopped can go on.
_STATUS = {"new": "SCHEDULED", "running": "RUNNING", "finished": "FINISHED", "failed": "FAILED"}


class Sample(NamedTuple):
    """MLflow stores equal samples once, so sending one again is harmless."""

    key: str
    value: float
    timestamp: int
    step: int


@dataclass(frozen=True)
class View:
    status: str
    end_time: int | None
    params: dict[str, str]
    tags: dict[str, str]
    samples: list[Sample]


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def run_view(run: RunFolder, page: str, attempt_pages: Mapping[int, str], *, totals_from: int) -> View:
    """Totals have one sample for each attempt that has ended, from attempt ``totals_from`` on."""
    latest, best, origin = run.latest_checkpoint, run.best_checkpoint, run.origin
    owners = [files.owner for files in reversed(run.files)]
    tags = {
        "mlflow.note.content": describe_run(run, page, attempt_pages),
        **(_source(run.owner) if run.owner else {}),
        "expmgr.id": run.id,
        "expmgr.state": run.state,
        "expmgr.path": run.path,
        "expmgr.sweep": next((owner.sweep for owner in owners if owner.sweep), None),
        "expmgr.latest_checkpoint": latest and latest.path,
        "expmgr.best_checkpoint": best and best.path,
        "expmgr.forked_from": origin and origin.path,
        "expmgr.inexact": "; ".join(dict.fromkeys(reason for attempt in run.attempts for reason in attempt.inexact)),
        "expmgr.discarded_values": wording.discarded_steps(run),
        "expmgr.changed_config": "; ".join(change for attempt in run.attempts for change in attempt.changed_config),
    }
    samples = [
        Sample(OWN_METRICS + name, float(value), milliseconds(attempt.ended), attempt.number)
        for attempt, totals in history.running_totals(run.files, totals_from)
        for name, value in totals.items()
    ]
    ended = run.attempts[-1].ended if run.attempts else None
    # The identity that the run began with, because a param can never change.
    return _view(run.state, ended, run.record.identity, tags, samples)


def attempt_view(attempt: Attempt, owner: Owner, parent_id: str) -> View:
    facts = {
        "outcome": attempt.outcome,
        "host": attempt.host,
        "job_id": attempt.job_id,
        "world_size": attempt.world_size,
        "notice": attempt.notice,
        "first_step": attempt.first_step,
        "last_step": attempt.last_step,
        "steps_lost": attempt.steps_lost,
        "resumed_from": attempt.resumed_from,
        "error": attempt.error,
        "audit": wording.audit(attempt),
        "audit_differs": "; ".join(attempt.audit["differs"]) if attempt.audit else None,
        "inexact": "; ".join(attempt.inexact),
        "changed_config": "; ".join(attempt.changed_config),
        "changed_settings": "; ".join(attempt.changed_settings),
        "changed_code": "; ".join(attempt.changed_code),
    }
    tags = {"mlflow.parentRunId": parent_id, "mlflow.note.content": describe_attempt(attempt), **_source(owner)}
    tags |= {f"expmgr.{name}": value for name, value in facts.items()}
    samples = []
    if attempt.outcome != "running" and (seconds := attempt.notice_to_checkpoint_seconds) is not None:
        samples.append(Sample(f"{OWN_METRICS}notice_to_checkpoint_seconds", seconds, milliseconds(attempt.ended), 0))
    params = owner.settings | {f"versions.{package}": version for package, version in owner.versions.items()}
    return _view(attempt.outcome, attempt.ended, params, tags, samples)


def _source(owner: Owner) -> dict[str, Any]:
    return {"mlflow.source.name": shlex.join(owner.command), "mlflow.source.git.commit": owner.git_commit}


def _view(state: str, ended: float | None, params: dict[str, Any], tags: dict[str, Any], samples: list[Sample]) -> View:
    return View(
        status=_STATUS.get(state, "KILLED"),
        end_time=None if ended is None or state == "running" else milliseconds(ended),
        params={fit_key(key): fit_value(value, PARAM_LENGTH) for key, value in params.items()},
        tags={key: fit_value(value, TAG_LENGTH) for key, value in tags.items() if value not in (None, "")},
        samples=samples,
    )
