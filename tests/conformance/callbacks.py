"""Each of Lightning's callbacks, set so that it acts both before and after a stop."""

import lightning
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader

from tests.conformance.training import Training


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, x):
        self.log("loss", loss := self.error(x))
        return loss

    def validation_step(self, x):
        self.log("val_loss", self.error(x))

    def error(self, x):
        return (self(x) - x.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.head.parameters() if p.requires_grad], 0.02)
        if self.backbone[0].weight.requires_grad:
            optimizer.add_param_group({"params": list(self.backbone.parameters())})
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Finetuned(Model):
    def configure_optimizers(self):
        """A schedule would not know of the group that is added later."""
        return super().configure_optimizers()[0]


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Predictions(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        torch.save(prediction, "prediction.pt")


def _decay(trainer, module):
    module.head.weight.data.mul_(0.9)


BUILDERS = {
    "BackboneFinetuning": lambda: callbacks.BackboneFinetuning(2, lambda epoch: 1.5),
    "BaseFinetuning": Unfreezing,
    "BasePredictionWriter": Predictions,
    "DeviceStatsMonitor": lambda: callbacks.DeviceStatsMonitor(cpu_stats=True),
    # The loss falls, so this stops after the fourth epoch.
    "EarlyStopping": lambda: callbacks.EarlyStopping("val_loss", mode="max", patience=3),
    "EMAWeightAveraging": lambda: callbacks.EMAWeightAveraging(decay=0.8),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({1: 2, 3: 4}),
    "LambdaCallback": lambda: callbacks.LambdaCallback(on_train_epoch_start=_decay),
    "LearningRateMonitor": lambda: callbacks.LearningRateMonitor(log_momentum=True, log_weight_decay=True),
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint("best", monitor="val_loss", save_top_k=2, save_last=True),
    "ModelPruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
    "OnExceptionCheckpoint": lambda: callbacks.OnExceptionCheckpoint("on-exception"),
    "SpikeDetection": lambda: callbacks.SpikeDetection(window=4, warmup=2, rtol=50),
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2),
    "ThroughputMonitor": lambda: callbacks.ThroughputMonitor(len, window_size=3),
    "Timer": lambda: callbacks.Timer("00:01:00:00"),
}


def training_with(name):
    callback = BUILDERS.get(name, getattr(callbacks, name))()
    assert isinstance(callback, getattr(callbacks, name))
    model, rows = Finetuned() if "Finetuning" in name else Model(), torch.randn(32, 6)
    trainer = {"enable_progress_bar": True} if "ProgressBar" in name else {}
    return Training(model, DataLoader(rows[:24], 4, shuffle=True), DataLoader(rows[24:], 4), [callback], trainer)
