"""Steps that are trained again after a kill are compared with their first values."""

import itertools
import logging
import math
import os
import time
from unittest import mock

import pytest
import torch

from expmgr import ExpmgrError
from expmgr.runs.format.journal import METRICS, JournalReader
from expmgr.runs.history import replay
from expmgr.runs.history.curves import discarded_values
from expmgr.storage.folder import Folder
from tests.distributed.test_ranks import DDP, together
from tests.helpers import loops, tiny
from tests.helpers.scripted_runs import ScriptedRun, loss, rough_night


class Drifts(tiny.Model):
    """From its seventh step on, the loss depends on the environment."""

    def training_step(self, batch):
        if self.global_step >= 6:
            batch = batch | {"y": batch["y"] + float(os.environ.get("DRIFT", 0))}
        self.log("step_time", time.time())
        return super().training_step(batch)


DRIFTS = (f"model._target_={__name__}.Drifts", "checkpoint.every_steps=5", "checkpoint.background=false")


def train(root, *, dies_at=None, drifts_from=math.inf, steps=12, every=5, **resume):
    """With a checkpoint at step 5. Like a kill, its error leaves steps unsaved."""
    checkpoint = {"every_steps": every, "on_crash": False, "background": False, "on_nan": "warn"}
    manager, model = loops.manager_in(root, checkpoint=checkpoint, resume=resume), loops.network()
    with manager.loop(model=model) as loop:
        while loop.global_step < steps:
            if loop.global_step == dies_at:
                raise MemoryError
            value = loops.loss_of(model, torch.randn(4, 6)) + (loop.global_step + 1 >= drifts_from)
            loop.step(loss=value, aux_loss=math.nan, loss_ms=time.time(), tokens_per_second=time.time())
    return manager.run


def killed(root, at=9, **options):
    with pytest.raises(MemoryError):
        train(root, dies_at=at, **options)
    return root


def test_steps_that_match_are_said_to_whatever_the_clock_and_nans_do(tmp_path, caplog):
    caplog.set_level(logging.INFO, "expmgr")
    run = train(killed(tmp_path), on_mismatch="refuse")
    assert not run.attempts[1].inexact and not discarded_values(run.attempts)
    assert "Checked the steps trained again, up to step 9: the loss matches in 8 logged values." in caplog.text


def test_steps_without_a_logged_loss_are_called_unchecked(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "expmgr")
    monkeypatch.setattr(replay, "is_loss", lambda *_: False)
    assert not train(killed(tmp_path), drifts_from=7).attempts[1].inexact
    assert "go unchecked, since no loss was logged" in caplog.text and "matches" not in caplog.text


def test_only_the_first_step_that_differs_is_recorded(tmp_path):
    run = train(killed(tmp_path), drifts_from=7)
    (reason,) = run.attempts[1].inexact
    first = run.metrics()["loss"][6].value
    assert reason.startswith(f"step 7 is the first to differ when trained again: loss was {first} and is now")
    assert (run.state, run.latest_checkpoint.exact) == ("finished", False)
    assert discarded_values(run.attempts) == [(1, 6, 9)]


@pytest.mark.parametrize("steps", [7, 12])
def test_a_refusal_saves_nothing_more_even_in_the_last_step(tmp_path, steps):
    killed(tmp_path)
    for _ in range(2):
        with pytest.raises(ExpmgrError, match=r"step 7 is the first.*resume\.on_mismatch=warn"):
            train(tmp_path, drifts_from=7, steps=steps, on_mismatch="refuse")
    assert loops.manager_in(tmp_path).run.latest_checkpoint.step == 5
    assert not train(tmp_path, on_mismatch="refuse").attempts[-1].inexact


def test_a_later_resume_is_held_to_the_attempt_that_it_goes_on_from(tmp_path):
    killed(tmp_path, at=9, every=100, steps=20)
    killed(tmp_path, at=8, steps=20, drifts_from=2)
    attempts = train(tmp_path, steps=20, drifts_from=2).attempts
    assert [(attempt.first_step, bool(attempt.inexact)) for attempt in attempts] == [(0, False), (1, True), (5, False)]


@pytest.mark.parametrize(
    ("name", "compared"),
    [
        *zip(["loss", "train/loss_step", "valLoss", "logloss", "nll", "train_CE", "acc"], itertools.repeat(True)),
        *zip(["loss_time", "time/loss", "LossLatency", "samples_per_sec", "tok/s", "epoch"], itertools.repeat(False)),
        ("DeviceStatsMonitor.on_train_batch_end/cpu_percent", False),
    ],
)
def test_which_names_are_compared(name, compared):
    assert replay.is_loss(name, "acc") is compared


def check_of(run):
    folder = run.open()
    *earlier, last = folder.attempts
    return replay.open_replay_check(folder.storage, last.number, folder.catalog.accepted[-1], earlier, None)


def test_each_step_is_compared_with_the_first_attempt_that_reached_it(tmp_path):
    run = ScriptedRun(tmp_path)
    run.launch().train(5).save().train(7).vanish()
    run.launch().train(9).vanish()
    run.launch().vanish()
    check = check_of(run)
    assert [check.compare({"loss": loss(s, 1 if s <= 7 else 2)}, s, s) for s in range(5, 10)] == [None] * 5
    assert (check.matched, check.remaining) == (4, 0)


@pytest.mark.parametrize("change", [{"world_size": 2}, {"config": {"trainer": {"max_steps": 99}}}])
def test_a_resize_and_an_extension_are_known_to_differ(tmp_path, change):
    run = ScriptedRun(tmp_path, run={"id": "one"})
    run.launch().train(5).save().train(7).vanish()
    run.launch(**change).vanish()
    assert check_of(run) is None


def test_only_the_end_of_a_long_journal_is_read(tmp_path):
    run = ScriptedRun(tmp_path)
    run.launch().train(5000).vanish()
    reader, sizes, read = JournalReader(run.spec.storage, 1, METRICS), [], Folder.read
    with mock.patch.object(Folder, "read", lambda *given: sizes.append(len(data := read(*given))) or data):
        assert {line["step"] for line in reader.after(4990, 1 << 30)} == set(range(4991, 5001))
        assert sum(sizes) <= 1 << 16
        bounded = [line["x"] for line in reader.after(0, 100_000) if "x" in line]
    assert bounded == list(range(bounded[0], 5001)) and 500 < len(bounded) < 2000


def test_a_journal_in_many_segments_is_read_as_one(any_root):
    run = rough_night(any_root)
    lines = JournalReader(run.spec.storage, 2, METRICS).after(25, 1 << 20)
    assert [line["x"] for line in lines if "x" in line] == list(range(26, 38))


@pytest.mark.slow
def test_a_trainer_after_a_real_kill(lab):
    lab.train(*DRIFTS, trouble="step:9=SIGKILL", expect=-9)
    refused = lab.train(*DRIFTS, "resume.on_mismatch=refuse", env={"DRIFT": "1"}, expect=1)
    assert "step 6 is the first to differ when trained again: loss_step was" in refused.output
    assert "Checked the steps trained again, up to step 9: the loss matches" in lab.train(*DRIFTS, expect=0).output
    assert not lab.run().attempts[-1].inexact


@pytest.mark.slow
def test_a_refusal_ends_all_ranks_together(lab):
    together(lab, 2, *DDP, *DRIFTS, trouble="step:9=SIGKILL", expect=None)
    with mock.patch.dict(os.environ, DRIFT="1"):
        launches = together(lab, 2, *DDP, *DRIFTS, "resume.on_mismatch=refuse", expect=1)
    assert "step 6 is the first to differ" in lab.run().attempts[-1].error
    assert not any("Traceback" in launch.output or "Another rank" in launch.output for launch in launches)
