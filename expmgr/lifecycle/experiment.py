"""Holds a checked config and the run that it names. Every entry point starts from this."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from expmgr import console
from expmgr.config import hydra_job, overrides, plain
from expmgr.config.overrides import with_overrides
from expmgr.config.secrets import MASK
from expmgr.errors import ConfigError, ExpmgrError, MismatchError, explained_io_errors
from expmgr.lifecycle import claim, finalize, provisional, trials
from expmgr.lifecycle.acquire import announce_finished
from expmgr.lifecycle.drill_orders import DrillOrders
from expmgr.lifecycle.outputs import Outputs
from expmgr.lifecycle.pinning import Pinning
from expmgr.platforms import detect_platform
from expmgr.runs.folder import RunFolder, find_folder
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.manifest import STATE_FILE
from expmgr.runs.format.mlflow_link import read_link
from expmgr.runs.format.run_record import read_run_record
from expmgr.runs.identity import launches, provenance, resolution
from expmgr.runs.identity.ids import Identity, run_id
from expmgr.runs.identity.script import Script
from expmgr.runs.identity.spec import RunSpec
from expmgr.runs.identity.ways_on import ways_on
from expmgr.runs.run import Run, open_run
from expmgr.storage import open_storage
from expmgr.tracking.publisher import WAIT_SECONDS, Publisher, Until


class Experiment:
    """Holds a launch's config. ``spec`` is the run that it last named, which a trainer's settings can change."""

    def __init__(self, resolved: Mapping[str, Any], unresolved: Mapping[str, Any], ignore: Iterable[str] = ()) -> None:
        console.show_log()
        self.started, self.platform, self.sweep = time.time(), detect_platform(), hydra_job.sweep_label()
        self.drill, self.found_a_seed = DrillOrders.from_environment(), provenance.is_seeded()
        self.has_drawn_unseeded = provenance.has_drawn_unseeded()
        seed = provenance.seed_in_effect() if resolved.get("seed", 0) is None else resolved.get("seed", 0)
        self.pinning = Pinning()
        if (own_seed := self.pinning.seed(seed)) != seed:
            seed, self.found_a_seed = own_seed, False
        self._unresolved, self._ignore = unresolved, tuple(ignore)
        self._default_name = hydra_job.experiment_choice() or "default"
        self.config = plain.decoded(with_overrides({**resolved, "seed": seed}))  # with its secrets, so never stored
        self.last_seen: RunFolder | None = None  # as `check_launch` read it
        self._is_chosen = False  # the run that was last named
        self._handed_out: dict[str, Path | None] = {}  # by a run that was in doubt, the link that the script was given
        self._watched: dict[Path, provisional.WatchedFiles] = {}
        self._identities: dict[str, Identity] | None = None
        spec = self._spec_with()
        if spec.settings.run.deterministic:  # cuBLAS reads it before its first kernel
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        try:
            spec.root.child(spec.name).check_writable()
        except OSError as error:
            raise ConfigError("run.root", f"{str(error).rstrip('.')}. Choose a root that you can write to.") from None
        self.spec = self._under_stored_id(spec)

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @staticmethod
    def seed_in_effect() -> int:
        """Return the seed that the script has given torch by now, or 0."""
        return provenance.seed_in_effect()

    def name_run(self, trainer: Mapping[str, Any] | None = None, **sections: Any) -> RunSpec:
        """Compute the run's id again, from the config with these trainer settings added and these sections replaced."""
        self.spec, self._is_chosen = self._under_stored_id(self._spec_with(trainer, **sections)), False
        return self.spec

    def fork_from(self, argument: str, checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
        """Return the ``resume`` section for ``name_run``, where a framework's own ``argument`` gives a checkpoint."""
        resume = self.config.get("resume") or {}
        if resume.get("checkpoint") not in (None, os.fspath(checkpoint)):
            raise ConfigError(argument, f"resume.checkpoint is set too, to {resume['checkpoint']}. Give only one.")
        return {"resume": resume | {"checkpoint": os.fspath(checkpoint)}}

    def _spec_with(self, trainer: Mapping[str, Any] | None = None, **sections: Any) -> RunSpec:
        config = with_overrides(self.config | sections)
        config = self.drill.confine(config) if self.drill else config
        defaults = {"default_root": self.platform.default_root, "default_name": self._default_name}
        spec = RunSpec.of(config, self._unresolved, variables=self._ignore, **defaults)
        spec = self._rooted(spec if trainer is None else spec.with_trainer(trainer))
        # The line that a refusal prints is meant for one run. A script's next config must not go on from that one.
        is_pasted = overrides.sets("run.id") and spec.settings.resume.on_mismatch == "warn"
        if is_pasted and Script.current().has_used_for_another_config(spec):
            unnamed = replace(spec.settings, run=replace(spec.settings.run, id=None))
            return replace(spec, id=run_id(spec.identity), settings=unnamed)
        return spec

    def _under_stored_id(self, spec: RunSpec) -> RunSpec:
        with explained_io_errors(spec.root.url):
            return resolution.under_stored_id(spec, partial(self._stored_identities, spec))

    def check_launch(self, world_size: int) -> RunFolder | None:
        """Refuse a launch that may not go on with the run that it names. Returns that run, if it exists."""
        with explained_io_errors(self.spec.storage.url):
            run = self.last_seen = find_folder(self.spec.storage, self.last_seen)
            resolution.check_launch(self.spec, run, world_size)
        return run

    def take_last_seen(self) -> RunFolder | None:
        """Return the run as ``check_launch`` read it, and forget it, so that a later attempt reads the run anew."""
        run, self.last_seen = self.last_seen, None
        return run

    def is_finished(self, world_size: int, *, announce: bool) -> bool:
        try:
            run = self.check_launch(world_size)
        except MismatchError as refusal:  # no attempt's scope is open yet
            if announce and finalize.refused_unclaimed(self.spec, str(refusal)):
                publisher = Publisher(self.spec.storage.url, self.spec.settings.mlflow.tracking_uri)
                publisher.start()
                spared = self.platform.spares_orphans
                publisher.finish(*((5.0, Until.TRIED_IF_STARTED) if spared else (WAIT_SECONDS, Until.DELIVERED)))
            raise
        with explained_io_errors(self.spec.storage.url):
            if run is None or not claim.is_complete(self.spec, run, thorough=False):
                return False
            trained = resolution.last_trained(run)
            assert trained
            script = Script.current()
            has_same_inputs = trained.owner.inputs in ("", provenance.describe_inputs(self.spec.identity))
            edits = launches.edits_by_files(trained.owner, self.spec, script.arguments(self.spec))
            # Only the built model and data can tell whether a change matters, or which of several runs is meant.
            if (run.catalog.accepted and (edits or not has_same_inputs)) or launches.runs_beside(self.spec):
                return False
        if announce:
            announce_finished(run)
        return True

    def is_in_doubt(self, named: RunFolder | None) -> bool:
        """Tell whether the launch may belong to a run other than ``named``, the one that its config names.

        If so, the choice must wait until the optimizers and the data are built.
        """
        spec = self.spec
        may_be_left = named and (resolution.is_finished(spec, named) or spec.settings.resume.on_mismatch == "new")
        is_left = bool(named and may_be_left and named.lineage) or bool(Script.current().finished_runs(spec))
        return is_left or bool(named and trials.stays_pruned(spec, named)) or bool(launches.runs_beside(spec))

    def path(self) -> str:
        """Return the run's location for the script to use. Until the run is chosen for certain, it is a link."""
        spec = self.spec
        with explained_io_errors(spec.storage.url):
            if self._is_chosen or not self.is_in_doubt(find_folder(spec.storage, self.last_seen)):
                return spec.storage.url
        if spec.label not in self._handed_out:
            self._handed_out[spec.label] = self._new_link()
            self.watch_files()
        return str(self._handed_out[spec.label] or spec.storage.url)

    def watch_files(self) -> None:
        """Start watching the run folders that the script may write into by mistake, until ``note_choice`` is called."""
        folders = filter(None, (self.spec.storage.local_path, self._handed_out.get(self.spec.label)))
        for folder in {each.resolve() for each in folders} - self._watched.keys():
            with suppress(OSError):  # a run that cannot be read is not written into either
                if (run := find_folder(open_storage(folder))) and run.state != "running":
                    self._watched[folder] = provisional.WatchedFiles(folder)

    def note_choice(self, named: RunSpec, *, moves_files: bool) -> None:
        """Move what the script has written under ``path`` into the chosen run, and point ``path``'s link there."""
        watched, self._watched, self._is_chosen = self._watched, {}, True
        was_read, link = named.label in self._handed_out, self._handed_out.pop(named.label, None)
        if was_read and not link and named.id != self.spec.id:
            raise MismatchError(
                f"This launch differs from the one that made run {named.label}, so it needs a run of its own, but the "
                "script has already read manager.path, and could overwrite that run's files. "
                "Read manager.path once training has begun, set run.tag for a new run, or "
                + ways_on(named, may_start_anew=False)
            )
        if moves_files and (folder := self.spec.storage.local_path):
            with explained_io_errors(self.spec.storage.url):
                for files in watched.values():
                    files.move_changes(folder)
                if link:
                    folder.mkdir(parents=True, exist_ok=True)
                    provisional.point(link, folder)

    def outputs_of_checkpoint(self, path: str) -> Outputs | None:
        """Return the outputs of the run that holds this checkpoint, or None if it lies in no run."""
        folder, found, rest = path.rpartition(f"/{CHECKPOINTS}/")
        if not (found and rest.rstrip("/").endswith(f"/{STATE_FILE}")):
            return None
        try:
            run = open_storage(folder)
        except ExpmgrError:  # a kind of location that only the framework can open
            return None
        if read_run_record(run) is None:
            return None
        mlflow, link = self.spec.settings.mlflow, read_link(run)
        if link and MASK not in link.tracking_uri:  # it belongs to the store that has it already
            mlflow = replace(mlflow, tracking_uri=link.tracking_uri)
        return Outputs(run, mlflow)

    def stored_uid(self) -> str | None:
        """Return the uid of the run that was last named, if that exists yet."""
        record = read_run_record(self.spec.storage)
        return record.uid if record else None

    def open_run(self) -> Run:
        return open_run(self.spec.storage.url)

    def best_checkpoint(self) -> str:
        if (best := self.open_run().best_checkpoint) is None or best.path is None:
            monitor = self.spec.settings.checkpoint.keep.monitor
            problem = (
                f"no checkpoint has a value for {monitor!r}" if monitor else "is not set, so no checkpoint is best"
            )
            raise ConfigError("checkpoint.keep.monitor", f"{problem}. Set it to a metric that the model logs.")
        return best.path

    def _new_link(self) -> Path | None:
        """Make a link to the run, or return None in a bucket.

        The same launch always gets the same link, since a checkpoint may hold paths under it.
        """
        script, root, folder = Script.current(), self.spec.root.local_path, self.spec.storage.local_path
        if root and folder:
            with suppress(OSError):  # some file systems have no links either
                link = root / provisional.LINKS / script.key(self.spec) / self.spec.label
                if not link.exists():
                    provisional.point(link, folder)
                return link
        return None

    def _rooted(self, spec: RunSpec) -> RunSpec:
        """Resolve a relative root against the launch's folder, since Hydra may change to a new folder each time."""
        written = (spec.settings.run.root or self.platform.default_root).removeprefix("file://")
        if spec.root.local_path is None or (root := Path(written).expanduser()).is_absolute():
            return spec
        return replace(spec, root=open_storage(hydra_job.launch_folder() / root))

    def _stored_identities(self, spec: RunSpec) -> dict[str, Identity]:
        """Return the identities of the stored runs of this name.

        They are read only once, since a run is named several times as its trainer is built.
        """
        if self._identities is None:
            self._identities = resolution.stored_identities(spec.root.child(spec.name))
        return self._identities
