"""Implements the commands that act on a training: ``stop``, ``drill`` and ``resume``."""

import os
import shlex
import sys
import time

import click

from expmgr.cli.options import RUN_HELP, json_option, root_option, run_argument, runs_command
from expmgr.cli.output import complain, print_json, say
from expmgr.errors import ExpmgrError
from expmgr.pins import startup
from expmgr.pins.command import Command
from expmgr.pins.store import Pin, Store, run_ref
from expmgr.reports import wording
from expmgr.runs import finding, ownership
from expmgr.runs.folder import RunFolder
from expmgr.runs.format.records import STOP_FILE, attempt_folder, encode
from expmgr.storage import Storage

_BY_HAND = "Launch it by hand. `expmgr show` has its command."


@runs_command
@run_argument
@click.option("--wait", is_flag=True, help="Return once the attempt has ended.")
def stop(name: str, wait: bool, root: Storage, as_json: bool) -> None:
    """Have a running attempt save and leave.

    It exits with 130 and is not requeued. The same command resumes it.
    """
    run = finding.find(name, root)
    if run.state != "running":
        raise ExpmgrError(f"{run.label} is not running, so there is nothing to stop. Its state is {run.state}.")
    index, attempt = len(run.attempts) - 1, run.attempts[-1]
    run.storage.write(f"{attempt_folder(attempt.number)}/{STOP_FILE}", encode({"time": time.time()}))
    if not as_json:
        say(f"Asked attempt {attempt.number} of {run.label}, on {wording.place(attempt)}, to save and leave.")
    while wait and attempt.outcome == "running":
        time.sleep(ownership.heartbeat_seconds(run.storage) / 4)
        run = run.reopened()
        attempt = run.attempts[index]
    if as_json:
        print_json({"id": run.id, "attempt": attempt.number, "outcome": attempt.outcome, "step": run.step})
    elif wait:
        say(wording.headline(run))


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", metavar="[-- COMMAND | OVERRIDES]", nargs=-1)
@click.option("--steps", type=click.IntRange(min=1), help="How many optimizer steps to train.")
@click.option("--root", help="Where to put the drill's runs.")
@json_option
def drill(arguments: tuple[str, ...], steps: int | None, root: str | None, as_json: bool) -> None:
    """Check that an experiment resumes exactly.

    Give any command that trains with expmgr, or what follows `python -m expmgr.train`.
    """
    from expmgr.drill import command

    sys.exit(command(list(arguments), as_json=as_json, steps=steps, root=root))


@click.command(epilog=RUN_HELP)
@run_argument
@root_option
def resume(name: str, root: Storage) -> None:
    """Launch a run's own command, code and config again.

    It exits with the launch's status. Only a run that you have launched can be resumed in this way.
    """
    from expmgr.config import overrides
    from expmgr.config.secrets import Secrets

    run, store = finding.find(name, root), Store()
    try:
        digest = _digest_of(run, store)
        changed = startup.changed_files(store, pin := store.load(digest))
    except OSError as error:
        raise ExpmgrError(f"The stored code of run {run.label} cannot be read: {error}. {_BY_HAND}") from None
    command = _command_of(pin)
    for needed in (pin.python, pin.folder):
        if not os.path.exists(needed):
            raise ExpmgrError(f"Run {run.label} was launched with {needed}, which is not there. {_BY_HAND}")
    os.chdir(pin.folder)
    complain(f"In {pin.folder}: python {shlex.join(Secrets(tuple(pin.secrets)).mask_command(command.words))}")
    if changed:
        complain(f"{startup.describe_changes(changed)}, so this runs the code and config that it last trained with.")
    settings = " ".join(filter(None, (pin.variables.get(overrides.VARIABLE), os.environ.get(overrides.VARIABLE))))
    for variable, value in (pin.variables | {overrides.VARIABLE: settings or None, startup.RESUMING: "1"}).items():
        os.environ.pop(variable, None)
        os.environ.update({} if value is None else {variable: value})
    startup.hand_down(digest)
    startup.run_pinned(pin.python, command)


def _digest_of(run: RunFolder, store: Store) -> str:
    """Return the digest of the stored code (pin) of the attempt that saved last.

    A later attempt may have been refused, or have crashed at once. The digest comes from the user's private store. The
    run folder only chooses among those, since others may write to it.
    """
    numbers = store.attempts(run.path, run.record.uid)
    if not numbers:
        raise ExpmgrError(
            f"{store.folder} has no code of run {run.label}. It was launched by another user, on another machine, in "
            f"another folder, from a notebook or with run.pin_code=false. {_BY_HAND}"
        )
    saved = run.lineage[-1].attempt if run.lineage else numbers[-1]
    if (number := saved if saved in numbers else numbers[-1]) != saved:
        complain(
            f"Attempt {saved} saved last, but you have no stored code of it. "
            f"Using the code and command of attempt {number} instead."
        )
    return store.find(run_ref(run.path, run.record.uid, number)) or ""


def _command_of(pin: Pin) -> Command:
    starts_the_agent = pin.torchrun is not None and "TORCHELASTIC_RUN_ID" not in os.environ
    if command := Command.parse((pin.torchrun if starts_the_agent else pin.command) or [], pin.folder):
        return command
    if starts_the_agent:
        advice = "give torchrun its options, followed by `--no-python expmgr resume RUN`"
        raise ExpmgrError(f"Run {pin.label} was launched by torchrun on several machines. On each, {advice}.")
    raise ExpmgrError(f"Run {pin.label} was started as a function, and has no command of its own. Submit it again.")
