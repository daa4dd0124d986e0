"""Fine-tuning with peft's low-rank adapters, which leave nearly all weights frozen."""

import peft
from transformers.pytorch_utils import Conv1D

from expmgr.examples.pretrained import PretrainedLM


class LoraLM(PretrainedLM):
    def __init__(
        self, name: str, rank: int = 8, lr: float = 1e-3, weight_decay: float = 0.01, warmup_steps: int = 10
    ) -> None:
        super().__init__(name, lr, weight_decay, warmup_steps)
        transposed = any(isinstance(module, Conv1D) for module in self.network.modules())  # as GPT-2's layers are
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=0.05, fan_in_fan_out=transposed)
        self.network = peft.get_peft_model(self.network, config).train()
