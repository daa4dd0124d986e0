"""Models that other projects define, set up as their manuals show, and small."""

import math

import lightning
import numpy as np
import pandas as pd
import peft
import pytorch_forecasting
import torch
import transformers
from chemprop import data, models, nn
from torch.utils.data import DataLoader

from tests.conformance.training import Training


class Tuned(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
        self.model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))

    def training_step(self, tokens):
        self.log("loss", loss := self.model(input_ids=tokens, labels=tokens).loss)
        return loss

    def validation_step(self, tokens):
        self.log("val_loss", self.model(input_ids=tokens, labels=tokens).loss)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.01)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 4, 30)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def lora():
    tokens = torch.randint(32, (32, 8))
    return Training(Tuned(), DataLoader(tokens[:24], 4, shuffle=True), DataLoader(tokens[24:], 4))


def molecules():
    smiles = ["C" * length + end for length in range(1, 9) for end in ("O", "N", "Cl", "C(=O)O")]
    points = [data.MoleculeDatapoint.from_smi(text, np.array([math.sin(n)])) for n, text in enumerate(smiles)]
    train, validation = data.MoleculeDataset(points[:24]), data.MoleculeDataset(points[24:])
    scaler = train.normalize_targets()
    validation.normalize_targets(scaler)
    unscale = nn.UnscaleTransform.from_standard_scaler(scaler)
    head = nn.RegressionFFN(input_dim=16, hidden_dim=16, dropout=0.1, output_transform=unscale)
    model = models.MPNN(nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), head, True, [nn.RMSE(), nn.MAE()])
    return Training(model, data.build_dataloader(train, 4, seed=1), data.build_dataloader(validation, 4, shuffle=False))


def forecast(name):
    table = pd.DataFrame([{"shop": str(s), "day": d, "sold": 9 + s + math.sin(d)} for s in range(2) for d in range(19)])
    lengths = {"max_encoder_length": 6, "max_prediction_length": 2}
    rows = pytorch_forecasting.TimeSeriesDataSet(
        table, time_idx="day", target="sold", group_ids=["shop"], time_varying_unknown_reals=["sold"], **lengths
    )
    last_days = pytorch_forecasting.TimeSeriesDataSet.from_dataset(rows, table, predict=True)
    sizes = {"widths": [8, 8]} if name == "NBeats" else {"hidden_size": 8}
    model = getattr(pytorch_forecasting, name).from_dataset(rows, **sizes)
    return Training(model, rows.to_dataloader(batch_size=4), last_days.to_dataloader(train=False, batch_size=4))
