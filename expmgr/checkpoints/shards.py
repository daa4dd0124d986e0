"""A sharded state, written by torch.distributed.checkpoint through expmgr's storage."""

import io
import os
import pickle
import tempfile
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from expmgr.checkpoints.files import StreamFile, write_state
from expmgr.distributed.group import process_group
from expmgr.errors import ExpmgrError
from expmgr.lifecycle.group import Group
from expmgr.runs.format.digests import HashingSink
from expmgr.runs.format.manifest import STATE_FILE, FileDigest
from expmgr.state.training import KEY
from expmgr.state.trees import Tree, leaves_by_path, local_part, replace_leaves, size_of, tensors_in
from expmgr.storage import Storage

REST_FILE = "meta.pt"
PLACES = "shards"  # in the header: the path of each sharded tensor, with its dtype

_INDEX_FILE = ".metadata"
_INDEX_CLASSES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def split_shards(checkpoint: Tree) -> tuple[Tree, Tree] | None:
    """Return the distributed tensors by their dotted paths, and the rest with a list of where those belong."""
    sharded = {key: leaf for key, leaf in leaves_by_path(checkpoint).items() if hasattr(leaf, "to_local")}
    if not sharded:
        return None
    rest = replace_leaves(checkpoint, dict.fromkeys(sharded))
    rest[KEY] = rest[KEY] | {PLACES: {key: tensor.dtype for key, tensor in sharded.items()}}
    return {dotted(key): tensor for key, tensor in sharded.items()}, rest


def write_shards(
    folder: Storage, sharded: dict[str, Any], rest: dict[str, Any], *, group: Group
) -> dict[str, FileDigest]:
    """Every rank calls this, and all raise if one fails. Rank 0 writes the ``rest``, and gets all files' digests."""
    # To copy ahead, torch uses the thread's current GPU. In a background save that is GPU 0, and all is on the host.
    options: Tree = {"per_thread_copy_ahead": 0} if all(local_part(each).is_cpu for each in tensors_in(sharded)) else {}
    writer = dcp.FileSystemWriter(STATE_FILE, sync_files=False, **options)  # type: ignore[attr-defined]
    writer.fs = files = _StorageFiles(folder, size_of(sharded) // group.size)
    try:
        dcp.save(sharded, storage_writer=writer, process_group=process_group(group))  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"rank {rank}: {cause}") from None
    except RuntimeError as error:  # a rank has died
        raise OSError(str(error)) from error
    digests = {name: digest for part in group.gather(files.digests) for name, digest in part.items()}
    if group.is_leader:
        key = f"{STATE_FILE}/{REST_FILE}"
        digests[key] = write_state(folder, key, rest, 0, lambda _: None)
    return digests


def read_shards(folder: Path, tensors: dict[str, torch.Tensor], group: Group) -> None:
    """Fill the tensors with this rank's parts, however the saved ones were dealt out."""
    reader = dcp.FileSystemReader(folder)  # type: ignore[attr-defined]
    dcp.load(tensors, storage_reader=reader, process_group=process_group(group))  # type: ignore[attr-defined]


def join_shards(folder: Path) -> dict[str, Any]:
    """Every tensor whole, in this one process."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.TemporaryDirectory(prefix="expmgr-") as scratch, warnings.catch_warnings(action="ignore"):
        dcp_to_torch_save(folder, f"{scratch}/joined")
        return dict(torch.load(f"{scratch}/joined", weights_only=False, mmap=True))


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def check_index(folder: Path) -> None:
    """Raise if the shards' index could run code. torch unpickles it without restriction, so call this first."""
    with (folder / _INDEX_FILE).open("rb") as file:
        _IndexUnpickler(file).load()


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


class _StorageFiles(FileSystem):
    """Sends torch's shard files to a ``Storage``, and owns their digests. It skips renames: the manifest commits."""

    def __init__(self, folder: Storage, size_hint: int) -> None:
        self._folder, self._size_hint = folder, size_hint
        self.digests: dict[str, FileDigest] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        key = os.fspath(path).removesuffix(".tmp")
        with self._folder.stream(key, self._size_hint) as sink:
            file = StreamFile(HashingSink(sink, lambda _: None))
            yield file
            self.digests[key] = file.finish()

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        pass

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        pass

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False
