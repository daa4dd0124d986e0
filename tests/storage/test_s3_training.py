"""Real training with its root in a bucket."""

import signal

import pytest

from expmgr.runs.folder import open_folder
from tests.helpers.faulty_proxy import TRANSIENT, faulty_proxy
from tests.helpers.harness import Lab, assert_same_run, curves
from tests.helpers.mlflow_stores import new_database, shown
from tests.helpers.servers import require

TWO_PARTS = "+model.ballast=5000000"
SHARDED = (
    "model._target_=tests.helpers.tiny.ShardedModel",
    "trainer.devices=2",
    "trainer.strategy={_target_:lightning.pytorch.strategies.ModelParallelStrategy,"
    "data_parallel_size:2,tensor_parallel_size:1}",
)


@pytest.fixture
def root(bucket_url) -> str:
    return f"{bucket_url}/runs"


@pytest.fixture
def proxy(s3_server):
    with faulty_proxy(s3_server.port) as proxy:
        yield proxy


@pytest.mark.slow
def test_a_new_machine_resumes_exactly_and_continues_the_mlflow_run(root, tmp_path, undisturbed):
    reference, uri = undisturbed(TWO_PARTS, "data.num_workers=1"), new_database(tmp_path / "mlflow")
    command = [TWO_PARTS, "data.num_workers=1", f"run.root={root}", "mlflow.enabled=true"]
    for machine, trouble, status in (("first", "step:4=group-SIGTERM", 75), ("second", "", 0)):
        (disk := tmp_path / machine).mkdir()
        with Lab(disk) as lab:
            lab.train(*command, trouble=trouble, expect=status, env={"MLFLOW_TRACKING_URI": uri, "HOME": str(disk)})
            run = lab.run(root)
        assert run.latest_checkpoint.step == (5 if status else 12)
        assert [path.name for path in disk.iterdir() if path.name != "mlruns"] == []
    assert_same_run(run, reference)
    published = shown(uri, "tiny")
    assert (published.status, len(published.attempts)) == ("FINISHED", 2)
    assert published.curve("loss_step") == curves(reference)["loss_step"]


@pytest.mark.slow
def test_shards_resume_exactly(any_root, lab, undisturbed):
    lab.train(*SHARDED, f"run.root={any_root}", trouble="step:4@1=SIGTERM", expect=75)
    files = open_folder(lab.run(any_root).path).catalog.accepted[-1].files
    assert {"state.ckpt/__0_0.distcp", "state.ckpt/__1_0.distcp"} <= set(files)
    lab.train(*SHARDED, f"run.root={any_root}", expect=0)
    assert_same_run(lab.run(any_root), undisturbed(*SHARDED))


@pytest.mark.slow
def test_a_notice_is_saved_through_a_failing_network(root, proxy, lab, undisturbed):
    requests = ["partNumber=1", "partNumber=2", "POST .*uploadId", "PUT .*manifest", "PUT .*owner", "PUT .*events"]
    faults = [
        proxy.inject(kind, request, times=1)
        for request, kind in zip(requests * 2, TRANSIENT + TRANSIENT[::-1], strict=True)
    ]
    command, through_proxy = [TWO_PARTS, f"run.root={root}"], {"AWS_ENDPOINT_URL": proxy.endpoint}
    lab.train(*command, "preemption.grace_seconds=200", trouble="step:4=SIGTERM", expect=75, env=through_proxy)
    assert lab.run(root).latest_checkpoint.step == 5
    faults.append(proxy.inject("cut reply", r"GET [^?]*state\.ckpt", times=2))
    lab.train(*command, expect=0, env=through_proxy)
    assert all(fault.hits for fault in faults)
    assert [attempt.outcome for attempt in lab.run(root).attempts] == ["preempted", "finished"]
    assert_same_run(lab.run(root), undisturbed(TWO_PARTS))


@pytest.mark.parametrize("end", ["the grace runs out", "killed"])
@pytest.mark.slow
def test_a_stalled_save_is_never_75_and_its_upload_is_cleared(s3_server, root, proxy, lab, undisturbed, end):
    command = [TWO_PARTS, f"run.root={root}"]
    lab.train(*command, trouble="step:1=SIGTERM", expect=75)
    stall = proxy.inject("stall", "partNumber=2")
    grace = f"preemption.grace_seconds={200 if end == 'killed' else 5}"
    launch = lab.start(*command, grace, trouble="step:4=SIGTERM", env={"AWS_ENDPOINT_URL": proxy.endpoint})
    assert stall.struck.wait(200), launch.output
    if end == "killed":
        launch.signal(signal.SIGKILL).wait()
    else:
        assert "grace period ran out" in launch.wait(expect=1).output
    unfinished = f"{lab.run(root).path}/checkpoints/step-000000005-a0002/state.ckpt"
    assert len(s3_server.unfinished_uploads(unfinished)) == 1
    assert lab.run(root).latest_checkpoint.step == 2

    lab.train(*command, expect=0)
    assert s3_server.unfinished_uploads(unfinished) == []
    assert not [key for key in s3_server.keys(root) if "step-000000005" in key]
    assert_same_run(lab.run(root), undisturbed(TWO_PARTS))


def test_a_missing_bucket_fails_before_the_model_is_built(bucket_url, lab):
    output = lab.train(f"run.root={bucket_url}-typo/runs", trouble="build=raise", expect=1).output
    assert "run.root: there is no bucket" in output and "Traceback" not in output


def test_wrong_credentials_do_too(root, lab):
    require("minio")  # moto takes any
    output = lab.train(f"run.root={root}", trouble="build=raise", expect=1, env={"AWS_SECRET_ACCESS_KEY": "no"}).output
    assert "rejects the AWS credentials" in output and "Traceback" not in output
