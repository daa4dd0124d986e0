"""Real training with its root in a bucket."""

import re
import signal

import pytest

from tests.distributed.test_ranks import DDP, sharded, together
from tests.helpers.faulty_proxy import TRANSIENT, faulty_proxy
from tests.helpers.harness import Lab, assert_same_run, curves
from tests.helpers.mlflow_stores import new_database, shown
from tests.helpers.servers import require

TWO_PARTS = "+model.ballast=5000000"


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
@pytest.mark.parametrize(("job", "files"), [(DDP, 1), (sharded(2), 4)], ids=["DDP", "FSDP2"])
def test_the_ranks_of_a_machine_resume_exactly_from_one_download(root, proxy, lab, monkeypatch, job, files):
    together(lab, 2, *job, "run.root=undisturbed", expect=0)
    together(lab, 2, *job, f"run.root={root}", trouble="step:4@1=SIGTERM", expect=75)
    (temporary := lab.folder / "tmp").mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        patch.setenv("TMPDIR", str(temporary))
        together(lab, 2, *job, f"run.root={root}", expect=0)
    assert len([request for request in proxy.requests if re.match(r"GET [^?]*state\.ckpt", request)]) == files
    assert not list(temporary.glob("expmgr-download*"))
    assert_same_run(lab.run(root), lab.run("undisturbed"))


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
