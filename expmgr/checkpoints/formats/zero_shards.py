"""Stores the state of a DeepSpeed engine, whose ZeRO optimizer gives each rank a flat partition of it."""

from typing import Any

import torch

from expmgr.checkpoints.formats.base import Shards, Stored
from expmgr.lifecycle.group import Group
from expmgr.state.training import KEY, Training
from expmgr.state.trees import Tree, address_of, leaves_by_path, replace_leaves

PARTITIONS = "partitions"  # in the header: the whole shape of each weight that ZeRO 3 has partitioned, by its path


class ZeroShards(Shards):
    """Stores each rank's optimizer state, and under ZeRO 3 its partitions of the weights, in a file of its own.

    The optimizer's state is as DeepSpeed gives it, and fits only the same number of ranks. The weights fit any.
    """

    def share_of(self, checkpoint: Tree, training: Training, group: Group) -> Tree:
        leaves = leaves_by_path({key: checkpoint[key] for key in training.weight_keys})
        shapes = _whole_shapes(leaves, training)
        optimizers = {(key,): checkpoint[key] for key in training.optimizer_keys if key in checkpoint}
        own = {path: leaves[path] for path in shapes} | optimizers
        rest = replace_leaves(checkpoint, dict.fromkeys(own)) | {KEY: checkpoint[KEY] | {PARTITIONS: shapes}}
        return {"rest": rest if group.is_leader else {}, "files": {f"rank_{group.rank}.pt": own}}

    @classmethod
    def load(cls, file: Stored, state: Tree, training: Training, group: Group) -> Tree:
        if training.flattening.layout != state[KEY]["flattened_as"]:
            return cls.export(file, state)
        own: dict[Any, Any] = file.read(file.shard(f"rank_{group.rank}.pt"))
        return dict(replace_leaves(state, own))

    @classmethod
    def export(cls, file: Stored, state: Tree) -> Tree:
        """Join the weights. The optimizer's state stays out."""
        shapes = state[KEY][PARTITIONS]
        names = [f"rank_{rank}.pt" for rank in range(len(state[KEY]["ranks"]) if shapes else 0)]
        ranks: list[dict[Any, Any]] = [file.read(file.shard(name)) for name in names]

        def joined(path: tuple[str, str]) -> torch.Tensor:
            padded = torch.cat([own[path] for own in ranks])
            return padded[: torch.Size(shapes[path]).numel()].view(shapes[path]).clone()

        return dict(replace_leaves(state, {path: joined(path) for path in shapes}))


def _whole_shapes(leaves: dict[tuple[Any, ...], Any], training: Training) -> dict[tuple[Any, ...], tuple[int, ...]]:
    """Find ZeRO 3's partitions by their memory or else by their names, since a save hook may rename or convert them."""
    whole: dict[Any, tuple[int, ...]] = {}
    for name, weights in training.index.parameters.items():
        if (partition := getattr(weights, "ds_tensor", None)) is not None:
            whole[name] = whole[address_of(partition) or name] = tuple(vars(weights)["ds_shape"])
    shapes = {}
    for path, leaf in leaves.items():
        name = f"{training.weight_keys[path[0]]}.{path[-1]}".lstrip(".")
        if torch.is_tensor(leaf) and (shape := whole.get(address_of(leaf), whole.get(name))) is not None:
            shapes[path] = shape
    return shapes
