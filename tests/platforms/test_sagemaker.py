"""SageMaker, against a stand-in for its container's files and its uploader."""

import json
from unittest import mock

import pytest

from expmgr import open_run
from expmgr.platforms import detect_platform
from expmgr.platforms.base import SageMaker
from tests.helpers.sagemaker_uploader import Uploader
from tests.helpers.scripted_runs import ScriptedRun

JOB = {
    "TRAINING_JOB_NAME": "llm-7",
    "TRAINING_JOB_ARN": "arn:aws:sagemaker:us-east-1:123456789012:training-job/llm-7",
}
SAVE_SECONDS = 20


def test_a_training_job_is_detected_with_its_folder_and_grace(tmp_path, monkeypatch):
    monkeypatch.setenv("SM_INPUT_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("TRAINING_JOB_NAME", JOB["TRAINING_JOB_NAME"])
    assert detect_platform().name == "local"
    monkeypatch.setenv("TRAINING_JOB_ARN", JOB["TRAINING_JOB_ARN"])
    platform = detect_platform()
    assert (platform.name, platform.job_id, platform.grace_seconds) == ("sagemaker", "llm-7", 120)
    assert (platform.default_root, platform.requeue()) == ("/opt/ml/checkpoints", False)
    (tmp_path / "checkpointconfig.json").write_text(json.dumps({"LocalPath": "/elsewhere"}))
    assert detect_platform().default_root == "/elsewhere"


def snapshots(folder, seed: int, upload_seconds: float):
    """Train with frequent saves, and yield the uploader at each moment at which the machine might be lost."""
    uploader = Uploader(folder, SageMaker.upload_seconds - SAVE_SECONDS, seed)
    run = ScriptedRun(folder)
    attempt = run.launch()
    attempt.writer._upload_seconds = upload_seconds
    with mock.patch("expmgr.runs.attempt.time", run.clock):
        for step in range(SAVE_SECONDS, 1200, SAVE_SECONDS):
            attempt.train(step)
            uploader.work(run.clock.now)
            attempt.save()
            uploader.work(run.clock.now)
            if step > SageMaker.upload_seconds + SAVE_SECONDS:
                yield uploader
    attempt.vanish()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_new_machine_always_resumes_from_the_newest_whole_checkpoint(tmp_path, seed):
    partly_uploaded = set()
    for moment, uploader in enumerate(snapshots(tmp_path / "lost", seed, SageMaker.upload_seconds)):
        whole = uploader.checkpoints_with("manifest.json", "state.ckpt")
        assert whole, "retention has deleted every checkpoint that had arrived"
        partly_uploaded |= {name for name in uploader.checkpoints_with("manifest.json") if name > whole[-1]}
        folder = Uploader(tmp_path / str(moment), 0, seed, uploader.bucket).folder
        run = ScriptedRun(folder)
        attempt = run.launch()
        attempt.train(attempt.step + 1).finish()
        assert open_run(run.url).attempts[-1].resumed_from == whole[-1]
        assert len(list(uploader.folder.rglob("state.ckpt"))) <= 4
    assert partly_uploaded, "no manifest ever came before its data, so nothing was passed over"


def test_ordinary_retention_would_leave_nothing_to_resume_from(tmp_path):
    arrived = [uploader.checkpoints_with("manifest.json", "state.ckpt") for uploader in snapshots(tmp_path, 0, 0)]
    assert [] in arrived
