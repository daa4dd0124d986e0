"""Dumps and loads the state of a DeepSpeed engine, which gives each rank a partition of it."""

from typing import Any, cast

import torch

from expmgr.distributed.flattening import Flattening
from expmgr.errors import ConfigError
from expmgr.state.trees import Tree

# Each optimizer, with the attributes in which it accumulates gradients. DeepSpeed's checkpoints leave those out.
_OPTIMIZERS = {
    "DeepSpeedZeroOptimizer": ("all_grad_tensors", "averaged_gradients", "_get_compact_grad_partition_buffer"),
    "DeepSpeedZeroOptimizer_Stage3": ("grad_partitions_flat_buffers", "_offload_boundary_param_ids"),
}
# They leave `micro_steps` out too, which tells where a window of accumulation ends.
_COUNTS = ("micro_steps", "global_steps", "global_samples", "skipped_steps")
# These are objects that a safe load refuses, and only DeepSpeed's converters read them.
_DESCRIPTIONS = ("zero_stage", "param_slice_mappings")


def is_an_engine(item: object) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(item).__mro__)


def own_values(weights: Any) -> torch.Tensor:
    """Return a parameter or, under ZeRO 3, this rank's partition of it without the padding.

    There the parameter itself is empty or whole, depending on what the engine has gathered for now.
    """
    if not hasattr(weights, "ds_tensor"):
        return cast(torch.Tensor, weights)
    own: torch.Tensor = weights.ds_tensor.detach()
    return own[: max(0, weights.ds_numel - torch.distributed.get_rank() * len(own))]


class Partitions(Flattening):
    """Handles models whose weights ZeRO 3 may have partitioned. A state dict holds this rank's partitions."""

    takes_only_whole_tensors = True

    def state_of(self, item: Any) -> Any:
        state = item.state_dict()
        state.update({name: weights.ds_tensor.detach() for name, weights in _partitioned(item).items()})
        return state

    def load(self, item: Any, state: Any, *args: Any, **options: Any) -> Any:
        """Load this rank's partitions, or whole weights."""
        partitioned = {name: weights for name, weights in _partitioned(item).items() if name in state}
        as_they_are = {name: weights.data for name, weights in partitioned.items()}
        # The class's method is called, since a front end may have sent the object's own here.
        result = type(item).load_state_dict(item, {**state, **as_they_are} if partitioned else state, *args, **options)
        for name, weights in partitioned.items():
            own, saved = weights.ds_tensor.detach(), state[name]
            if saved.shape == weights.ds_shape:
                if weights.numel():  # it is gathered at present
                    weights.data.copy_(saved)
                saved = saved.flatten()[torch.distributed.get_rank() * len(own) :][: len(own)]
            elif saved.shape != own.shape:
                raise RuntimeError(f"{name} has the shape {list(saved.shape)}, and not {list(weights.ds_shape)}.")
            own[: len(saved)].copy_(saved)
        return result


class Zero(Partitions):
    """Handles an engine that trains under ZeRO 1, 2 or 3. All ranks call its methods together."""

    def __init__(self, engine: Any, setting: str, name: str = "model") -> None:
        """Wrap a DeepSpeed engine, or raise a ``ConfigError`` about the key ``setting`` if it is not supported.

        ``name`` is the model's name.
        """
        needed = _OPTIMIZERS.get(type(engine.optimizer).__name__, ())
        if missing := [each for each in needed if not hasattr(engine.optimizer, each)]:
            raise ConfigError(setting, f"this DeepSpeed lacks {missing[0]}. Install 0.20.4, or upgrade expmgr.")
        if problem := _unsupported(engine):
            fix = "Use ZeRO 1, 2 or 3 without it, DDP or FSDP"
            raise ConfigError(setting, f"is a DeepSpeed engine with {problem}, which is not supported. {fix}.")
        self.engine, self._name, self._zero = engine, name, engine.optimizer
        self.optimizer: torch.optim.Optimizer = self._zero.optimizer  # which stands for DeepSpeed's own around it
        self._is_partitioned = engine.zero_optimization_partition_weights()
        self.layout = f"DeepSpeed ZeRO {int(engine.zero_optimization_stage())} at world size {engine.world_size}"
        self.count_step()

    def count_step(self) -> None:
        self._counted = self.engine.global_steps

    @property
    def has_stepped(self) -> bool:
        """Whether the engine has taken an optimizer step since ``count_step``, even one that an overflow skipped."""
        return bool(self.engine.global_steps != self._counted)

    def masters(self) -> dict[str, torch.Tensor]:
        name = "fp32_partitioned_groups_flat" if self._is_partitioned else "single_partition_of_fp32_groups"
        return {f"{self._name}.partitions.{number}": each for number, each in enumerate(getattr(self._zero, name))}

    def state_of(self, item: Any) -> Any:
        if item is not self.optimizer:
            return super().state_of(item) if isinstance(item, torch.nn.Module) else item.state_dict()
        state = {key: value for key, value in self._zero.state_dict().items() if key not in _DESCRIPTIONS}
        return {
            "zero": state | {"loss_scaler": dict(vars(state["loss_scaler"]))},
            "counts": {name: getattr(self.engine, name) for name in _COUNTS},
            "gradients": self._gradients(),
        }

    def load(self, item: Any, state: Any, *args: Any, **options: Any) -> Any:
        """Load a state. The fp32 masters are copied from the weights, until the optimizer's own are loaded."""
        if isinstance(item, torch.nn.Module) and self.weight_ids().isdisjoint(map(id, item.parameters())):
            return super().load(item, state, *args, **options)  # such as a moving average, which has no masters
        if not (isinstance(item, torch.nn.Module) or item is self.optimizer):
            return item.load_state_dict(state, **options)
        result = None
        if self._is_partitioned:
            self._zero.checkpoint_event_prologue()
        if item is self.optimizer:
            self._load_optimizer(state)
        else:
            result = super().load(item, state, *args, **options)
            self._zero.refresh_fp32_params()
        if self._is_partitioned:
            self._zero.checkpoint_event_epilogue()
        return result

    def taken_from_rank_0(self, parameters: Tree) -> Tree:
        engines = self.weight_ids()
        return {name: each for name, each in parameters.items() if id(each) not in engines}

    def weight_ids(self) -> set[int]:
        """Return the ids of the engine's parameters and of their fp32 masters."""
        return set(map(id, (*self.engine.module.parameters(), *self.masters().values())))

    def _load_optimizer(self, state: Tree) -> None:
        vars(self._zero.loss_scaler).update(state["zero"]["loss_scaler"])
        own = {"loss_scaler": self._zero.loss_scaler, "clip_grad": self._zero.clip_grad}  # a fork may clip otherwise
        by_rank = [state["zero"] | own] * self.engine.world_size
        self._zero.load_state_dict(by_rank, load_optimizer_states=True, load_from_fp32_weights=True)
        for name, count in state["counts"].items():
            setattr(self.engine, name, count)
        self.count_step()
        if gradients := state.get("gradients"):
            self._load_gradients(gradients)

    def _gradients(self) -> Tree:
        """Return the gradients that the engine has accumulated so far. Between optimizer steps there are none."""
        zero, named = self._zero, dict(self.engine.module.named_parameters())
        if self._is_partitioned:
            written = [name for name, weights in named.items() if weights.ds_id in zero._offload_boundary_param_ids]
            return {"written": written, "sums": [*zero.grad_partitions_flat_buffers.values()]} if written else {}
        local = {
            (name, key): getattr(each, key, None) for name, each in named.items() for key in ("grad", "grad_accum")
        }
        return {
            "local": [(*place, gradient) for place, gradient in local.items() if gradient is not None],
            "reduced": {group: list(sums) for group, sums in zero.all_grad_tensors.items() if sums},
            "compact": {group: sums.flat_partition for group, sums in zero.averaged_gradients.items() if sums},
        }

    def _load_gradients(self, saved: Tree) -> None:
        zero, named, device = self._zero, dict(self.engine.module.named_parameters()), self.engine.device
        if self._is_partitioned:
            zero._offload_boundary_param_ids = {named[name].ds_id for name in saved["written"]}
            for live, sums in zip(zero.grad_partitions_flat_buffers.values(), saved["sums"], strict=True):
                live.copy_(sums)
            return
        for name, key, gradient in saved["local"]:
            setattr(named[name], key, gradient.to(device, copy=True))
        for group, sums in saved["reduced"].items():
            zero.all_grad_tensors[group] = [each.to(device, copy=True) for each in sums]
        for group, sums in saved["compact"].items():
            zero._get_compact_grad_partition_buffer(group).flat_partition.copy_(sums)


def _partitioned(model: torch.nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_parameters(remove_duplicate=False) if hasattr(each, "ds_tensor")}


def _unsupported(engine: Any) -> str | None:
    """Name a feature that keeps state where it is not saved."""
    zero, kind = engine._config.zero_config, type(engine.optimizer).__name__
    features = {
        f"the optimizer {kind}": kind not in _OPTIMIZERS,
        "offloading": any(each and each.device != "none" for each in (zero.offload_optimizer, zero.offload_param)),
        "a pipeline or tensor parallelism": engine.dp_world_size != engine.world_size or engine.pipeline_parallelism,
        "experts": engine.has_moe_layers,
        "elastic_checkpoint": zero.elastic_checkpoint,
        "ZeRO++": zero.zero_hpz_partition_size > 1 or zero.zero_quantized_nontrainable_weights,
        "a gradient scaler for torch_autocast": getattr(engine.optimizer, "torch_autocast_gradscaler", None),
    }
    return next((name for name, is_used in features.items() if is_used), None)
