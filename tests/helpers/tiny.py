"""A model and data that are small, and use every source of randomness and state that a resume must get right."""

import itertools
import random
import time

import lightning
import numpy as np
import torch
import torchmetrics
import xxhash
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from tests.helpers.trouble import reached


class Samples(Dataset):
    def __init__(self, size, seed=0):
        self.rows = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        reached("load", index)
        noise = torch.randn(6) + random.random() + np.random.rand()
        return {"id": index, "x": self.rows[index] + 0.1 * noise, "y": self.rows[index].sum(dim=0, keepdim=True)}


class Data(lightning.LightningDataModule):
    def __init__(self, size=30, batch_size=4, num_workers=0, persistent=False, password=None):
        super().__init__()
        self.save_hyperparameters()
        self.options = {"batch_size": batch_size, "num_workers": num_workers, "persistent_workers": persistent}

    def train_dataloader(self):
        return DataLoader(Samples(self.hparams.size), shuffle=True, **self.options)

    def val_dataloader(self):
        return DataLoader(Samples(10, seed=1), **self.options)

    def test_dataloader(self):
        return DataLoader(Samples(10, seed=2).rows, 5)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.testing:
            return batch
        if self.trainer.training:
            reached("transfer", self.trainer.fit_loop.total_batch_idx + 1)
        return batch | {"x": batch["x"] + 0.01 * torch.randn_like(batch["x"])}


class CollatingData(Data):
    """Its workers need the trainer, of which those that are not forked get a copy."""

    def __init__(self, size=30, num_workers=0):
        super().__init__(size, num_workers=num_workers)
        self.options["collate_fn"] = self.collate

    def collate(self, samples):
        batch = default_collate(samples)
        return batch | {"x": batch["x"] + self.trainer.current_epoch}


class Model(lightning.LightningModule):
    """``pause`` seconds in each batch make a run last. ``ballast`` adds that many weights."""

    def __init__(self, lr=0.01, width=8, pause=0.0, ballast=0, schedule="step"):
        super().__init__()
        self.save_hyperparameters()
        reached("build")
        self.layers = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1))
        self.ballast = nn.Parameter(torch.ones(ballast), requires_grad=False)
        self.error = torchmetrics.MeanAbsoluteError()

    @property
    def batches(self):
        return self.trainer.fit_loop.total_batch_idx

    def setup(self, stage):
        reached("setup")

    def on_load_checkpoint(self, checkpoint):
        reached("restore")

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        guess = self(batch["x"])
        reached("step", self.global_step)
        reached("batch", self.batches)
        time.sleep(self.hparams.pause)
        loss = (guess - batch["y"]).square().mean() * (1 + 0.01 * (random.random() + np.random.rand()))
        self.error(guess.float(), batch["y"])
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(guess), sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def on_after_backward(self):
        reached("backward", self.batches)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        reached("update", self.global_step)

    def validation_step(self, batch, batch_idx):
        if batch_idx == 1 and not self.trainer.sanity_checking:
            reached("val", self.batches + 1)
        loss = (self(batch["x"]) - batch["y"]).square().mean() + 0.01 * torch.rand(())
        self.log("val_loss", loss, batch_size=len(batch["y"]), sync_dist=True)

    def test_step(self, x):
        self.log("test_loss", (self(x) - x.sum(1, keepdim=True)).square().mean(), sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            reached("val_end", self.batches + 1)

    def on_train_epoch_end(self):
        reached("epoch_end", self.current_epoch)

    def on_fit_end(self):
        reached("fit_end")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.layers.parameters(), lr=self.hparams.lr)
        if self.hparams.schedule == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": self.hparams.schedule}}


class ShardedModel(Model):
    """For ``+trainer.strategy={_target_:lightning.pytorch.strategies.ModelParallelStrategy,...}``."""

    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if self.device_mesh and not isinstance(self.layers, FSDPModule):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


class SmoothModel(ShardedModel):
    """Has no dropout, noise or batch normalization, so that the number of ranks changes only its rounding."""

    def __init__(self, lr=0.01, pause=0.0):
        super().__init__(lr)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch):
        reached("step", self.global_step)
        return (self(batch["x"]) - batch["y"]).square().mean()


class SplitModel(SmoothModel):
    """Is also under tensor parallelism, where the strategy has that."""

    def configure_model(self):
        from torch.distributed.tensor import parallel

        if (mesh := self.device_mesh["tensor_parallel"]).size() > 1:
            parallel.parallelize_module(
                self.layers, mesh, {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            )
        super().configure_model()


class LocalExpert(Model):
    """Each rank trains its last layer alone."""

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"], ignored_params={*self.layers[3].parameters()})


class ShardedExpert(Model):
    """Each rank shards its last layer over a mesh of its own."""

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layers[3], mesh=self.device_mesh["tensor_parallel"])
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


class RarelyScheduled(SmoothModel):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step", "frequency": 2}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class SmoothData(Data):
    """Its samples are still augmented as they are loaded."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


class Witness(lightning.Callback):
    """Keeps in the checkpoint which samples were trained on, what they held, and how often each hook ran."""

    def __init__(self):
        self.seen = {"ids": [], "digest": "", "starts": 0, "epochs": 0, "epoch_ends": 0, "validation_batches": 0}

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state

    def on_train_start(self, *_):
        self.seen["starts"] += 1

    def on_train_epoch_start(self, *_):
        self.seen["epochs"] += 1
        torch.rand(())

    def on_train_epoch_end(self, *_):
        self.seen["epoch_ends"] += 1

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        parts = [part for part in (batch if isinstance(batch, list) else [batch]) if part is not None]
        self.seen["ids"] += [int(index) for part in parts for index in part["id"]]
        content = repr([self.seen["digest"], [part["x"].tolist() for part in parts]])
        self.seen["digest"] = xxhash.xxh64_hexdigest(content.encode())

    def on_validation_batch_end(self, trainer, *_, **__):
        self.seen["validation_batches"] += not trainer.sanity_checking

    def on_save_checkpoint(self, trainer, *_):
        reached("save", trainer.global_step)


class PrintIds(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        print("ids", *batch["id"].tolist())


class HiddenState(Model):
    """Its warm-up counts in an attribute that no checkpoint holds."""

    calls = 0

    def training_step(self, batch):
        self.calls += 1
        return super().training_step(batch) * min(self.calls / 10, 1)


class Unseeded(Data):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch | {"x": batch["x"] + np.random.default_rng().random() * (self.trainer.global_step >= 2)}


class HiddenDraws(Model):
    """Draws a random number once in each process."""

    drawn = False

    def on_train_batch_end(self, *_):
        self.drawn = self.drawn or random.random()


class Troubled(lightning.Callback):
    """Brings the point ``step:N`` to any model."""

    def on_train_batch_start(self, trainer, *_):
        reached("step", trainer.global_step)


class OwnToEachRank(lightning.Callback):
    """Has 4 MB of state that differ by rank, and scales the batch by them."""

    def __init__(self, stubborn=False):
        self.table, self.draws = torch.zeros(1 << 20), itertools.count() if stubborn else None

    def state_dict(self):
        return {"table": self.table}

    def load_state_dict(self, state):
        self.table = state["table"].clone()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.table[batch_idx] = trainer.global_rank + 1
        batch["x"] *= 1 + 0.01 * self.table.sum()
        if self.draws and trainer.global_rank:
            next(self.draws)


class Broken(Model):
    def training_step(self, *_):
        raise RuntimeError("it is broken")
