"""Tells which jobs this process belongs to, and finds the pin that one of them has left for its next start."""

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from expmgr.pins.command import Command

if TYPE_CHECKING:
    from expmgr.pins.store import Store

# Set for `srun --pty` and for a notebook's kernel: the job is someone's session, and not this training.
_SESSION_VARIABLES = ("SLURM_PTY_PORT", "JPY_PARENT_PID")


def is_in_a_session(environment: Mapping[str, str]) -> bool:
    return os.isatty(0) or any(name in environment for name in _SESSION_VARIABLES)


def current(*, restarted: bool = False) -> list[tuple[str, ...]]:
    """Identify each job (torchrun, submitit or Slurm) that this process belongs to, innermost first.

    With ``restarted``, a Slurm job is listed only if Slurm has restarted it.
    """
    get, found = os.environ.get, list[tuple[str, ...]]()
    if error_file := get("TORCHELASTIC_ERROR_FILE"):  # in AGENT/attempt_N/RANK/, where AGENT has a random name
        found.append(("torchrun", error_file.rsplit(os.sep, 3)[0]))
    if local_job := get("SUBMITIT_LOCAL_JOB_ID"):
        found.append(("submitit", local_job, sys.orig_argv[-1]))  # its folder, since the id is a process's
    is_by_slurm = get("SLURM_RESTART_COUNT", "0") != "0" and not is_in_a_session(os.environ)
    if (job := get("SLURM_JOB_ID")) and (is_by_slurm or not restarted):
        found.append(("slurm", get("SLURM_CLUSTER_NAME", ""), get("SLURM_SUBMIT_DIR", ""), job))  # an array task's own
    return found


def slurm_start() -> str:
    """Return a string that identifies this start of the Slurm job.

    It includes the start time, since the restart count may be inherited from the job that submitted this one.
    """
    return " ".join(os.environ.get(name, "") for name in ("SLURM_RESTART_COUNT", "SLURM_JOB_START_TIME"))


def refs(command: Command, *, restarted: bool = False) -> list[tuple[str, str]]:
    """Return the names under which the store may hold this job's code, each with the kind of job.

    The names for the exact command come first. Those for the program alone follow, since a job may give other arguments
    at each start.
    """
    from expmgr.pins.store import job_ref

    commands = (command.shared_by_ranks, command.target)
    return [(job[0], job_ref(job, words)) for words in commands for job in current(restarted=restarted)]


def last_pin(store: "Store", command: Command) -> str | None:
    """Return the digest of the pin that an earlier start of the job has trained with.

    A second launch within one start of a Slurm job was not made by the scheduler, and so has none.
    """
    for kind, ref in refs(command, restarted=True):
        if digest := store.find(ref):
            return None if kind == "slurm" and store.load(digest).slurm_start == slurm_start() else digest
    return None
