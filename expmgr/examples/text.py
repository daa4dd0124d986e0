"""A text file as windows of tokens."""

from pathlib import Path

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Subset

MOST_BYTES = 1 << 30


class Windows(Dataset[torch.Tensor]):
    """Each holds ``context`` inputs and the token that follows them."""

    def __init__(self, tokens: torch.Tensor, context: int, jitter: bool) -> None:
        self.tokens, self.context, self.jitter = tokens, context, jitter

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.context

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index * self.context
        if self.jitter:
            start = min(start + int(torch.randint(self.context, ())), len(self.tokens) - self.context - 1)
        return self.tokens[start : start + self.context + 1].long()


class TextData(LightningDataModule):
    """The tokens are UTF-8 bytes. The last twentieth of the text is held out."""

    def __init__(self, path: str | None = None, context: int = 64, batch_size: int = 12, num_workers: int = 0) -> None:
        super().__init__()
        self.path, self.context, self.batch_size, self.num_workers = path, context, batch_size, num_workers

    def tokenize(self, text: str) -> torch.Tensor:
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def setup(self, stage: str) -> None:
        text = self._read()
        tokens = self.tokenize(text) if text else torch.empty(0)
        held_out = max(len(tokens) // 20, self.context + 1)
        if len(tokens) < held_out + self.context + 1:
            raise SystemExit(
                f"data.path: the text has {len(tokens)} tokens. Give one of {2 * self.context + 2} or more."
            )
        self.train_set = Windows(tokens[:-held_out], self.context, jitter=True)
        self.val_set = Windows(tokens[-held_out:], self.context, jitter=False)

    def train_dataloader(self) -> DataLoader[torch.Tensor]:
        # Whole optimizer steps only, so that "every so many batches" falls on a step in every epoch.
        step = self.batch_size * (self.trainer.accumulate_grad_batches if self.trainer else 1)
        whole = Subset(self.train_set, range(len(self.train_set) // step * step or len(self.train_set)))
        return DataLoader(whole, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader[torch.Tensor]:
        return DataLoader(self.val_set, self.batch_size, num_workers=self.num_workers)

    def _read(self) -> str:
        if self.path is None:
            from pydoc_data.topics import topics

            return "\n".join(topics.values())
        path = Path(self.path).expanduser()
        try:
            if path.stat().st_size > MOST_BYTES:
                raise SystemExit(f"data.path: {path} is over 1 GiB, and is read into memory whole. Give part of it.")
            return path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise SystemExit(
                f"data.path: {path} cannot be read ({error.strerror}). Give the path of a text file."
            ) from None
        except UnicodeDecodeError as error:
            raise SystemExit(f"data.path: {path} is not UTF-8 (see byte {error.start}). Save it as UTF-8.") from None
