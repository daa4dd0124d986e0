"""Stores shards as Lightning's ``ModelParallelStrategy`` does, so that Lightning's own tools open these checkpoints."""

from collections.abc import Sequence
from typing import Any

from expmgr.checkpoints import dcp
from expmgr.checkpoints.formats.base import Stored
from expmgr.checkpoints.formats.torch_shards import OWN, Path, TorchShards, without
from expmgr.distributed.flattening import split_whole
from expmgr.lifecycle.group import Group
from expmgr.state.training import KEY, Training
from expmgr.state.trees import Tree, leaves_by_path, replace_leaves


class LightningShards(TorchShards):
    """Stores the model's and the optimizers' whole state dicts as shards, keyed by the parameters' names."""

    def share_of(self, checkpoint: Tree, training: Training, group: Group) -> Tree:
        rest, files = self._with_own_apart(checkpoint, training, group)
        rest = dict(rest)
        shards = _as_stored(rest.pop("state_dict"), rest.pop("optimizer_states"))
        return {"shards": shards, "rest": rest, "files": files}

    @classmethod
    def load(cls, file: Stored, state: Tree, training: Training, group: Group) -> Tree:
        """Leave the shards to ``load_into``, which reads them straight into the live tensors."""
        return state

    @classmethod
    def load_into(
        cls, file: Stored, header: Tree, model: Any, optimizers: Sequence[Any], group: Group, *, strict: bool
    ) -> None:
        """Load the model, and the optimizers unless there are none. All ranks call this together."""
        from torch.distributed.checkpoint import state_dict as named

        states = [named.get_optimizer_state_dict(model, optimizer) for optimizer in optimizers]
        live: Tree = {"state_dict": named.get_model_state_dict(model), "optimizer_states": states}
        paths = [path for path in header.get(OWN, ()) if path[0] == "state_dict" or path[1] < len(optimizers)]
        own = cls._own_entries(file, header, group)
        shards = _as_stored(*without(live, paths).values())
        dcp.read(file, shards, group)
        saved = replace_leaves(_as_dumped(shards), {path: own[path] for path in paths if path in own})
        live = split_whole(saved, leaves_by_path(live))
        model.load_state_dict(live["state_dict"], strict=strict)
        for optimizer, state in zip(optimizers, live["optimizer_states"], strict=True):
            named.set_optimizer_state_dict(model, optimizer, state, options=named.StateDictOptions(cpu_offload=True))

    @classmethod
    def export(cls, file: Stored, state: Tree) -> Tree:
        joined = _as_dumped(dcp.join(file))
        for optimizer in joined["optimizer_states"]:
            optimizer.setdefault("state", {})
        joined = dict(replace_leaves(joined, cls._entries_of_all_ranks(file, state[KEY])))
        return state | joined | {"optimizer_states": [*map(_by_position, joined["optimizer_states"])]}

    def _optimizer_states(self, checkpoint: Tree, training: Training) -> list[Path]:
        return [("optimizer_states", index, "state") for index in range(len(checkpoint["optimizer_states"]))]


def _as_stored(weights: Tree, optimizers: list[Tree]) -> Tree:
    return {"state_dict": weights} | {f"optimizer_{index}": state for index, state in enumerate(optimizers)}


def _as_dumped(shards: Tree) -> Tree:
    optimizers = [shards[f"optimizer_{index}"] for index in range(len(shards) - 1)]
    return {"state_dict": shards["state_dict"], "optimizer_states": optimizers}


def _by_position(optimizer: Tree) -> Tree:
    """Turn an optimizer state keyed by parameter names, as in shards, into one keyed by numbers, as torch loads."""
    groups = optimizer["param_groups"]
    numbers = {name: number for number, name in enumerate(name for group in groups for name in group["params"])}
    return {
        "state": {numbers[name]: entry for name, entry in optimizer["state"].items()},
        "param_groups": [group | {"params": [numbers[name] for name in group["params"]]} for group in groups],
    }
