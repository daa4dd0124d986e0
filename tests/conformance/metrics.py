"""torchmetrics in the forms that keep their state differently."""

import lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader
from torchmetrics import classification, wrappers

from tests.conformance.training import Training


def _metrics(kind):
    if kind == "plain":
        return {
            "accuracy": classification.BinaryAccuracy(),
            "auroc": classification.BinaryAUROC(),
            "composed": 1 - classification.BinaryF1Score(),
            "calibration": classification.BinaryCalibrationError(),
        }
    if kind == "collection":  # the first two share one state
        members = [classification.BinaryPrecision(), classification.BinaryRecall(), classification.BinaryAUROC()]
        return {"all": torchmetrics.MetricCollection(members)}
    if kind == "wrappers":
        return {
            "running": wrappers.Running(classification.BinaryAccuracy(), window=5),
            "extremes": wrappers.MinMaxMetric(classification.BinaryHingeLoss()),
            "bootstrap": wrappers.BootStrapper(classification.BinaryAccuracy(), 3, sampling_strategy="multinomial"),
        }
    return {"tracker": wrappers.MetricTracker(classification.BinaryHingeLoss(), maximize=False)}


class Scored(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.metrics = torch.nn.Linear(4, 1), torch.nn.ModuleDict(_metrics(kind))

    def on_train_epoch_start(self):
        if "tracker" in self.metrics:
            self.metrics["tracker"].increment()

    def training_step(self, x):
        chance, label = self.layer(x).sigmoid().squeeze(1), (x.sum(1) > 0).long()
        for metric in self.metrics.values():
            metric.update(chance.detach(), label)
        return torch.nn.functional.binary_cross_entropy(chance, label.float())

    def on_train_epoch_end(self):
        for name, metric in self.metrics.items():
            value = metric.compute()
            self.log_dict({f"{name}/{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value})
            if name == "tracker":
                self.log("mean_of_epochs", metric.compute_all().mean())
            elif name not in ("running", "extremes"):
                metric.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def scored(kind):
    return Training(Scored(kind), DataLoader(torch.randn(24, 4), 4, shuffle=True))
