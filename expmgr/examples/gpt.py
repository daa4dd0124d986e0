"""A small GPT over bytes."""

import torch
from torch import nn
from torch.nn import functional

from expmgr.examples.language_model import LanguageModel

BYTES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.after_attention = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        projected = self.query_key_value(self.before_attention(stream))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.after_attention(attended.transpose(1, 2).flatten(2))
        return torch.add(stream, self.feed_forward(stream))


class GPT(LanguageModel):
    def __init__(
        self,
        context: int = 64,
        width: int = 128,
        layers: int = 3,
        heads: int = 4,
        dropout: float = 0.05,
        lr: float = 5e-3,
        weight_decay: float = 0.1,
        warmup_steps: int = 30,
    ) -> None:
        super().__init__(lr, weight_decay, warmup_steps)
        self.save_hyperparameters()
        self.context = context
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(0.1 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, BYTES, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.head.weight = self.tokens.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))
        return logits

    def sample(self) -> str:
        return bytes(self.continued(list(b"The "), 300, self.context)).decode(errors="replace")
