"""Decides whether a launch may continue the run that it names. It only reads."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from expmgr.config.overrides import override
from expmgr.errors import ConfigError, ExpmgrError, MismatchError
from expmgr.runs.folder import RunFolder, find_folder, readable_folders, run_folders
from expmgr.runs.format.manifest import Manifest
from expmgr.runs.format.records import RUN_FILE, read_config
from expmgr.runs.format.run_record import read_run_record
from expmgr.runs.history.history import AttemptFiles, last_event
from expmgr.runs.identity.ids import (
    Change,
    Identity,
    differences,
    identity_of,
    in_current_form,
    is_extension,
    raises_counts,
    without,
)
from expmgr.runs.identity.launches import is_beside
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.identity.ways_on import ways_on
from expmgr.storage import Storage, read_each

_FEW_KEYS = 3


def check_launch(spec: RunSpec, run: RunFolder | None, world_size: int) -> None:
    """Refuse a launch that would wrongly start over, overwrite a run, or continue it with other settings."""
    resume = spec.settings.resume
    if resume.mode == "require" and (run is None or not (run.lineage or is_finished(spec, run))):
        hint = neighbour_hint(spec) or "Check run.root, or use resume.mode=auto to start it."
        raise ConfigError("resume.mode", f"is require, and {spec.storage.url} has nothing to resume. {hint}")
    if run is None:
        return
    if resume.mode == "never":
        raise ConfigError(
            "resume.mode", f"is never, and {run.path} exists. Set run.tag for a new run, or use resume.mode=auto."
        )
    changes = changes_from(spec, run)
    if changes and not ((spec.settings.run.id and is_longer(spec, changes)) or resume.on_mismatch == "warn"):
        raise changed_config(spec, changes)
    trained = last_trained(run)
    newest = _newest(run)
    # A global batch that was counted is compared at the first step, or by the loaders if the run has finished.
    is_counted = newest and newest.global_batch
    if resume.may_resize or is_counted or configured_ranks(spec, run, world_size) == _configured_ranks_of(run):
        return
    size = newest.world_size if newest else None  # a manifest has a checksum, and so outranks owner.json
    if not size:
        size = trained.owner.world_size if trained and trained.owner.pid and is_finished(spec, run) else None
    if size not in (None, world_size):
        raise resize_refusal(spec, f"was trained at world size {size} and this launch has {world_size}")
    if newest and newest.replicas not in (None, now := replicas(spec, run, world_size)):
        raise resize_refusal(spec, f"was trained at data-parallel size {newest.replicas} and this launch has {now}")


def replicas(spec: RunSpec, run: RunFolder | None, world_size: int) -> int:
    """Count this launch's data-parallel replicas. Ranks that read the same batches count as one.

    Earlier releases gave every rank its own position in the data, and a run that they began continues that way.
    """
    newest = _newest(run)
    is_as_before = newest and newest.replicas is None and newest.world_size == world_size
    return world_size if is_as_before else world_size // spec.ranks_per_replica


def is_longer(spec: RunSpec, changes: list[Change]) -> bool:
    return is_extension(changes, spec.unresolved) or (spec.counts_may_rise and raises_counts(changes))


def configured_ranks(spec: RunSpec, run: RunFolder | None, world_size: int) -> int:
    """Return the number of replicas whose global batch this launch keeps: the run's, if accumulation can match it."""
    ranks, present = _configured_ranks_of(run), replicas(spec, run, world_size)
    return ranks if ranks and spec.accumulation and ranks * spec.accumulation % present == 0 else present


def refusal(spec: RunSpec, reasons: Iterable[str]) -> MismatchError:
    return MismatchError(
        f"This launch would not be the same run, so it does not train: {'; '.join(reasons)}.\n"
        f"The run is as it was, and can be resumed. Undo the change, or {ways_on(spec)}"
    )


def resize_refusal(spec: RunSpec, what: str) -> ExpmgrError:
    return MismatchError(
        f"Run {spec.label} {what}, which changes the global batch. Use a number of devices that keeps it, set "
        f"run.tag for a new run, allow it with resume.allow_resize=true, or {ways_on(spec, may_start_anew=False)}"
    )


def changed_config(spec: RunSpec, changes: list[Change]) -> ExpmgrError:
    return MismatchError(
        f"Run {spec.label} was trained with another config:{_listed(changes)}\n"
        "Only more steps or epochs extend a run. Go back to those values, choose another run.id or run.tag for a new "
        f"run, or {ways_on(spec, may_start_anew=False)}"
    )


def refuse_stray_requeue(spec: RunSpec, job_id: str) -> None:
    """Refuse to start a new run in a requeued job that has left another run unfinished."""
    for run in readable_folders(spec.root, run_folders(spec.root)):
        if run.state in ("preempted", "lost", "running") and run.attempts[-1].job_id == job_id:
            its_name = [override("run.name", run.name)] if run.name != spec.name else []
            raise ExpmgrError(
                f"Job {job_id} was requeued while training {run.label}, and its config now names another "
                f"run, {spec.label}:{_listed(changes_from(spec, run))}\n"
                "Submit it again as it is to start the new run, undo the edit to continue, or "
                + ways_on(spec, *its_name, run_id=run.id, may_start_anew=False)
            )


def changes_from(spec: RunSpec, run: RunFolder) -> list[Change]:
    """List the changes from the config that the run was last trained with, leaving out what either side ignores."""
    trained = last_trained(run)
    owner = trained.owner if trained and trained.owner.pid else None
    ignored = [*spec.settings.run.ignore, *(owner.settings.get("run.ignore", []) if owner else [])]
    stored = in_current_form(owner.identity if owner and owner.identity else run.record.identity)
    wanted = without(spec.identity, ignored)
    changes = differences(without(stored, ignored), wanted)
    if changes and (second := _identity_in_config(run, trained)):
        # Damage can leave a record valid, so a change must show in the attempt's config.yaml as well.
        compared = {key: value for key, value in second.items() if key in stored or key in wanted}
        confirmed = differences(without(compared, ignored), wanted)
        if not confirmed or (is_extension(confirmed, spec.unresolved) and not is_extension(changes, spec.unresolved)):
            return confirmed
    return changes


def stored_identities(runs: Storage) -> dict[str, Identity]:
    """Return the identity of each readable run in the folder of one name, by the run's id."""

    def read(run_id: str) -> Identity | None:
        with suppress(ExpmgrError, OSError):  # another run's trouble is not this one's
            if record := read_run_record(runs.child(run_id)):
                return in_current_form(record.identity)
        return None

    ids = runs.folders("")
    return {run_id: found for run_id, found in zip(ids, read_each(runs, read, ids), strict=True) if found is not None}


def under_stored_id(spec: RunSpec, identities: Callable[[], Mapping[str, Identity]]) -> RunSpec:
    """Find the run by its id, or else by its stored identity, since an earlier release may have hashed it otherwise."""
    if spec.settings.run.id or spec.storage.size(RUN_FILE) is not None:
        return spec
    alike = (f"{spec.name}/{other}" for other, old in identities().items() if not differences(old, spec.identity))
    same = [run for run in readable_folders(spec.root, alike) if _is_named_by_its_identity(run)]
    same = [run for run in same if not any(is_beside(run.id, other.id) for other in same)]
    return replace(spec, id=max(same, key=lambda run: run.updated).id) if same else spec


def last_trained(run: RunFolder) -> AttemptFiles | None:
    return next((files for files in reversed(run.files) if _has_trained(files)), None)


def is_finished(spec: RunSpec, run: RunFolder) -> bool:
    trained = last_trained(run)
    outcome = trained and next(attempt.outcome for attempt in run.attempts if attempt.number == trained.number)
    return outcome == "finished" and not spec.is_extended and not changes_from(spec, run)


def final_metrics(run: RunFolder) -> dict[str, float]:
    trained = last_trained(run)
    return dict(last_event(trained, "result").get("metrics", {})) if trained else {}


def neighbour_hint(spec: RunSpec) -> str | None:
    """Describe the existing run whose config is nearest, since a timestamp or a scratch path can lose people a run."""
    near = []
    for other in spec.root.folders(spec.name):
        with suppress(ExpmgrError, OSError):
            run = find_folder(spec.root.child(f"{spec.name}/{other}")) if other != spec.id else None
            changes = differences(run.record.identity, spec.identity) if run else []
            if run and 0 < len(changes) <= _FEW_KEYS and all(change.key != "run.tag" for change in changes):
                near.append((len(changes), -run.record.created, other, run))
    if not near:
        return None
    run = min(near)[-1]
    if not (changes := changes_from(spec, run)):
        return f"Run {run.id} ({run.state} at step {run.step}) has this config. To continue it, add run.id={run.id}."
    naming = shlex.quote(override("run.id", run.id))
    advice = f"To extend that one instead, add {naming}"
    if not is_extension(changes, spec.unresolved):
        keys = ",".join([*spec.settings.run.ignore, *(change.key for change in changes)])
        advice = (
            f"To continue that one instead, go back to its values, or add {naming} resume.on_mismatch=warn to go on "
            f"with the new ones. If they do not affect the result, add {naming} {shlex.quote(f'run.ignore=[{keys}]')}"
        )
    return f"Run {run.id} ({run.state} at step {run.step}) differs only in {'; '.join(map(str, changes))}. {advice}"


def _newest(run: RunFolder | None) -> Manifest | None:
    return run.catalog.accepted[-1] if run and run.catalog.accepted else None


def _configured_ranks_of(run: RunFolder | None) -> int | None:
    newest = _newest(run)
    return newest.configured_ranks or newest.replicas or newest.world_size if newest else None


def _has_trained(files: AttemptFiles) -> bool:
    return bool(last_event(files, "checkpoint") or (last_event(files, "training") and not last_event(files, "refused")))


def _identity_in_config(run: RunFolder, trained: AttemptFiles | None) -> Identity | None:
    files = trained or (run.files[-1] if run.files else None)
    config = read_config(run.storage, files.number) if files else None
    try:
        return identity_of(config) if config else None
    except (AttributeError, TypeError):  # a section is damaged
        return None


def _is_named_by_its_identity(run: RunFolder) -> bool:
    """Tell whether a run can be found by its identity. One that was given an id, or copied under another, cannot."""
    return run.id == run.stored.id and not (run.files and run.files[0].owner.settings.get("run.id"))


def _listed(changes: list[Change]) -> str:
    return "".join(f"\n  {change}" for change in changes)
