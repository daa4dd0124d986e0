"""Stores the facts that describe a launch, and finds a run's variants.

A variant is a run that was started because a launch did not match the run that its config names. Its id is that run's
id with a suffix.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from expmgr.runs.folder import RunFolder, find_folder
from expmgr.runs.format.records import LAUNCH_FILE, Owner, attempt_folder, checked, read_object
from expmgr.runs.history.history import changed_code, events
from expmgr.runs.identity.code import is_users_module, module_digests
from expmgr.runs.identity.script import changed_arguments
from expmgr.runs.identity.spec import Program, RunSpec

_MOST_NAMED = 4
# What a record without a `stage` has in its place. It is 0 for any fit of the first model.
_EARLIER_FITS = "the number of earlier fits with other first weights"


@dataclass(frozen=True)
class Launch:
    """Describes a launch, beyond the identity that names its run. None stands for a fact that was not recorded."""

    settings: dict[str, Any]  # of the optimizers and schedulers, and the trainer's arguments that the identity lacks
    data: dict[str, dict[str, Any]] | None = None
    program: Program | None = None
    stage: int | None = None
    # The first step that the run took is not that of this launch, since the run was extended or has gone on unproven.
    has_departed: bool = field(default=False, compare=False)


def last_attempt_that_counts(run: RunFolder) -> int | None:
    """Return the number of the last attempt that saved a checkpoint or was pruned by Optuna, or None if none has."""
    pruned = [attempt.number for attempt in run.attempts if attempt.outcome == "pruned" and attempt.training_started]
    return max([*pruned, *(checkpoint.attempt for checkpoint in run.lineage[-1:])], default=None)


def read_launch(run: RunFolder, attempt: int | None = None) -> Launch | None:
    """Read the record of an attempt's launch, by default that of ``last_attempt_that_counts``.

    Run folders of formats 1 and 2 have none.
    """
    attempt = attempt or last_attempt_that_counts(run)
    record = read_object(run.storage, f"{attempt_folder(attempt)}/{LAUNCH_FILE}") if attempt else None
    if (launch := checked(record, Launch)) and record and launch.stage is None:
        fits = (checked(record.get("arguments"), dict[str, str]) or {}).get(_EARLIER_FITS, "")
        return replace(launch, stage=(int(fits) or None) if fits.isdecimal() else None)
    return launch


def edits(then: Program, spec: RunSpec) -> list[str]:
    """Describe how the code and the command of this launch differ from an earlier one's."""
    assert spec.program
    sides = (spec.program.code, then.code), (then.code, spec.program.code)
    # By value, since a file may have been renamed.
    names = sorted({name for one, other in sides for name in _missing_from(set(other.values()), one)})
    more = " and more" if names[_MOST_NAMED:] else ""
    found = [f"the code of {', '.join(names[:_MOST_NAMED])}{more} has changed"] if names else []
    return [*found, *changed_arguments(then.arguments, spec.program.arguments, spec.ignored_flags)]


def edits_by_files(then: Owner, spec: RunSpec, arguments: list[str] | None) -> list[str]:
    """Describe the edits by comparing whole files with the digests in an owner's record.

    Unlike in ``edits``, a changed comment counts too.
    """
    own = {name: digest for name, digest in then.code.items() if is_users_module(name)}
    found = [f"the file of {name} has changed" for name in changed_code(own, module_digests(own))]
    given = then.command[3 if then.command[1:2] == ["-m"] else 2 :] if then.command else None
    return [*found, *changed_arguments(given, arguments, spec.ignored_flags)]


def was_refused(run: RunFolder) -> bool:
    """Tell whether a resume has been refused since the run last saved."""
    since = (files for files in run.files if not run.lineage or files.number > run.lineage[-1].attempt)
    return any(events(files, "refused") for files in since)


def runs_beside(spec: RunSpec, stage: int = 0) -> list[RunFolder]:
    """Return the variants of this run: those started for launches that did not match it.

    Their ids add a suffix to its id.
    """
    if spec.settings.run.id and spec.settings.resume.on_mismatch != "new" and not stage:
        return []
    ids = (other for other in spec.root.folders(spec.name) if is_beside(other, spec.id))
    return list(filter(None, (find_folder(replace(spec, id=other).storage) for other in sorted(ids))))


def is_beside(run_id: str, named: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(named)}-[0-9a-f]{{4}}", run_id))


def id_beside(spec: RunSpec, launch: Launch, taken: list[RunFolder], first_step: str = "") -> str:
    """Return the id for a new variant of the run: its id, and a hash of the launch.

    The same launch then finds the variant again, even before it has saved.
    """
    used, text = (
        {run.id for run in taken if last_attempt_that_counts(run)},
        json.dumps(asdict(launch), sort_keys=True) + first_step,
    )
    while (run_id := f"{spec.id}-{xxhash.xxh32_hexdigest(text.encode())[:4]}") in used:
        text += " "
    return run_id


def _missing_from(fingerprints: set[str], code: dict[str, str]) -> Iterator[str]:
    return (name for name, fingerprint in code.items() if fingerprint not in fingerprints)
