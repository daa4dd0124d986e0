"""pytorch_optimizer's wrappers, each around AdamW and under a scheduler."""

import lightning
import pytorch_optimizer
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.conformance.training import Training


class Wrapped(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.net = name, nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))

    def loss(self, rows):
        return (self.net(rows) - rows.sum(1, keepdim=True)).square().mean()

    def training_step(self, rows):
        self.log("loss", loss := self.loss(rows))
        return loss

    def wrapper(self):
        optimizer = getattr(pytorch_optimizer, self.name)(torch.optim.AdamW(self.parameters(), 0.01))
        if self.name == "ScheduleFreeWrapper":
            optimizer.train()
        return optimizer

    def configure_optimizers(self):
        optimizer = self.wrapper()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class InTwoSteps(Wrapped):
    """The sharpness-aware wrappers need two backward passes for a step."""

    def __init__(self, name):
        super().__init__(name)
        self.automatic_optimization = False

    def training_step(self, rows):
        def backward():
            self.manual_backward(loss := self.loss(rows))
            return loss

        self.optimizers().zero_grad()
        self.log("loss", backward())
        self.optimizers().step(backward)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def wrapper(self):
        return getattr(pytorch_optimizer, self.name)(self.parameters(), torch.optim.AdamW, lr=0.01)


def wrapped(name):
    return Training((InTwoSteps if "SAM" in name else Wrapped)(name), DataLoader(torch.randn(24, 6), 4, shuffle=True))
