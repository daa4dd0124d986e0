"""One writer for a run, with nothing but create-only files: whoever makes the next attempt's owner file has it."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from expmgr.errors import ExpmgrError
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.journal import EVENTS, JournalReader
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
    """Requests to a bucket cost money."""
    return 1.0 if run.local_path else 5.0


def process_mark(pid: int) -> str:
    """The kernel boot and pid namespace, then the start time: a pid alone is reused, and means nothing in a pod."""
    return f"{_pid_space()} {_seconds_from_boot_to_start(pid):.2f}"


def is_known_dead(owner: Owner) -> bool:
    if owner.host != socket.gethostname() or owner.process.rpartition(" ")[0] != _pid_space():
        return False
    try:
        return psutil.Process(owner.pid).status() == psutil.STATUS_ZOMBIE or process_mark(owner.pid) != owner.process
    except psutil.NoSuchProcess:
        return True
    except (psutil.AccessDenied, ValueError, OverflowError):  # the last two for a number that is no pid
        return False


def last_heartbeat(run: Storage, number: int, owner: Owner) -> float:
    beat = (read_json(run, f"{attempt_folder(number)}/{HEARTBEAT_FILE}") or {}).get("time")
    stamps = (stamp for stamp in (beat, owner.started) if isinstance(stamp, float) and math.isfinite(stamp))
    return next(stamps, 0.0)


def describe(owner: Owner) -> str:
    return f"process {owner.pid} on {owner.host}" + (f", {owner.platform} job {owner.job_id}" if owner.job_id else "")


def wait_until_free(run: Storage, patience: float, check_notice: Callable[[], None]) -> int:
    """Wait for the newest attempt to end or to fall silent, and return the number that the next one takes."""
    number = max(attempt_numbers(run), default=0)
    while number and not run.files(attempt_folder(number)):  # a launch that is about to claim, or died trying
        number -= 1
    # A platform's uploader may have brought back an attempt's checkpoints without its folder.
    number = max([number, *(parsed[1] for name in run.folders(CHECKPOINTS) if (parsed := parse_name(name)))])
    owner = read_owner(run, number)
    if owner is None:
        return number + 1
    events = JournalReader(run, number, EVENTS)
    began = heard = time.monotonic()
    first_beat = beat = last_heartbeat(run, number, owner)
    announced = False
    while not (is_known_dead(owner) or any(line.get("event") == "ended" for line in events.read())):
        if not announced:
            log.info("Attempt %d (%s) has not ended. Waiting for it to leave.", number, describe(owner))
            announced = True
        if (latest := last_heartbeat(run, number, owner)) != beat:
            beat, heard = latest, time.monotonic()
        silence = time.monotonic() - heard
        # The owner's clock may differ from ours, so an old stamp counts only once a beat has been missed as well.
        if silence > LEASE_SECONDS or (time.time() - beat > LEASE_SECONDS and silence > 2 * heartbeat_seconds(run)):
            log.warning("Attempt %d has fallen silent. Taking the run over.", number)
            break
        if beat != first_beat and silence < 2 * heartbeat_seconds(run) and time.monotonic() - began > patience:
            raise ExpmgrError(
                f"{run.url} is being trained by attempt {number} ({describe(owner)}). "
                "Wait for it, end it with `expmgr stop`, or set run.tag for a second run."
            )
        check_notice()
        time.sleep(_POLL_SECONDS * heartbeat_seconds(run))
    return number + 1


def try_claim(run: Storage, number: int, owner: Owner) -> bool:
    try:
        run.create(f"{attempt_folder(number)}/{OWNER_FILE}", encode(owner))
    except FileExistsError:
        return False
    return True


def is_taken_over(run: Storage, number: int) -> bool:
    return run.exists(f"{attempt_folder(number + 1)}/{OWNER_FILE}")


def is_claim_gone(run: Storage, number: int, owner: Owner | None) -> bool:
    """Whether the attempt's owner file was deleted, or is now that of a new run in the same place.

    One that is only garbled still stands.
    """
    if (found := read_owner(run, number)) is None:
        return not run.exists(f"{attempt_folder(number)}/{OWNER_FILE}")
    return owner is not None and (found.started, found.pid) != (owner.started, owner.pid)


def _seconds_from_boot_to_start(pid: int) -> float:
    """psutil reckons by the wall clock, and setting that would make a live owner look like another process."""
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
