"""The path from a GPU to storage, with CPU tensors that are taken for a device's."""

import threading

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import expmgr
from expmgr.checkpoints import devices, snapshot
from expmgr.checkpoints.devices import StandIns
from expmgr.checkpoints.files import write_state
from expmgr.runs.format.digests import digest_file
from expmgr.state import optimizers
from expmgr.storage import open_storage
from tests.helpers import tiny
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import after_stops, attempt, plain
from tests.helpers.oracle import assert_identical
from tests.helpers.tiers import slow_except

EVERY_TWO = {"settings": {"checkpoint": {"every_steps": 2}}}


@pytest.fixture
def on_a_device(monkeypatch):
    monkeypatch.setattr(devices, "is_on_device", lambda _: True)
    monkeypatch.setattr(devices, "BLOCK_BYTES", 100)


def written(folder, state, advance=lambda _: None):
    digest = write_state(open_storage(folder), "state", state, 0, advance)
    assert digest == digest_file(folder / "state")
    return torch.load(folder / "state", mmap=True)


def test_the_file_holds_the_devices_values_with_their_views_and_ties(tmp_path, on_a_device):
    whole, tied = torch.arange(600.0), torch.randn(7, 9).t()
    state = {"views": [whole[5:50], whole[::3]], "tied": (tied, tied), "none": torch.empty(0), "text": "x" * 300}
    state |= {"many": [torch.full((n,), n, dtype=torch.bfloat16) for n in range(25)], "one": torch.tensor(True)}
    loaded = written(tmp_path, state)
    assert_identical(loaded, state)
    assert loaded["tied"][0] is loaded["tied"][1] and loaded["tied"][0].stride() == tied.stride()
    assert len({view.untyped_storage().data_ptr() for view in loaded["views"]}) == 1


@given(st.permutations(range(6)))
def test_torch_may_write_the_tensors_in_any_order(order):
    tensors = [torch.full((size,), size, dtype=torch.uint8) for size in (1, 99, 100, 101, 200, 250)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "is_on_device", lambda _: True)
        patch.setattr(devices, "BLOCK_BYTES", 100)
        stand_ins = StandIns({"tensors": tensors})
        for number in order:
            with pytest.raises(RuntimeError, match="did not pass"):
                stand_ins.check_all_written()
            blocks = stand_ins.real_bytes(stand_ins.checkpoint["tensors"][number].numpy().data)
            assert b"".join(map(bytes, blocks)) == tensors[number].numpy().tobytes()
    stand_ins.check_all_written()


def test_copies_run_ahead_of_the_write_through_a_small_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "is_on_device", lambda _: True)
    monkeypatch.setattr(devices, "BLOCK_BYTES", 1 << 20)
    copied, start_copy, process = [], devices.SideStreams.start_copy, psutil.Process()
    monkeypatch.setattr(devices.SideStreams, "start_copy", lambda *a: (copied.append(len(a[2])), start_copy(*a))[1])
    state, seen, done = {"large": torch.ones(40 << 20), "next": torch.ones(1 << 20)}, [], []
    before = process.memory_info().rss

    def note(size):
        done.append(size)
        if size > devices.BLOCK_BYTES // 2:  # and not one of the zip format's headers
            seen.append((sum(copied) - sum(done), process.memory_info().rss - before))

    assert_identical(written(tmp_path, state, note), state)
    assert [round(ahead / devices.BLOCK_BYTES) for ahead, _ in seen] == [3] * 161 + [2, 1, 0]
    assert max(memory for _, memory in seen) < 80 << 20  # of 164 MB, and the file has buffers of its own


def test_a_write_that_fails_half_way_leaves_no_file(tmp_path, on_a_device):
    def fail(size):
        if size == devices.BLOCK_BYTES:
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        written(tmp_path, {"a": torch.ones(500)}, fail)
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("incremental", slow_except([False, True], True))
def test_a_run_resumes_exactly_through_it(tmp_path, on_a_device, incremental):
    settings = {"checkpoint": {"every_steps": 2, "incremental": incremental}}
    with pytest.raises(RuntimeError, match="ordered"):
        attempt(tmp_path / "a", plain(), "update:6=raise", settings=settings)
    run = after_stops(tmp_path / "a", plain(), ["val:8", "batch:12"], settings=settings)
    assert not [warning for each in run.attempts for warning in each.warnings if "failed" in warning]
    assert_same_run(run, attempt(tmp_path / "b", plain(), settings=settings))


def test_weights_are_copied_late_until_one_changes_meanwhile(on_a_device):
    state, copies = {"weight": torch.ones(5), "moment": torch.ones(5)}, snapshot.Snapshot()
    at_rest = snapshot.AtRest([state["moment"]], [state["weight"]])
    copies.take(state, at_rest)
    state["weight"].data.mul_(2)
    with pytest.raises(snapshot.StateMovedError):
        copies.fill()
    copy = copies.take(state, at_rest)
    state["weight"].data.mul_(2)
    assert not copies.is_filled
    copies.fill()
    assert copy["weight"].tolist() == [2] * 5 and copy["moment"].tolist() == [1] * 5


class Clipped(tiny.Model):
    """Writes to a weight in its forward pass, in a way that leaves the tensor's version as it was."""

    def on_before_backward(self, loss):
        self.layers[0].weight.data.mul_(0.99)
        Clipped.has_written.set()


@pytest.mark.slow
def test_a_forward_pass_that_writes_weights_spoils_no_checkpoint(tmp_path, on_a_device, monkeypatch):
    fill, Clipped.has_written = snapshot.Snapshot.fill, threading.Event()

    def fill_after_the_write(self):
        Clipped.has_written.wait(60)
        fill(self)

    def take_first(self, *arguments):
        Clipped.has_written.clear()
        monkeypatch.setattr(snapshot.Snapshot, "take", take)
        return take(self, *arguments)

    take = snapshot.Snapshot.take
    monkeypatch.setattr(snapshot.Snapshot, "take", take_first)
    monkeypatch.setattr(snapshot.Snapshot, "fill", fill_after_the_write)

    def build():
        return Clipped(), {"datamodule": tiny.Data()}

    with pytest.raises(RuntimeError, match="ordered"):
        attempt(tmp_path / "a", build, "update:4=raise", **EVERY_TWO)
    run = attempt(tmp_path / "a", build, **EVERY_TWO)
    assert [c.step for c in run.lineage][:2] == [1, 4] and "copied at once" in run.attempts[0].warnings[0]
    assert_same_run(run, attempt(tmp_path / "b", build, settings={"checkpoint": {"background": False}}))


@pytest.mark.slow
def test_the_first_background_save_finds_its_buffers_ready(tmp_path, on_a_device, monkeypatch):
    take, found = snapshot.Snapshot.take, []

    def noting(self, *arguments):
        self._preparing.join()
        ready = [buffer for buffers in self._buffers.values() for buffer in buffers]
        copy = take(self, *arguments)
        moments = [entry["exp_avg"] for entry in copy["optimizer_states"][0]["state"].values()]
        found.append({id(each) for each in (*moments, copy["state_dict"]["layers.0.weight"])} <= set(map(id, ready)))
        return copy

    monkeypatch.setattr(snapshot.Snapshot, "take", noting)
    attempt(tmp_path, plain(), settings={"checkpoint": {"every_steps": 20}})
    assert found == [True]


def test_training_does_not_wait_for_a_copy_whose_save_failed_before_it(tmp_path, monkeypatch):
    upgrade, calls = expmgr.runs.attempt.ActiveAttempt.upgrade_format, []

    def failing_once(self):
        calls.append(self)
        if len(calls) == 2:
            raise OSError("unreachable")
        upgrade(self)

    monkeypatch.setattr(expmgr.runs.attempt.ActiveAttempt, "upgrade_format", failing_once)
    assert attempt(tmp_path, plain(), **EVERY_TWO).state == "finished"


def stepped_adam(rate):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, weight.grad = torch.optim.Adam([weight], torch.tensor(rate)), torch.full((3,), rate)
    optimizer.step()
    return optimizer, optimizer.state[weight]


def test_the_old_optimizer_state_is_gone_before_the_new_one_is_placed():
    (optimizer, _), (source, _), sizes = stepped_adam(0.1), stepped_adam(0.2), []
    optimizer.register_load_state_dict_pre_hook(lambda own, _: sizes.append(len(own.state)))
    with optimizers.loading([optimizer]):
        optimizer.load_state_dict(saved := source.state_dict())
    assert sizes == [0]
    assert_identical(optimizer.state_dict(), saved)


def test_an_optimizer_that_a_cuda_graph_may_replay_keeps_its_memory():
    (optimizer, state), (source, _) = stepped_adam(0.1), stepped_adam(0.2)
    optimizer.param_groups[0]["capturable"] = source.param_groups[0]["capturable"] = True
    captured = [optimizer.param_groups[0]["lr"], *state.values()]
    with optimizers.loading([optimizer]):
        optimizer.load_state_dict(saved := source.state_dict())
    now = [optimizer.param_groups[0]["lr"], *next(iter(optimizer.state.values())).values()]
    assert [tensor.data_ptr() for tensor in now] == [tensor.data_ptr() for tensor in captured]
    assert_identical(optimizer.state_dict(), saved)
