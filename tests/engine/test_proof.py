"""The first resumed step must give what it gave before, and a launch that fails this does not train."""

import json
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import expmgr
from expmgr.engine import judge
from expmgr.runs.history.curves import discarded_values
from expmgr.state import determinism
from tests.distributed.test_ranks import DDP, together
from tests.helpers import tiny, toy
from tests.helpers.harness import assert_same_run, curves
from tests.helpers.in_process import TRAIN_ON, after_stops, attempt, plain

pytestmark = pytest.mark.filterwarnings("ignore")


def scaled(factor):
    """Return a builder of models whose output is multiplied by what ``factor()`` gives, which no checkpoint sees."""

    def build():
        model, scale = toy.network(), factor()
        model.register_forward_hook(lambda _, __, output: output * scale())
        return model

    return build


def counting():
    """Count in an object that shows nothing of its state, as one of a compiled library does."""
    calls = mock.Mock(return_value=0)
    return lambda: calls() + 1 + 0.01 * calls.call_count


def files_of(root):
    return {path: path.read_bytes() for path in Path(root).rglob("checkpoints/*/*")}


def test_a_notice_is_followed_by_one_step_that_counts_for_nothing_but_the_proof(tmp_path, caplog):
    run, _ = toy.train(toy.preempted(tmp_path / "a"))
    assert [(a.last_step, a.steps_lost, a.proof) for a in run.attempts] == [(5, 0, None), (12, 0, "exact")]
    assert [point.attempt for point in run.metrics()["loss"]] == [1] * 5 + [2] * 7
    assert "Proof: step 6 gave exactly what it gave before" in caplog.text
    assert_same_run(run, toy.train(tmp_path / "b")[0])


def test_a_periodic_save_has_a_proof_and_a_crash_save_has_none(tmp_path, caplog):
    for name, on_crash, expected in (("periodic", False, (6, "exact")), ("crash", True, (8, None))):
        checkpoint = {"every_steps": 6, "on_crash": on_crash}
        with pytest.raises(MemoryError):
            toy.train(tmp_path / name, crash=8, checkpoint=checkpoint)
        resumed = toy.train(tmp_path / name, checkpoint=checkpoint)[0].attempts[1]
        assert (resumed.first_step, resumed.proof) == expected
    assert caplog.text.count("This resume has no proof") == 1


def test_a_refusal_changes_nothing_and_its_lines_lead_on(tmp_path, monkeypatch):
    hidden = {"model": scaled(counting), "preemption": {"max_restarts": 5}}
    before = files_of(toy.preempted(tmp_path, **hidden))
    with pytest.raises(expmgr.ExpmgrError, match="step 6 does not give what it gave") as refusal:
        toy.train(tmp_path, **hidden)
    run = expmgr.open_run(*(tmp_path / "test").iterdir())
    assert files_of(tmp_path) == before
    assert (run.state, run.step, run.attempts[1].proof, len(curves(run)["loss"])) == ("failed", 5, "differs", 5)

    go_on, start_anew = (shlex.split(line)[0] for line in re.findall(r'OVERRIDES=(".*")', str(refusal.value)))
    monkeypatch.setenv("EXPMGR_OVERRIDES", start_anew)
    beside = toy.train(tmp_path, **hidden)[0]
    assert (beside.id[:9], beside.state, beside.attempts[0].first_step) == (f"{run.id}-", "finished", 0)
    assert toy.train(tmp_path, **hidden)[0].id == beside.id

    monkeypatch.setenv("EXPMGR_OVERRIDES", f"{go_on} run.id='\"{run.id}\"'")
    run = toy.train(tmp_path, **hidden)[0]
    assert (run.state, run.attempts[2].proof, run.latest_checkpoint.exact) == ("finished", "differs", False)


def test_under_new_a_late_refusal_leaves_for_a_launch_that_starts_the_new_run(tmp_path):
    hidden = {"model": scaled(counting), "resume": {"on_mismatch": "new"}}
    toy.preempted(toy.preempted(tmp_path, **hidden), stop=None, **hidden)
    assert toy.train(tmp_path, **hidden)[0].attempts[0].first_step == 0


def test_values_of_steps_that_an_inexact_resume_has_replaced_are_named(tmp_path):
    options = {"model": scaled(counting), "checkpoint": {"every_steps": 5, "on_crash": False}}
    with pytest.raises(MemoryError):
        toy.train(tmp_path, crash=9, **options)
    assert discarded_values(toy.train(tmp_path, **options, **TRAIN_ON)[0].attempts) == [(1, 6, 9)]


def test_rounding_goes_on_and_is_not_called_exact(tmp_path):
    seeds = mock.Mock(return_value=0)

    def noise(shape):
        return np.random.default_rng(seeds() + seeds.call_count).standard_normal(shape)

    def rounding():
        model = toy.network()
        for weights in model.parameters():
            weights.register_hook(lambda grad: grad * torch.tensor(1 + 2e-7 * noise(grad.shape)).float())
        return model

    resumed = toy.train(toy.preempted(tmp_path, model=rounding), model=rounding)[0].attempts[1]
    assert resumed.proof == "close" and "no more than rounding" in resumed.inexact[0]


def test_a_change_after_the_gradient_is_no_rounding_however_small(tmp_path):
    def nudging(model):
        optimizer, scale = toy.adam(model), counting()
        optimizer.register_step_post_hook(lambda *_: model[0].weight.data[3, 1].add_(1e-5 * scale()))
        return optimizer

    with pytest.raises(expmgr.ExpmgrError, match=r"model\.0\.weight differs"):
        toy.train(toy.preempted(tmp_path, optimizer=nudging), optimizer=nudging)


class Wide(nn.Sequential):
    def __init__(self, dtype):
        super().__init__(nn.Linear(4, 2048), nn.Linear(2048, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 1))
        self.precision = dtype

    def forward(self, x):
        with torch.autocast("cpu", self.precision, enabled=self.precision is not None):
            return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_other_threads_go_on_with_a_proof_that_is_recorded(tmp_path, dtype, monkeypatch):
    shares, measure = [], judge.distance
    monkeypatch.setattr(judge, "distance", lambda *a, **k: shares.append(found := measure(*a, **k)) or found)
    toy.preempted(tmp_path, model=lambda: Wide(dtype))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        resumed = toy.train(tmp_path, model=lambda: Wide(dtype))[0].attempts[1]
    finally:
        torch.set_num_threads(threads)
    assert resumed.proof in ("exact", "close") and "the hardware has changed" in resumed.inexact[0]
    assert all(each.share < (judge.WIDE_TOLERANCE if dtype else judge.TOLERANCE) / 5 for each in shares)


def test_an_error_in_the_step_for_the_proof_costs_only_the_proof(tmp_path):
    toy.preempted(tmp_path, crash=5)
    run = toy.train(tmp_path)[0]
    assert [(a.outcome, a.proof, a.error) for a in run.attempts] == [
        ("preempted", None, None),
        ("finished", None, None),
    ]


def test_the_proof_reaches_across_a_validation_and_an_epochs_end(tmp_path):
    run = after_stops(tmp_path, plain(), ["batch:2", "batch:7", "epoch_end:1"], accumulate_grad_batches=2)
    assert [each.proof for each in run.attempts] == [None, "exact", "exact", "exact"]


@pytest.mark.slow
def test_the_step_for_the_proof_reaches_none_of_the_users_loggers_or_checkpoints(tmp_path):
    from lightning.pytorch import callbacks, loggers

    def options():
        saver = callbacks.ModelCheckpoint(tmp_path / "own", monitor="step", mode="max", every_n_train_steps=1)
        return {"callbacks": lambda: [saver], "logger": loggers.CSVLogger(tmp_path, "csv"), "max_epochs": 1}

    with pytest.raises(expmgr.Preempted):
        attempt(tmp_path, plain(), "batch:2=SIGTERM", **options())
    assert [path.name for path in (tmp_path / "own").iterdir()] == ["epoch=0-step=3.ckpt"]

    (best,) = (tmp_path / "own").iterdir()
    best.rename(tmp_path / "moved")
    with pytest.raises(expmgr.ExpmgrError, match=r"step=3\.ckpt, which ModelCheckpoint has as its best file, is gone"):
        attempt(tmp_path, plain(), **options())
    (tmp_path / "moved").rename(best)
    assert attempt(tmp_path, plain(), **options()).attempts[-1].proof == "exact"
    table = np.genfromtxt(*tmp_path.glob("csv/*/metrics.csv"), delimiter=",", names=True)
    assert table["step"][~np.isnan(table["loss_step"])].tolist() == [*range(8)]


class Drifts(tiny.Model):
    """On the last rank, its loss depends on the environment."""

    def training_step(self, batch):
        is_last = self.global_rank == self.trainer.world_size - 1
        return super().training_step(batch | {"y": batch["y"] + float(os.environ.get("DRIFT", 0)) * is_last})


DRIFTS = (f"model._target_={__name__}.Drifts", "checkpoint.every_steps=5", "checkpoint.background=false")


@pytest.mark.slow
def test_a_real_kill_and_what_the_user_is_shown(lab):
    lab.train(*DRIFTS, trouble="step:9=SIGKILL", expect=-9)
    refused = lab.train(*DRIFTS, env={"DRIFT": "1"}, expect=1).output
    assert "step 6 does not give what it gave" in refused and "Traceback" not in refused
    lab.train(*DRIFTS, expect=0)
    show = ("-m", "expmgr.cli", "show", lab.run().id)
    attempts = json.loads(lab.python(*show, "--json").wait(expect=0).output)["attempts"]
    assert [each["proof"] for each in attempts] == [None, "differs", "exact"]
    assert "Attempt 3. Proof: exact." in lab.python(*show).wait(expect=0).output


@pytest.mark.slow
def test_a_refusal_ends_all_ranks_together(lab, monkeypatch):
    together(lab, 2, *DDP, *DRIFTS, trouble="step:2=SIGTERM", expect=75)
    monkeypatch.setenv("DRIFT", "1")
    launches = together(lab, 2, *DDP, *DRIFTS, expect=1)
    assert "does not give what it gave" in lab.run().attempts[-1].error
    assert not any("Traceback" in launch.output or "Another rank" in launch.output for launch in launches)


def test_on_other_threads_the_proof_is_judged_unless_the_draws_differ(tmp_path, monkeypatch, caplog):
    other, threads = {"model": scaled(lambda: lambda: 3.0)}, torch.get_num_threads()
    toy.preempted(tmp_path, model=scaled(lambda: lambda: 1.0))
    torch.set_num_threads(threads + 1)
    try:
        with pytest.raises(expmgr.ExpmgrError, match="times the size of the update"):
            toy.train(tmp_path, **other)
        monkeypatch.setattr(determinism, "fixed_draws", lambda _: [0.0])
        assert toy.train(tmp_path, **other)[0].attempts[-1].proof is None
    finally:
        torch.set_num_threads(threads)
    assert "no proof, since this machine draws other random numbers" in caplog.text


def test_a_step_that_is_not_finite_is_no_rounding(tmp_path):
    toy.preempted(tmp_path, model=scaled(lambda: lambda: 1.0))
    with pytest.raises(expmgr.ExpmgrError, match="is not finite"):
        toy.train(tmp_path, model=scaled(lambda: lambda: float("nan")))


def test_retention_keeps_the_newest_checkpoint_with_a_proof_until_another_has_one(tmp_path):
    def kept(root):
        return [each.step for each in expmgr.open_run(*(root / "test").iterdir()).checkpoints]

    checkpoint = {"every_steps": 2, "on_crash": False, "keep": {"last": 1}}
    for crash, steps in ((6, [4, 6]), (9, [8])):
        with pytest.raises(MemoryError):
            toy.train(tmp_path, crash=crash, checkpoint=checkpoint)
        assert kept(tmp_path) == steps
    toy.train(tmp_path, checkpoint=checkpoint)
    assert kept(tmp_path) == [12]


def test_a_limit_on_time_leaves_the_proof_on(tmp_path):
    assert after_stops(tmp_path, plain(), ["batch:2"], max_time="00:01:00:00").attempts[1].proof == "exact"
