"""The ways in that expmgr does not launch itself are requeued too."""

import sys

import pytest

from tests.helpers.harness import Lab
from tests.helpers.slurm_cluster import slurm_cluster

pytestmark = pytest.mark.system

CALLBACKS = "--trainer.callbacks+=expmgr.CheckpointCallback --trainer.callbacks+=expmgr.PreemptionCallback"
COMMANDS = {
    "loop": ("batch:2", "tests.helpers.loops runs"),
    "cli": ("step:2", f"tests.helpers.either --lightning.pytorch fit --trainer.max_epochs=2 {CALLBACKS}"),
}


def test_a_hand_written_loop_and_lightning_cli(tmp_path):
    with slurm_cluster() as cluster:
        jobs = {}
        for name, (point, command) in COMMANDS.items():
            (folder := tmp_path / name).mkdir()
            script = f"#!/bin/bash\n#SBATCH --requeue\nTROUBLE={point}=SIGUSR1 srun {sys.executable} -m {command}\n"
            (folder / "job.sh").write_text(script)
            jobs[folder] = cluster.submit(folder, folder / "job.sh")
        for folder, job in jobs.items():
            assert cluster.ending(job) == ("COMPLETED", 1), [log.read_text() for log in folder.glob("*.out")]
            assert [(a.outcome, a.first_step) for a in Lab(folder).run().attempts] == [
                ("preempted", 0),
                ("finished", 3),
            ]
