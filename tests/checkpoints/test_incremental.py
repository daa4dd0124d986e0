"""``checkpoint.incremental``: what has not changed is stored once, and nothing else about a run changes."""

import json
import shutil
from pathlib import Path

import lightning
import pytest
import torch

import expmgr
from expmgr.checkpoints.formats.incremental import Incremental
from expmgr.checkpoints.reading import CheckpointFile
from expmgr.lifecycle.group import Group
from expmgr.storage import open_storage
from tests.checkpoints.test_damage import flip
from tests.helpers import tiny
from tests.helpers.harness import assert_same_run, final_state
from tests.helpers.in_process import after_stops, attempt, plain
from tests.helpers.oracle import assert_identical
from tests.helpers.scripted_runs import expmgr as command
from tests.helpers.scripted_runs import expmgr_json

pytestmark = pytest.mark.filterwarnings("ignore")

FROZEN_BYTES = 1_000_000
frozen = plain(model={"ballast": FROZEN_BYTES // 4})


def incremental(**keys):
    return {"checkpoint": {"incremental": True, "every_steps": 2} | keys}


def packs(run):
    return open_storage(run.path).files("packs")


def stopped(root, batch=9, build=frozen, **keys):
    with pytest.raises(expmgr.Preempted):
        attempt(root, build, f"batch:{batch}=SIGTERM", settings=incremental(**keys))
    return expmgr.open_run(f"{root}/test/{open_storage(root).folders('test')[0]}")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return attempt(tmp_path_factory.mktemp("reference"), frozen)


def test_frozen_weights_are_stored_once_through_resumes(any_root, reference):
    first = packs(stopped(any_root, 4))
    assert packs(stopped(any_root, 9)) == first and FROZEN_BYTES < sum(first.values()) < 1.01 * FROZEN_BYTES
    run = attempt(any_root, frozen, settings=incremental())
    assert_same_run(run, reference)
    assert all(each.size < FROZEN_BYTES / 10 for each in run.lineage[:-1])
    assert [each.incremental for each in run.checkpoints] == [True, False]


@pytest.mark.slow
def test_a_manifest_names_its_layout_and_front_end(tmp_path, reference, caplog):
    def layouts(run):
        manifests = [
            json.loads(path.read_text()) for path in sorted(Path(run.path).glob("checkpoints/*/manifest.json"))
        ]
        assert {(each["format"], each["frontend"]) for each in manifests} == {(3, "lightning")}
        return [each["layout"] for each in manifests]

    assert layouts(reference) == ["whole", "whole"]
    assert layouts(stopped(tmp_path, 2, incremental=False)) == ["whole", "whole"]
    assert "(1.0 MB) are frozen. With checkpoint.incremental=true" in caplog.text
    assert layouts(stopped(tmp_path, 3)) == ["whole", "incremental"]
    assert_same_run(attempt(tmp_path, frozen), reference)


@pytest.mark.slow
def test_a_change_that_no_counter_sees_is_saved(tmp_path):
    class Averaging(tiny.Model):
        def on_train_batch_end(self, *_):
            if self.global_step in (6, 7):
                self.ballast.data[123_456] += 1

    def build():
        return Averaging(ballast=FROZEN_BYTES // 4), {"datamodule": tiny.Data()}

    settings = incremental(background=False)  # or the notice might cut the save of step 6 short
    run = after_stops(tmp_path / "a", build, ["batch:6", "batch:14"], settings=settings)
    assert_same_run(run, attempt(tmp_path / "b", build))
    assert [each.step for each in run.lineage if each.size > FROZEN_BYTES] == [6, 7, 24]
    assert len(packs(run)) == 1


def test_what_other_programs_open_stays_whole(tmp_path):
    keep = {"last": 1, "monitor": "val_loss", "every_steps": 10}
    run = stopped(tmp_path, 20, keep=keep)
    whole = [each for each in run.checkpoints if not each.incremental]
    assert {10, 20, run.best_checkpoint.step} == {each.step for each in whole}
    for each in whole:
        assert len(tiny.Model.load_from_checkpoint(each.path).ballast) == FROZEN_BYTES // 4
    assert list(packs(run)) == ["step-000000001-a0001.0.pt"]  # although whole ones had pushed out all that used it


def test_a_crash_is_saved_incrementally(tmp_path, reference):
    with pytest.raises(RuntimeError):
        attempt(tmp_path, frozen, "batch:5=raise", settings=incremental())
    run = attempt(tmp_path, frozen, settings=incremental())
    assert [each.size < FROZEN_BYTES for each in run.lineage if each.reason == "crash"] == [True]
    assert_same_run(run, reference)


def test_a_damaged_pack_is_named_and_a_whole_checkpoint_takes_over(tmp_path, reference):
    run = stopped(tmp_path, 10, keep={"every_steps": 8})
    (name,) = packs(run)
    flip(Path(run.path, "packs", name))
    assert f"packs/{name} does not match its digest" in command("verify", run.path, status=1, COLUMNS="200").stdout
    run = attempt(tmp_path, frozen, settings=incremental())
    assert run.attempts[-1].first_step == 8 and name not in packs(run)
    assert_same_run(run, reference)


def test_a_pack_that_is_deleted_under_the_run_is_written_again(tmp_path, reference):
    class Tidy(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 5:
                shutil.rmtree(next(tmp_path.glob("test/*/packs")))

    options = {"settings": incremental(background=False), "callbacks": lambda: [Tidy()]}
    run = after_stops(tmp_path, frozen, ["batch:8"], **options)
    assert not run.attempts[-1].skipped
    assert_identical(final_state(run)["state_dict"], final_state(reference)["state_dict"])


def test_a_moved_run_and_a_fork_find_their_packs(tmp_path, any_root, reference):
    source = stopped(any_root).latest_checkpoint
    fork = attempt(tmp_path / "fork", frozen, settings={"resume": {"checkpoint": source.path}})
    assert_identical(final_state(fork)["state_dict"], final_state(reference)["state_dict"])
    root, moved = open_storage(any_root), open_storage(tmp_path / "moved")
    for key in root.files("test"):
        moved.write(f"test/{key}", root.read(f"test/{key}"))
        root.delete(f"test/{key}")
    assert_same_run(attempt(moved.url, frozen), reference)


def test_the_file_alone_is_refused_with_the_cause(tmp_path):
    shutil.copy(stopped(tmp_path / "a").latest_checkpoint.path, tmp_path / "copy.ckpt")
    with pytest.raises(expmgr.ExpmgrError, match="part of an incremental checkpoint"):
        attempt(tmp_path / "b", frozen, settings={"resume": {"checkpoint": str(tmp_path / "copy.ckpt")}})


@pytest.mark.slow
def test_prune_removes_a_pack_with_its_last_user(tmp_path):
    run = attempt(tmp_path, frozen, settings=incremental())
    Path(run.path, "packs/notes.txt").write_text("mine")
    assert expmgr_json("prune", run.path)["bytes"] == 0
    assert expmgr_json("prune", run.path, "--keep-last", 1)["bytes"] > FROZEN_BYTES
    assert list(packs(run)) == ["notes.txt"]


def test_tensors_come_back_as_they_were(tmp_path):
    base, run = torch.randn(256, 256), open_storage(tmp_path)
    state = {
        "model": {"tied": [base, base], "view": base.T[3:], "half": base.bfloat16(), "conjugate": base.cfloat().conj()},
        "moments": (torch.zeros(9999), torch.zeros(9999), torch.zeros(9999, dtype=torch.int32)),
        "odd": {7: base.to_sparse(), "empty": torch.empty(0), "learnt": torch.nn.Parameter(base + 1)},
    }
    writer = Incremental(None, None)
    for name in ("step-000000001-a0001", "step-000000002-a0001"):
        used = writer.save(run, name, state, Group(), lambda _: None).packs
        loaded = CheckpointFile(tmp_path / f"checkpoints/{name}/state.ckpt", name, trust_pickle=False).read_whole()
        del loaded["expmgr"]
        torch.testing.assert_close(loaded, state, rtol=0, atol=0)
        assert len(used) == 2 and isinstance(loaded["odd"]["learnt"], torch.nn.Parameter)
        loaded["model"]["tied"][0].zero_()
        loaded["moments"][0].add_(1)
        assert not (loaded["model"]["tied"][1].any() or loaded["model"]["view"].any() or loaded["moments"][1].any())


def test_a_pack_that_is_mostly_out_of_date_is_given_up(tmp_path):
    state = {"model": {"frozen": torch.ones(20_000), "trained": torch.ones(90_000)}}
    writer, run, sizes = Incremental(None, None), open_storage(tmp_path), []
    for step in range(3):
        state["model"]["trained"] += 1
        packs = writer.save(run, f"step-{step:09d}-a0001", state, Group(), lambda _: None).packs
        sizes.append([file.size for file in packs.values()])
    assert sizes[0][0] > 440_000 and sizes[1] == sizes[2] and 80_000 < sum(sizes[2]) < 90_000
