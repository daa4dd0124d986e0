"""What a step without a save may cost, in counts. The benchmark has the times."""

import collections
import random

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from torch.utils._python_dispatch import TorchDispatchMode

from expmgr.engine.mark_budget import MarkBudget
from expmgr.state.randomness import capture_rng, seeded
from tests.helpers import loops, tiny
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import attempt

pytestmark = pytest.mark.filterwarnings("ignore")


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.step, self.counts = None, collections.Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[self.step] += operation.namespace == "aten"
        return operation(*args, **kwargs or {})


class Crowded(lightning.LightningModule):
    def __init__(self, counter):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), *(torch.nn.BatchNorm1d(4) for _ in range(53)))
        self.metrics = torch.nn.ModuleList(torchmetrics.MeanAbsoluteError() for _ in range(12))
        self.at_step = lambda step: setattr(counter, "step", step)

    def training_step(self, x):
        self.at_step(self.global_step)
        loss = self.layers(x).square().mean()
        for number, metric in enumerate(self.metrics):
            metric.update(x, x)
            self.log(f"loss{number}", loss, on_step=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_a_step_gets_a_few_more_operations_whatever_the_model_holds(tmp_path):
    data, options = torch.utils.data.DataLoader(torch.ones(24, 4), 4), {"max_epochs": 1, "log_every_n_steps": 50}
    with Counter() as stock:
        lightning.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False, **options).fit(
            Crowded(stock), data
        )
    with Counter() as ours:
        manager = loops.manager_in(tmp_path)
        manager.fit(manager.trainer(**options), Crowded(ours), data)
    assert 0 < ours.counts[3] - stock.counts[3] < 10


@pytest.mark.parametrize(
    ("mark", "step", "first", "stride"),
    [(3e-5, 1e-4, 32, 1), (2e-3, 0.1, 32, 1), (1.01e-3, 0.004, 32, 26), (0.0101, 0.004, 8, 253), (0.0101, 1.0, 8, 1)],
)
def test_marks_get_a_small_share_of_the_time(mark, step, first, stride):
    now = [0.0]
    budget = MarkBudget(lambda: now[0])
    for _ in range(first):
        assert budget.stride == 1
        budget.spend(lambda: now.__setitem__(0, now[0] + mark))
        budget.at_boundary(step)
    assert budget.stride == stride


def test_a_crash_between_marks_saves_nothing_and_the_run_is_the_same(tmp_path, monkeypatch, caplog):
    def at_boundary(self, step_seconds):
        self.stride = 4

    def build():
        return tiny.Model(), {"datamodule": tiny.Data()}

    monkeypatch.setattr(MarkBudget, "at_boundary", at_boundary)
    for batch in (3, 9):  # the fourth boundary of the first attempt, and the seventh of the second
        caplog.clear()
        with pytest.raises(RuntimeError):
            attempt(tmp_path / "a", build, f"batch:{batch}=raise")
        assert caplog.text.count("It is done at one step in 4") == 1
    run = attempt(tmp_path / "a", build)
    assert [each.first_step for each in run.attempts] == [0, 3, 3]
    assert "only one in 4 can be rolled back" in run.attempts[1].warnings[0]
    assert_same_run(run, attempt(tmp_path / "b", build))


@pytest.mark.parametrize("draws", [0, 1, 2, 700])
def test_the_quick_way_to_numpys_state_agrees_with_its_own(draws):
    np.random.seed(5)
    np.random.standard_normal(draws)
    name, keys, *rest = np.random.get_state()
    captured = capture_rng(torch.device("cpu"))["numpy"]
    with seeded(9):
        np.random.standard_normal(1 + random.randrange(2))
    for state in (captured, np.random.get_state()):
        assert (state[0], state[1].tolist(), *state[2:]) == (name, keys.tolist(), *rest)
