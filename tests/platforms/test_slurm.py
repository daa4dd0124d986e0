"""What expmgr asks of Slurm and tells it, on a real controller, with jobs that train nothing."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from expmgr.errors import ExpmgrError
from expmgr.platforms import detect_platform, slurm
from expmgr.platforms.notices import Notice
from expmgr.platforms.slurm import Slurm
from tests.helpers.servers import eventually
from tests.helpers.slurm_cluster import Cluster, slurm_cluster

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("slurm-controller")]

JOB = "python -m tests.helpers.slurm_job"


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def timed_out(tmp_path_factory):
    """Slurm's shortest limit is a minute. This job waits it out on a cluster of its own while other tests run."""
    with slurm_cluster() as cluster:
        folder = tmp_path_factory.mktemp("limit")
        yield cluster, start(cluster, folder, "--time=1"), folder


def start(cluster: Cluster, folder: Path, *options: str, env=None, hold: str | None = None) -> str:
    if hold:
        (folder / f"job.hold-{hold}").touch()
    job = cluster.submit(folder, *options, f"--wrap=srun {JOB} job", env=env)
    reached(folder, "ready")
    return job


def reached(folder: Path, step: str, name: str = "job") -> None:
    eventually((folder / f"{name}.{step}").exists, f"{name} to reach {step}")


def outcome(folder: Path, name: str = "job") -> dict:
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.usefixtures("timed_out")  # its minute begins here
def test_the_end_time_is_the_controllers(cluster, tmp_path, monkeypatch):
    job = start(cluster, tmp_path, "--time=30")
    monkeypatch.setenv("SLURM_CONF", cluster.variables["SLURM_CONF"])
    started = time.mktime(time.strptime(cluster.show(job)["StartTime"], "%Y-%m-%dT%H:%M:%S"))
    assert Slurm({"SLURM_JOB_ID": job, "SLURM_JOB_END_TIME": "1"}).end_time() == started + 30 * 60
    cluster.run("scancel", job)


def test_a_preempted_job_is_requeued_once_whatever_it_is_called(cluster, tmp_path):
    job = start(cluster, tmp_path, "--job-name=a JobState=CANCELLED BatchFlag=0", "--comment=Restarts=9")
    cluster.preempt_all()
    assert cluster.ending(job) == ("COMPLETED", 1)
    assert (outcome(tmp_path)["cancelled"], outcome(tmp_path)["requeued"]) == (False, True)
    assert json.loads((tmp_path / "job.again").read_text()) == {"job_id": job, "restarted": True}


def test_scancel_is_final(cluster, tmp_path):
    job = start(cluster, tmp_path)
    cluster.run("scancel", job)
    assert cluster.ending(job) == ("CANCELLED", 0)
    assert outcome(tmp_path)["cancelled"]


@pytest.mark.parametrize(("step", "limit"), [("notice", "UNLIMITED"), ("notice", "30"), ("asked", "UNLIMITED")])
def test_scancel_during_a_preemptions_save_is_final_too(cluster, tmp_path, step, limit):
    job = start(cluster, tmp_path, hold=step)
    cluster.run("scontrol", "update", f"JobId={job}", f"TimeLimit={limit}")  # backfill turns no limit into a year
    preemptor = cluster.preempt_all()
    reached(tmp_path, step)
    cluster.run("scancel", job, preemptor)
    (tmp_path / f"job.hold-{step}").unlink()
    assert cluster.ending(job) == ("CANCELLED", 0)
    assert (outcome(tmp_path)["cancelled"], outcome(tmp_path)["requeued"]) == (step == "notice", False)


def test_a_save_that_outlasts_the_grace_is_no_scancel(tmp_path):
    """Under PreemptMode=CANCEL the job then looks like a cancelled one in all but its times."""
    with slurm_cluster(GRACE=4) as cluster:
        cluster.run("scontrol", "update", "PartitionName=low", "PreemptMode=CANCEL")
        job = start(cluster, tmp_path, hold="notice")
        cluster.preempt_all()
        eventually(lambda: cluster.show(job)["JobState"] == "COMPLETING", "the end of the grace")
        (tmp_path / "job.hold-notice").unlink()
        assert cluster.ending(job) == ("COMPLETED", 1)
    assert (outcome(tmp_path)["cancelled"], outcome(tmp_path)["requeued"]) == (False, True)


def test_a_job_that_someone_else_requeued_is_not_requeued_again(cluster, tmp_path):
    job = start(cluster, tmp_path, env={"SLURM_RESTART_COUNT": "4"})  # as when a requeued job submits the next
    cluster.run("scontrol", "requeue", job)
    assert cluster.ending(job) == ("COMPLETED", 1)
    assert (outcome(tmp_path)["cancelled"], outcome(tmp_path)["requeued"]) == (False, True)


def test_an_array_task_requeues_itself_alone(cluster, tmp_path):
    array = cluster.submit(tmp_path, "--array=0-1", f"--wrap=srun {JOB} task$SLURM_ARRAY_TASK_ID")
    for name in ("task0", "task1"):
        reached(tmp_path, "ready", name)
    assert cluster.show(f"{array}_1")["JobId"] == array  # the number that also names the whole array

    # A job that a task submits inherits that task's array variables.
    other = start(cluster, tmp_path, env={"SLURM_ARRAY_JOB_ID": array, "SLURM_ARRAY_TASK_ID": "0"})
    for name in ("task1", "job"):
        os.kill(int((tmp_path / f"{name}.pid").read_text()), signal.SIGUSR1)
    assert cluster.ending(f"{array}_1") == cluster.ending(other) == ("COMPLETED", 1)
    cluster.run("scancel", f"{array}_0")
    assert cluster.ending(f"{array}_0") == ("CANCELLED", 0)


def test_a_refused_requeue_is_an_error_that_names_the_fix(cluster, tmp_path):
    job = start(cluster, tmp_path, "--no-requeue")
    cluster.run("scancel", "--signal=USR1", job)
    assert cluster.ending(job) == ("FAILED", 0)
    assert f"`scontrol requeue {job}` failed" in outcome(tmp_path)["error"]
    assert "sbatch --requeue" in outcome(tmp_path)["error"]


def test_an_allocation_without_sbatch_is_not_requeued(cluster, tmp_path):
    command = ["srun", *JOB.split(), "job"]
    with subprocess.Popen(command, cwd=tmp_path, env=cluster.environment, stdin=subprocess.DEVNULL) as srun:
        reached(tmp_path, "ready")
        os.kill(int((tmp_path / "job.pid").read_text()), signal.SIGTERM)
    assert (srun.returncode, outcome(tmp_path)["requeued"]) == (75, False)


def test_a_notebook_inside_a_batch_job_does_not_requeue_its_server(cluster, tmp_path):
    job = start(cluster, tmp_path, env={"JPY_PARENT_PID": "1"})
    cluster.run("scancel", "--signal=USR1", job)
    assert cluster.ending(job) == ("FAILED", 0)
    assert outcome(tmp_path)["requeued"] is False


def test_variables_left_over_from_a_finished_job_do_not_revive_it(cluster, tmp_path, monkeypatch):
    job = cluster.submit(tmp_path, "--time=5", "--wrap=true")
    cluster.ending(job)
    monkeypatch.setenv("SLURM_CONF", cluster.variables["SLURM_CONF"])
    platform = Slurm({"SLURM_JOB_ID": job})
    assert (platform.end_time(), platform.was_cancelled(Notice("SIGTERM")), platform.requeue()) == (None, False, False)
    assert cluster.ending(job) == ("COMPLETED", 0)


def test_a_job_that_overran_its_limit_is_requeued(timed_out):
    cluster, job, folder = timed_out
    assert cluster.ending(job) == ("COMPLETED", 1)
    assert (outcome(folder)["cancelled"], outcome(folder)["requeued"]) == (False, True)


@pytest.mark.parametrize(
    ("program", "problem"), [(None, "cannot be run"), ("import time; time.sleep(60)", "no answer")]
)
def test_without_a_working_scontrol_nothing_hangs_or_passes_in_silence(tmp_path, monkeypatch, caplog, program, problem):
    if program:
        (tmp_path / "scontrol").write_text(f"#!{sys.executable}\n{program}\n")
        (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(slurm, "_SCONTROL_SECONDS", 0.2)
    end = int(time.time()) + 3600
    assert Slurm({"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(end)}).end_time() == end
    platform = Slurm({"SLURM_JOB_ID": "7"})
    assert platform.end_time() is None
    assert "preemption.max_seconds" in caplog.text
    assert not platform.was_cancelled(Notice("SIGTERM"))
    with pytest.raises(ExpmgrError, match=f"job 7 could not be requeued: .*{problem}"):
        platform.requeue()


def test_slurm_outranks_the_sagemaker_variables_that_it_inherited(monkeypatch):
    monkeypatch.setenv("TRAINING_JOB_ARN", "arn:aws:sagemaker:us-east-1:123456789012:training-job/outer")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert (detect_platform().name, detect_platform().default_root) == ("slurm", "runs")
