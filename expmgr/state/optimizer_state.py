"""Loading an optimizer's state without holding it twice, and without keeping the checkpoint's file open."""

from collections.abc import Iterable
from typing import Any

import torch

from expmgr.state.trees import address_of, map_leaves, tensors_in


def drop_state(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Free the optimizers' state before a load: torch builds the new beside the old, which may not fit on a GPU."""
    for optimizer in optimizers:
        if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:  # another may load into the old
            optimizer.state.clear()


def release_mapped_file(optimizers: Iterable[torch.optim.Optimizer], loaded: Any) -> None:
    """Clone the ``loaded`` tensors that a CPU optimizer has adopted, or they would keep the mapped file on disk."""
    mapped = {address_of(_memory(tensor)) for tensor in tensors_in(loaded)} - {None}

    def own(leaf: Any) -> Any:
        return leaf.clone() if type(leaf) is torch.Tensor and address_of(_memory(leaf)) in mapped else leaf

    for optimizer in optimizers:
        for state in optimizer.state.values():
            if isinstance(state, dict):
                state.update(map_leaves(state, own))


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor
