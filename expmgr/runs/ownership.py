"""Gives a run one writer, using only create-only files: whoever creates the next attempt's owner file owns it."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import psutil

from expmgr.errors import ExpmgrError
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.journal import EVENTS, JournalReader, Line
from expmgr.runs.format.manifest import parse_name
from expmgr.runs.format.records import (
    HEARTBEAT_FILE,
    OWNER_FILE,
    Owner,
    attempt_folder,
    attempt_numbers,
    encode,
    read_json,
    read_owner,
)
from expmgr.storage import Storage

log = logging.getLogger(__name__)

# An owner that has been silent this long is taken for dead. Being wrong is safe: it is fenced off.
LEASE_SECONDS = 30.0
_POLL_SECONDS = 0.2


def heartbeat_seconds(run: Storage) -> float:
    """Return the seconds between heartbeats. They are further apart in a bucket, where requests cost money."""
    return 1.0 if run.local_path else 5.0


def process_mark(pid: int) -> str:
    """Identify a process by its boot, pid namespace and start time. A pid is reused, and means nothing in a pod."""
    return f"{_pid_space()} {_seconds_from_boot_to_start(pid):.2f}"


def is_known_dead(owner: Owner) -> bool:
    return _status(owner) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def is_starting_up(owner: Owner, events: Iterable[Line]) -> bool:
    """Tell whether the owner is a live process on this machine that has not begun to train.

    Such a process may miss its heartbeats, since a library that reads data or builds a model can keep the interpreter's
    lock for minutes. This process itself is left out: an attempt that it has abandoned must not lock it out.
    """
    if owner.pid == os.getpid() or any(line.get("event") == "training" for line in events):
        return False
    return _status(owner) in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING, psutil.STATUS_DISK_SLEEP)


def last_heartbeat(run: Storage, number: int, owner: Owner) -> float:
    """Return when the owner last gave a sign of life. The claim is the first, and may come long after its start."""
    for name in (HEARTBEAT_FILE, OWNER_FILE):
        if (beat := (read_json(run, f"{attempt_folder(number)}/{name}") or {}).get("time")) is not None:
            return beat
    return owner.started


def describe(owner: Owner) -> str:
    return f"process {owner.pid} on {owner.host}" + (f", {owner.platform} job {owner.job_id}" if owner.job_id else "")


def wait_until_free(run: Storage, patience: float, check_notice: Callable[[], None]) -> int:
    """Wait for the newest attempt to end or to fall silent, and return the number that the next one takes."""
    number = max(attempt_numbers(run), default=0)
    # An empty folder is that of a launch that is about to claim, or died trying. A full one takes long to list.
    while number and not (read_owner(run, number) or run.files(attempt_folder(number))):
        number -= 1
    # A platform's uploader may have brought back an attempt's checkpoints without its folder.
    for name in run.folders(CHECKPOINTS):
        if (parsed := parse_name(name)) and parsed[1] > number and run.files(f"{CHECKPOINTS}/{name}"):
            number = parsed[1]
    owner = read_owner(run, number)
    if owner is None:
        return number + 1
    journal, events = JournalReader(run, number, EVENTS), list[Line]()
    began = heard = time.monotonic()
    beat, announced = last_heartbeat(run, number, owner), False
    while not is_known_dead(owner):
        events += journal.read()
        if any(line.get("event") == "ended" for line in events):
            break
        if not announced:
            log.info("Attempt %d (%s) has not ended. Waiting for it to leave.", number, describe(owner))
            announced = True
        if (latest := last_heartbeat(run, number, owner)) != beat or is_starting_up(owner, events):
            beat, heard = latest, time.monotonic()
        silence = time.monotonic() - heard
        # The owner's clock may differ from ours, so an old stamp counts only once a beat has been missed as well.
        if silence > LEASE_SECONDS or (time.time() - beat > LEASE_SECONDS and silence > 2 * heartbeat_seconds(run)):
            log.warning("Attempt %d has fallen silent. Taking the run over.", number)
            break
        if heard > began and silence < 2 * heartbeat_seconds(run) and time.monotonic() - began > patience:
            raise ExpmgrError(
                f"{run.url} is being trained by attempt {number} ({describe(owner)}). "
                "Wait for it, end it with `expmgr stop`, or set run.tag for a second run."
            )
        check_notice()
        time.sleep(_POLL_SECONDS * heartbeat_seconds(run))
    return number + 1


def try_claim(run: Storage, number: int, owner: Owner) -> bool:
    try:
        run.create(f"{attempt_folder(number)}/{OWNER_FILE}", encode(asdict(owner) | {"time": time.time()}))
    except FileExistsError:
        return False
    return True


def is_taken_over(run: Storage, number: int) -> bool:
    return run.exists(f"{attempt_folder(number + 1)}/{OWNER_FILE}")


def is_claim_gone(run: Storage, number: int, owner: Owner | None) -> bool:
    """Tell whether the attempt's owner file was deleted, or is now that of a new run in the same place.

    A file that is only garbled still counts as the claim.
    """
    if (found := read_owner(run, number)) is None:
        return not run.exists(f"{attempt_folder(number)}/{OWNER_FILE}")
    return owner is not None and (found.started, found.pid) != (owner.started, owner.pid)


def _status(owner: Owner) -> str | None:
    """Return psutil's status of the owner's process, or None if this machine cannot tell."""
    if owner.host != socket.gethostname() or owner.process.rpartition(" ")[0] != _pid_space():
        return None
    try:
        status = psutil.Process(owner.pid).status()
        return str(status if process_mark(owner.pid) == owner.process else psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return str(psutil.STATUS_DEAD)
    except (psutil.AccessDenied, ValueError, OverflowError):  # the last two for a number that is no pid
        return None


def _seconds_from_boot_to_start(pid: int) -> float:
    """Return when a process started, in seconds since boot.

    psutil goes by the wall clock, and setting that would make a live owner look like another process.
    """
    try:
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    except (OSError, IndexError):
        return psutil.Process(pid).create_time() - psutil.boot_time()
    return int(ticks) / os.sysconf("SC_CLK_TCK")


def _pid_space() -> str:
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{psutil.boot_time():.0f}"
