"""Next-token training, whatever the network."""

import math
from abc import abstractmethod

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch.nn import functional


class LanguageModel(LightningModule):
    """``forward`` maps tokens to logits."""

    def __init__(self, lr: float, weight_decay: float, warmup_steps: int) -> None:
        super().__init__()
        self.lr, self.weight_decay, self.warmup_steps = lr, weight_decay, warmup_steps

    @abstractmethod
    def sample(self) -> str: ...

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self._loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", self._loss(batch), prog_bar=True, sync_dist=True)

    def on_fit_end(self) -> None:
        if self.trainer.is_global_zero:
            loss = self.trainer.callback_metrics.get("val_loss")
            self.eval()
            print(
                "\nA sample"
                + ("" if loss is None else f", at a validation loss of {loss:.3f}")
                + f":\n\n{self.sample()}\n"
            )

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        matrices = {"params": [p for p in self.parameters() if p.dim() > 1], "weight_decay": self.weight_decay}
        vectors = {"params": [p for p in self.parameters() if p.dim() <= 1], "weight_decay": 0.0}
        optimizer = torch.optim.AdamW([matrices, vectors], lr=self.lr, betas=(0.9, 0.99))
        total = self.trainer.max_steps if self.trainer.max_steps > 0 else self.trainer.estimated_stepping_batches

        def warm_up_then_cosine(step: int) -> float:
            return min((step + 1) / max(self.warmup_steps, 1), 0.55 + 0.45 * math.cos(math.pi * min(step / total, 1)))

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_cosine)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @torch.no_grad()
    def continued(self, prompt: list[int], length: int, context: int) -> list[int]:
        tokens, generator = list(prompt), torch.Generator().manual_seed(0)
        for _ in range(length):
            logits = self(torch.tensor([tokens[-context:]], device=self.device))[0, -1].float().cpu()
            tokens.append(int(torch.multinomial(functional.softmax(logits / 0.7, dim=-1), 1, generator=generator)))
        return tokens

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
