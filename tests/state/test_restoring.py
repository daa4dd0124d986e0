"""State that no ``state_dict`` holds is put back, and the run ends as if nothing had happened."""

import collections
import enum
import random
import time

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader

import expmgr
from tests.helpers import tiny
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import after_stops, attempt
from tests.helpers.oracle import assert_identical
from tests.helpers.tiers import slow_except

pytestmark = pytest.mark.filterwarnings("ignore")

Output = collections.namedtuple("Output", "loss size")
Phase = enum.Enum("Phase", "WARM_UP MAIN", module=__name__)


class Meter:
    """A helper of the user's own."""

    def __init__(self):
        self.total, self.count = 0.0, 0


class Attributes(tiny.Model):
    """Its loss depends on one attribute of each kind."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.phase, self.flip, self.meter, self.started = Phase.WARM_UP, True, Meter(), time.time()
        self.recent, self.counts = collections.deque(maxlen=3), collections.defaultdict(int)
        self.centre, self.bins, self.seen = torch.zeros(6), np.zeros(4), set()
        self.same_centre = self.centre
        self.generators = {"numpy": np.random.default_rng(1), "torch": torch.Generator(), "python": random.Random(1)}
        self.layers[2].register_buffer("queue", torch.zeros(100), persistent=False)
        self.extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
        self.history = []

    def setup(self, stage):
        self.outputs = []

    def on_train_epoch_start(self):
        self.flip, self.made_anew, self.epoch_meter = not self.flip, [], Meter()
        self.also_made_anew = self.made_anew
        self.last_mean = self.history[-1] if self.current_epoch else 0.0

    def training_step(self, batch):
        self.calls += 1
        self.centre.lerp_(batch["x"].mean(0), 0.5)
        loss = super().training_step(batch)
        self.layers[2].queue[self.calls] = loss.detach()
        self.recent.append(loss.item())
        self.counts[int(batch["id"][0]) % 3] += 1
        self.bins[self.calls % 4] += 1
        self.seen.add(int(batch["id"][0]))
        self.extremes.update(loss.detach())
        self.outputs.append(Output(loss.detach().numpy(), np.float32(self.calls)))
        self.made_anew.append({"loss": loss})
        for meter in (self.meter, self.epoch_meter):
            meter.total, meter.count = meter.total + loss.item(), meter.count + 1
        draws = self.generators
        parts = [self.calls, self.phase.value, self.flip, self.meter.total, self.epoch_meter.total, self.last_mean]
        parts += [sum(self.recent), self.counts[0], self.same_centre.sum(), self.bins.max(), len(self.seen)]
        parts += [draws["numpy"].random(), torch.rand((), generator=draws["torch"]), draws["python"].random()]
        return loss * (1 + 0.001 * float(sum(parts) + self.layers[2].queue.sum()))

    def on_train_epoch_end(self):
        self.history.append(float(np.mean([output.loss * output.size for output in self.outputs])))
        self.log_dict(
            {"mean": self.history[-1], "collected": len(self.also_made_anew), "most": self.extremes.compute()["max"]}
        )
        self.outputs.clear()
        self.extremes._base_metric.reset()
        self.phase = Phase.MAIN
        super().on_train_epoch_end()


class Staged(tiny.Samples):
    scale = 1.0

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] * self.scale}


class Curriculum(lightning.Callback):
    def __init__(self):
        self.epochs = 0

    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.dataset.rows[:, 0] = module.layers[0].weight.detach().sum()

    def on_train_epoch_end(self, trainer, module):
        self.epochs += 1
        trainer.train_dataloader.dataset.scale *= 1 + self.epochs


class Slim(tiny.Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if k.startswith("layers.3")}


class Compiling(tiny.Model):
    def on_fit_start(self):
        self.layers[0] = torch.compile(self.layers[0], backend="eager")


class Switching(tiny.Model):
    def on_train_epoch_start(self):
        if self.current_epoch and not isinstance(self.trainer.optimizers[0], torch.optim.SGD):
            self.trainer.optimizers = [torch.optim.SGD(self.layers.parameters(), 0.01, momentum=0.9)]

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers.parameters())


class Growing(tiny.Model):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.optimizers[0].add_param_group({"params": self.layers[0].parameters(), "lr": 0.1})
        super().on_train_epoch_end()

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers[3].parameters())


class Unusual(tiny.Model):
    """Sparse momentum, a lazy layer that is first used late, a derived weight, and results of a computation."""

    def __init__(self):
        super().__init__()
        self.table, self.late = nn.Embedding(30, 6, sparse=True), nn.LazyLinear(1)
        self.layers[3] = nn.utils.spectral_norm(self.layers[3])
        self.recent = collections.deque(maxlen=2)

    def training_step(self, batch):
        self.last = super().training_step(batch | {"x": batch["x"] + self.table(batch["id"])})
        self.recent.append(self.last.item())
        return self.last * (1 + 0.01 * self.recent[0]) + (self.late(batch["x"]).mean() if self.current_epoch > 1 else 0)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["recent"] = list(self.recent) if self.current_epoch == 0 else self.recent

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.001, momentum=0.9)


class Keyed(tiny.Model):
    """Dicts whose keys are tuples and parameters, a scripted layer, and objects of Python's and torch's own."""

    def __init__(self):
        super().__init__()
        self.weights, self.counts = {("a", "b"): 1.0, ("b", "a"): 1.0}, collections.UserDict(steps=0)
        self.scripted = torch.jit.script(nn.Linear(6, 6))

    def on_train_start(self):
        self.shadows = {p: p.detach().clone() for p in self.layers.parameters()}

    def training_step(self, batch):
        self.weights["a", "b"] *= 0.9
        self.counts["steps"] += 1
        for parameter, shadow in self.shadows.items():
            shadow.lerp_(parameter.detach(), 0.1)
        self.posterior = torch.distributions.Normal(self.scripted(batch["x"]), 1.0)
        scale = self.weights["a", "b"] + 0.01 * self.counts["steps"] + self.shadows[self.layers[0].weight].mean()
        return super().training_step(batch | {"x": self.posterior.rsample()}) * scale

    def on_save_checkpoint(self, checkpoint):
        checkpoint["arrays"] = [np.ones(3), np.zeros(0), b""]


def setup_of(model, *extra):
    def build():
        data = {
            "train_dataloaders": DataLoader(Staged(30), 4, shuffle=True),
            "val_dataloaders": DataLoader(Staged(10), 4),
        }
        return model(), data

    return build, {"callbacks": lambda: [callback() for callback in extra]}


def pruning(**options):
    return lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False, **options)


SETUPS = {
    "attributes of a module": setup_of(Attributes),
    "a dataset and a callback": setup_of(tiny.Model, Curriculum),
    "weights left out": setup_of(Slim),
    "compiled in a hook": setup_of(Compiling),
    "another optimizer": setup_of(Switching),
    "a group added by hand": setup_of(Growing),
    "unusual tensors": setup_of(Unusual),
    "unusual keys and objects": setup_of(Keyed),
    "pruning": setup_of(tiny.Model, pruning()),
    "pruning that keeps its masks": setup_of(tiny.Model, pruning(make_pruning_permanent=False)),
}


@pytest.mark.slow
@pytest.mark.parametrize("setup", slow_except(SETUPS, "attributes of a module", "unusual keys and objects", "pruning"))
def test_stopped_again_and_again(tmp_path, setup):
    build, options = SETUPS[setup]
    run = after_stops(tmp_path / "a", build, ["batch:2", "val:8", "batch:9", "epoch_end:1", "batch:18"], **options)
    assert [(a.inexact, a.warnings) for a in run.attempts] == [([], [])] * 6
    assert all(a.audit["checked"] > 20 for a in run.attempts[1:])
    assert_same_run(run, attempt(tmp_path / "b", build, **options))


@pytest.mark.parametrize("point", ["backward:5", "backward:11", "val:11"])
def test_a_crash_saves_the_attributes_as_they_were_at_the_boundary(tmp_path, point):
    build, options = setup_of(Attributes, Curriculum)
    options |= {"accumulate_grad_batches": 2, "val_check_interval": 3, "max_epochs": 2}
    with pytest.raises(RuntimeError, match="ordered"):
        attempt(tmp_path / "a", build, f"{point}=raise", **options)
    run = attempt(tmp_path / "a", build, **options)
    assert (run.attempts[0].warnings, run.steps_lost) == ([], 0)
    assert_same_run(run, attempt(tmp_path / "b", build, **options))


def test_a_crash_saves_nothing_where_an_attribute_has_moved_unwatched(tmp_path):
    class Sudden(tiny.Model):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(3)

        def on_train_batch_start(self, batch, batch_idx):
            self.scale += batch_idx == 5

    with pytest.raises(RuntimeError, match="ordered"):
        attempt(tmp_path, setup_of(Sudden)[0], "batch:5=raise")
    run = expmgr.open_run(*(tmp_path / "test").iterdir())
    assert run.attempts[0].warnings == [
        "Nothing is saved on this crash, because model.scale may have changed since the last step."
    ]


def test_a_finished_fit_leaves_the_generators_and_attributes_as_training_did(tmp_path):
    def after_fit():
        manager = expmgr.ExperimentManager(root=tmp_path, seed=0, mlflow={"enabled": False})
        model, data = setup_of(Attributes)[0]()
        manager.fit(manager.trainer(max_epochs=1), model, **data)
        return torch.rand(3), np.random.rand(3), random.random(), model.calls, model.history

    assert_identical(after_fit(), after_fit())


def test_a_model_checkpoint_keeps_its_best_score_under_a_new_folder_name(tmp_path):
    class Scored(tiny.Model):
        def validation_step(self, batch, batch_idx):
            self.log("score", [1.0, 3.0, 2.0][self.current_epoch])

    made = []

    def own_callbacks():
        made.append(callbacks.ModelCheckpoint(tmp_path / f"launch{len(made)}", monitor="score"))
        return made[-1:]

    run = after_stops(tmp_path, setup_of(Scored)[0], ["batch:10"], callbacks=own_callbacks)
    assert (made[1].best_model_path, made[1].best_model_score) == (f"{tmp_path}/launch0/epoch=0-step=8.ckpt", 1)
    assert run.attempts[1].inexact == []
