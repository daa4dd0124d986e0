"""Sorts the objects that a script hands over into models, optimizers and others."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from expmgr.data.feed import is_stateful
from expmgr.errors import ConfigError
from expmgr.state.training import KEY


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
