"""Checks whether a model's values have become NaN or infinite. This is done between steps, never inside one."""

import cmath
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from expmgr.state.arrays import host_blocks, host_threads
from expmgr.state.modules import ModuleIndex
from expmgr.state.trees import local_part

_FEW_VALUES = 1 << 15  # which torch sums in one thread, and with less overhead than NumPy


class DivergenceCheck:
    """Finds NaNs and infinities that the model did not hold when it was built. Make it before any loading.

    An infinity in a buffer never counts, since masks and running minima hold them by design. The optimizer's state is
    not read: a NaN there reaches the weights in the same step.
    """

    def __init__(self, index: ModuleIndex) -> None:
        self._index = index
        self._sound: dict[str, tuple[int, int]] = {}  # frozen weights that were found finite, as they were then
        trained = {name for name, weights in index.parameters.items() if weights.requires_grad}
        # Weights that are still to be loaded may be uninitialised memory, so a NaN in them excuses nothing.
        self._as_built = {(name, kind) for name, kind in self._faults() if kind != "nan" or name not in trained}
        self._sound = {}

    def is_finite(self) -> bool:
        return all(fault in self._as_built for fault in self._faults())

    def _faults(self) -> Iterator[tuple[str, str]]:
        parameters = self._index.parameters
        # Reading a large frozen model again would take as long as the rest of an incremental save.
        frozen = {name: (id(p), p._version) for name, p in parameters.items() if not (p.requires_grad or is_lazy(p))}
        unread = {name: p for name, p in parameters.items() if self._sound.get(name, ()) != frozen.get(name)}
        suspects = dict(_suspects({**self._index.buffers(), **unread}))
        self._sound = {name: stamp for name, stamp in frozen.items() if name not in suspects}
        for name, tensor in suspects.items():
            if tensor.isnan().any():
                yield name, "nan"
            if name in parameters and tensor.isinf().any():
                yield name, "inf"


def _suspects(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors that may not be finite. A sum tells that in one read, and needs no extra memory on a GPU."""
    local = {name: local_part(tensor).detach() for name, tensor in tensors.items() if not is_lazy(tensor)}
    local = {name: tensor for name, tensor in local.items() if _can_diverge(tensor)}
    with host_threads(local.values()) as mapping:
        large = ((name, each) for name, each in local.items() if each.numel() > _FEW_VALUES)
        blocks = {name: host_blocks(each, "f4") for name, each in large if each.dtype is torch.float32}
        found = {name: mapping(lambda block: np.isfinite(block).all(), each) for name, each in blocks.items() if each}
        sums = {name: tensor.sum() for name, tensor in local.items() if name not in found}
        is_finite = {name: all(found[name]) if name in found else cmath.isfinite(sums[name].item()) for name in local}
    return ((name, tensor) for name, tensor in local.items() if not is_finite[name])


def _can_diverge(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) is torch.Tensor and not tensor.is_meta and tensor.layout == torch.strided
    return is_ordinary and (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
