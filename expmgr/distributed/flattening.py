"""Dumps and loads the state dicts of objects whose weights a library has flattened into a shard for each rank."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

from expmgr.errors import ExpmgrError
from expmgr.state.trees import Tree, leaves_by_path, replace_leaves


def split_whole(tree: Tree, live: Mapping[tuple[Any, ...], Any]) -> Tree:
    """Distribute each whole tensor in a tree like the live one at its path, if that is distributed. A collective."""
    split = {
        path: distribute_tensor(leaf, like.device_mesh, like.placements)
        for path, leaf in leaves_by_path(tree).items()
        if isinstance(like := live.get(path), DTensor) and torch.is_tensor(leaf) and not isinstance(leaf, DTensor)
    }
    return dict(replace_leaves(tree, split))


class Flattening:
    """Saves and loads ordinary objects through their own ``state_dict`` and ``load_state_dict``.

    Subclasses handle FSDP1 and ZeRO, which flatten the weights into one shard for each rank.
    """

    layout: str | None = None  # an optimizer's state fits only a launch that has the same
    takes_only_whole_tensors = False  # from a checkpoint that holds distributed ones

    def state_of(self, item: Any) -> Any:
        return item.state_dict()

    def load(self, item: Any, state: Any, **options: Any) -> Any:
        return item.load_state_dict(state, **options)

    def masters(self) -> dict[str, torch.Tensor]:
        """Return this rank's master weights by name: the copies that an optimizer updates in place of the model's."""
        return {}

    def taken_from_rank_0(self, parameters: Tree) -> Tree:
        """Select the parameters that may differ by rank, but that a sharded checkpoint would take from rank 0."""
        return {}


class Fsdp1(Flattening):
    """Has FSDP1 give distributed tensors, as FSDP2 does, so that any number of ranks can read them.

    An optimizer's state is keyed by the dotted names of the weights. Every method is a collective.
    """

    layout = "FSDP1"

    def __init__(self, models: Mapping[str, torch.nn.Module]) -> None:
        self._all = torch.nn.Module()
        self._all._modules.update(models)
        self._wrappers = [each for each in self._all.modules() if isinstance(each, FullyShardedDataParallel)]
        self._meshes: dict[Any, DeviceMesh] = {}

    @classmethod
    def if_used(cls, models: Mapping[str, torch.nn.Module]) -> Flattening:
        if not (found := cls(models))._wrappers:
            return Flattening()
        if {id(each) for each in found._all.parameters() if hasattr(each, "_fsdp_flattened")} - found._wrapped():
            raise ExpmgrError(
                "The model that expmgr was given is inside an FSDP wrapper. Pass the outermost wrapper instead."
            )
        return found

    def state_of(self, item: Any) -> Any:
        with self._as_distributed_tensors():
            if self._is_sharded_optimizer(item):
                return FullyShardedDataParallel.optim_state_dict(self._all, item)
            return item.state_dict()

    def load(self, item: Any, state: Any, **options: Any) -> Any:
        with self._as_distributed_tensors():
            if self._is_sharded_optimizer(item):
                state = FullyShardedDataParallel.optim_state_dict_to_load(self._all, item, state)
            return item.load_state_dict(state, **options)

    def split(self, model: torch.nn.Module, whole: Mapping[str, Any]) -> dict[str, Any]:
        """Turn a model's whole weights into those that ``load`` takes."""
        return split_whole(dict(whole), leaves_by_path(self.state_of(model)))

    def _is_sharded_optimizer(self, item: Any) -> bool:
        if not isinstance(item, torch.optim.Optimizer):
            return False
        return not self._wrapped().isdisjoint(id(each) for group in item.param_groups for each in group["params"])

    def _wrapped(self) -> set[int]:
        return {id(weights) for wrapper in self._wrappers for weights in wrapper.parameters()}

    @contextmanager
    def _as_distributed_tensors(self) -> Iterator[None]:
        """Make the FSDP1 wrappers use sharded DTensor state dicts in this block, and then restore their settings."""
        settings: dict[str, Any] = {
            "_state_dict_type": fsdp.StateDictType.SHARDED_STATE_DICT,
            "_state_dict_config": fsdp.ShardedStateDictConfig(offload_to_cpu=False, _use_dtensor=True),
            "_optim_state_dict_config": fsdp.ShardedOptimStateDictConfig(offload_to_cpu=False, _use_dtensor=True),
        }
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # torch calls all of FSDP1 deprecated
            for wrapper in self._wrappers:
                stack.enter_context(mock.patch.multiple(wrapper, **settings, _device_mesh=self._mesh_of(wrapper)))
            yield

    def _mesh_of(self, wrapper: Any) -> DeviceMesh:
        if wrapper._device_mesh is None and (group := wrapper.process_group) not in self._meshes:
            self._meshes[group] = DeviceMesh.from_group(group, wrapper.compute_device.type)
        return wrapper._device_mesh or self._meshes[wrapper.process_group]
