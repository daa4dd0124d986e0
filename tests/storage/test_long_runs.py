"""Work that must not grow with a run's age."""

import pytest

from expmgr.runs.folder import open_folder
from expmgr.runs.format import journal
from expmgr.runs.format.manifest import Manifest
from expmgr.storage import open_storage
from expmgr.storage.buckets import bucket
from expmgr.tracking.projection import Projection
from tests.helpers.faulty_proxy import faulty_proxy
from tests.helpers.harness import assert_same_run
from tests.helpers.mlflow_stores import new_database, shown
from tests.helpers.scripted_runs import ScriptedRun, expmgr_json, repeat_attempt


@pytest.fixture
def proxy(s3_server):
    with faulty_proxy(s3_server.port) as proxy:
        yield proxy


def test_a_launch_and_show_do_not_read_old_attempts(bucket_url, proxy, lab, undisturbed):
    root, through = f"{bucket_url}/runs", {"AWS_ENDPOINT_URL": proxy.endpoint}
    lab.train(f"run.root={root}", trouble="step:1=SIGTERM", expect=75)
    run = lab.run(root)
    repeat_attempt(run.path, 40)
    lab.train(f"run.root={root}", trouble="step:2=SIGTERM", expect=75)
    # With one save, since no validation follows this step.
    lab.train(f"run.root={root}", trouble="step:4=SIGTERM", expect=75, env=through)
    assert len(proxy.requests) < 150
    proxy.requests.clear()
    report = expmgr_json("show", run.path, **through)
    assert len(proxy.requests) < 40 and len(report["attempts"]) == 42

    storage = open_storage(run.path)
    summary = storage.read("summary.json.gz")
    storage.write("summary.json.gz", summary[:200] + bytes([summary[200] ^ 1]) + summary[201:])
    assert expmgr_json("show", run.path) == report
    lab.train(f"run.root={root}", expect=0)
    assert_same_run(lab.run(root), undisturbed())


def test_a_history_takes_as_many_requests_after_many_steps_as_after_few(bucket_url, proxy, monkeypatch):
    monkeypatch.setattr(journal, "_EVENT_SEGMENTS", 4)
    monkeypatch.setattr(journal, "_METRIC_SEGMENTS", 4)
    monkeypatch.setattr(bucket, "_PAGE", 8)
    run = ScriptedRun(bucket_url)
    attempt = run.launch()

    def look():
        with monkeypatch.context() as counted:
            counted.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
            proxy.requests.clear()
            folder = open_folder(run.url)
            return (folder.attempts, folder.lineage), len(proxy.requests)

    counts = []
    for saves in (6, 20):
        for _ in range(saves):
            attempt.train(attempt.step + 1).save()
        counts.append(look()[1])
    for _ in range(20):  # the metrics go on without a checkpoint
        attempt.train(attempt.step + 1).writer.journal.sync()
    history, count = look()
    assert count <= counts[1] <= counts[0]
    assert (history[0][0].last_step, len(history[1])) == (46, 26)

    key = f"attempts/0001/{journal.RECAP_FILE}"
    run.spec.storage.write(key, run.spec.storage.read(key)[:-9])
    without, many = look()
    assert without == history and many > count + 20
    attempt.preempt()
    assert look()[1] <= count


def test_the_folders_that_a_versioned_bucket_keeps_cost_no_request(bucket_url, s3_server, proxy, monkeypatch):
    versioning = {"Bucket": bucket_url.removeprefix("s3://"), "VersioningConfiguration": {"Status": "Enabled"}}
    s3_server.client.put_bucket_versioning(**versioning)
    run = ScriptedRun(bucket_url, checkpoint={"keep": {"last": 1}})
    run.launch().train(1).save().train(2).save().train(3).preempt()
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    catalog = run.open().catalog
    assert ([each.step for each in catalog.accepted], catalog.debris, catalog.damaged) == ([3], [], {})
    assert {request.split("/")[-2] for request in proxy.requests if "manifest" in request} == {"step-000000003-a0001"}


def test_a_recap_that_cannot_be_written_costs_no_checkpoint(bucket_url, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    run, denied = ScriptedRun(bucket_url), proxy.inject("deny", "^PUT .*recap")
    run.launch().train(1).save().train(2).preempt()
    assert denied.hits and (run.open().state, run.open().step) == ("preempted", 2)


def test_a_poll_asks_only_for_what_is_new(bucket_url, proxy, tmp_path, monkeypatch):
    run, uri, counts = ScriptedRun(bucket_url), new_database(tmp_path), []
    for step in (2, 4, 6):
        run.launch().train(step).preempt()
    Projection(run.url, uri).publish()
    attempt = run.launch(live=True)
    attempt.writer._closing.set()
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    projection = Projection(run.url, uri, thorough=False)
    for saves in (1, 1, 20, 1):
        for _ in range(saves):
            attempt.train(attempt.step + 1).save(milestone=True)
        before = len(proxy.requests)
        projection.publish()
        counts.append(len(proxy.requests) - before)
    assert counts[1] == counts[3]
    assert all("start-after" in request for request in proxy.requests[before:] if "metrics%2F&" in request + "&")
    assert not [request for request in proxy.requests if "0001/metrics" in request]
    assert [step for step, _ in shown(uri, "demo").curve("loss")] == list(range(1, attempt.step + 1))
    attempt.finish()


def test_a_save_does_not_look_at_old_milestones(tmp_path, monkeypatch):
    run, looks, counts = ScriptedRun(tmp_path), [], []
    attempt, name = run.launch(), Manifest.name.fget
    monkeypatch.setattr(Manifest, "name", property(lambda manifest: looks.append(1) or name(manifest)))
    for step in range(1, 41):
        looks.clear()
        attempt.train(step).save(milestone=step % 2 == 0)
        counts.append(len(looks))
    attempt.finish()
    assert counts[-2:] == counts[4:6]
    assert len(run.open().checkpoints) == 21
