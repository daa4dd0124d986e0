"""One copy of the state, in buffers that are reused, from which a save goes on while training does."""

import threading
from collections.abc import Collection, Hashable
from typing import Any

import torch
from rich.filesize import decimal

from expmgr.checkpoints.memory import available_memory
from expmgr.state.trees import address_of, copy_leaf, local_part, map_leaves, tensors_in

_MEMORY_HEADROOM = 1.25

Pair = tuple[torch.Tensor, torch.Tensor]  # a buffer, and the live tensor that goes into it


class StateMovedError(Exception):
    """Something other than the optimizer's step wrote to its state while that was being copied."""


class NoRoomError(Exception):
    """The memory for a copy cannot be had."""


class Snapshot:
    """Keeps the CPU buffers that hold a copy of the state during a background save."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []
        self._late: list[Pair] = []
        self._late_versions: list[int] = []
        self._filled = threading.Event()
        self._filled.set()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._held_bytes = 0
        self._refusal: str | None = None

    @property
    def is_filled(self) -> bool:
        return self._filled.is_set()

    def take(self, checkpoint: dict[str, Any], late: Collection[str]) -> dict[str, Any]:
        """Copy a checkpoint, or raise ``NoRoomError``. Tensors under the ``late`` keys hold nothing until ``fill``."""
        if self._refusal:  # asking again would press on the machine's memory at every save
            raise NoRoomError(self._refusal)
        needed = bytes_for_a_copy(checkpoint)
        if (needed - self._held_bytes) * _MEMORY_HEADROOM > (available := available_memory()):
            raise NoRoomError(f"its buffers take {decimal(needed)}, and {decimal(max(0, available))} are free")
        try:
            copy, pairs, at_once = self._lay_out(checkpoint, late)
        except (RuntimeError, MemoryError) as error:  # a driver can refuse to pin memory that is free
            self._refusal = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        if self._refusal:  # outside the handler, whose traceback holds the buffers
            self._release()
            raise NoRoomError(self._refusal)
        self._held_bytes = needed
        self._start_side_streams(pairs)
        self._copy(pairs[:at_once])
        self._late = pairs[at_once:]
        self._late_versions = [live._version for _, live in self._late]
        if self._late:
            self._filled.clear()
        return copy

    def fill(self) -> None:
        """Copy the late tensors. Runs in the writer's thread, beside the next forward and backward pass."""
        try:
            rest = []
            for buffer, live in self._late:
                if live.is_cpu and live.is_contiguous() and buffer.is_contiguous():
                    # A plain memcpy: torch's own copy would take the cores that training is using.
                    _as_bytes(buffer)[:] = _as_bytes(live)
                else:
                    rest.append((buffer, live))
            self._copy(rest)
            if [live._version for _, live in self._late] != self._late_versions:
                raise StateMovedError
        finally:
            self._late = []
            self._filled.set()

    def wait_until_filled(self) -> None:
        self._filled.wait()

    def _lay_out(self, checkpoint: dict[str, Any], late: Collection[str]) -> tuple[dict[str, Any], list[Pair], int]:
        """The copy with its buffers still unfilled, the pairs that fill them, and how many of those are not late."""
        spare, self._buffers = self._buffers[::-1], []
        shared: dict[Hashable, torch.Tensor] = {}
        pairs: list[Pair] = []

        def place(leaf: Any) -> Any:
            if hasattr(leaf, "to_local"):  # a distributed tensor: the copy keeps its place in the whole
                return type(leaf)(place(local_part(leaf.detach())), leaf._spec, requires_grad=False)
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
                    buffer = torch.empty_like(leaf, device="cpu", pin_memory=_needs_pinning(leaf), requires_grad=False)
                shared[alias] = buffer
                self._buffers.append(buffer)
                pairs.append((buffer, leaf))
            return shared[alias]

        copy = {key: map_leaves(value, place) for key, value in checkpoint.items() if key not in late}
        at_once = len(pairs)
        copy |= {key: map_leaves(checkpoint[key], place) for key in late}
        return {key: copy[key] for key in checkpoint}, pairs, at_once

    def _release(self) -> None:
        self._buffers, self._held_bytes = [], 0
        # torch keeps freed pinned memory for itself. Not every version can be asked to give it back.
        if torch.cuda.is_initialized() and (empty_cache := getattr(torch._C, "_host_emptyCache", None)):
            empty_cache()

    def _start_side_streams(self, pairs: list[Pair]) -> None:
        """Give each GPU a stream that starts once the work queued so far, with the last optimizer step, is done."""
        for device in {live.device for _, live in pairs if live.is_cuda}:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))

    @torch.no_grad()
    def _copy(self, pairs: list[Pair]) -> None:
        for device, stream in self._streams.items():
            # The device comes first, since a new thread's current one is GPU 0, whichever is this rank's.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                for buffer, live in (pair for pair in pairs if pair[1].device == device):
                    buffer.copy_(live, non_blocking=True)
        for buffer, live in (pair for pair in pairs if pair[1].device not in self._streams):
            buffer.copy_(live)
        for stream in self._streams.values():
            stream.synchronize()


def bytes_for_a_copy(checkpoint: dict[str, Any]) -> int:
    """The memory that a snapshot needs. Tied weights count once, and torch rounds pinned buffers to a power of two."""
    total = 0
    for tensor in {address_of(tensor) or id(tensor): tensor for tensor in tensors_in(checkpoint)}.values():
        size = local_part(tensor).numel() * tensor.element_size()
        total += 1 << (size - 1).bit_length() if size and _needs_pinning(tensor) else size
    return total


def _needs_pinning(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _as_bytes(tensor: torch.Tensor) -> Any:
    return tensor.detach().reshape(-1).view(torch.uint8).numpy()
