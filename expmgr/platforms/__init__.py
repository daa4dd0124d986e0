"""Receives notices from signals, schedulers and clouds, and asks a scheduler to requeue a job once it has saved."""

import os

from expmgr.platforms.base import Platform, SageMaker
from expmgr.platforms.slurm import Slurm
from expmgr.platforms.torchrun import Torchrun


def detect_platform() -> Platform:
    """Detect the scheduler and the launcher that this process runs under. No service is contacted."""
    platform = _scheduler()
    platform.torchrun = Torchrun.detect(os.environ)
    return platform


def _scheduler() -> Platform:
    # sbatch hands its caller's variables on and a container inherits none, so of the two Slurm is the inner one.
    if os.environ.get("SLURM_JOB_ID"):
        return Slurm(os.environ)
    # TRAINING_JOB_NAME alone is too common a name to go by.
    if os.environ.get("TRAINING_JOB_ARN") or os.environ.get("SM_TRAINING_ENV"):
        return SageMaker(os.environ)
    return Platform()
