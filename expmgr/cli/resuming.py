"""Implements ``expmgr resume``.

The run folder only says which of the user's own pins is meant, since others may write to it.
"""

import os
import shlex

from expmgr.cli.options import Root, RunName, open_root
from expmgr.cli.output import complain
from expmgr.errors import ExpmgrError
from expmgr.pins import startup
from expmgr.pins.command import Command
from expmgr.pins.store import Pin, Store, run_ref
from expmgr.runs import finding
from expmgr.runs.folder import RunFolder

_BY_HAND = "Launch it by hand. `expmgr show` has its command."


def resume(name: RunName, root: Root = None) -> None:
    """Launch a run's own command, code and config again.

    It exits with the launch's status. Only a run that you have launched can be resumed in this way.
    """
    from expmgr.config import overrides
    from expmgr.config.secrets import Secrets

    run, store = finding.find(name, open_root(root)), Store()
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
    """Choose the pin of the attempt that saved last. A later one may have been refused, or have crashed at once."""
    numbers = store.attempts(run.path, run.record.uid)
    if not numbers:
        raise ExpmgrError(
            f"{store.folder} has no code of run {run.label}. It was launched by another user, on another machine, in "
            f"another folder, from a notebook or with run.pin_code=false. {_BY_HAND}"
        )
    saved = run.lineage[-1].attempt if run.lineage else numbers[-1]
    if (number := saved if saved in numbers else numbers[-1]) != saved:
        complain(f"Attempt {saved}, which saved last, is not in your store. This is the launch of attempt {number}.")
    return store.find(run_ref(run.path, run.record.uid, number)) or ""


def _command_of(pin: Pin) -> Command:
    starts_the_agent = pin.torchrun is not None and "TORCHELASTIC_RUN_ID" not in os.environ
    if command := Command.parse((pin.torchrun if starts_the_agent else pin.command) or [], pin.folder):
        return command
    if starts_the_agent:
        advice = "give torchrun its options, followed by `--no-python expmgr resume RUN`"
        raise ExpmgrError(f"Run {pin.label} was launched by torchrun on several machines. On each, {advice}.")
    raise ExpmgrError(f"Run {pin.label} was started as a function, and has no command of its own. Submit it again.")
