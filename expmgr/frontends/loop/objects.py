"""Sorts the objects that a script passes to ``loop`` into models, optimizers and others."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DataParallel, DistributedDataParallel

from expmgr.data.feed import is_stateful
from expmgr.errors import ConfigError
from expmgr.frontends.loop.variables import ROOT
from expmgr.state.training import KEY, Zero, is_an_engine, ranks_of_this_replica

_INSIDE_ACCELERATES = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "DeepSpeedOptimizerWrapper": "optimizer",
    "DeepSpeedSchedulerWrapper": "scheduler",
}


class StatefulObjects:
    """Holds the script's objects. Wrappers are taken off, so a checkpoint is the same with them or without."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name, item in given.items():
            if name in (KEY, ROOT):
                raise ConfigError(f"loop({name}=...)", "is reserved. Choose another keyword.")
            if not is_stateful(item):
                problem = f"is a {type(item).__name__}, without a state_dict"
                raise ConfigError(f"loop({name}=...)", f"{problem}. Leave it out: the script's variables are saved.")
        engines = {name: Zero(item, f"loop({name}=...)", name) for name, item in given.items() if is_an_engine(item)}
        if len(engines) > 1:
            raise ConfigError("loop", "was given several DeepSpeed engines, and can save one. Use FSDP for the others.")
        self.zero, self.wrapped_or_not = next(iter(engines.values()), None), [*given.values()]
        for key, zero in engines.items():
            engine, wrappers = zero.engine, [zero.engine, zero.engine.optimizer]
            inside = {key: engine.module, f"{key}_optimizer": zero.optimizer, f"{key}_schedule": engine.lr_scheduler}
            self.wrapped_or_not += wrappers
            brought = set(map(id, (*wrappers, *inside.values())))
            rest = {name: item for name, item in given.items() if id(unwrapped(item)) not in brought}
            given = {name: item for name, item in inside.items() if item is not None} | rest
        wrapped = [module for item in given.values() if isinstance(item, torch.nn.Module) for module in item.modules()]
        self.ddp = [module for module in wrapped if isinstance(module, DistributedDataParallel)]
        self.peers = ranks_of_this_replica(item for item in given.values() if isinstance(item, torch.nn.Module))
        self.all = {name: unwrapped(item) for name, item in given.items()}
        self.modules = {name: item for name, item in self.all.items() if isinstance(item, torch.nn.Module)}
        self.optimizers = {name: item for name, item in self.all.items() if isinstance(item, torch.optim.Optimizer)}
        self.others = {name: item for name, item in self.all.items() if name not in self.modules | self.optimizers}
        self.schedulers = {name: item for name, item in self.others.items() if _is_a_schedule(item)}
        self.wrapped_or_not += self.all.values()
        # accelerate keeps its gradient scaler to itself.
        scalers = (item.scaler for item in given.values() if type(item).__name__ == "AcceleratedOptimizer")
        scaler = next(filter(None, scalers), None)
        self.attached = {"accelerator.scaler": scaler} if scaler else {}

    @property
    def device(self) -> torch.device:
        devices = (weights.device for module in self.modules.values() for weights in module.parameters())
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _is_a_schedule(item: Any) -> bool:
    return isinstance(getattr(item, "optimizer", None), torch.optim.Optimizer) and hasattr(item, "step")


def unwrapped(item: Any) -> Any:
    if attribute := _INSIDE_ACCELERATES.get(type(item).__name__):
        inner = getattr(item, attribute)
    elif isinstance(item, torch.optim.Optimizer):
        inner = vars(item).get("_optimizer") if type(item).__name__.startswith("Fabric") else None
    elif isinstance(item, DistributedDataParallel | DataParallel):
        inner = item.module
    elif isinstance(item, torch.nn.Module):  # Fabric's wrapper, and torch.compile's
        children = dict(item._modules.items())  # a scripted module's table is no dict
        inner = children.get("_original_module", children.get("_orig_mod"))
        if isinstance(sharded := children.get("_forward_module"), FullyShardedDataParallel):
            inner = sharded  # which alone can give the weights
    else:
        inner = None
    return item if inner is None else unwrapped(inner)
