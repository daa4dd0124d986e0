"""Indexes a model's modules, parameters and buffers by name."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parameter import is_lazy


class ModuleIndex:
    """Keeps a cache of a model's modules and parameters by name, since walking it at every step costs too much."""

    def __init__(self, roots: Mapping[str, torch.nn.Module], masters: Mapping[str, Any] | None = None) -> None:
        """Index the models in ``roots``, by name.

        ``masters`` are master weights: copies that an optimizer updates in place of a model's own. They count as
        parameters.
        """
        self._roots, self._masters = roots, dict(masters or {})
        self.refresh()

    def refresh(self) -> None:
        roots = self._roots.items()
        self.modules = {name: m for prefix, root in roots for name, m in root.named_modules(prefix=prefix)}
        for module in self.modules.values():
            # A validation leaves gathered weights in place of the shards, and their memory is freed later.
            if isinstance(module, FSDPModule):
                module.reshard()
        self.parameters = {name: p for prefix, root in roots for name, p in root.named_parameters(prefix=prefix)}
        self.parameters |= self._masters
        # torchmetrics' metrics, recognised without importing that package.
        self.metrics: dict[str, Any] = {n: m for n, m in self.modules.items() if is_metric(m)}
        holders = {name.rpartition(".")[0] for name in self.metrics} & self.modules.keys()
        self._children = [(table := self.modules[name]._modules, len(table)) for name in holders]
        plain = torch.nn.Module.get_extra_state
        self.with_extra_state = [m for m in self.modules.values() if type(m).get_extra_state is not plain]

    def has_new_metrics(self) -> bool:
        """Tell whether a module that holds metrics has gained children, as a MetricTracker does in each epoch."""
        return any(len(table) != size for table, size in self._children)

    def buffers(self) -> dict[str, torch.Tensor]:
        return {name: b for prefix, root in self._roots.items() for name, b in root.named_buffers(prefix=prefix)}

    def persistent_buffers(self) -> dict[str, torch.Tensor]:
        names = set(self.state_names())
        return {name: buffer for name, buffer in self.buffers().items() if name in names}

    def state_names(self) -> list[str]:
        """List the keys of the tensors in a ``state_dict`` without calling it, since its hooks may do anything."""
        return [
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in self.modules.items()
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None and name not in module._non_persistent_buffers_set
        ]

    def is_materialised(self) -> bool:
        return not any(map(is_lazy, (*self.buffers().values(), *self.parameters.values())))

    def is_sharded(self, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
        """Tell whether weights or optimizer state are spread over the ranks, as under FSDP2 or ZeRO."""
        sharded = any(isinstance(module, FSDPModule) for module in self.modules.values())
        sharded |= any(hasattr(weights, "to_local") for weights in self.parameters.values())
        return sharded or any(hasattr(optimizer, "consolidate_state_dict") for optimizer in optimizers)

    def with_cudnn_dropout(self, device: torch.device) -> list[str]:
        """Name the recurrent layers whose dropout draws from a state that cuDNN keeps to itself."""
        recurrent = [(name, module) for name, module in self.modules.items() if isinstance(module, torch.nn.RNNBase)]
        uses_cudnn = device.type == "cuda" and torch.backends.cudnn.enabled
        return [name for name, module in recurrent if uses_cudnn and module.dropout and module.num_layers > 1]

    def frozen(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if not parameter.requires_grad]

    def names(self) -> dict[int, str]:
        """Return the parameters' names by their ids."""
        return {id(parameter): name for name, parameter in self.parameters.items()}


def is_metric(module: object) -> bool:
    """Tell whether this is a torchmetrics metric. A collection has ``metric_state`` too, but no ``_defaults``."""
    return hasattr(type(module), "metric_state") and "_defaults" in vars(module)
