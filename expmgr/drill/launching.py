"""Starts the drilled command. Each launch is a new process, as after a preemption, so even a set's order varies."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from expmgr.errors import ConfigError, ExpmgrError

# Runs a command, or `python -m expmgr.train` with overrides, under further variables. Gives its status and output.
Launcher = Callable[[list[str], dict[str, str]], tuple[int, str]]

_OPTION_OR_OVERRIDE = re.compile(r"[-+~]|[^=]+=")
# They name things in the user's store, which the drill's own does not have.
_WITHHELD = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")


def is_command(arguments: list[str]) -> bool:
    """Tell whether the arguments are a command to run, and not Hydra options and overrides for ``expmgr.train``."""
    return bool(arguments and (shutil.which(arguments[0]) or not _OPTION_OR_OVERRIDE.match(arguments[0])))


def overrides_in(arguments: list[str]) -> dict[str, str]:
    """Return the keys that the user has set for the drill itself. A command's own arguments do not count."""
    if is_command(arguments):
        return {}
    if {"-m", "--multirun"} & set(arguments):
        raise ConfigError("--multirun", "a drill takes one experiment. Give each key one value.")
    pairs = (argument.lstrip("+").partition("=") for argument in arguments)
    return {key: value for key, equals, value in pairs if equals}


def completed(arguments: list[str], root: Path, steps: int) -> list[str]:
    """Add the drill's root and length to Hydra overrides, for keys that interpolate them. A command stays as it is."""
    if is_command(arguments):
        return arguments
    length = [] if "trainer.max_steps" in overrides_in(arguments) else [f"trainer.max_steps={steps}"]
    return [*arguments, *length, f"run.root={json.dumps(str(root), ensure_ascii=False)}"]


def muted_trackers(scratch: Path) -> dict[str, str]:
    """Return environment variables that keep a script's own MLflow and W&B calls away from the user's servers."""
    return {"MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}", "WANDB_MODE": "disabled"}


def launch_process(arguments: list[str], variables: dict[str, str]) -> tuple[int, str]:
    command = arguments if is_command(arguments) else [sys.executable, "-m", "expmgr.train", *arguments]
    try:
        done = subprocess.run(
            command,
            env={name: value for name, value in os.environ.items() if name not in _WITHHELD} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ExpmgrError(
            f"{command[0]!r} cannot be run: {error.strerror}. Give the command as you would type it, "
            "as in `expmgr drill -- python train.py`, or overrides such as +exp=NAME."
        ) from None
    return done.returncode, done.stdout
