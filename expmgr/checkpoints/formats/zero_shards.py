"""The format of a DeepSpeed engine, whose ZeRO optimizer gives each rank a flat partition of the state."""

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
        weights: Any = training.index.parameters.values()
        whole = {address_of(each.ds_tensor): tuple(each.ds_shape) for each in weights if hasattr(each, "ds_tensor")}
        leaves = leaves_by_path({key: checkpoint[key] for key in training.weight_keys})
        addresses = ((path, address_of(leaf)) for path, leaf in leaves.items() if torch.is_tensor(leaf))
        shapes = {path: whole[address] for path, address in addresses if address and address in whole}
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
