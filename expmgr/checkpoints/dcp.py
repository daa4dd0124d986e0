"""Saves and loads shards with torch.distributed.checkpoint, through expmgr's storage and with a safe unpickler.

torch's module is slow to import, and a training without shards never needs it, so each function imports it itself.
"""

import os
import pickle
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from expmgr.checkpoints.files import StreamFile, loading
from expmgr.checkpoints.formats.base import Stored, among_living_ranks
from expmgr.distributed.group import process_group
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.group import Group
from expmgr.runs.format.digests import HashingSink
from expmgr.runs.format.manifest import STATE_FILE, FileDigest
from expmgr.state.trees import Tree, leaves_by_path, local_part, map_leaves, replace_leaves, size_of, tensors_in
from expmgr.storage import Storage

_INDEX_FILE = ".metadata"
_INDEX_CLASSES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def write(folder: Storage, shards: Tree, group: Group) -> dict[str, FileDigest]:
    """Write this rank's shards, and return the digests of its files. All ranks call this, and raise if one fails."""
    from torch.distributed.checkpoint import default_planner, filesystem, state_dict_saver

    digests, size = dict[str, FileDigest](), size_of(shards) // group.size

    class Planner(default_planner.DefaultSavePlanner):
        def create_global_plan(self, all_plans: list[Any]) -> Any:
            return super().create_global_plan(_whole_on_rank_0(all_plans))

    @contextmanager
    def stream(path: Path, mode: str) -> Iterator[StreamFile]:
        key = os.fspath(path).removesuffix(".tmp")
        with folder.stream(key, size) as sink:
            yield (file := StreamFile(HashingSink(sink, lambda _: None)))
            digests[key] = file.finish()

    # To copy ahead, torch uses the thread's current GPU. In a background save that is GPU 0, and all is on the host.
    options: Tree = {"per_thread_copy_ahead": 0} if all(local_part(each).is_cpu for each in tensors_in(shards)) else {}
    writer = filesystem.FileSystemWriter(STATE_FILE, sync_files=False, **options)
    # Each file goes straight to the storage under its final name, since it is the manifest that commits them.
    vars(writer.fs).update(dict.fromkeys(("rename", "mkdir", "exists"), lambda *_: False), create_stream=stream)
    shards = map_leaves(shards, _in_pieces)
    with _failing_with(OSError), among_living_ranks():
        state_dict_saver.save(shards, storage_writer=writer, planner=Planner(), process_group=process_group(group))
    return digests


def read(file: Stored, shards: Tree, group: Group) -> None:
    """Load this rank's shards into ``shards`` in place, even if they were saved with another sharding."""
    from torch.distributed.checkpoint import filesystem, state_dict_loader

    reader, pieces = filesystem.FileSystemReader(file.path), map_leaves(shards, _in_pieces)
    # A machine downloads only the files that its ranks ask for.
    vars(reader.fs)["create_stream"] = lambda path, mode: file.shard(os.path.basename(path)).open("rb")
    fix = "\nIf the model or the optimizer has changed, build it as before, or set run.tag for a new run."
    with _loading_safely(file, "loaded", fix):
        state_dict_loader.load(pieces, storage_reader=reader, process_group=process_group(group))
    # Tensors are filled in place, and any other value is replaced.
    distributed = {path: leaf for path, leaf in leaves_by_path(shards).items() if isinstance(leaf, DTensor)}
    shards.update(replace_leaves(pieces, distributed))


def join(file: Stored) -> Tree:
    """Return every tensor whole, in this one process."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.TemporaryDirectory(prefix="expmgr-") as scratch, warnings.catch_warnings(action="ignore"):
        with _loading_safely(file, "joined"):
            dcp_to_torch_save(file.path, f"{scratch}/joined")
        return file.read(Path(scratch, "joined"))


@contextmanager
def _loading_safely(file: Stored, verb: str, fix: str = "") -> Iterator[None]:
    """Let torch load these shards in this block without running any code of theirs, unless they are trusted."""
    if not file.trust_pickle:  # torch unpickles the index without restriction
        with (file.path / _INDEX_FILE).open("rb") as index:
            _IndexUnpickler(index).load()
    problem = f"The shards of {file.name} cannot be {verb} on "
    with _failing_with(ExpmgrError, problem, fix), loading(trust_pickle=file.trust_pickle):
        yield


@contextmanager
def _failing_with(kind: type[Exception], problem: str = "", fix: str = "") -> Iterator[None]:
    """Replace torch's report of all ranks' failures by an error of this kind, which names the first."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        unsafe = "they hold an object whose load could run code. If you trust them, set resume.trust_pickle=true."
        why = unsafe if isinstance(cause, pickle.UnpicklingError) else f"{cause}{fix}"
        raise kind(f"{problem}rank {rank}: {why}") from None


def _whole_on_rank_0(plans: list[Any]) -> list[Any]:
    """Change the ranks' save plans so that only rank 0 writes the items that it holds unsharded.

    torch would spread those over all ranks' files, and every rank would then need every file.
    """
    first, *others = plans
    whole = {
        item.index
        for item in first.items
        if not item.tensor_data or item.tensor_data.chunk.sizes == item.tensor_data.size
    }
    return [first, *(replace(plan, items=[item for item in plan.items if item.index not in whole]) for plan in others)]


def _in_pieces(leaf: Any) -> Any:
    """Split a strided shard into its contiguous pieces, since torch assumes that a shard is one piece of the tensor.

    The pieces are views, so a load fills the shard itself. Any other leaf is returned as it is.
    """
    from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

    last = {each.dim % leaf.ndim: each for each in getattr(leaf, "placements", ()) if hasattr(each, "dim")}
    if not any(hasattr(each, "split_factor") for each in last.values()):
        return leaf
    pieces, local = list(product(*(_runs_along(leaf, dim) for dim in range(leaf.ndim)))), local_part(leaf.detach())
    views = [local[tuple(inside for _, inside in piece)] for piece in pieces]
    offsets = [tuple(start for start, _ in piece) for piece in pieces]
    return DTensor(LocalShardsWrapper(views, offsets), leaf._spec, requires_grad=False) if pieces else leaf


def _runs_along(tensor: DTensor, dim: int) -> list[tuple[int, slice]]:
    """List the contiguous index ranges that this rank holds along ``dim``.

    Each is given as its start in the whole tensor, and its slice in the local shard.
    """
    shape, mesh = [-1 if each == dim else 1 for each in range(tensor.ndim)], tensor.device_mesh
    held = torch.arange(tensor.shape[dim], device="cpu").view(shape)
    for axis, placement in enumerate[Any](tensor.placements):
        if hasattr(placement, "dim") and placement.dim % tensor.ndim == dim:
            held = placement._split_tensor(held, mesh.size(axis), with_padding=False)[0][mesh.get_local_rank(axis)]
    runs = (list(run) for _, run in groupby(enumerate(held.flatten().tolist()), lambda pair: pair[1] - pair[0]))
    return [(run[0][1], slice(run[0][0], run[-1][0] + 1)) for run in runs]


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles only the classes that an index of shards needs."""

    def find_class(self, module: str, name: str) -> Any:
        plain = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
        plain |= (module, name) in (("torch", "Size"), ("torch.serialization", "_get_layout"))
        if plain:
            return super().find_class(module, name)
        if module in _INDEX_CLASSES and "." not in name:
            found = super().find_class(module, name)
            if hasattr(found, "__dataclass_fields__") or hasattr(found, "__members__"):
                return found
        if module.startswith("pathlib") and name in ("Path", "PosixPath"):
            return Path
        raise ExpmgrError(
            f"The checkpoint's index holds {module}.{name}, and loading that could run code. "
            "If you trust it, set resume.trust_pickle=true."
        )
