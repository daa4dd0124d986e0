"""The recipes that need no Slurm, run as their platforms would run them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from expmgr.platforms.cloud import ENDPOINT_VARIABLE
from expmgr.runs.folder import open_folder
from tests.helpers.harness import REPOSITORY, TINY, Lab, assert_same_run, environment
from tests.helpers.metadata_services import metadata_service
from tests.helpers.sagemaker_uploader import Uploader
from tests.helpers.servers import eventually

RECIPES = REPOSITORY / "scripts/recipes"
AWAIT = "+callbacks.wait._target_=tests.helpers.slurm_callbacks.AwaitSignal"


@contextmanager
def running(command: list, folder: Path, **variables: str):
    """A process of its own and not a fork, because a recipe's job is to pass signals on."""
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    process = subprocess.Popen(command, cwd=folder, env=environment() | variables, start_new_session=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def terminate_in_training(process: subprocess.Popen, folder: Path) -> int:
    eventually(lambda: list(folder.glob("waiting.*")) or process.poll() is not None, "training", 240)
    process.terminate()
    return process.wait(240)


@pytest.mark.slow
def test_the_kubernetes_job_runs_again_after_a_preemption_and_not_after_a_stop(lab, bucket_url):
    spec = yaml.safe_load((RECIPES / "kubernetes-job.yaml").read_text())["spec"]
    pod = spec["template"]["spec"]
    (container,) = pod["containers"]
    # What Kubernetes demands of a Job with a podFailurePolicy.
    assert (pod["restartPolicy"], spec["podReplacementPolicy"]) == ("Never", "Failed")
    assert f"preemption.grace_seconds={pod['terminationGracePeriodSeconds']}" in container["args"]
    rules = [rule for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    assert {(rule["onExitCodes"]["containerName"], rule["onExitCodes"]["operator"]) for rule in rules} == {
        (container["name"], "In")
    }
    actions = {status: rule["action"] for rule in rules for status in rule["onExitCodes"]["values"]}

    program, *command = container["command"]
    arguments = [word.replace("s3://my-bucket", bucket_url) for word in container["args"] if "+exp=" not in word]
    assert program == "python"
    troubles = ("step:2=SIGTERM", "step:5=SIGINT", "step:8=raise", "")
    statuses = [lab.python(*command, *TINY, *arguments, trouble=trouble).wait().status for trouble in troubles]
    assert [actions.get(status, status) for status in statuses] == ["Ignore", "FailJob", 1, 0]


@pytest.mark.slow
def test_the_sagemaker_entry_point_gets_the_signal_and_the_next_machine_resumes(tmp_path, undisturbed):
    entry = json.loads((RECIPES / "sagemaker.Dockerfile").read_text().rpartition("ENTRYPOINT")[2])
    root = tmp_path / "checkpoints"
    hyperparameters = {"+exp": "tiny", "run.tag": "'a; echo $HOME'", "sagemaker_region": "x", "_tuning_metric": "y"}
    (tmp_path / "hyperparameters.json").write_text(json.dumps(hyperparameters | dict([AWAIT.split("=")])))
    (tmp_path / "checkpointconfig.json").write_text(json.dumps({"LocalPath": str(root)}))
    job = {"SM_INPUT_CONFIG_DIR": str(tmp_path), "TRAINING_JOB_NAME": "llm-7", "TRAINING_JOB_ARN": "arn:llm-7"}
    command = [entry[0], RECIPES / entry[1], *TINY[:2]]
    with running(command, tmp_path, **job) as container:
        assert terminate_in_training(container, tmp_path) == 75

    uploader = Uploader(root, longest_delay=1, seed=0)
    for now in range(3):
        uploader.work(now)
    root.rename(tmp_path / "lost")
    Uploader(root, 0, 0, uploader.bucket)
    with running(command, tmp_path, **job) as container:
        assert container.wait(240) == 0
    run = Lab(tmp_path).run(root)
    assert [(attempt.job_id, attempt.first_step) for attempt in run.attempts] == [("llm-7", 0), ("llm-7", 5)]
    assert open_folder(run.path).record.identity["run.tag"] == "a; echo $HOME"
    assert_same_run(run, undisturbed())


def test_sagemakers_word_train_is_no_override(lab):
    (lab.folder / "hyperparameters.json").write_text(json.dumps({"+exp": "typo"}))
    launch = lab.python(RECIPES / "sagemaker_entry.py", "train", env={"SM_INPUT_CONFIG_DIR": str(lab.folder)})
    assert "typo" in launch.wait(expect=1).output


@pytest.mark.slow
def test_the_spot_loop_leaves_at_shutdown_and_goes_on_after_a_notice(tmp_path, undisturbed):
    command = ["bash", RECIPES / "spot-vm.sh", *TINY, AWAIT, "preemption.cloud=gcp"]
    with metadata_service() as service:
        variables = {ENDPOINT_VARIABLE: service.url, "RELAUNCH_SECONDS": "0"}
        with running(command, tmp_path, **variables) as loop:
            assert terminate_in_training(loop, tmp_path) == 75
        with running(command, tmp_path, **variables, TROUBLE="step:8=SIGTERM") as loop:
            assert loop.wait(240) == 0
    run = Lab(tmp_path).run()
    assert [(a.outcome, a.last_step) for a in run.attempts] == [("preempted", 5), ("preempted", 9), ("finished", 12)]
    assert_same_run(run, undisturbed())


@pytest.mark.parametrize("override", ["seed=-1", "no.such.key=$(touch injected)"])
def test_the_spot_loop_does_not_retry_a_failure(tmp_path, override):
    with running(["bash", RECIPES / "spot-vm.sh", *TINY, override], tmp_path, RELAUNCH_SECONDS="0") as loop:
        assert loop.wait(240) == 1
    assert not (tmp_path / "injected").exists()
