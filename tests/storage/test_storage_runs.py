"""Whole runs and every command, on a folder and on a bucket alike. The runs are scripted, so nothing imports torch."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from expmgr.cli import checking, pruning
from expmgr.errors import RunDeletedError, TakenOverError
from expmgr.runs import ownership
from expmgr.runs.format.records import Owner
from expmgr.storage.folder import Folder
from tests.helpers.scripted_runs import ScriptedRun, expmgr, expmgr_json, loss, rough_night
from tests.helpers.servers import eventually


def kept(run: ScriptedRun) -> list[int]:
    """The steps of the checkpoints, having checked that nothing else is stored beside them."""
    checkpoints = run.open().checkpoints
    assert run.spec.storage.folders("checkpoints") == sorted(checkpoint.name for checkpoint in checkpoints)
    return [checkpoint.step for checkpoint in checkpoints]


def test_history_metrics_and_retention(any_root):
    run = rough_night(any_root)
    assert [(a.outcome, a.first_step, a.last_step) for a in run.open().attempts] == [
        ("preempted", 0, 20),
        ("lost", 20, 37),
        ("finished", 30, 50),
    ]
    first_values = [loss(step, 1 if step <= 20 else 2 if step <= 37 else 3) for step in range(1, 51)]
    assert [point.value for point in run.open().metrics()["loss"]] == first_values
    assert kept(run) == [10, 40, 50]


def test_data_without_a_manifest_is_no_checkpoint_and_is_cleared(any_root):
    run = ScriptedRun(any_root)
    run.launch().train(10).save().train(20).vanish()
    run.spec.storage.write("checkpoints/step-000000020-a0001/state.ckpt", b"whole, and never committed")
    attempt = run.launch()
    assert (attempt.step, kept(run)) == (10, [10])
    attempt.vanish()


def test_a_resume_passes_over_a_checkpoint_that_does_not_match_its_digest(any_root):
    run = ScriptedRun(any_root)
    run.launch().train(10).save().train(20).preempt()
    key = "checkpoints/step-000000020-a0001/state.ckpt"
    run.spec.storage.write(key, run.spec.storage.read(key)[::-1])
    run.launch().train(30).finish()
    assert run.open().attempts[1].skipped == {"step-000000020-a0001": "state.ckpt does not match its digest"}
    assert kept(run) == [10, 30]


def test_of_launches_that_claim_at_once_one_owns_the_run(any_root):
    storage, start = ScriptedRun(any_root).spec.storage, threading.Barrier(6)

    def claim(pid: int) -> bool:
        start.wait()
        return ownership.try_claim(storage, 1, Owner(0.0, "host", pid))

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(claim, range(6))) == 1


def test_a_stale_owner_cannot_commit(any_root):
    run = ScriptedRun(any_root)
    stale = run.launch().train(10).save()
    owner = run.launch()
    with pytest.raises(TakenOverError):
        stale.train(99).save()
    stale.vanish()
    owner.train(20).finish()
    assert [(checkpoint.attempt, checkpoint.step) for checkpoint in run.open().checkpoints] == [(1, 10), (2, 20)]


def delete_everything(run: ScriptedRun) -> None:
    for key in run.spec.root.files(""):
        run.spec.root.delete(key)


def test_the_owner_of_a_deleted_run_stops_and_brings_nothing_back(any_root):
    run = ScriptedRun(any_root)
    attempt = run.launch().train(10).save()
    delete_everything(run)
    run.spec.storage.write("attempts/0001/heartbeat.json", b"{}")  # as one that was under way does
    with pytest.raises(RunDeletedError, match="was deleted or moved"):
        attempt.train(20).save()
    attempt.writer.discard("step-000000020-a0001")
    attempt.end("failed", "deleted")
    assert run.spec.root.files("") == {} and run.spec.root.folders(run.name) == []


def test_it_leaves_a_new_run_in_the_same_place_alone(any_root):
    old_run = ScriptedRun(any_root)
    old = old_run.launch().train(10)
    delete_everything(old_run)
    run = ScriptedRun(any_root)
    run.launch(pid=2).train(10).preempt()
    before = run.spec.storage.files("")
    with pytest.raises(RunDeletedError):
        old.writer.check_still_owner()
    old.writer.discard("step-000000010-a0001")
    old.end("failed", "deleted")
    assert run.spec.storage.files("") == before and kept(run) == [10]


def test_the_heartbeat_notices_a_deleted_run_and_not_a_garbled_one(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "heartbeat_seconds", lambda _: 0.01)
    run = ScriptedRun(tmp_path / "root")
    attempt = run.launch(live=True)
    run.spec.storage.write("attempts/0001/owner.json", b"{")
    attempt.train(1).save()
    os.rename(run.url, tmp_path / "moved")
    eventually(lambda: attempt.writer.taken_over, "the owner to notice")
    attempt.vanish()
    assert not os.path.exists(run.url)


@pytest.mark.parametrize("room_with", [2, 1, 0])
def test_prune_frees_a_full_disk(tmp_path, monkeypatch, caplog, room_with):
    """There is room for a new file once no more than ``room_with`` checkpoints are left."""
    run, write = rough_night(tmp_path), Folder.write

    def write_if_room(self, key, data):
        if len(self.folders("checkpoints")) > room_with:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        write(self, key, data)

    monkeypatch.setattr(Folder, "write", write_if_room)
    pruning.carry_out(run.open(), pruning.plan(run.open(), last=1, best=0, milestones=False, uploads=0))
    assert kept(run) == [50]
    assert any(checking.check_all(run.open()).values()) == ("no room for a record" in caplog.text) == (room_with == 0)


@pytest.mark.slow
def test_ls_show_verify_and_prune(any_root):
    run = rough_night(any_root)
    assert [(row["id"], row["state"]) for row in expmgr_json("ls", "--root", any_root)] == [(run.id, "finished")]
    shown = expmgr_json("show", run.id[:4], "--root", any_root)
    assert shown["checkpoints"][-1]["path"] == f"{run.url}/checkpoints/step-000000050-a0003-final/state.ckpt"
    assert expmgr_json("prune", run.url, "--keep-last", 1)["removed"] == ["step-000000040-a0003"]
    assert kept(run) == [10, 50]
    assert expmgr_json("verify", run.url)["ok"]
    key = "checkpoints/step-000000050-a0003-final/state.ckpt"
    run.spec.storage.write(key, run.spec.storage.read(key)[::-1])
    assert expmgr_json("verify", run.url, status=1)["resume_from"] == "step-000000010-a0001"


def test_stop_reaches_the_owner(any_root):
    run = ScriptedRun(any_root)
    attempt = run.launch(live=True).train(3)
    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(expmgr_json, "stop", run.url, "--wait")
        try:
            eventually(lambda: attempt.stop_requests, "the request to stop")
        finally:
            attempt.save("notice").end("interrupted")
        assert stopping.result() == {"id": run.id, "attempt": 1, "outcome": "interrupted", "step": 3}


@pytest.mark.slow
def test_sync_from_two_machines_makes_one_mlflow_run(any_root, tmp_path):
    from mlflow import MlflowClient

    uri, published = f"sqlite:///{tmp_path}/mlflow.db", set()
    rough_night(any_root)
    for machine in ("first", "second"):
        os.mkdir(tmp_path / machine)
        (result,) = expmgr_json("sync", "--root", any_root, "--tracking-uri", uri, cwd=tmp_path / machine)
        published.add(result["mlflow_run_id"])
    (run_id,) = published
    assert sorted(point.step for point in MlflowClient(uri).get_metric_history(run_id, "loss")) == list(range(1, 51))


def test_a_missing_bucket_is_not_an_empty_root(bucket_url):
    assert "there is no bucket" in expmgr("ls", "--root", f"{bucket_url}-typo/runs", status=1).stderr
