"""State that was saved, and finds no object in the launch that resumes, is a refusal."""

import os
import signal

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging

import expmgr
from tests.helpers import loops
from tests.helpers.in_process import attempt, plain

pytestmark = pytest.mark.filterwarnings("ignore")


class Counts(lightning.Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1


class HasNoState(lightning.Callback):
    def __init__(self):
        self.prefix = "batch"

    def on_train_start(self, *_):
        self.file = open(os.devnull, "w")  # noqa: SIM115

    def on_train_batch_end(self, *_):
        print(self.prefix, file=self.file)


def stop_with(root, callback):
    with pytest.raises(expmgr.Preempted):
        attempt(root, plain(), "batch:9=SIGTERM", callbacks=lambda: [callback], max_epochs=2)


@pytest.mark.parametrize("make", [WeightAveraging, Counts, lambda: EarlyStopping("val_loss", patience=9)])
def test_a_callback_with_state_that_is_left_out_is_refused_until_it_is_back(tmp_path, make):
    stop_with(tmp_path, callback := make())
    with pytest.raises(expmgr.ExpmgrError, match=rf"callbacks\.{type(callback).__name__} was an object with state"):
        attempt(tmp_path, plain(), max_epochs=2)
    run = attempt(tmp_path, plain(), callbacks=lambda: [make()], max_epochs=2)
    assert [(each.outcome, each.last_step) for each in run.attempts] == [
        ("preempted", 10),
        ("failed", 10),
        ("finished", 16),
    ]
    assert run.attempts[2].proof == "exact"


@pytest.mark.parametrize(("make", "unchecked"), [(HasNoState, []), (Counts, ["callbacks.Counts"])])
def test_one_without_state_or_that_is_unchecked_may_be_left_out(tmp_path, make, unchecked):
    stop_with(tmp_path, make())
    run = attempt(tmp_path, plain(), settings={"resume": {"unchecked": unchecked}}, max_epochs=2)
    assert (run.state, run.attempts[1].proof, run.attempts[1].inexact) == ("finished", "exact", [])


def test_a_loops_object_that_is_left_out_is_refused(tmp_path):
    def train(*, averages, stops_at=None):
        manager, model = loops.manager_in(tmp_path), loops.network()
        objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
        objects |= {"average": torch.optim.swa_utils.AveragedModel(model)} if averages else {}
        with manager.loop(**objects) as loop:
            for x in loop.steps(torch.utils.data.DataLoader(torch.arange(96.0).view(16, 6), 4)):
                objects["optimizer"].zero_grad()
                loops.loss_of(model, x).backward()
                objects["optimizer"].step()
                if "average" in objects:
                    objects["average"].update_parameters(model)
                if loop.global_step == stops_at:
                    os.kill(os.getpid(), signal.SIGTERM)
        return manager.run

    def launches(*options):
        for each in options:
            try:
                yield train(**each).state
            except (expmgr.Preempted, expmgr.ExpmgrError) as error:
                yield error

    stopped, refused, resumed = launches({"averages": True, "stops_at": 1}, {"averages": False}, {"averages": True})
    assert isinstance(stopped, expmgr.Preempted) and resumed == "finished"
    assert "average was an object with state" in str(refused)
