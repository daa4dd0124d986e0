"""Keeps one copy of the state in reusable buffers, so that a save can go on in the background while training does."""

import socket
import threading
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from rich.filesize import decimal

from expmgr.checkpoints import devices
from expmgr.lifecycle.group import Group
from expmgr.state.digests import checksums
from expmgr.state.trees import Tree, address_of, copy_leaf, local_part, map_leaves, tensors_in

_MEMORY_HEADROOM = 1.25
_CGROUP_FILES = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}
_ALONE = Group()

Pair = tuple[torch.Tensor, torch.Tensor]  # a buffer, and the live tensor that goes into it


class AtRest(NamedTuple):
    """Lists the tensors that should not change before the next update, and so can be copied during the next batch."""

    optimizer: Collection[torch.Tensor] = ()
    weights: Collection[torch.Tensor] = ()


class StateMovedError(Exception):
    """Something other than the optimizer's step wrote to a tensor while that was being copied."""


class NoRoomError(Exception):
    """There is not enough memory for a copy of the state."""


class Snapshot:
    """Keeps the CPU buffers that hold a copy of the state during a background save."""

    def __init__(self) -> None:
        self._buffers = defaultdict[Hashable, list[torch.Tensor]](list)  # by `_form`
        self._held_bytes = 0
        self._late: list[Pair] = []
        self._versions: list[int] = []  # of the late tensors that are on the host
        self._checksums: list[str] = []  # of those on a device
        self._weights: set[Hashable] = set()  # the addresses of the late ones
        self._may_be_late = set(AtRest._fields)
        self._streams = devices.SideStreams(())
        self._filled = threading.Event()
        self._filled.set()
        self._preparing: threading.Thread | None = None
        self._stops_preparing = False
        self._refusal: str | None = None

    @property
    def is_filled(self) -> bool:
        return self._filled.is_set()

    def prepare(self, tensors: Iterable[torch.Tensor], group: Group = _ALONE) -> None:
        """Allocate pinned host buffers for these GPU tensors.

        A thread does it, since that takes seconds for a large state.
        """
        distinct = {address_of(tensor): local_part(tensor.detach()) for tensor in tensors}.values()
        wanted = [tensor for tensor in distinct if _fits_a_buffer(tensor) and devices.is_on_device(tensor)]
        needed = int(bytes_for_a_copy(wanted) * _MEMORY_HEADROOM)
        fits = needed <= memory_left_for(needed, group)
        if wanted and fits and not (self._buffers or self._refusal):
            # The thread gets no live tensor, whose memory it would keep.
            plan = [(_form(t), torch.empty_like(t, device="meta"), _needs_pinning(t), _size(t)) for t in wanted]
            self._stops_preparing = False
            self._preparing = threading.Thread(target=self._allocate, args=[plan], name="expmgr-pin")
            self._preparing.start()

    def stop_preparing(self) -> None:
        self._stops_preparing = True
        if self._preparing:
            self._preparing.join()

    def take(self, checkpoint: Tree, at_rest: AtRest, group: Group = _ALONE) -> Tree:
        """Copy a checkpoint, or raise ``NoRoomError``. The tensors in ``at_rest`` are copied later, by ``fill``.

        ``group`` has the ranks that take a copy at this moment, which share their machines' memory.
        """
        self.stop_preparing()
        needed = bytes_for_a_copy(checkpoint)
        missing = max(0, int((needed - self._held_bytes) * _MEMORY_HEADROOM))
        available = memory_left_for(missing, group)
        if self._refusal:  # asking again would press on the machine's memory at every save
            raise NoRoomError(self._refusal)
        if missing > max(0, available):
            raise NoRoomError(f"its buffers take {decimal(needed)}, and {decimal(max(0, available))} are free")
        try:
            copy, pairs = self._lay_out(checkpoint)
        except (RuntimeError, MemoryError) as error:  # a driver can refuse to pin memory that is free
            self._refusal = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        if self._refusal:  # outside the handler, whose traceback holds the buffers
            self._release()
            raise NoRoomError(self._refusal)
        self._held_bytes, late = needed, self._late_addresses(at_rest)
        self._late = [pair for address, pair in pairs.items() if address in late]
        self._versions = [live._version for _, live in self._late if not devices.is_on_device(live)]
        self._checksums = checksums([live for _, live in self._late if devices.is_on_device(live)])
        self._streams = devices.SideStreams(live for _, live in pairs.values())
        for address in pairs.keys() - late:
            self._streams.start_copy(*pairs[address])
        self._streams.wait()
        if self._late:
            self._filled.clear()
        return copy

    def fill(self) -> None:
        """Copy the tensors that ``take`` left for later. This runs in the writer's thread, during the next batch."""
        on_host = [pair for pair in self._late if not devices.is_on_device(pair[1])]
        on_device = [pair for pair in self._late if devices.is_on_device(pair[1])]
        are_weights = [address_of(live) in self._weights for _, live in on_device]
        try:
            for pair in on_device:
                self._streams.start_copy(*pair)
            for pair in on_host:
                _copy_on_host(*pair)
            self._streams.wait()
            has_moved = [live._version for _, live in on_host] != self._versions
        finally:
            self.let_training_go_on()
        # A version misses writes through `.data`, which is how a forward pass usually changes weights.
        found = zip(are_weights, checksums([buffer for buffer, _ in on_device]), self._checksums, strict=True)
        moved = {"weights" if is_weight else "optimizer" for is_weight, now, before in found if now != before}
        if moved := moved | ({"optimizer"} if has_moved else set()):
            self._may_be_late -= moved
            raise StateMovedError

    def let_training_go_on(self) -> None:
        """Stop reading the live tensors and release anyone who waits, whether or not ``fill`` has run."""
        self._late = []
        self._filled.set()

    def wait_until_filled(self) -> None:
        self._filled.wait()

    def _late_addresses(self, at_rest: AtRest) -> set[Hashable]:
        # On the host, a checksum of the weights would cost about as much as their copy.
        weights = filter(devices.is_on_device, at_rest.weights if "weights" in self._may_be_late else ())
        self._weights = set(map(address_of, weights))
        state = at_rest.optimizer if "optimizer" in self._may_be_late else ()
        return self._weights | set(map(address_of, state))

    def _allocate(self, plan: list[tuple[Hashable, torch.Tensor, bool, int]]) -> None:
        with suppress(RuntimeError, MemoryError):  # `take` tries again, and reports it
            for form, like, pinned, size in plan:
                if self._stops_preparing or not threading.main_thread().is_alive():
                    return
                self._buffers[form].append(torch.empty_like(like, device="cpu", pin_memory=pinned))
                self._held_bytes += size

    def _lay_out(self, checkpoint: Tree) -> tuple[Tree, dict[Hashable, Pair]]:
        """Return a copy of the checkpoint with empty buffers, and each (buffer, live tensor) pair by its address."""
        spare = {form: iter(buffers) for form, buffers in self._buffers.items()}
        self._buffers, pairs = defaultdict(list), dict[Hashable, Pair]()

        def place(leaf: Any) -> Any:
            if hasattr(leaf, "to_local"):  # a distributed tensor: the copy keeps its place in the whole
                return type(leaf)(place_local(local_part(leaf.detach())), leaf._spec, requires_grad=False)
            return place_local(leaf)

        def place_local(leaf: Any) -> Any:
            if not _fits_a_buffer(leaf):
                return copy_leaf(leaf)
            if not (leaf.is_cpu or leaf.is_cuda):  # another backend may not be able to copy into a buffer
                return leaf.detach().cpu()
            address = address_of(leaf) or id(leaf)  # tied weights stay one tensor
            if address not in pairs:
                if (buffer := next(spare.get(_form(leaf), iter(())), None)) is None:
                    buffer = torch.empty_like(leaf, device="cpu", pin_memory=_needs_pinning(leaf), requires_grad=False)
                self._buffers[_form(leaf)].append(buffer)
                pairs[address] = buffer, leaf
            return pairs[address][0]

        return map_leaves(checkpoint, place), pairs

    def _release(self) -> None:
        self._buffers, self._held_bytes = defaultdict(list), 0
        # torch keeps freed pinned memory for itself. Not every version can be asked to give it back.
        if torch.cuda.is_initialized() and (empty_cache := getattr(torch._C, "_host_emptyCache", None)):
            empty_cache()


def bytes_for_a_copy(tree: Any) -> int:
    """Return the memory that a snapshot needs. Tied weights count once."""
    distinct = {address_of(tensor) or id(tensor): tensor for tensor in tensors_in(tree)}
    return sum(_size(tensor) for tensor in distinct.values())


def memory_left_for(needed: int, group: Group) -> int:
    """Return the bytes that are free for this rank, once its machine's other ranks take what they have ``needed``.

    All ranks of the group call this together, so each measures before any of them allocates.
    """
    host, available = socket.gethostname(), available_memory()
    return available + needed - sum(theirs for other, theirs in group.all_gather((host, needed)) if other == host)


def available_memory() -> int:
    """Return the machine's free bytes, or fewer under the cgroup limit of a container or a Slurm job."""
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
    """Return a cgroup's limit less what it cannot reclaim. That includes pinned memory, which counts as ``shmem``."""
    for limit_file, keys in _CGROUP_FILES.items():
        with suppress(OSError, ValueError, KeyError):
            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return int((folder / limit_file).read_text()) - int(used[keys[0]]) - int(used.get(keys[1], 0))
    return default


def _size(tensor: torch.Tensor) -> int:
    """Return the bytes of a tensor's buffer. torch rounds pinned memory up to a power of two."""
    size = local_part(tensor).numel() * tensor.element_size()
    return 1 << (size - 1).bit_length() if size and _needs_pinning(tensor) else size


def _needs_pinning(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _fits_a_buffer(leaf: Any) -> bool:
    return type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided and not leaf.is_quantized


def _form(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), _needs_pinning(tensor)


def _copy_on_host(buffer: torch.Tensor, live: torch.Tensor) -> None:
    if live.is_contiguous() and buffer.is_contiguous():
        # A plain memcpy, since torch's own copy would take the cores that training is using.
        target, source = (each.detach().reshape(-1).view(torch.uint8).numpy() for each in (buffer, live))
        target[:] = source
    else:
        buffer.copy_(live.detach())
