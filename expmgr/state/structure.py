"""Records how training has changed the structure of a model or an optimizer, and repeats that on a new one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from expmgr.state.modules import ModuleIndex

Shapes = dict[str, tuple[int, ...] | None]

_MOST_NAMED = 3


def describe(index: ModuleIndex, optimizers: Iterable[torch.optim.Optimizer]) -> dict[str, Any]:
    """Describe, for a checkpoint, the pruned tensors and the parameters in each of the optimizers' groups."""
    names = index.names()
    hooks = ((name, hook) for name, module in index.modules.items() for hook in module._forward_pre_hooks.values())
    return {
        "pruned": [(name, hook._tensor_name) for name, hook in hooks if isinstance(hook, prune.BasePruningMethod)],
        "groups": [[[names.get(id(p)) for p in group["params"]] for group in o.param_groups] for o in optimizers],
    }


def prune_again(index: ModuleIndex, saved: Mapping[str, Any]) -> None:
    """Reapply ``torch.nn.utils.prune`` to the tensors that were pruned, so that the saved masks can be loaded."""
    for name, tensor in saved.get("pruned", ()):
        if (module := index.modules.get(name)) is not None and tensor in module._parameters:
            prune.identity(module, tensor)
    index.refresh()


def regroup(index: ModuleIndex, optimizers: Sequence[torch.optim.Optimizer], saved: Mapping[str, Any]) -> None:
    """Add the parameter groups that training had added before the save. Loading then gives them their settings."""
    for optimizer, groups in zip(optimizers, saved.get("groups", ()), strict=False):
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for names in groups[len(optimizer.param_groups) :]:
            if all(name in index.parameters and id(index.parameters[name]) not in held for name in names):
                optimizer.add_param_group({"params": [index.parameters[name] for name in names]})


def shapes_of(index: ModuleIndex) -> Shapes:
    """Return the shapes of the ``state_dict`` tensors, under their unpruned names. None stands for any shape."""
    shapes: Shapes = {}
    for prefix, module in index.modules.items():
        # Such a module may take any shape, as a quantization observer does.
        loads_itself = type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_mask = name.endswith("_mask") and f"{name.removesuffix('_mask')}_orig" in module._parameters
            if tensor is not None and name not in module._non_persistent_buffers_set and not is_mask:
                key = f"{prefix}.{name.removesuffix('_orig')}".lstrip(".")
                is_partitioned = hasattr(tensor, "ds_shape")  # by ZeRO 3, which gathers and frees it as it goes
                shapes[key] = None if is_lazy(tensor) or loads_itself or is_partitioned else tuple(tensor.shape)
    return shapes


def changes(before: Shapes, now: Shapes) -> str:
    """Say which tensors were gained, lost or resized. Empty if none were."""
    resized = [name for name in before.keys() & now.keys() if before[name] not in (None, now[name])]
    kinds = {"gained": now.keys() - before.keys(), "lost": before.keys() - now.keys(), "resized": resized}
    return "; ".join(f"{verb} {_some(names)}" for verb, names in kinds.items() if names)


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
