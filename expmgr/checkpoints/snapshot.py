"""One copy of the state, in buffers that are reused, from which a save goes on while training does."""

import threading
from collections.abc import Collection, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from expmgr.state.trees import address_of, copy_leaf, map_leaves

_MEMORY_HEADROOM = 1.25

Pair = tuple[torch.Tensor, torch.Tensor]  # a buffer, and the live tensor that goes into it


class StateMovedError(Exception):
    """Something other than the optimizer's step wrote to its state while that was being copied."""


class Snapshot:
    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []
        self._late: list[Pair] = []
        self._late_versions: list[int] = []
        self._filled = threading.Event()
        self._filled.set()
        self._stream: torch.cuda.Stream | None = None

    def fits(self, size: int) -> bool:
        return (size - sum(buffer.nbytes for buffer in self._buffers)) * _MEMORY_HEADROOM <= available_memory()

    def take(self, checkpoint: dict[str, Any], late: Collection[str]) -> dict[str, Any]:
        """Copy a checkpoint. The tensors under the ``late`` keys hold nothing until ``fill`` has run."""
        spare, self._buffers = self._buffers[::-1], []
        shared: dict[Hashable, torch.Tensor] = {}
        pairs: list[Pair] = []

        def place(leaf: Any) -> Any:
            if (
                type(leaf) not in (torch.Tensor, torch.nn.Parameter)
                or leaf.layout != torch.strided
                or leaf.is_quantized
            ):
                return copy_leaf(leaf)
            if not (leaf.is_cpu or leaf.is_cuda):  # another backend may not be able to copy into a buffer
                return leaf.detach().cpu()
            # Tied weights stay one tensor.
            alias = address_of(leaf) or id(leaf)
            if alias not in shared:
                buffer = spare.pop() if spare else None
                if buffer is None or (buffer.dtype, buffer.shape) != (leaf.dtype, leaf.shape):
                    buffer = torch.empty_like(leaf, device="cpu", pin_memory=leaf.is_cuda, requires_grad=False)
                shared[alias] = buffer
                self._buffers.append(buffer)
                pairs.append((buffer, leaf))
            return shared[alias]

        copy = {key: map_leaves(value, place) for key, value in checkpoint.items() if key not in late}
        at_once = len(pairs)
        copy |= {key: map_leaves(checkpoint[key], place) for key in late}
        self._copy(pairs[:at_once], self._side_stream(pairs))
        self._late = pairs[at_once:]
        self._late_versions = [live._version for _, live in self._late]
        self._filled.clear()
        return {key: copy[key] for key in checkpoint}

    def fill(self) -> None:
        """Copy the late tensors. Runs in the writer's thread, beside the next forward and backward pass."""
        try:
            for buffer, live in self._late:
                if live.is_cpu and live.is_contiguous() and buffer.is_contiguous():
                    # A plain memcpy: torch's own copy would take the cores that training is using.
                    _as_bytes(buffer)[:] = _as_bytes(live)
            rest = [
                (b, live) for b, live in self._late if not (live.is_cpu and live.is_contiguous() and b.is_contiguous())
            ]
            self._copy(rest, self._stream)
            if [live._version for _, live in self._late] != self._late_versions:
                raise StateMovedError
        finally:
            self._late = []
            self._filled.set()

    def wait_until_filled(self) -> None:
        self._filled.wait()

    def _side_stream(self, pairs: list[Pair]) -> "torch.cuda.Stream | None":
        """A stream that starts once all the work queued so far, the last optimizer step included, is done."""
        device = next((live.device for _, live in pairs if live.is_cuda), None)
        if device is not None:
            self._stream = self._stream or torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))
        return self._stream

    @staticmethod
    def _copy(pairs: list[Pair], stream: "torch.cuda.Stream | None") -> None:
        with torch.no_grad(), torch.cuda.stream(stream):
            for buffer, live in pairs:
                buffer.copy_(live, non_blocking=live.is_cuda)
        if stream:
            stream.synchronize()


def _as_bytes(tensor: torch.Tensor) -> Any:
    return tensor.detach().reshape(-1).view(torch.uint8).numpy()


def available_memory() -> int:
    """The machine's, or less under the cgroup limit of a container or a Slurm job."""
    available = psutil.virtual_memory().available
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                top = Path("/sys/fs/cgroup", controllers)
                group = top / path.lstrip("/")
                for folder in (group, *(parent for parent in group.parents if parent.is_relative_to(top))):
                    available = min(available, _room_in_cgroup(folder, available))
    return available


def _room_in_cgroup(folder: Path, default: int) -> int:
    for limit_file, used_key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        with suppress(OSError, ValueError, KeyError):
            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return int((folder / limit_file).read_text()) - int(used[used_key])
    return default
