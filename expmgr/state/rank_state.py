"""What each rank saves for itself."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch

from expmgr.runs.records import decode

# A buffer or an object's state beyond this is taken to be the same on every rank, as a copy of the weights is.
MOST_BYTES_PER_RANK = 1 << 20


@dataclass(kw_only=True)
class RankState:
    """The fields' names are part of the checkpoint format. A front end adds its own in a subclass."""

    rng: dict[str, Any]
    epoch_rng: dict[str, Any]  # as they were before the code that starts an epoch
    eval_mode: list[str]  # names of modules
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)  # running statistics that differ among ranks
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # summed, and not yet applied

    @classmethod
    def of_rank(cls, saved: dict[str, Any], rank: int) -> Self:
        """After a resize, further ranks take the saved ones' in turn."""
        return decode(cls, saved["ranks"][rank % len(saved["ranks"])])
