"""A sharded state, in Lightning's layout for it, written by torch.distributed.checkpoint through expmgr's storage."""

import io
import os
import pickle
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from expmgr.errors import ExpmgrError
from expmgr.runs.digests import HashingSink
from expmgr.runs.manifest import STATE_FILE, FileDigest
from expmgr.storage import Storage
from expmgr.training.ranks import Ranks
from expmgr.training.tensor_io import StreamFile, size_of, write_state

REST_FILE = "meta.pt"

_INDEX_FILE = ".metadata"
_INDEX_CLASSES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def split(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parts that are sharded, and the rest."""
    rest = dict(checkpoint)
    optimizers = {f"optimizer_{index}": state for index, state in enumerate(rest.pop("optimizer_states"))}
    return {"state_dict": rest.pop("state_dict")} | optimizers, rest


def write_shards(folder: Storage, checkpoint: dict[str, Any], ranks: Ranks) -> dict[str, FileDigest]:
    """Every rank calls this, and all raise if one fails. Rank 0 gets the digests of all files."""
    sharded, rest = split(checkpoint)
    writer = dcp.FileSystemWriter(STATE_FILE, sync_files=False)  # type: ignore[attr-defined]
    writer.fs = files = _StorageFiles(folder, size_of(sharded) // ranks.size)
    try:
        dcp.save(sharded, storage_writer=writer, process_group=ranks.group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"rank {rank}: {cause}") from None
    digests = {name: digest for part in ranks.gather(files.digests) for name, digest in part.items()}
    if ranks.is_leader:
        key = f"{STATE_FILE}/{REST_FILE}"
        digests[key] = write_state(folder, key, rest, 0, lambda _: None)
    return digests


def check_index(folder: Path) -> None:
    """torch unpickles the index of the shards without restriction, so read it first with one."""
    with (folder / _INDEX_FILE).open("rb") as file:
        _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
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
    """The manifest is the commit here, so torch's own write-then-rename of its index is left out."""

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
