"""Predicts a noisy wave's next value from the last few. It knows nothing of expmgr."""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Windows(Dataset):
    def __init__(self, start: int, count: int, length: int, noise: float) -> None:
        self.wave, self.count, self.length, self.noise = (0.3 * torch.arange(start, 2000)).sin(), count, length, noise

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        window = self.wave[index : index + self.length + 1]
        return window[:-1] + self.noise * torch.randn(self.length), window[-1:]


class Waves(lightning.LightningDataModule):
    def __init__(self, length: int = 12, batch_size: int = 32, num_workers: int = 0) -> None:
        super().__init__()
        self.length, self.options = length, {"batch_size": batch_size, "num_workers": num_workers}

    def train_dataloader(self) -> DataLoader:
        return DataLoader(Windows(0, 640, self.length, noise=0.2), shuffle=True, **self.options)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(Windows(1000, 96, self.length, noise=0), **self.options)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(Windows(1500, 96, self.length, noise=0), **self.options)


class Forecaster(lightning.LightningModule):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.memory, self.head = nn.GRU(1, width, batch_first=True), nn.Linear(width, 1)

    def loss(self, batch: list[torch.Tensor], name: str) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.head(self.memory(batch[0][..., None])[1][0]), batch[1])
        self.log(name, loss)
        return loss

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.loss(batch, "train_loss")

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.loss(batch, "val_loss")

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.loss(batch, "test_loss")


if __name__ == "__main__":
    LightningCLI(Forecaster, Waves)
