"""Keeps each attempt's command, code and config as a *pin* in the user's store, so that it can be launched again."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from expmgr.config import hydra_job, overrides
from expmgr.config.secrets import variables_behind
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.acquire import StartPlan
from expmgr.lifecycle.group import Group
from expmgr.pins import jobs, startup
from expmgr.pins.command import Command
from expmgr.pins.store import Pin, Store, digest_of, job_ref, run_ref
from expmgr.pins.writes import watch
from expmgr.platforms.torchrun import agent_command
from expmgr.runs.folder import find_folder
from expmgr.runs.identity import own_files, provenance
from expmgr.runs.identity.script import Script
from expmgr.runs.identity.spec import RunSpec
from expmgr.storage import open_storage

log = logging.getLogger(__name__)


class Pinning:
    """Pins the launches of one manager. Make it early: it reads the files, which may be edited while a model loads."""

    _is_the_first: ClassVar[bool] = True  # in this process

    def __init__(self) -> None:
        self._is_first, Pinning._is_the_first = Pinning._is_the_first, False
        self._command, pin = _own_command(), startup.pin
        then = Command.parse(pin.command, pin.folder) if pin and pin.command and pin.seed is not None else None
        # Lightning adds arguments for the ranks that it starts.
        wanted, now = (each.shared_by_ranks if each else [] for each in (then, self._command))
        self._repeated = pin if self._is_first and wanted and now[: len(wanted)] == wanted else None
        self._configs = own_files.note_launch(self._command, hydra_job.config_files()) if self._command else {}

    def seed(self, given: int) -> int:
        """Return the seed to use: that of the run which this launch continues, if the script has drawn another."""
        if (pin := self._repeated) is None or pin.seed is None or pin.seed == given:
            return given
        # A job may go through several seeds, and so be at an earlier or a later run than that one.
        is_known = any(Store().find(ref) is not None for ref in _seed_refs(given))
        if startup.RESUMING not in os.environ and (is_known or _has_ended(pin)):
            return given
        log.info("The script chose seed %s this time. Run %s keeps its original seed, %d.", given, pin.label, pin.seed)
        return pin.seed

    def check_run(self, spec: RunSpec) -> None:
        """Refuse to train any run but the one that ``expmgr resume`` was asked for."""
        pin = self._repeated if self._is_first and startup.RESUMING in os.environ else None
        if pin and pin.location != spec.storage.url:
            raise ExpmgrError(
                f"The stored command of run {pin.label} now leads to {spec.storage.url}, so it does not train. The "
                "script reads something that has changed, such as a file or an environment variable. Put that back."
            )

    def keep(self, spec: RunSpec, plan: StartPlan, seed: int, *, writes: bool) -> None:
        """Store this attempt's command, code and config, so that it can be launched again.

        Training does not depend on that, so a failure only warns.
        """
        is_first, self._is_first, store = self._is_first, False, Store()
        if not (writes and self._command):
            return
        location, refs = spec.storage.url, [ref for _, ref in jobs.refs(self._command)]
        try:
            if not spec.settings.run.pin_code:
                with suppress(OSError):
                    store.forget(location, plan.run_uid)
                    for ref in refs:
                        store.drop(ref)
                return
            if seed_refs := _seed_refs(seed):
                store.point(seed_refs)
            if not plan.attempt:
                return
            pin, contents = self._pin_of(spec, self._command, seed if is_first else None)
            store.keep(pin, contents, refs := [*refs, run_ref(location, plan.run_uid, plan.attempt)])
            _drop_what_is_written(pin, refs)
        except OSError as error:
            cost = "So a restarted job runs the checkout, and `expmgr resume` cannot repeat this launch."
            fix = "XDG_STATE_HOME says where it is kept, and run.pin_code=false turns that off."
            log.warning("The code of this launch is not kept: %s. %s %s", str(error).rstrip("."), cost, fix)
            return
        with suppress(OSError):  # another launch may be cleaning too
            # This attempt may yet be refused, so the pin of the one that it goes on from stays.
            store.forget(location, plan.run_uid, before=plan.checkpoint.attempt if plan.checkpoint else plan.attempt)
            store.clean_daily()

    def _pin_of(self, spec: RunSpec, command: Command, seed: int | None) -> tuple[Pin, list[bytes]]:
        callers = Script.current().callers()  # submitit brings a script's function without importing the script
        given = (Path(frame.f_code.co_filename) for frame in callers)
        contents = own_files.own_files(given, self._configs, Path(command.folder))
        files = {str(path): digest_of(content) for path, content in contents.items()}
        files |= {os.path.realpath(path): digest for path, digest in files.items()}
        names = (overrides.VARIABLE, "PYTHONPATH", *variables_behind(spec.identity, spec.unresolved))
        pin = Pin(
            label=spec.label,
            location=spec.storage.url,
            python=sys.executable,
            folder=command.folder,
            files=(startup.pin.files if startup.pin else {}) | files,
            command=_command_of_the_run(command),
            torchrun=(agent := agent_command()) and startup.as_given(agent),
            variables={name: os.environ.get(name) for name in names},
            secrets=spec.settings.run.secrets,
            git_commit=provenance.git_commit(),
            slurm_start=jobs.slurm_start(),
            seed=seed,
        )
        return pin, list(contents.values())


def check_ranks(group: Group) -> None:
    """Refuse a launch in which some ranks run stored code, and others an edited checkout."""
    lacks_a_pin, differs = group.all_reduce_max([startup.pin is None, bool(startup.changed)])
    if lacks_a_pin and differs:
        raise ExpmgrError(
            "The checkout has changed, and only some of the machines have the code that this job last trained with. "
            "Set XDG_STATE_HOME to a folder that all of them share, and submit the job again."
        )


def _drop_what_is_written(pin: Pin, refs: list[str]) -> None:
    """Remove a file from the stored code (pin) as soon as the script writes to it.

    Such a file is an output, and a restarted job would otherwise read an old copy of, say, results.yaml.
    """

    def drop(written: str) -> None:
        paths = written, os.path.realpath(written)
        for path in paths:
            pin.files.pop(path, None)
        if startup.overlay:
            startup.overlay.release(paths)
        with suppress(OSError):
            Store().keep(pin, (), refs)

    hydras = {name(path) for path in hydra_job.config_files() for name in (os.path.abspath, os.path.realpath)}
    watch((path for path in pin.files.keys() - hydras if not path.endswith(".py")), drop)


def _seed_refs(seed: int) -> list[str]:
    return [job_ref(job, seed) for job in jobs.current()]


def _has_ended(pin: Pin) -> bool:
    with suppress(OSError, ExpmgrError):
        return (run := find_folder(open_storage(pin.location))) is None or run.state in ("finished", "pruned")
    return True


def _own_command() -> Command | None:
    """Return this process's command, or None in a notebook. A ``multiprocessing`` worker gives its parent's."""
    main = vars(sys.modules["__main__"])
    if "get_ipython" in main or not (main.get("__spec__") or main.get("__file__")):
        return None
    program = ["-m", main["__spec__"].name] if main.get("__spec__") else [main["__file__"]]
    return startup.command or Command.parse([*program, *sys.argv[1:]], str(hydra_job.launch_folder()))


def _command_of_the_run(command: Command) -> list[str] | None:
    """Return the command that launches this run again. For a job of a Hydra sweep, it runs that job alone."""
    job, script = hydra_job.arguments_of_a_sweeps_job(), Script.current()
    if job is None:
        return None if command.program == ["-m", "submitit.core._submit"] else command.words
    if script.is_a_whole_config:
        return ["-m", "expmgr.train", *job]
    top = script.callers()[-1]
    if top.f_code.co_name == "<module>":
        return [*command.options, *command.program, *job]
    return [top.f_code.co_filename, *job] if top.f_globals.get("__name__") == "__main__" else None
