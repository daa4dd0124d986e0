"""Stores distributed tensors through torch.distributed.checkpoint."""

import copy
import logging
from collections.abc import Collection
from functools import cached_property
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from expmgr.checkpoints import dcp
from expmgr.checkpoints.formats.base import Shards, Stored
from expmgr.distributed.flattening import Fsdp1, split_whole
from expmgr.errors import ExpmgrError, MismatchError
from expmgr.lifecycle.group import Group
from expmgr.runs.format.catalog import CHECKPOINTS
from expmgr.runs.format.manifest import FileDigest
from expmgr.state.digests import checksum_each
from expmgr.state.training import KEY, Training
from expmgr.state.trees import Tree, dotted, is_plain, leaves_by_path, map_leaves, replace_leaves, tensors_in
from expmgr.storage import Storage

log = logging.getLogger(__name__)

PLACES = "shards"  # in the header: the path of each distributed tensor, with its dtype
OWN = "own"  # in the header: the paths of the entries that each rank has in a file of its own

Path = tuple[Any, ...]


class TorchShards(Shards):
    """Stores each distributed tensor under its dotted path, so that any number of ranks can read it.

    Ordinary weights may differ by rank too, as local experts do. Each rank stores those, with their optimizer state, in
    a file of its own. That file also gets, unsharded, a distributed tensor that differs from one sub-mesh to the next.
    """

    @classmethod
    def if_needed(cls, checkpoint: Tree) -> Self | None:
        return cls() if any(hasattr(tensor, "to_local") for tensor in tensors_in(checkpoint)) else None

    def share_of(self, checkpoint: Tree, training: Training, group: Group) -> Tree:
        rest, files = self._with_own_apart(checkpoint, training, group)
        shards = {key: leaf for key, leaf in leaves_by_path(rest).items() if hasattr(leaf, "to_local")}
        rest = replace_leaves(rest, dict.fromkeys(shards))
        rest[KEY] = rest[KEY] | {PLACES: {key: tensor.dtype for key, tensor in shards.items()}}
        return {"rest": rest, "files": files, "shards": {dotted(key): tensor for key, tensor in shards.items()}}

    @classmethod
    def load(cls, file: Stored, state: Tree, training: Training, group: Group) -> Tree:
        if training.flattening.takes_only_whole_tensors:
            return cls.export(file, state)
        live, tensors = _LiveTensors(training), {}
        for key, dtype in state[KEY][PLACES].items():
            if (like := live.like(key)) is not None:
                tensors[key] = torch.empty_like(like, dtype=dtype, device="cpu").detach()
            elif live.owns(key):
                problem = f"{file.name} holds {dotted(key)}, which the script's objects lack"
                raise ExpmgrError(f"{problem}. Build the model and the optimizer as they were at the save.")
        dcp.read(file, {dotted(key): tensor for key, tensor in tensors.items()}, group)
        return dict(replace_leaves(state, tensors | cls._own_entries(file, state[KEY], group)))

    @classmethod
    def export(cls, file: Stored, state: Tree) -> Tree:
        joined = dcp.join(file)
        tensors = {key: joined[dotted(key)] for key in state[KEY][PLACES]}
        return dict(replace_leaves(state, tensors | cls._entries_of_all_ranks(file, state[KEY])))

    def _save_together(self, run: Storage, name: str, state: Tree, group: Group) -> dict[str, FileDigest]:
        return dcp.write(run.child(f"{CHECKPOINTS}/{name}"), state["shards"], group)

    def _with_own_apart(self, checkpoint: Tree, training: Training, group: Group) -> tuple[Tree, Tree]:
        """Return the checkpoint without the entries that differ by rank, and this rank's file that holds them.

        If only buffers differ, nothing is moved, since each rank's own components save those.
        """
        tables = [*((key,) for key in training.weight_keys), *self._optimizer_states(checkpoint, training)]
        found = ((table, _at(checkpoint, table)) for table in tables)
        every = {(*table, name): each for table, held in found for name, each in held.items()}
        places = {path: place for path, each in every.items() if (place := _place_in_a_part(each, group)) is not None}
        entries = {path: each for path, each in every.items() if path in places or is_plain(each)}
        own_sums = checksum_each(entries) if group.size > 1 else {}
        sums = group.all_gather({path: (places.get(path), checksum) for path, checksum in own_sums.items()})
        paths = [path for path in {path: None for theirs in sums for path in theirs} if _differs(path, sums)]
        # A wrapper may rename a module in the state dict, but not the module's own tensors.
        buffers = {"_extra_state", *(name for module in training.index.modules.values() for name in module._buffers)}
        own = {path: entries[path] for path in paths if path in entries}
        if not group.all_reduce_max([any(str(path[-1]).rpartition(".")[2] not in buffers for path in own)])[0]:
            return checkpoint, {}
        rest = without(checkpoint, paths) | {KEY: checkpoint[KEY] | {OWN: paths}}
        own = map_leaves(own, lambda leaf: leaf.full_tensor() if isinstance(leaf, DTensor) else leaf)
        return rest, {f"rank_{group.rank}.pt": own}

    def _optimizer_states(self, checkpoint: Tree, training: Training) -> list[Path]:
        """Return the paths of the optimizers' states, skipping an optimizer that consolidates its state on rank 0."""
        optimizers = {path: each for path, each in training.owners().items() if isinstance(each, Optimizer)}
        kept = (path for path, each in optimizers.items() if not hasattr(each, "consolidate_state_dict"))
        return [(*path, "state") for path in kept if path[0] in checkpoint and "state" in _at(checkpoint, path)]

    @staticmethod
    def _own_entries(file: Stored, header: Tree, group: Group) -> dict[Any, Any]:
        if OWN not in header:
            return {}
        if (ranks := len(header["ranks"])) != group.size and not file.may_resize:
            raise MismatchError(
                f"Each of the {ranks} ranks that saved {file.name} had its own {dotted(header[OWN][0])}, which cannot "
                f"be redistributed to {group.size}. Launch {ranks} ranks. With resume.allow_resize=true, rank N "
                f"takes that of rank N mod {ranks}, and any others are dropped."
            )
        return file.read(file.shard(f"rank_{group.rank % ranks}.pt"))

    @staticmethod
    def _entries_of_all_ranks(file: Stored, header: Tree) -> dict[Any, Any]:
        """Read the entries that differ by rank, for an export: all of rank 0's, and only the weights of the others.

        Where two ranks have a weight of the same name, the later one gets the suffix ``.rankN``.
        """
        entries: dict[Any, Any] = {}
        for rank in range(len(header["ranks"]) if OWN in header else 0):
            own: dict[Any, Any] = file.read(file.shard(f"rank_{rank}.pt"))
            for path, entry in own.items():
                if not rank or path[0] in header["weight_keys"]:
                    entries[(path[0], f"{path[1]}.rank{rank}") if path in entries else path] = entry
        if entries:
            message = "%s differs by rank. Where names clash, the weights of rank N have .rankN after theirs."
            log.warning(message, dotted(header[OWN][0]))
        return entries


def _place_in_a_part(entry: Any, group: Group) -> tuple[int, ...] | None:
    """Return this rank's coordinates in the mesh of an entry that is distributed over only some of the ranks."""
    meshes = (each.device_mesh for each in tensors_in(entry) if isinstance(each, DTensor))
    return next((tuple(mesh.get_coordinate() or ()) for mesh in meshes if mesh.size() < group.size), None)


def _differs(path: Path, sums: list[dict[Path, tuple[Any, str]]]) -> bool:
    """Tell whether a rank lacks an entry, or two ranks at the same coordinates have other values for it."""
    found = {theirs.get(path) for theirs in sums}
    return None in found or len(found) > len({each[0] for each in found if each})


def without(tree: Tree, paths: Collection[Path]) -> Tree:
    """Return a copy of the containers that lacks the dicts' entries at these paths."""
    tables = {table: copy.copy(_at(tree, table)) for table in {path[:-1] for path in paths}}
    for path in paths:
        tables[path[:-1]].pop(path[-1], None)
    return dict(replace_leaves(tree, tables))


def _at(tree: Any, path: Path) -> Any:
    return _at(tree[path[0]], path[1:]) if path else tree


def split_as_now(state: Tree, training: Training) -> Tree:
    """Shard the tensors that were saved whole, if this launch shards their live counterparts.

    All ranks call this together.
    """
    is_split = any(isinstance(each, DTensor) for each in training.index.parameters.values())
    if not (is_split or isinstance(training.flattening, Fsdp1)):
        return state
    live = _LiveTensors(training)
    whole = {key: leaf for key, leaf in leaves_by_path(state).items() if type(leaf) is torch.Tensor and live.owns(key)}
    likes = ((key, like) for key in whole if (like := live.like(key)) is not None)
    return split_whole(state, {key: like for key, like in likes if like.shape == whole[key].shape})


class _LiveTensors:
    """Finds the live tensor for a path in a checkpoint. The first search is a collective."""

    def __init__(self, training: Training) -> None:
        self._flattening, self._owners = training.flattening, training.owners()
        self._optimizers = {path: each for path, each in self._owners.items() if isinstance(each, Optimizer)}

    def owns(self, key: Path) -> bool:
        return any(key[: len(path)] == path for path in self._owners)

    def like(self, key: Path) -> torch.Tensor | None:
        """Return the live tensor for this path. For an optimizer's state, which may not exist yet, it is the weight."""
        end = next((len(path) + 2 for path in self._optimizers if key[: len(path)] == path), None)
        return self._by_path.get(key[:end])

    @cached_property
    def _by_path(self) -> dict[Path, torch.Tensor]:
        live: dict[Path, Any] = {}
        for path, item in self._owners.items():
            live |= {} if path in self._optimizers else leaves_by_path(self._flattening.state_of(item), path)
        by_name = {dotted(key): leaf for key, leaf in live.items()}
        for path, optimizer in self._optimizers.items():
            weights = (each for group in optimizer.param_groups for each in group["params"])
            live |= {(*path, "state", key): each for key, each in (*enumerate(weights), *by_name.items())}
        return {key: leaf for key, leaf in live.items() if isinstance(leaf, torch.Tensor)}
