"""Copies tensors from a GPU to the host while other work goes on. For a CPU tensor the same calls copy at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from expmgr.state.trees import Tree, map_leaves

BLOCK_BYTES = 16 << 20
_BLOCKS_UNDER_WAY = 4


def is_on_device(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor must be copied before the host can read it."""
    return tensor.is_cuda


def bytes_in(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def is_only_values(leaf: object) -> bool:
    """Tell whether a leaf is a plain tensor, which its bytes, dtype and layout describe completely."""
    if type(leaf) is not torch.Tensor or leaf.layout != torch.strided or not (leaf.is_cpu or leaf.is_cuda):
        return False
    marks = (leaf.is_quantized, leaf.is_nested, leaf.requires_grad, leaf.is_conj(), leaf.is_neg(), vars(leaf))
    return not any(marks)


@cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream on which a GPU's tensors are copied. Ask for it at start-up.

    torch hands out the streams of a small pool in turn, so one taken during a save may be stuck in a collective.
    """
    return torch.cuda.Stream(device)


class SideStreams:
    """Gives each GPU a stream that starts once the work which this thread has queued so far is done."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._streams = {device: copy_stream(device) for device in {t.device for t in tensors if t.is_cuda}}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))

    @torch.no_grad()
    def start_copy(self, buffer: torch.Tensor, live: torch.Tensor) -> Callable[[], None]:
        """Begin to copy a tensor into a pinned buffer, and return a function that waits for the end."""
        if (stream := self._streams.get(live.device)) is None:
            buffer.copy_(live)
            return lambda: None
        # The device comes first, since a new thread's current one is GPU 0, whichever is this rank's.
        with torch.cuda.device(live.device), torch.cuda.stream(stream):
            buffer.copy_(live, non_blocking=True)
            done: torch.cuda.Event = stream.record_event()
        return done.synchronize

    def wait(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()


class StandIns:
    """Lets ``torch.save`` write GPU tensors without first copying any of them whole to the host.

    Save ``self.checkpoint``, in which each GPU tensor is replaced by a placeholder: a host tensor whose memory is never
    touched, and so takes no RAM. When torch writes a placeholder, ``real_bytes`` supplies the GPU's bytes.
    """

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
        """Yield the GPU's bytes if ``data`` is the memory of a placeholder tensor, and otherwise ``data`` itself."""
        address = np.frombuffer(data, np.uint8).ctypes.data
        if address not in self._unwritten or data.nbytes != len(self._unwritten[address]):
            yield data
            return
        if address != next(self._expected, None):  # some versions of torch write in an order of their own
            order = [address, *(other for other in self._unwritten if other != address)]
            self._blocks = _host_blocks([self._unwritten[each] for each in order])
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
        if not (is_only_values(leaf) and is_on_device(leaf) and leaf.numel()):
            return leaf
        storage = leaf.untyped_storage()
        key = leaf.device, storage.data_ptr(), storage.nbytes()  # views and tied weights go on sharing their memory
        if key not in self._storages:
            self._storages[key] = torch.UntypedStorage(storage.nbytes(), device="cpu")
            self._unwritten[self._storages[key].data_ptr()] = bytes_in(storage)
        if id(leaf) not in self._tensors:
            layout = leaf.storage_offset(), leaf.shape, leaf.stride()
            self._tensors[id(leaf)] = torch.empty(0, dtype=leaf.dtype, device="cpu").set_(self._storages[key], *layout)
        return self._tensors[id(leaf)]


def _host_blocks(sources: list[torch.Tensor]) -> Iterator[memoryview]:
    """Yield the bytes of flat tensors in order, through a few pinned buffers. A block is valid until the next.

    The copies of the following blocks are under way while the caller digests and writes one.
    """
    streams, pinned = SideStreams(sources), any(source.is_cuda for source in sources)
    free = [
        torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned) for _ in range(_BLOCKS_UNDER_WAY)
    ]
    blocks = (block for source in sources for block in source.split(BLOCK_BYTES))
    under_way: deque[tuple[torch.Tensor, int, Callable[[], None]]] = deque()
    try:
        while True:
            while free and (block := next(blocks, None)) is not None:
                buffer = free.pop()
                under_way.append((buffer, len(block), streams.start_copy(buffer[: len(block)], block)))
            if not under_way:
                return
            buffer, size, wait = under_way.popleft()
            wait()
            yield buffer.numpy().data[:size]
            free.append(buffer)
    finally:
        streams.wait()
