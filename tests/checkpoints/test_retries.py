"""A save that no other will follow waits out a passing fault, on a clock that moves only when the writer sleeps."""

import errno
import logging
import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from expmgr.checkpoints import snapshot
from expmgr.checkpoints import writer as writing
from expmgr.checkpoints.formats import whole
from expmgr.errors import RunDeletedError
from expmgr.lifecycle.group import Group
from expmgr.runs.format.manifest import Manifest
from expmgr.storage import base
from tests.helpers.scripted_runs import ScriptedRun

SECRET = "hunter2-very-secret"


class Saving:
    """A writer whose storage fails until the clock reaches ``heals_at``."""

    def __init__(self, root, monkeypatch):
        self.now, self.heals_at, self.tries, self.on_sleep = 0.0, 0.0, [], lambda: None
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now, sleep=self._sleep)
        for module in (writing, base):
            monkeypatch.setattr(module, "time", clock)
        self._write_state = whole.write_state
        monkeypatch.setattr(whole, "write_state", self._write_or_fail)
        self.run = ScriptedRun(root, data={"password": SECRET})
        self.attempt = self.run.launch().writer
        self.writer = writing.CheckpointWriter(self.attempt, None, None, save_seconds=0.1)

    def save(self, reason, step=1, late=None):
        draft = Manifest(self.run.record.uid, step, 1, reason=reason)
        return self.writer.write(draft, {"weights": torch.ones(5)}, 0.0, late).result()

    def _sleep(self, seconds):
        self.now += max(seconds, 1e-9)
        self.on_sleep()

    def _write_or_fail(self, *arguments):
        self.tries.append(round(self.now, 1))
        if self.now < self.heals_at:
            raise OSError(errno.EIO, f"no answer for {SECRET}")
        return self._write_state(*arguments)


@pytest.fixture
def saving(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "expmgr")
    yield (saving := Saving(tmp_path, monkeypatch))
    saving.attempt.close()


@pytest.mark.parametrize(
    ("reason", "grace", "fault", "tries"),
    [
        ("final", None, 1, [0, 5]),
        ("final", None, 30, [0, 5, 35]),
        ("notice", 30, 20, [0, 5, 23.6]),
        ("notice", 2, 1, [0, 0.6, 1.5]),
        ("notice", 120, 80, [0, 5, 35, 65, 95]),
    ],
)
def test_it_outlasts_a_fault(saving, reason, grace, fault, tries):
    saving.heals_at = fault
    saving.attempt.storage.give_up_at(grace)
    assert saving.save(reason) == saving.run.open().catalog.accepted[-1]
    assert (saving.tries, saving.writer.failures, saving.writer.fatal) == (tries, 0, None)


@pytest.mark.parametrize("grace", [0, 1, 30, 300])
def test_it_gives_up_within_the_grace(saving, grace):
    saving.heals_at = float("inf")
    saving.attempt.storage.give_up_at(grace)
    assert saving.save("notice") is None
    assert len(saving.tries) >= 3 and saving.now <= grace
    assert f"{len(saving.tries)} saves in a row have failed" in str(saving.writer.fatal)
    gave_up = saving.now
    assert saving.save("crash") is None and saving.now == gave_up, "the error is not held up by a further pause"


def test_a_notice_shortens_a_pause_that_has_begun(saving):
    saving.heals_at = 7
    saving.on_sleep = lambda: saving.now > 6 and saving.attempt.storage.give_up_at(13.15)
    assert saving.save("final")
    assert saving.tries == [0, 5, 11]


def test_periodic_failures_neither_wait_nor_use_up_its_tries(saving):
    saving.heals_at = 30
    assert [saving.save("periodic", step) for step in (1, 2, 3)] == [None] * 3
    assert saving.save("notice", 3) and saving.writer.fatal is None
    assert saving.tries == [0, 0, 0, 0, 5, 35]


def test_a_failures_traceback_is_logged_without_secrets(saving, caplog):
    saving.heals_at = 1
    saving.save("final")
    saving.attempt.end("finished")
    for text in (caplog.text, saving.attempt.storage.read("attempts/0001/log/000001.txt").decode()):
        assert "in _write_or_fail" in text and "no answer for" in text and SECRET not in text
    (warning,) = saving.run.open().attempts[0].warnings
    assert "Traceback" not in warning and SECRET not in warning


def test_a_deleted_run_is_not_tried_again(saving, tmp_path):
    os.rename(saving.run.url, tmp_path / "moved")
    assert saving.save("final") is None
    assert isinstance(saving.writer.fatal, RunDeletedError)
    assert saving.tries == [] and not os.path.exists(saving.run.url)


def test_pinned_buffers_count_at_the_next_power_of_two(monkeypatch):
    tied = torch.empty(1025, dtype=torch.uint8)
    state = {"a": tied, "b": tied, "c": torch.empty(256), "d": torch.empty(0)}
    monkeypatch.setattr(snapshot, "available_memory", lambda: 3000)
    assert snapshot.Snapshot().take(state, snapshot.AtRest()).keys() == state.keys()
    monkeypatch.setattr(snapshot, "_needs_pinning", lambda _: True)
    assert snapshot.bytes_for_a_copy(state) == 2048 + 1024
    with pytest.raises(snapshot.NoRoomError, match=r"take 3\.1 kB"):
        snapshot.Snapshot().take(state, snapshot.AtRest())


class ThreeRanks(Group):
    """Stands for a rank that shares its machine with one other. All three need the same."""

    def all_gather(self, value):
        return [value, value, ("elsewhere", value[1])]


@pytest.mark.parametrize(("free", "fits"), [(2500, True), (2499, False)])
def test_the_ranks_of_a_machine_share_its_free_memory(monkeypatch, free, fits):
    monkeypatch.setattr(snapshot, "available_memory", lambda: free)
    state = {"weights": torch.ones(250)}  # 1,250 bytes with the headroom
    with nullcontext() if fits else pytest.raises(snapshot.NoRoomError):
        assert snapshot.Snapshot().take(state, snapshot.AtRest(), ThreeRanks())["weights"].equal(state["weights"])


@pytest.mark.parametrize(
    ("limit", "used"),
    [("memory.max", "anon 100\nfile 500\nshmem 300"), ("memory.limit_in_bytes", "total_rss 100\ntotal_shmem 300")],
)
def test_pinned_memory_counts_against_a_cgroups_limit(tmp_path, limit, used):
    (tmp_path / limit).write_text("1000\n")
    (tmp_path / "memory.stat").write_text(used)
    assert snapshot._room_in_cgroup(tmp_path, 5000) == 600


@pytest.mark.skipif(torch.accelerator.is_available(), reason="only without a device does torch refuse to pin")
def test_where_pinning_is_refused_it_saves_in_the_foreground(saving, monkeypatch, caplog):
    monkeypatch.setattr(snapshot, "_needs_pinning", lambda _: True)
    assert all(saving.save("periodic", step, late=snapshot.AtRest()) for step in (1, 2))
    saving.writer.wait()
    assert caplog.text.count("so saves pause training") == 1
    assert torch.load(saving.run.open().latest_checkpoint.path)["weights"].tolist() == [1] * 5
