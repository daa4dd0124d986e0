"""What a script keeps from its loop is named, and what it hands over is enough."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from expmgr.engine.mark_budget import MarkBudget
from tests.frontends.loop.test_loop import after_stops, launch
from tests.helpers import trouble
from tests.helpers.harness import assert_same_run
from tests.helpers.loops import Rows, loss_of, manager_in, network

OMISSIONS = {
    "scheduler": "the scheduler of optimizer is not saved",
    "optimizer": "the Adam that steps is not saved",
    "loader": "a DataLoader is read directly",
}


@pytest.mark.parametrize("omitted", [*OMISSIONS, None])
def test_what_is_not_handed_over_is_named_once(tmp_path, omitted):
    manager, model, loader = manager_in(tmp_path), network(), DataLoader(Rows(16), 4)
    scale = nn.ParameterList([torch.ones(())])
    optimizer = torch.optim.Adam([*model.parameters(), *scale])
    objects = {"parameter": scale, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    objects.pop(omitted, None)
    step = optimizer.step  # so that no variable of the block holds the optimizer
    with manager.loop(model=model, **objects) as loop:
        for _, x in loader if omitted == "loader" else loop.batches(loader):
            (loss_of(model, x) * scale[0]).backward()
            step()
            loop.step()
    reasons = [reason.split(",")[0].split(".")[0] for reason in manager.run.attempts[0].inexact]
    assert reasons == ([OMISSIONS[omitted]] if omitted else [])


def test_an_optimizer_that_is_made_between_two_snapshots_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(MarkBudget, "at_boundary", lambda budget, _: setattr(budget, "stride", 1000))
    manager, model = manager_in(tmp_path), network()
    optimizer = torch.optim.Adam(model.parameters())
    with manager.loop(model=model) as loop:
        for _, x in loop.batches(DataLoader(Rows(32), 4)):
            loss_of(model, x).backward()
            optimizer.step()
            loop.step()
            if loop.global_step == 4:
                optimizer = torch.optim.RMSprop(model.parameters())
    assert manager.run.attempts[0].inexact == []


def test_a_gan_with_gradients_left_over_a_group_added_late_and_a_baseline(tmp_path):
    def script(root):
        manager, critic, maker = manager_in(root), network(), torch.jit.script(nn.Linear(6, 6))
        first, *rest = critic.parameters()
        optimizers = {"of_critic": torch.optim.Adam(rest), "of_maker": torch.optim.Adam(maker.parameters())}
        with manager.loop(critic=critic, maker=maker, **optimizers) as loop:
            with torch.no_grad():
                assert len(list(loop.batches(DataLoader(Rows(8), 4)))) == 2
            for epoch in loop.epochs(3):
                if epoch == 1:
                    optimizers["of_critic"].add_param_group({"params": first})
                for _, x in loop.batches(DataLoader(Rows(12), 4, shuffle=True)):
                    trouble.reached("step", loop.global_step)
                    for sign, optimizer in zip((1, -1), optimizers.values(), strict=True):
                        (sign * loss_of(critic, maker(x))).backward()
                        optimizer.step()
                        optimizer.zero_grad()
                    loop.step()
        return manager.run

    run = after_stops(script, tmp_path / "a", ["step:1", "step:3", "step:5", "step:7"])
    assert [attempt.inexact for attempt in run.attempts] == [[]] * 5
    assert_same_run(run, launch(script, tmp_path / "b"))
    assert len(launch(script, tmp_path / "a").attempts) == 5
