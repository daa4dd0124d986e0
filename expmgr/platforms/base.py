"""Defines what expmgr asks of a scheduler, and answers it for a machine without one and for SageMaker."""

import json
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from expmgr.platforms.notices import Notice
from expmgr.platforms.torchrun import Torchrun


class Platform:
    """Answers what expmgr needs to know of a scheduler. This base class stands for a machine without one."""

    name = "local"
    grace_seconds = 30.0
    default_root = "runs"
    # Where the platform copies the root elsewhere in its own time: how long a checkpoint must have existed
    # before the ones that it supersedes may go.
    upload_seconds = 0.0
    # Notices besides preemption.signals.
    signals: tuple[signal.Signals, ...] = ()
    torchrun: Torchrun | None = None
    job_id: str | None = None
    restarts = 0  # of this very job, by the scheduler

    @property
    def restarted(self) -> bool:
        return self.restarts > 0

    @property
    def spares_orphans(self) -> bool:
        """Tell whether a child process can outlive this one.

        A scheduler ends all children, and so does a container's end.
        """
        # A container's command, and what that starts through a shell, is in the session of process 1.
        is_contained = 1 in (os.getpid(), os.getsid(0), self.torchrun and self.torchrun.parent)
        return self.name == "local" and not is_contained and "KUBERNETES_SERVICE_HOST" not in os.environ

    def end_time(self) -> float | None:
        """Return the ``time.time()`` at which the job will be killed, if it is known."""
        return None

    def was_cancelled(self, notice: Notice) -> bool:
        """Tell whether a person has cancelled the job. It is asked once, after the checkpoint is committed."""
        return False

    def requeue(self) -> bool:
        """Have the job run again, and tell whether it will. A refusal raises ``ExpmgrError``."""
        return False


class SageMaker(Platform):
    """Describes a training job. SageMaker restarts spot jobs itself, and copies one folder to S3 with a delay."""

    name = "sagemaker"
    grace_seconds = 120.0
    default_root = "/opt/ml/checkpoints"
    upload_seconds = 300.0  # SageMaker promises no figure

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.job_id = environment.get("TRAINING_JOB_NAME")
        config = Path(environment.get("SM_INPUT_CONFIG_DIR", "/opt/ml/input/config"), "checkpointconfig.json")
        with suppress(OSError, ValueError, KeyError, TypeError):
            self.default_root = str(json.loads(config.read_bytes())["LocalPath"])
