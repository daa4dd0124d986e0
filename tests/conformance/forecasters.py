"""Libraries that make their own Trainer, and take expmgr as two of its callbacks."""

import numpy as np
import pandas as pd
from darts import TimeSeries
from darts import models as darts_models
from gluonts import torch as gluonts_models
from gluonts.dataset.common import ListDataset

SALES = (9 + np.sin(np.arange(40))).astype("float32")


def darts(name, **options):
    def train(trainer):
        sizes = {"num_stacks": 1, "layer_widths": 8} if name == "NBEATSModel" else {"hidden_dim": 8, "n_rnn_layers": 2}
        arguments = {"n_epochs": trainer["max_epochs"], "batch_size": 6, "dropout": 0.1, "random_state": 0}
        model = getattr(darts_models, name)(4, 1, pl_trainer_kwargs=trainer, **sizes, **arguments, **options)
        # The first epoch scores best, since the last value is unlike all that the model learns.
        model.fit(TimeSeries.from_values(SALES), val_series=TimeSeries.from_values(np.append(SALES[:4], -SALES[4])))

    return train


def gluonts(name):
    def train(trainer):
        rows = ListDataset([{"start": pd.Period("2026-01-01", "D"), "target": SALES + shop} for shop in range(3)], "D")
        sizes = {"freq": "D", "hidden_size": 8} if name == "DeepAREstimator" else {"hidden_dimensions": [8]}
        arguments = {"prediction_length": 2, "batch_size": 4, "num_batches_per_epoch": 6, "trainer_kwargs": trainer}
        getattr(gluonts_models, name)(**sizes, **arguments).train(rows, rows)

    return train
