"""What torch modules hold outside their ``state_dict``: modes, frozen parts, metrics summed so far."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parameter import is_lazy

from expmgr.state.rank_state import RankState
from expmgr.state.trees import Copy, LazyCopier, local_part


class ModuleIndex:
    """Owns a cache of a model's modules and parameters by name, since walking it at every step costs too much."""

    def __init__(self, roots: Mapping[str, torch.nn.Module]) -> None:
        self._roots, self._copier = roots, LazyCopier()
        self.refresh()

    def refresh(self) -> None:
        roots = self._roots.items()
        self.modules = {name: m for prefix, root in roots for name, m in root.named_modules(prefix=prefix)}
        for module in self.modules.values():
            # A validation leaves gathered weights in place of the shards, and their memory is freed later.
            if isinstance(module, FSDPModule):
                module.reshard()
        self.parameters = {name: p for prefix, root in roots for name, p in root.named_parameters(prefix=prefix)}
        # torchmetrics' metrics, recognised without importing that package.
        self.metrics: dict[str, Any] = {n: m for n, m in self.modules.items() if _is_metric(m)}
        plain = torch.nn.Module.get_extra_state
        self.with_extra_state = [m for m in self.modules.values() if type(m).get_extra_state is not plain]

    def buffers(self) -> dict[str, torch.Tensor]:
        return {name: b for prefix, root in self._roots.items() for name, b in root.named_buffers(prefix=prefix)}

    def state_names(self) -> list[str]:
        """The keys of the tensors in a ``state_dict``, without calling one, whose hooks may do anything."""
        return [
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in self.modules.items()
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None and name not in module._non_persistent_buffers_set
        ]

    def is_materialised(self) -> bool:
        return not any(map(is_lazy, (*self.buffers().values(), *self.parameters.values())))

    def is_sharded(self, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
        """Whether weights or optimizer state are spread over the ranks, as under FSDP2 or ZeRO."""
        sharded = any(isinstance(module, FSDPModule) for module in self.modules.values())
        sharded |= any(hasattr(weights, "to_local") for weights in self.parameters.values())
        return sharded or any(hasattr(optimizer, "consolidate_state_dict") for optimizer in optimizers)

    def inexact_reasons(self, device: torch.device) -> list[str]:
        recurrent = [(name, module) for name, module in self.modules.items() if isinstance(module, torch.nn.RNNBase)]
        return [
            f"cuDNN keeps the random state of the dropout in {name} to itself. Stack single layers with nn.Dropout"
            for name, module in recurrent
            if module.dropout and module.num_layers > 1 and device.type == "cuda" and torch.backends.cudnn.enabled
        ]

    def eval_mode(self) -> list[str]:
        return [name for name, module in self.modules.items() if not module.training]

    def frozen(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if not parameter.requires_grad]

    def capture_metrics(self, copy: Copy) -> dict[str, dict[str, Any]]:
        return {name: self._capture_metric(metric, copy) for name, metric in self.metrics.items()}

    def restore_metrics(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        for name in saved.keys() & self.metrics.keys():
            for attribute, value in saved[name].items():
                setattr(self.metrics[name], attribute, value)

    def restore(self, own: RankState, frozen: Collection[str] | None) -> None:
        """Put back train and eval modes, ``requires_grad``, gradients and this rank's buffers.

        Code in an earlier epoch may have frozen or unfrozen part of the model, and will not run again.
        """
        eval_mode, buffers = set(own.eval_mode), self.buffers() if own.buffers else {}
        frozen = frozen and set(frozen)
        for name, module in self.modules.items():
            module.training = name not in eval_mode
        for name, parameter in self.parameters.items():
            if frozen is not None:
                parameter.requires_grad = name not in frozen
            if name in own.gradients:
                parameter.grad = _gradient_for(parameter, own.gradients[name])
        for name, value in own.buffers.items():
            buffers[name].detach().copy_(value)

    def _capture_metric(self, metric: Any, copy: Copy) -> dict[str, Any]:
        # A list of predictions only grows, so its tensors need no copies.
        state = {
            name: list(value) if isinstance(value, list) else self._copier.copy((id(metric), name), value, copy)
            for name, value in metric.metric_state.items()
        }
        return state | {"_update_count": metric._update_count, "_computed": None}


def _gradient_for(parameter: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    if local_part(parameter) is parameter:
        return saved.to(parameter.device, copy=True)
    gradient = torch.empty_like(parameter)
    local_part(gradient).copy_(saved)
    return gradient


def _is_metric(module: torch.nn.Module) -> bool:
    """Whether this is a torchmetrics metric. A collection of them has ``metric_state`` too, but no ``_defaults``."""
    return hasattr(type(module), "metric_state") and "_defaults" in vars(module)
