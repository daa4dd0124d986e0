"""Lets ``torch.save`` write tensors that stay on their GPU, with no whole copy of any of them on the host.

torch is handed stand-ins: host tensors whose memory is never touched, and so takes no room. When it passes that
memory to the file, the device's bytes are written instead.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from expmgr.checkpoints import devices
from expmgr.state.trees import Tree, map_leaves


class StandIns:
    """Holds ``checkpoint`` with stand-ins for its device tensors, and supplies their bytes as the file is written."""

    def __init__(self, checkpoint: Tree) -> None:
        self._storages: dict[tuple[torch.device, int, int], torch.UntypedStorage] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._unwritten: dict[int, torch.Tensor] = {}  # the device's bytes, by the address of their stand-in
        self._blocks: Iterator[memoryview] = iter(())
        self._expected: Iterator[int] = iter(())  # the addresses that those blocks are for
        self.checkpoint: Tree = map_leaves(checkpoint, self._stand_in)

    def __bool__(self) -> bool:
        return bool(self._storages)

    def real_bytes(self, data: memoryview) -> Iterator[memoryview]:
        """Yield what belongs in the file where torch writes ``data``."""
        address = np.frombuffer(data, np.uint8).ctypes.data
        if address not in self._unwritten or data.nbytes != len(self._unwritten[address]):
            yield data
            return
        if address != next(self._expected, None):  # some versions of torch write in an order of their own
            order = [address, *(other for other in self._unwritten if other != address)]
            self._blocks = devices.host_blocks([self._unwritten[each] for each in order])
            self._expected = iter(order[1:])
        left = len(self._unwritten.pop(address))
        while left:
            block = next(self._blocks)
            left -= len(block)
            yield block

    def check_all_written(self) -> None:
        if self._unwritten:
            raise RuntimeError(f"torch {torch.__version__} did not pass a tensor's own memory to the file")

    def _stand_in(self, leaf: Any) -> Any:
        if not (devices.is_only_values(leaf) and devices.is_on_device(leaf) and leaf.numel()):
            return leaf
        storage = leaf.untyped_storage()
        key = leaf.device, storage.data_ptr(), storage.nbytes()  # views and tied weights go on sharing their memory
        if key not in self._storages:
            self._storages[key] = torch.UntypedStorage(storage.nbytes(), device="cpu")
            self._unwritten[self._storages[key].data_ptr()] = devices.bytes_in(storage)
        if id(leaf) not in self._tensors:
            layout = leaf.storage_offset(), leaf.shape, leaf.stride()
            self._tensors[id(leaf)] = torch.empty(0, dtype=leaf.dtype, device="cpu").set_(self._storages[key], *layout)
        return self._tensors[id(leaf)]
