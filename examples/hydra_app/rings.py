"""Tells on which of three noisy rings a point lies."""

from collections.abc import Callable

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import MulticlassAccuracy


class RingsData(lightning.LightningDataModule):
    def __init__(self, data_dir: str, batch_size: int) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)

    def setup(self, stage: str) -> None:
        generator = torch.Generator().manual_seed(0)
        rings = torch.randint(3, (900,), generator=generator)
        points = nn.functional.normalize(torch.randn(900, 2, generator=generator)) * (1 + rings[:, None])
        points += 0.3 * torch.randn(900, 2, generator=generator)
        self.parts = random_split(TensorDataset(points, rings), [640, 130, 130], generator)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[0], self.hparams.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[1], self.hparams.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[2], self.hparams.batch_size)


class Net(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 3))


class Classifier(lightning.LightningModule):
    def __init__(self, net: nn.Module, optimizer: Callable, scheduler: Callable) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False, ignore=["net"])
        self.net = net
        self.train_loss, self.val_loss = MeanMetric(), MeanMetric()
        self.val_acc, self.val_acc_best = MulticlassAccuracy(3), MaxMetric()

    def on_train_start(self) -> None:
        for metric in (self.val_loss, self.val_acc, self.val_acc_best):  # of the sanity check
            metric.reset()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.train_loss(loss)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        logits = self.net(batch[0])
        self.val_loss(nn.functional.cross_entropy(logits, batch[1]))
        self.val_acc(logits, batch[1])
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.val_acc})

    def on_validation_epoch_end(self) -> None:
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute())

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.log("test/loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> dict:
        optimizer = self.hparams.optimizer(params=self.parameters())
        schedule = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}
