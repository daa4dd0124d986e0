"""``python -m tests.helpers.second_device FUNCTION TROUBLE...``: exact resumes on a device that is not the CPU.

Torch's lazy backend is a real second device in a CPU build. Setting it up changes the process, hence a script.
"""

import os
import sys
import types
from unittest import mock

import lightning
import pytest
import torch
import torch._lazy
import torch._lazy.ts_backend
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

import expmgr
from tests.helpers import loops, tiny, trouble
from tests.helpers.harness import assert_same_run
from tests.helpers.in_process import attempt

DEVICE = torch.device("lazy:0")


class Lazy(CPUAccelerator):
    def setup_device(self, device):
        pass


class Model(tiny.Model):
    """Keeps tensors on both devices, and checks at every step that each is where it was put."""

    def __init__(self):
        super().__init__()
        # This backend runs an operation only when its result is needed, so its random numbers have no fixed order.
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.here, self.fetched, self.smoothed, self.hooked = [], [], 0, {}

    def training_step(self, batch):
        trouble.reached("batch", self.batches)
        guess = self(batch["x"])
        loss = torch.nn.functional.mse_loss(guess, batch["y"])
        self.error(guess, batch["y"])
        self.log_dict({"loss": loss, "error": self.error}, on_step=False, on_epoch=True, batch_size=len(guess))
        self.here.append(loss.detach())
        self.fetched.append(loss.detach().cpu())
        self.smoothed = self.smoothed + loss.detach()
        self.hooked.setdefault("first", {"device": loss.detach(), "cpu": loss.detach().cpu()})
        on_device, on_cpu = [*self.here, self.smoothed], self.fetched
        assert {tensor.device for tensor in (*on_device, self.hooked["first"]["device"])} == {DEVICE}
        assert all(tensor.is_cpu for tensor in (*on_cpu, self.hooked["first"]["cpu"]))
        return loss / self.smoothed

    def validation_step(self, batch, batch_idx):
        if batch_idx == 1 and not self.trainer.sanity_checking:
            trouble.reached("val", self.batches + 1)
        self.log("val_loss", (self(batch["x"]) - batch["y"]).square().mean(), batch_size=len(batch["y"]))

    def on_train_batch_end(self, *_):
        torch._lazy.mark_step()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hooked"] = self.hooked

    def on_load_checkpoint(self, checkpoint):
        self.hooked = checkpoint["hooked"]


class Average(lightning.Callback):
    """Moves its state to the device in a start hook, as Lightning's order of loading asks."""

    weights = None

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]

    def on_train_start(self, trainer, module):
        start = self.weights or {name: value.detach().clone() for name, value in module.layers.named_parameters()}
        self.weights = {name: value.to(module.device) for name, value in start.items()}

    def on_train_batch_end(self, trainer, module, *_):
        for name, value in module.layers.named_parameters():
            assert self.weights[name].device == DEVICE
            self.weights[name] = self.weights[name] + value.detach()


def with_lightning(root, ordered):
    def build():
        rows = {"train_dataloaders": DataLoader(tiny.Samples(16), 4, shuffle=True)}
        return Model(), rows | {"val_dataloaders": DataLoader(tiny.Samples(8), 4)}

    device = {"strategy": SingleDeviceStrategy(DEVICE, accelerator=Lazy()), "accelerator": "auto", "devices": 1}
    settings = {"checkpoint": {"every_steps": 2}}
    return attempt(root, build, ordered, lambda: [Average()], settings, max_epochs=2, inference_mode=False, **device)


def with_a_loop(root, ordered):
    trouble.reset()
    manager, model = loops.manager_in(root, checkpoint={"every_steps": 2}), torch.nn.Linear(6, 1).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with mock.patch.dict(os.environ, TROUBLE=ordered), manager.loop(model=model, optimizer=optimizer) as loop:
        for _ in loop.epochs(2):
            for _, x in loop.batches(DataLoader(loops.Rows(16), 4, shuffle=True)):
                trouble.reached("batch", loop.global_step)
                optimizer.zero_grad()
                (loss := loops.loss_of(model, x.to(DEVICE))).backward()
                optimizer.step()
                loop.state.setdefault("losses", []).append((loss.detach(), loss.detach().cpu()))
                assert all(here.device == DEVICE and fetched.is_cpu for here, fetched in loop.state["losses"])
                torch._lazy.mark_step()
                loop.step(loss=loss)
    return manager.run


if __name__ == "__main__":
    torch._lazy.ts_backend.init()
    torch.lazy = types.SimpleNamespace(get_rng_state=lambda _: torch.zeros(1), set_rng_state=lambda *_: None)
    reduce = torch.Tensor.__reduce_ex__  # for CUDA, torch.save fetches a tensor by itself
    torch.Tensor.__reduce_ex__ = lambda t, protocol: reduce(t.detach().cpu() if t.device == DEVICE else t, protocol)
    os.environ["EXPMGR_OVERRIDES"] = "run.deterministic=true"
    train = globals()[sys.argv[1]]
    for point in sys.argv[2:]:
        with pytest.raises((expmgr.Preempted, RuntimeError), match=r"75|ordered"):
            train("stopped", point)
    run = train("stopped", "")
    assert len(run.attempts) == len(sys.argv) - 1
    assert not [reason for each in run.attempts for reason in each.inexact]
    assert_same_run(run, train("undisturbed", ""))
