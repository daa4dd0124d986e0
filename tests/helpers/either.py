"""One small model and its data for each of Lightning's two packages, and a LightningCLI over them."""

import sys
from importlib import import_module

import lightning
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from tests.helpers.loops import Rows, loss_of, network
from tests.helpers.trouble import reached


class _Model:
    def training_step(self, batch):
        reached("step", self.global_step)
        self.log("loss", loss := loss_of(self.layers, batch[1]), on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.layers, batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


class _Data:
    def setup(self, stage):
        reached("prepare")

    def train_dataloader(self):
        return DataLoader(Rows(self.size), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(8, seed=1), 4)


class Model(_Model, lightning.LightningModule):
    """It keeps its argument under another name, so only LightningCLI knows of it."""

    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.rate, self.layers = lr, network()


class OldModel(_Model, pytorch_lightning.LightningModule):
    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.rate, self.layers = lr, network()


class Data(_Data, lightning.LightningDataModule):
    def __init__(self, size: int = 16):
        super().__init__()
        self.size = size


class OldData(_Data, pytorch_lightning.LightningDataModule):
    def __init__(self, size: int = 16):
        super().__init__()
        self.size = size


PARTS = {"lightning.pytorch": (Model, Data), "pytorch_lightning": (OldModel, OldData)}

if __name__ == "__main__":
    package = next(name for name in PARTS if f"--{name}" in sys.argv)
    arguments = [argument for argument in sys.argv[1:] if argument != f"--{package}"]
    import_module(f"{package}.cli").LightningCLI(*PARTS[package], args=arguments)
