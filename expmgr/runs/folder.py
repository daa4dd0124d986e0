"""Opens a run folder for reading."""

import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from expmgr.config.schema import KeepConfig
from expmgr.config.tree import flatten
from expmgr.errors import ExpmgrError
from expmgr.runs.format.artifacts import REPLACED_FILE
from expmgr.runs.format.catalog import CHECKPOINTS, Catalog, read_catalog
from expmgr.runs.format.journal import METRICS, JournalReader, Line
from expmgr.runs.format.manifest import STATE_FILE, Manifest
from expmgr.runs.format.mlflow_link import LINK_FILE
from expmgr.runs.format.packs import PACKS
from expmgr.runs.format.records import (
    ATTEMPTS,
    RUN_FILE,
    Origin,
    Owner,
    RunRecord,
    read_config,
    read_json,
    sound_settings,
)
from expmgr.runs.format.refusals import REFUSALS_FILE
from expmgr.runs.format.results import RESULTS, Result, distinct_values, read_results
from expmgr.runs.format.run_record import check_uid, read_run_record
from expmgr.runs.history import history
from expmgr.runs.history.curves import FirstValues
from expmgr.runs.history.history import Attempt, AttemptFiles, Checkpoint
from expmgr.runs.history.reading import SUMMARY_FILE, AttemptsReader
from expmgr.runs.retention import KeepBest
from expmgr.storage import Storage, open_storage

# Each `expmgr prune` records what it has removed in a file here, since only an attempt may write to a journal.
PRUNES = "prunes"
# What expmgr keeps at the top of a run folder. Any other name there is the user's.
RESERVED_NAMES = (
    *(RUN_FILE, LINK_FILE, REFUSALS_FILE, REPLACED_FILE, SUMMARY_FILE),
    *(ATTEMPTS, CHECKPOINTS, PACKS, PRUNES, RESULTS),
)
_KEEP_KEYS = {f"checkpoint.keep.{name}": name for name in vars(KeepConfig())}


class Point(NamedTuple):
    step: int
    value: float
    time: float
    attempt: int


class RunFolder:
    """Reads a run's files when first asked, and works out its history from them. ``Run`` is its public view."""

    def __init__(self, storage: Storage, record: RunRecord) -> None:
        self.storage, self.stored = storage, record
        self._reader, self._manifests = AttemptsReader(storage), dict[str, Manifest]()  # `reopened` passes these on
        self.path: str = storage.url
        # By its place, since a folder that was copied or renamed still has its old name inside.
        parent, _, self.id = storage.url.rpartition("/")
        self.name = parent.rpartition("/")[2]
        self.label = f"{self.name}/{self.id}"
        self.origin: Origin | None = record.origin

    @cached_property
    def record(self) -> RunRecord:
        """The run's ``run.json``, with its uid checked against a checkpoint.

        That check costs a request, so ``ls`` uses ``stored`` instead.
        """
        check_uid(self.storage, self.stored, history.unpruned(self.files))
        return self.stored

    @property
    def updated(self) -> float:
        return self.attempts[-1].ended if self.attempts else self.stored.created

    @cached_property
    def attempts(self) -> list[Attempt]:
        return history.attempts_of(self.files)

    @cached_property
    def state(self) -> str:
        return history.state(self.attempts)

    @cached_property
    def step(self) -> int:
        """The step that training has reached; for a run that has stopped, the one it would go on from."""
        reached = (a.last_step - a.steps_lost for a in reversed(self.attempts) if a.last_step is not None)
        return next(reached, 0)

    @property
    def preemptions(self) -> int:
        """The number of attempts that were preempted. Those killed without a notice have the outcome ``lost``."""
        return history.outcomes(self.attempts, "preempted")

    @cached_property
    def steps_lost(self) -> int:
        return sum(attempt.steps_lost for attempt in self.attempts)

    @property
    def goodput(self) -> float:
        """The share of the attempts' time that went into steps that were kept."""
        return history.goodput(self.attempts)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that are kept, oldest first."""
        return [self._describe(manifest) for manifest in self.catalog.accepted]

    @cached_property
    def lineage(self) -> list[Checkpoint]:
        """Every checkpoint ever committed, pruned ones too, oldest first."""
        known = {
            line["name"]: Checkpoint(
                path=None,
                attempt=files.number,
                created=line["time"],
                finite=line.get("finite", True),
                **{key: line[key] for key in ("name", "step", "reason", "parent", "epoch", "metrics", "exact", "size")},
            )
            for files in self.files
            for line in history.events(files, "checkpoint")
        }
        known |= {checkpoint.name: checkpoint for checkpoint in self.checkpoints}
        return sorted(known.values(), key=lambda checkpoint: (checkpoint.attempt, checkpoint.step, checkpoint.created))

    @property
    def latest_checkpoint(self) -> Checkpoint | None:
        return self._describe(self.catalog.accepted[-1]) if self.catalog.accepted else None

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The kept checkpoint with the best value of ``checkpoint.keep.monitor``, if there is one."""
        best = KeepBest(1, self.keep.monitor, self.keep.mode).keep(self.catalog.accepted)
        return self._describe(best[0]) if best else None

    def metrics(self) -> dict[str, list[Point]]:
        """Return one curve for each metric. If a step was trained twice, its first value is kept."""
        curves: dict[str, list[Point]] = {}
        first = FirstValues()
        for files in self.files:
            for line in JournalReader(self.storage, files.number, METRICS).read():
                for name, value in first.admit(files.number, line).items():
                    curves.setdefault(name, []).append(Point(line["x"], value, line["time"], files.number))
        for name, value, result in distinct_values(self.results):
            point = Point(result.step, value, result.time, self.files[-1].number if self.files else 0)
            bisect.insort(curves.setdefault(name, []), point, key=lambda point: point.step)
        return curves

    @cached_property
    def results(self) -> list[Result]:
        return read_results(self.storage)

    @property
    def replaced_settings(self) -> dict[str, Any]:
        """The values that a fork has taken from its source, by the keys of its config that they replace."""
        lines = (line for files in reversed(self.files) for line in history.events(files, "in_effect"))
        return dict(next(lines, {}).get("settings", {}))

    @cached_property
    def settings_in_effect(self) -> dict[str, Any]:
        """The keys that decide the result, as last trained with."""
        return ((self.owner.identity if self.owner else {}) or self.stored.identity) | self.replaced_settings

    @cached_property
    def files(self) -> list[AttemptFiles]:
        return self._reader.read()

    @cached_property
    def saves(self) -> list[Line]:
        """The journals' ``checkpoint`` events, oldest first."""
        return [line for files in self.files for line in history.events(files, "checkpoint")]

    @cached_property
    def catalog(self) -> Catalog:
        committed, removed = history.unpruned(self.files), history.pruned(self.files)
        read = partial(read_catalog, self.storage, self.record.uid, built_on=history.built_on(self.files))
        catalog = read(committed, removed, known=self._manifests)
        # A prune is recorded before it removes anything, so by now its record is there.
        while (catalog.damaged or catalog.debris) and (pruned := self.pruned_by_command() - removed):
            committed, removed = committed - pruned, removed | pruned
            catalog = read(committed, removed, known={each.name: each for each in catalog.accepted})
        return catalog

    def pruned_by_command(self) -> set[str]:
        records = (read_json(self.storage, f"{PRUNES}/{key}") or {} for key in self.storage.files(PRUNES))
        return {name for record in records for name in record.get("names", [])}

    def reopened(self, storage: Storage | None = None) -> "RunFolder":
        """Return the run as it stands now, without reading again what cannot have changed."""
        run = RunFolder(storage or self.storage, self.stored)
        run.record, run._reader = self.record, self._reader.continued(run.storage, vars(self).get("files", []))
        run._manifests = {each.name: each for each in self.catalog.accepted} if "catalog" in vars(self) else {}
        return run

    def summarize(self) -> None:
        self._reader.summarize(self.files)

    @property
    def owner(self) -> Owner | None:
        """The owner record of the last attempt that has a readable one."""
        return next((files.owner for files in reversed(self.files) if files.owner.pid), None)

    @cached_property
    def keep_history(self) -> list[KeepConfig]:
        """Each attempt's ``checkpoint.keep``, oldest first. A damaged record is filled in from other files."""
        found, values = [], dict[str, Any]()
        for files in self.files:
            settings = files.owner.settings
            if not settings.keys() >= _KEEP_KEYS.keys():
                settings = sound_settings(flatten(read_config(self.storage, files.number) or {})) | settings
            values |= {name: settings[key] for key, name in _KEEP_KEYS.items() if key in settings}
            found.append(KeepConfig(**values))
        return found

    @cached_property
    def keep(self) -> KeepConfig:
        """The ``checkpoint.keep`` settings of the last attempt.

        If no checkpoint has a value for their ``monitor``, the rule for best checkpoints comes from the last attempt
        whose monitor some checkpoint has.
        """
        last = self.keep_history[-1] if self.keep_history else KeepConfig()
        logged = {name for line in self.saves for name in line["metrics"]}
        scoring = next((keep for keep in reversed(self.keep_history) if keep.monitor in logged), last)
        return last if scoring is last else replace(scoring, last=last.last, every_steps=last.every_steps)

    def _describe(self, manifest: Manifest) -> Checkpoint:
        shared = ("name", "step", "attempt", "reason", "parent", "epoch", "metrics", "exact", "size", "created")
        path = f"{self.path}/{CHECKPOINTS}/{manifest.name}/{STATE_FILE}"
        return Checkpoint(
            path=path,
            finite=manifest.finite,
            incremental=manifest.layout == "incremental",
            **{key: getattr(manifest, key) for key in shared},
        )


def open_folder(path: str | Path) -> RunFolder:
    """Open ``<root>/<name>/<id>``, in a folder or a bucket."""
    storage = open_storage(path)
    if (run := find_folder(storage)) is None:
        raise ExpmgrError(f"{storage.url} is not a run: it has no {RUN_FILE}. `expmgr ls` lists the runs of a root.")
    return run


def find_folder(storage: Storage, earlier: RunFolder | None = None) -> RunFolder | None:
    """Open the run in this storage, or return None. What ``earlier`` has read of the same run is reused."""
    record = read_run_record(storage)
    if earlier and (earlier.path, earlier.stored) == (storage.url, record):
        return earlier.reopened(storage)
    return RunFolder(storage, record) if record else None


def run_folders(root: Storage) -> Iterator[str]:
    """Yield every ``<name>/<id>`` under a root that may be a run."""
    for name in root.folders(""):
        with suppress(PermissionError):  # lost+found, or another user's runs
            yield from [f"{name}/{run_id}" for run_id in root.folders(name)]


def readable_folders(
    root: Storage, folders: Iterable[str], *, skipping: type[Exception] = ExpmgrError
) -> Iterator[RunFolder]:
    """Yield the runs in these folders, without those that are damaged or raise ``skipping``."""
    for folder in folders:
        with suppress(ExpmgrError, skipping):  # another run's trouble is not this one's
            if run := find_folder(root.child(folder)):
                yield run
