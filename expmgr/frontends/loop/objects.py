"""The objects that a script hands over, and their states in a checkpoint under the names that it gave them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from expmgr.checkpoints import shards
from expmgr.checkpoints.files import read_state
from expmgr.data.inspection import is_stateful
from expmgr.engine.adapter import KEY, Tree
from expmgr.errors import ConfigError, ExpmgrError
from expmgr.lifecycle.group import Group
from expmgr.state.optimizer_state import drop_state, release_mapped_file
from expmgr.state.trees import copied, leaves_by_path, replace_leaves


class StatefulObjects:
    """Owns the script's objects. Wrappers are taken off, so a checkpoint is the same with DDP, Fabric or neither."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name, item in given.items():
            if name == KEY or not is_stateful(item):
                problem = "is reserved" if name == KEY else f"is a {type(item).__name__}, without a state_dict"
                raise ConfigError(f"loop({name}=...)", f"{problem}. Keep plain values in loop.state.")
        wrapped = [module for item in given.values() if isinstance(item, torch.nn.Module) for module in item.modules()]
        self.ddp = [module for module in wrapped if isinstance(module, DistributedDataParallel)]
        self.all = {name: _unwrapped(item) for name, item in given.items()}
        self.modules = {name: item for name, item in self.all.items() if isinstance(item, torch.nn.Module)}
        self.optimizers = {name: item for name, item in self.all.items() if isinstance(item, torch.optim.Optimizer)}
        self.others = {name: item for name, item in self.all.items() if name not in self.modules | self.optimizers}
        self.schedulers = {name: item for name, item in self.others.items() if _is_a_schedule(item)}

    @property
    def device(self) -> torch.device:
        devices = (weights.device for module in self.modules.values() for weights in module.parameters())
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def states(self, *, leader: bool) -> Tree:
        states = {}
        for name, item in self.all.items():
            if gather := getattr(item, "consolidate_state_dict", None):  # ZeRO, whose whole state only rank 0 gets
                gather(0)
            if leader or not gather:
                states[name] = item.state_dict()
        return states

    def load(self, checkpoint: Tree, source: str, *, only_modules: bool = False, schedules: bool = True) -> None:
        if only_modules and len(self.modules) == 1 and "state_dict" in checkpoint:  # one of Lightning's
            checkpoint = dict.fromkeys(self.modules, checkpoint["state_dict"])
        drop_state(() if only_modules else self.optimizers.values())
        others = {name: item for name, item in self.others.items() if schedules or name not in self.schedulers}
        for name, item in (self.modules if only_modules else self.modules | self.optimizers | others).items():
            if name not in checkpoint:
                held = ", ".join(key for key in checkpoint if key != KEY)
                raise ExpmgrError(f"{source} holds no {name!r}, only {held}. Give loop() the names that it had then.")
            try:
                item.load_state_dict(copied(checkpoint[name]) if name in self.others else checkpoint[name])
            except (RuntimeError, ValueError, KeyError) as error:
                raise ExpmgrError(
                    f"The {name} in {source} does not fit the script's. Build it as it was when that was saved, "
                    f"or set a tag for a new run. {error}"
                ) from error
        release_mapped_file(self.optimizers.values(), [checkpoint.get(name) for name in self.optimizers])

    def read(self, path: Path, group: Group, *, source: str, trust_pickle: bool) -> Tree:
        """A checkpoint from a file, or from a folder of shards that are dealt out as the live tensors are."""
        if not path.is_dir():
            return read_state(path, trust_pickle=trust_pickle, name=source)
        if not trust_pickle:
            shards.check_index(path)
        rest = read_state(path / shards.REST_FILE, trust_pickle=trust_pickle, name=source)
        if shards.PLACES not in rest.get(KEY, {}):
            raise ExpmgrError(f"{source} was sharded by Lightning. Load it with ModelParallelStrategy.")
        live = leaves_by_path({name: item.state_dict() for name, item in (self.modules | self.others).items()})
        tensors = {
            key: torch.empty_like(self._laid_out_like(key, live, source), dtype=dtype, requires_grad=False)
            for key, dtype in rest[KEY][shards.PLACES].items()
            if key[0] in self.all
        }
        shards.read_shards(path, {shards.dotted(key): tensor for key, tensor in tensors.items()}, group)
        return dict(replace_leaves(rest, tensors))

    def _laid_out_like(self, key: tuple[Any, ...], live: Mapping[tuple[Any, ...], Any], source: str) -> torch.Tensor:
        """A new optimizer has no state yet, but each entry is sharded as its parameter is."""
        if key[0] in self.optimizers:
            parameters = [p for group in self.optimizers[key[0]].param_groups for p in group["params"]]
            like = parameters[key[2]] if key[2] < len(parameters) else None
        else:
            like = live.get(key)
        if not isinstance(like, torch.Tensor):
            raise ExpmgrError(
                f"{source} holds {shards.dotted(key)}, which the script's objects lack. Build them as before."
            )
        return like


def split_shards(checkpoint: Tree) -> tuple[Tree, Tree] | None:
    """The distributed tensors by their dotted paths, and the rest with a list of where those belong."""
    sharded = {key: leaf for key, leaf in leaves_by_path(checkpoint).items() if hasattr(leaf, "to_local")}
    if not sharded:
        return None
    rest = replace_leaves(checkpoint, dict.fromkeys(sharded))
    rest[KEY] = rest[KEY] | {shards.PLACES: {key: tensor.dtype for key, tensor in sharded.items()}}
    return {shards.dotted(key): tensor for key, tensor in sharded.items()}, rest


def _is_a_schedule(item: Any) -> bool:
    return isinstance(getattr(item, "optimizer", None), torch.optim.Optimizer) and hasattr(item, "step")


def _unwrapped(item: Any) -> Any:
    if isinstance(item, torch.optim.Optimizer):
        inner = vars(item).get("_optimizer") if type(item).__name__.startswith("Fabric") else None
    elif isinstance(item, DistributedDataParallel | DataParallel):
        inner = item.module
    elif isinstance(item, torch.nn.Module):  # Fabric's wrapper, and torch.compile's
        children = dict(item._modules.items())  # a scripted module's table is no dict
        inner = children.get("_original_module", children.get("_orig_mod"))
    else:
        inner = None
    return item if inner is None else _unwrapped(inner)
