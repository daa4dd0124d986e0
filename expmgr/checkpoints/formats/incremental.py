"""Stores the tensors whose bytes do not change only once, in files called packs that checkpoints share.

The unit is a tensor's whole memory, as in ``torch.save``, so tied weights and views stay as they were.
"""

import ctypes
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from expmgr.checkpoints.devices import bytes_in, is_only_values
from expmgr.checkpoints.files import read_file, write_state
from expmgr.checkpoints.formats.base import Format, Stored, Written
from expmgr.checkpoints.formats.whole import Whole
from expmgr.console import Advance
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.group import Group
from expmgr.runs.format.manifest import FileDigest, Manifest
from expmgr.runs.format.packs import PACKS, is_pack_name, pack_name
from expmgr.state.trees import Tree, leaves_by_path, replace_leaves, size_of
from expmgr.storage import Storage

# The checkpoint's own file holds its state under this key, so that no other program takes it for a whole one.
INCREMENTAL = "expmgr_incremental"

_LEAST_BYTES = 1 << 10  # below this, the reference takes about as much room
# Less than this, or than this share of what has changed, is not worth a file that later checkpoints depend on.
_LEAST_PACK_BYTES, _LEAST_PACK_SHARE = 1 << 16, 0.02
_BLOCK_BYTES = 16 << 20
_MOST_THREADS = 8


class _Place(NamedTuple):
    """Locates a stored tensor storage by the name of its pack file, and its index in that file."""

    pack: str
    entry: int


@dataclass
class _Memory:
    """Holds one tensor storage, and the tensors that are views of it, by their paths in the state."""

    storage: torch.UntypedStorage
    tensors: dict[tuple[Any, ...], torch.Tensor] = field(default_factory=dict)
    digest: str = ""
    place: _Place | None = None

    @property
    def values(self) -> torch.Tensor:
        return bytes_in(self.storage)


class _Pack(NamedTuple):
    """Holds the digest of a pack file, and the digest of each entry in it."""

    file: FileDigest
    digests: list[str]


class Incremental(Format):
    """Tracks which tensors are stored already. It trusts only packs that it wrote or saw verified."""

    layout = "incremental"

    def __init__(self, resumed: Manifest | None, state: Path | None) -> None:
        """Learn which tensors are already stored from ``resumed``, the checkpoint that this attempt started from.

        ``state`` is the path of its verified local copy.
        """
        self._packs: dict[str, _Pack] = {}
        self._numbers = itertools.count()  # a save that is tried again must not replace what its first try wrote
        self._seen: set[str] | None = None  # the digests at the last save
        if resumed and state and resumed.packs:
            self._seen = set()
            for name, file in resumed.packs.items():
                content = read_file(state.parents[2] / PACKS / name, trust_pickle=False, name=name)
                self._packs[name] = _Pack(file, content["digests"])

    def save(self, run: Storage, name: str, state: Tree, group: Group, advance: Advance) -> Written:
        """Write the unchanged tensors that are not stored yet into new packs, and the rest into its own file."""
        memories = _memories_of(state)
        _digest(memories)
        self._find_stored(run, memories)
        for content in self._new_packs(memories):
            self._write_pack(run, pack_name(name, next(self._numbers)), content, advance)
        self._seen = {memory.digest for memory in memories}
        shared = {
            path: (*memory.place, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
            for memory in memories
            if memory.place
            for path, tensor in memory.tensors.items()
        }
        used = {reference[0] for reference in shared.values()}
        self._packs = {pack: content for pack, content in self._packs.items() if pack in used}
        own = {INCREMENTAL: replace_leaves(state, dict.fromkeys(shared)), "shared": shared}
        files = Whole().save(run, name, own if shared else state, group, advance).files
        return Written(files, {pack: content.file for pack, content in self._packs.items()})

    @classmethod
    def read(cls, file: Stored, content: Tree) -> Tree:
        folder, values = file.path.parent.parent.parent / PACKS, {}
        for pack in {reference[0] for reference in content["shared"].values()}:
            if not (is_pack_name(pack) and (folder / pack).is_file()):
                raise ExpmgrError(
                    f"{file.name} is part of an incremental checkpoint, and the files that hold its shared tensors "
                    "were not found. Give its path inside the run's folder, or make a whole copy with `expmgr export`."
                )
            values[pack] = read_file(folder / pack, trust_pickle=False, name=pack)["values"]
        tensors = {
            key: torch.empty(0, dtype=dtype, device="cpu").set_(values[pack][entry].untyped_storage(), *layout)
            for key, (pack, entry, dtype, *layout) in content["shared"].items()
        }
        return super().read(file, dict(replace_leaves(content[INCREMENTAL], tensors)))

    def _find_stored(self, run: Storage, memories: list[_Memory]) -> None:
        """Set ``place`` on each tensor storage whose bytes are already in a pack.

        An entry serves only one storage, or two that happen to be equal would share memory after a resume.
        """
        sizes = run.files(PACKS) if self._packs else {}
        self._packs = {name: pack for name, pack in self._packs.items() if sizes.get(name) == pack.file.size}
        free, in_use = defaultdict[str, list[_Place]](list), Counter[str]()
        for name, pack in self._packs.items():
            for entry, digest in enumerate(pack.digests):
                free[digest].append(_Place(name, entry))
        for memory in memories:
            if free[memory.digest]:
                memory.place = free[memory.digest].pop()
                in_use[memory.place.pack] += memory.storage.nbytes()
        # A pack that is mostly out of date is given up, so that a few tensors cannot hold its space for good.
        worn = {name for name, size in in_use.items() if 2 * size < self._bytes_in(name)}
        for memory in memories:
            if memory.place and memory.place.pack in worn:
                memory.place, self._seen = None, (self._seen or set()) | {memory.digest}

    def _bytes_in(self, pack: str) -> int:
        return sum(int(digest.partition(":")[0]) for digest in self._packs[pack].digests)

    def _new_packs(self, memories: list[_Memory]) -> Collection[list[_Memory]]:
        """Group into new packs the unstored allocations that have not changed since the last save.

        At the first save all of them count. Each top-level key, such as the weights, gets a pack of its own.
        """
        groups = defaultdict[Any, list[_Memory]](list)
        changed = 0
        for memory in (memory for memory in memories if memory.place is None):
            if self._seen is None or memory.digest in self._seen:
                groups[next(iter(memory.tensors))[0]].append(memory)
            else:
                changed += memory.storage.nbytes()
        least = max(_LEAST_PACK_BYTES, changed * _LEAST_PACK_SHARE)
        return [group for group in groups.values() if sum(memory.storage.nbytes() for memory in group) >= least]

    def _write_pack(self, run: Storage, name: str, memories: list[_Memory], advance: Advance) -> None:
        digests = [memory.digest for memory in memories]
        content = {"digests": digests, "values": [memory.values for memory in memories]}
        file = write_state(run, f"{PACKS}/{name}", content, size_of(content), advance)
        self._packs[name] = _Pack(file, digests)
        for entry, memory in enumerate(memories):
            memory.place = _Place(name, entry)


def _memories_of(checkpoint: Mapping[str, Any]) -> list[_Memory]:
    found: dict[object, _Memory] = {}
    for path, leaf in leaves_by_path(checkpoint).items():
        if is_only_values(leaf) and (storage := leaf.untyped_storage()).nbytes() >= _LEAST_BYTES:
            found.setdefault((leaf.device, storage.data_ptr(), storage.nbytes()), _Memory(storage)).tensors[path] = leaf
    return list(found.values())


def _digest(memories: list[_Memory]) -> None:
    """Set each allocation's digest. Blocks let several cores share a tensor, and bound what a GPU sends at a time."""
    device = next((memory.storage.device for memory in memories if memory.storage.is_cuda), None)
    stream = device and torch.cuda.current_stream(device)  # which another thread would not inherit

    def digest_block(block: torch.Tensor) -> bytes:
        with torch.cuda.stream(stream) if stream else nullcontext():
            raw = block.cpu()
        return xxhash.xxh3_128_digest((ctypes.c_char * len(raw)).from_address(raw.data_ptr()))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        pending = [pool.map(digest_block, memory.values.split(_BLOCK_BYTES)) for memory in memories]
        for memory, blocks in zip(memories, pending, strict=True):
            memory.digest = f"{memory.storage.nbytes()}:{xxhash.xxh3_128_hexdigest(b''.join(blocks))}"
