"""Fine-tuning a causal language model from the Hugging Face Hub."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from expmgr.examples.language_model import LanguageModel
from expmgr.examples.text import TextData

# The tokenizer needs about a hundred times the memory of the text that it is given at once.
_CHARACTERS_AT_ONCE = 1 << 20


class PretrainedLM(LanguageModel):
    def __init__(self, name: str, lr: float = 1e-4, weight_decay: float = 0.01, warmup_steps: int = 10) -> None:
        super().__init__(lr, weight_decay, warmup_steps)
        self.save_hyperparameters()
        self.name = name
        self.network: Any = AutoModelForCausalLM.from_pretrained(name)
        self.network.train()  # it comes with dropout off

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.network(tokens, use_cache=False).logits
        return logits

    def sample(self) -> str:
        tokenizer = AutoTokenizer.from_pretrained(self.name)
        return str(tokenizer.decode(self.continued(tokenizer.encode("The"), 40, context=64)))


class TokenizedText(TextData):
    def __init__(
        self, tokenizer: str, path: str | None = None, context: int = 64, batch_size: int = 2, num_workers: int = 0
    ) -> None:
        super().__init__(path, context, batch_size, num_workers)
        self.tokenizer = tokenizer

    def tokenize(self, text: str) -> torch.Tensor:
        tokenizer = AutoTokenizer.from_pretrained(self.tokenizer)
        pieces = (text[start : start + _CHARACTERS_AT_ONCE] for start in range(0, len(text), _CHARACTERS_AT_ONCE))
        return torch.cat([torch.tensor(tokenizer.encode(piece, verbose=False), dtype=torch.int32) for piece in pieces])
