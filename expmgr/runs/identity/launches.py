"""Stores what a launch was built from, and finds the runs that were started beside one that did not match."""

import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import xxhash

from expmgr.runs.folder import RunFolder, find_folder
from expmgr.runs.format.records import LAUNCH_FILE, attempt_folder, read_object
from expmgr.runs.format.typed import checked
from expmgr.runs.history.history import events
from expmgr.runs.identity.spec import RunSpec


@dataclass(frozen=True)
class Launch:
    """Describes what a launch has built, beyond the identity that names its run."""

    settings: dict[str, Any]  # of the optimizers and schedulers
    arguments: dict[str, str]  # of the model's layers, the callbacks and the datasets, and other numbers that are read
    code: dict[str, str]  # a digest of each definition
    data: dict[str, dict[str, Any]] | None = None


def read_launch(run: RunFolder, attempt: int | None = None) -> Launch | None:
    """Read the launch of this attempt, by default the one that saved last. Formats 1 and 2 have none."""
    attempt = attempt or (run.lineage[-1].attempt if run.lineage else None)
    return checked(read_object(run.storage, f"{attempt_folder(attempt)}/{LAUNCH_FILE}"), Launch) if attempt else None


def was_refused(run: RunFolder) -> bool:
    """Tell whether a resume has been refused since the run last saved."""
    since = (files for files in run.files if not run.lineage or files.number > run.lineage[-1].attempt)
    return any(events(files, "refused") for files in since)


def runs_beside(spec: RunSpec) -> list[RunFolder]:
    """Return the runs that were started in place of this one. Their ids are its own, with a suffix."""
    if spec.settings.run.id and spec.settings.resume.on_mismatch != "new":
        return []
    ids = (
        other for other in spec.root.folders(spec.name) if re.fullmatch(rf"{re.escape(spec.id)}-[0-9a-f]{{4}}", other)
    )
    return list(filter(None, (find_folder(replace(spec, id=other).storage) for other in sorted(ids))))


def id_beside(spec: RunSpec, launch: Launch, taken: list[RunFolder]) -> str:
    """Name a new run after its launch, so that the same launch finds it even before it has saved."""
    used, text = {run.id for run in taken if run.lineage}, json.dumps(asdict(launch), sort_keys=True)
    while (run_id := f"{spec.id}-{xxhash.xxh32_hexdigest(text.encode())[:4]}") in used:
        text += " "
    return run_id
