"""Supports Slurm jobs. A signal does not say why it was sent, so the controller is asked."""

import logging
import math
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass

from expmgr.errors import ExpmgrError
from expmgr.pins.jobs import is_in_a_session
from expmgr.platforms.base import Platform
from expmgr.platforms.notices import Notice
from expmgr.platforms.signals import ignore, listened_for

log = logging.getLogger(__name__)

_SCONTROL_SECONDS = 10.0
_DELIVERY_SECONDS = 2.0  # of a signal, with the rounding of Slurm's times


@dataclass(frozen=True)
class Job:
    """Holds the controller's record of a job."""

    id: str  # 12_3 for an array task, whose own number may stand for the whole array
    state: str
    reason: str
    restarts: int
    batch: bool
    partition: str
    preempt_time: int | None
    end_time: int | None
    limited: bool  # if not, the end time means something only once the job is preempted or over

    @classmethod
    def parse(cls, text: str, number: str) -> "Job":
        """Parse the output of ``scontrol show job``, whose times must be seconds since the epoch."""
        for record in re.split(r"^(?=JobId=)", text, flags=re.MULTILINE):
            # Users' own text must not pass for a field: the name ends its line, and the rest comes last.
            fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", re.sub(r"JobName=.*", "", record))))
            if fields.get("JobId") == number:
                return cls(
                    id=f"{fields['ArrayJobId']}_{fields['ArrayTaskId']}" if "ArrayTaskId" in fields else number,
                    state=fields.get("JobState", "unknown"),
                    reason=fields.get("Reason", "None"),
                    restarts=_number(fields.get("Restarts")) or 0,
                    batch=fields.get("BatchFlag") != "0",
                    partition=fields.get("Partition", ""),
                    preempt_time=_number(fields.get("PreemptTime")),
                    end_time=_number(fields.get("EndTime")),
                    limited=fields.get("TimeLimit") != "UNLIMITED",
                )
        raise ExpmgrError(f"scontrol does not list job {number}")


class Slurm(Platform):
    """Asks ``scontrol`` about this job's time limit and cancellation, and requeues it."""

    name = "slurm"
    job_id: str

    def __init__(self, environment: Mapping[str, str]) -> None:
        # Not SLURM_ARRAY_*: a job that an array task has submitted inherits that task's.
        self.job_id = environment["SLURM_JOB_ID"]
        self.restarts = _number(environment.get("SLURM_RESTART_COUNT")) or 0
        self._announced_end = _number(environment.get("SLURM_JOB_END_TIME"))
        self._grace: int | None = None
        self._noticed = math.inf
        self._in_session = is_in_a_session(environment)
        if environment.get("SUBMITIT_EXECUTOR") == "slurm":  # its own handler would leave in mid-step, unsaved
            self.signals = (signal.SIGUSR2,)

    def end_time(self) -> float | None:
        try:
            job = self._job()
        except ExpmgrError as error:
            if self._announced_end is None:
                log.warning("The job's time limit is unknown: %s. Set preemption.max_seconds to stop before it.", error)
            # One that has passed is left over from another job.
            return self._announced_end if (self._announced_end or 0) > time.time() else None
        if job.state != "RUNNING":
            return None
        self.restarts = job.restarts  # SLURM_RESTART_COUNT may be that of the job that submitted this one
        return job.end_time if job.limited else None

    def was_cancelled(self, notice: Notice) -> bool:
        self._noticed = notice.received - _DELIVERY_SECONDS
        try:
            return self._is_cancelled(self._job())
        except ExpmgrError:  # requeue asks again, and reports it
            return False

    def requeue(self) -> bool:
        if self._in_session:
            log.info("Slurm job %s is an interactive session, so it is not requeued.", self.job_id)
            return False
        try:
            return self._requeue(self._job())
        except ExpmgrError as error:
            raise ExpmgrError(
                f"Slurm job {self.job_id} could not be requeued: {error}. Submit it again to go on. "
                "Requeueing needs `sbatch --requeue`, and scontrol inside the job."
            ) from None

    def _requeue(self, job: Job) -> bool:
        if job.restarts > self.restarts:
            log.info("Slurm has already requeued job %s.", job.id)
            return True
        if not job.batch:
            log.info("Slurm job %s was not submitted with sbatch, so it is not requeued.", job.id)
            return False
        # scontrol would bring back a job that was cancelled, or one long over whose variables were inherited.
        if job.state not in ("RUNNING", "COMPLETING") or self._is_cancelled(job):
            log.info("Slurm job %s was cancelled or is over, so it is not requeued.", job.id)
            return False
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
            ignore([signal.SIGTERM])  # a requeue sends it at once
        _scontrol("requeue", job.id)
        log.info("Requeued Slurm job %s.", job.id)
        return True

    def _is_cancelled(self, job: Job) -> bool:
        if job.restarts > self.restarts or job.state not in ("COMPLETING", "CANCELLED") or job.reason == "TimeLimit":
            return False
        if job.state == "CANCELLED" or job.preempt_time is None:
            return True
        if job.end_time is None:
            return False
        # As the grace runs out Slurm moves PreemptTime to that moment, and only the notice tells when it began.
        began = min(job.preempt_time, self._noticed) if job.preempt_time >= job.end_time - 1 else job.preempt_time
        # Slurm lets a preempted job have all of its grace, so one that ended sooner was ended by someone.
        return job.end_time < began + self._grace_time(job)

    def _grace_time(self, job: Job) -> int:
        """Return the partition's GraceTime. A failed query raises, as 0 would make a cancelled job look preempted."""
        if self._grace is None:
            match = re.search(r"\bGraceTime=([0-9]+)", _scontrol("show", "partition", job.partition))
            self._grace = int(match[1]) if match else 0
        return self._grace

    def _job(self) -> Job:
        return Job.parse(_scontrol("show", "job", self.job_id), self.job_id)


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    # Slurm signals every process of the job, this child too, which inherits the mask.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, *listened_for()})
    try:
        done = subprocess.run(
            command,
            env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SCONTROL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ExpmgrError(f"`{' '.join(command)}` gave no answer in {_SCONTROL_SECONDS:g} s") from None
    except OSError as error:
        raise ExpmgrError(f"scontrol cannot be run ({error.strerror})") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
    if done.returncode:
        raise ExpmgrError(f"`{' '.join(command)}` failed ({' '.join((done.stderr or done.stdout).split())})")
    return done.stdout


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
