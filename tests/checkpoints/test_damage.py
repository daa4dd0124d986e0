"""Kills and bad storage: resume from the newest good checkpoint, say what was lost, and never start over."""

import errno
import json
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch

import expmgr
from expmgr.checkpoints import retries, snapshot
from expmgr.checkpoints import writer as writing
from expmgr.checkpoints.formats import whole
from expmgr.engine import save_policy
from expmgr.storage.folder import Folder
from tests.helpers import tiny
from tests.helpers.harness import TINY, assert_same_run
from tests.helpers.in_process import after_stops, attempt, plain
from tests.helpers.oracle import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return attempt(tmp_path_factory.mktemp("reference"), plain())


@pytest.fixture
def stopped(tmp_path):
    """A run with checkpoints at steps 5 and 10."""
    for batch in (4, 9):
        with pytest.raises(expmgr.Preempted):
            attempt(tmp_path, plain(), f"batch:{batch}=SIGTERM")
    (folder,) = (tmp_path / "test").iterdir()
    return folder


def flip(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * at)] ^= 1
    path.write_bytes(data)


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "does not match its digest": lambda folder: flip(folder / "state.ckpt"),
    "has 100 bytes instead of": lambda folder: os.truncate(folder / "state.ckpt", 100),
    "state.ckpt is missing": lambda folder: (folder / "state.ckpt").unlink(),
    "its manifest is missing": lambda folder: (folder / "manifest.json").unlink(),
    "its manifest is garbled": lambda folder: os.truncate(folder / "manifest.json", 50),
    "manifest is garbled": lambda folder: replace_in(folder / "manifest.json", '"epoch": 1', '"epoch": 0'),
    "it is gone": shutil.rmtree,
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_falls_back_to_the_newest_good_checkpoint(tmp_path, stopped, reference, caplog, problem):
    DAMAGE[problem](stopped / "checkpoints/step-000000010-a0002")
    run = attempt(tmp_path, plain())
    assert problem in run.attempts[2].skipped["step-000000010-a0002"]
    assert "at step 5 from step-000000005-a0001 (attempt 3, 5 steps lost)" in caplog.text
    assert run.steps_lost == 5
    assert_same_run(run, reference)
    assert sorted(os.listdir(stopped / "checkpoints")) == ["step-000000005-a0001", "step-000000024-a0003-final"]


@pytest.mark.parametrize("problem", ["does not match its digest", "its manifest is missing", "it is gone"])
def test_with_none_good_it_refuses_and_removes_nothing(tmp_path, stopped, reference, problem):
    shutil.copytree(stopped / "checkpoints", tmp_path / "backup")
    for folder in (stopped / "checkpoints").iterdir():
        DAMAGE[problem](folder)
    left = sorted((stopped / "checkpoints").rglob("*"))
    for _ in range(2):
        with pytest.raises(expmgr.ExpmgrError, match=f"(?s)none is good.*{problem}.*Restore one"):
            attempt(tmp_path, plain())
    assert sorted((stopped / "checkpoints").rglob("*")) == left
    shutil.copytree(tmp_path / "backup", stopped / "checkpoints", dirs_exist_ok=True)
    assert_same_run(attempt(tmp_path, plain()), reference)


def test_a_pruned_checkpoint_that_comes_back_from_a_backup_counts(tmp_path, stopped, reference):
    shutil.copytree(stopped / "checkpoints/step-000000005-a0001", tmp_path / "backup")
    for batch in (12, 14):
        with pytest.raises(expmgr.Preempted):
            attempt(tmp_path, plain(), f"batch:{batch}=SIGTERM")
    shutil.rmtree(stopped / "checkpoints")
    shutil.copytree(tmp_path / "backup", stopped / "checkpoints/step-000000005-a0001")
    run = attempt(tmp_path, plain())
    assert run.attempts[-1].first_step == 5
    assert_same_run(run, reference)


def test_a_damaged_final_checkpoint_is_made_again(tmp_path, reference):
    flip(Path(after_stops(tmp_path, plain(), ["batch:19"]).latest_checkpoint.path))
    run = attempt(tmp_path, plain())
    assert run.attempts[-1].first_step == 20
    assert_same_run(run, reference)


def test_torn_journals_and_garbled_records_do_not_stop_a_resume(tmp_path, stopped, reference):
    for stream in ("events", "metrics"):
        with (stopped / f"attempts/0002/{stream}/000001.jsonl").open("ab") as journal:
            journal.write(b'\0\0\0\n[1]\n{"event":"check')
    for name in ("attempts/0002/accepts.json", "attempts/0002/owner.json", "attempts/0001/heartbeat.json"):
        (stopped / name).write_bytes(b'{"\xff')
    (stopped / "run.json").write_text("{")
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, plain(), "batch:12=SIGTERM")
    (stopped / "run.json").unlink()
    run = attempt(tmp_path, plain())
    assert [each.first_step for each in run.attempts[-2:]] == [10, 13]
    assert_same_run(run, reference)


def test_a_newer_format_is_refused_by_name(tmp_path, stopped):
    record = json.loads((stopped / "run.json").read_text())
    (stopped / "run.json").write_text(json.dumps(record | {"format": 4}))
    with pytest.raises(expmgr.ExpmgrError, match=r"format 4, and this expmgr reads up to format 3\. Upgrade"):
        attempt(tmp_path, plain())


@pytest.mark.parametrize("what", ["checkpoints", "checkpoints/step-000000010-a0002/manifest.json"])
def test_an_error_in_reading_is_neither_absence_nor_damage(tmp_path, stopped, reference, what):
    (stopped / what).rename(tmp_path / "aside")
    (stopped / what).symlink_to(stopped / what)
    with pytest.raises(expmgr.ExpmgrError, match="Too many levels of symbolic links"):
        attempt(tmp_path, plain())
    (stopped / what).unlink()
    (tmp_path / "aside").rename(stopped / what)
    run = attempt(tmp_path, plain())
    assert (run.attempts[-1].first_step, run.attempts[-1].skipped) == (10, {})
    assert_same_run(run, reference)


def test_retention_leaves_what_is_not_its_own(tmp_path, stopped, reference):
    checkpoints = stopped / "checkpoints"
    foreign = Path(reference.checkpoints[0].path).parent
    shutil.copytree(foreign, checkpoints / foreign.name)
    shutil.copytree(checkpoints / "step-000000005-a0001", checkpoints / "my-copy")
    (checkpoints / "step-000000005-a0001/notes.txt").write_text("mine")
    after_stops(tmp_path, plain(), ["batch:12"])
    assert os.listdir(checkpoints / "step-000000005-a0001") == ["notes.txt"]
    assert (checkpoints / "my-copy/state.ckpt").exists()
    assert (checkpoints / foreign.name / "state.ckpt").exists()


KILLER = """
import os, runpy, signal, sys
left = int(sys.argv.pop(1))
def watch(event, arguments):
    global left
    changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link")
    if (changes or event == "open" and arguments[2] & os.O_CREAT) and "/runs/" in str(arguments[0]):
        if "heartbeat" not in str(arguments[0]) and (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
runpy.run_module("expmgr.train", run_name="__main__", alter_sys=True)
"""


@pytest.mark.slow
def test_a_kill_before_every_single_change_to_the_folder(lab):
    """From creating the run, through claim, commit and retention, to the end. Each kill gets a run of its own."""
    (lab.folder / "killer.py").write_text(KILLER)
    job = ["trainer.max_steps=3", "checkpoint.keep.last=1", "checkpoint.every_steps=2", "trainer.limit_val_batches=0"]
    job += ["checkpoint.incremental=true", "+model.ballast=20000"]  # the final checkpoint is a whole one
    lab.train(*job, "run.root=undisturbed", expect=0)
    kills = 0
    while lab.python("killer.py", kills, *TINY, *job).wait().status == -9:
        committed = max((c.step for run in lab.runs() for c in run.checkpoints), default=0)
        lab.train(*job, expect=0)
        run = lab.run()
        assert_same_run(run, lab.run("undisturbed"))
        assert run.attempts[-1].first_step == committed or committed == 3
        assert not run.attempts[-1].skipped
        if committed < 3:  # a finished run has no further attempt to clear up after its last
            assert len(list(Path(run.path, "checkpoints").rglob("*"))) == 3
            assert not list(Path(run.path).glob("packs/*"))
        shutil.rmtree(lab.folder / "runs")
        kills += 1
    assert kills > 30


@pytest.mark.slow
def test_a_kill_costs_the_steps_since_the_last_save_and_says_so(lab, undisturbed):
    saves = ["checkpoint.every_steps=4", "checkpoint.background=false"]
    lab.train(*saves, trouble="step:7=SIGKILL", expect=-9)
    assert (lab.run().state, lab.run().step, lab.run().steps_lost) == ("lost", 4, 3)
    output = lab.train(*saves, expect=0).output
    assert "(attempt 2, 3 steps lost)" in output
    assert "Waiting" not in output
    assert_same_run(lab.run(), undisturbed())


@pytest.mark.system
def test_a_full_disk(lab, undisturbed):
    disk = lab.folder / "runs"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        launch = lab.start("checkpoint.every_steps=1", "checkpoint.background=false", trouble="step:3=hold")
        launch.wait_for("holding")
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(9 << 20))
        (lab.folder / "go").touch()
        assert "3 saves in a row have failed, the last with: [Errno 28] No space" in launch.wait(expect=1).output
        assert [c.step for c in lab.run().checkpoints] == [2, 3]
        assert "Traceback" not in lab.train(expect=1).output
        (disk / "filler").unlink()
        lab.train(expect=0)
        assert_same_run(lab.run(), undisturbed())
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def failing_streams(monkeypatch, fails):
    stream = Folder.stream

    def flaky(self, key, size_hint=0):
        if fails(key):
            raise OSError(errno.EIO, "Input/output error")
        return stream(self, key, size_hint)

    monkeypatch.setattr(Folder, "stream", flaky)


@pytest.mark.parametrize("background", [True, False])
def test_a_failed_save_is_loud_and_retried(tmp_path, monkeypatch, reference, background):
    monkeypatch.setattr(save_policy, "RETRY_SECONDS", (0, 0))
    failing_streams(monkeypatch, lambda key: "step-000000010" in key)
    settings = {"checkpoint": {"every_steps": 10, "background": background}}
    # No retry is due until the save has failed, and training could reach step 20 first.
    run = attempt(tmp_path, plain(), "step:11=await_save", settings=settings)
    assert "Saving step-000000010-a0001 failed: [Errno 5]" in run.attempts[0].warnings[0]
    assert 10 < run.lineage[1].step < 20
    assert_same_run(run, reference)


def test_a_notice_waits_for_a_fault_to_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0.3, 0.3))
    tries = []

    def fails_for_a_while(key):
        if "step-000000005" in key:
            tries.append(time.monotonic())
        return bool(tries) and tries[-1] < tries[0] + 0.5

    failing_streams(monkeypatch, fails_for_a_while)
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, plain(), "batch:4=SIGTERM")
    assert expmgr.open_run(next(tmp_path.glob("test/*"))).latest_checkpoint.step == 5


def test_a_notice_whose_save_fails_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0, 0))
    failing_streams(monkeypatch, lambda key: "step-000000005" in key)
    with pytest.raises(expmgr.ExpmgrError, match="3 saves in a row"):
        attempt(tmp_path, plain(), "batch:4=SIGTERM")


class SlowWriter:
    """Holds the background save of step 4 back until training has reached a later step."""

    def __init__(self, monkeypatch, until_step):
        self.released, write_state = threading.Event(), whole.write_state
        writer = self

        def held(storage, key, *rest):
            assert "step-000000004" not in key or self.released.wait(60)
            return write_state(storage, key, *rest)

        class Releasing(tiny.Model):
            def on_train_batch_end(self, *_):
                if self.global_step == until_step:
                    writer.released.set()

        monkeypatch.setattr(whole, "write_state", held)
        self.build = lambda: (Releasing(), {"datamodule": tiny.Data()})


def test_a_background_save_holds_exactly_the_step_that_it_names(tmp_path, monkeypatch):
    def saved_at_step_4(root, build, background):
        settings = {"checkpoint": {"background": background, "keep": {"every_steps": 4}}}
        return torch.load(attempt(tmp_path / root, build, settings=settings).checkpoints[0].path)

    build = SlowWriter(monkeypatch, 8).build
    late, expected = saved_at_step_4("a", build, background=True), saved_at_step_4("b", build, background=False)
    assert expected["global_step"] == 4
    assert_identical(late, expected)


def test_a_notice_abandons_an_older_save_that_is_under_way(tmp_path, monkeypatch, reference):
    writer, wait = SlowWriter(monkeypatch, until_step=None), writing.CheckpointWriter.wait

    def release_then_wait(self):
        if self.in_flight:
            writer.released.set()
        wait(self)

    monkeypatch.setattr(writing.CheckpointWriter, "wait", release_then_wait)
    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, writer.build, "batch:5=SIGTERM", settings={"checkpoint": {"every_steps": 4}})
    assert sorted(os.listdir(next(tmp_path.glob("test/*/checkpoints")))) == [f"step-00000000{n}-a0001" for n in (1, 6)]
    assert_same_run(attempt(tmp_path, plain()), reference)


def test_without_memory_for_a_snapshot_it_saves_in_the_foreground(tmp_path, monkeypatch, caplog, reference):
    monkeypatch.setattr(snapshot, "available_memory", lambda: 0)
    run = attempt(tmp_path, plain(), settings={"checkpoint": {"every_steps": 8}})
    assert caplog.text.count("no memory for a copy of the state") == 1
    assert [c.step for c in run.lineage] == [1, 8, 16, 24]


def test_a_snapshot_reuses_its_buffers_and_keeps_ties():
    tied, copies = torch.ones(4), snapshot.Snapshot()
    state = {"weights": {"a": tied, "b": tied}, "optimizer": [torch.arange(6.0).reshape(2, 3).t()]}
    first = copies.take(state, snapshot.AtRest(state["optimizer"]))
    copies.fill()
    tied += 1
    second = copies.take(state, snapshot.AtRest(state["optimizer"]))
    copies.fill()
    assert second["weights"]["a"] is second["weights"]["b"] is first["weights"]["a"]
    torch.testing.assert_close(second, state)
    copies.take(state, snapshot.AtRest(state["optimizer"]))
    state["optimizer"][0].add_(1)
    with pytest.raises(snapshot.StateMovedError):
        copies.fill()


def test_saves_by_time(tmp_path, caplog):
    run = attempt(tmp_path / "a", plain(), settings={"checkpoint": {"every_seconds": 1e-9, "background": False}})
    assert [c.step for c in run.lineage] == [*range(1, 25)]
    attempt(tmp_path / "b", plain())
    assert "an attempt lost every 60 min" in caplog.text
