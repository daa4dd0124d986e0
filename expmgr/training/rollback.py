"""The last boundary, kept within reach.

Weights and optimizer do not move between a boundary and the next update, so copies of the small things that do are
enough to save that boundary later: after a crash, in mid-validation, or in a long accumulation window.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy

from expmgr.runs.manifest import Position, Stage
from expmgr.training import hyperparameters
from expmgr.training.internals import progress
from expmgr.training.internals.connectors import callbacks_of, datamodule_of
from expmgr.training.learning_rates import group_settings
from expmgr.training.state import TrainingState
from expmgr.training.trees import copy_leaf, first_difference, local_part, map_leaves

# Larger tensors are only watched, not copied, unless they are buffers that have been seen to change.
_COPIED_BYTES = 1 << 18
_LIGHTNINGS_KEYS = {
    *("epoch", "global_step", "pytorch-lightning_version", "state_dict", "loops", "callbacks", "optimizer_states"),
    *("lr_schedulers", "hparams_name", "datamodule_hparams_name", *hyperparameters.KEYS, *hyperparameters.TYPE_KEYS),
}


class CannotRollBackError(Exception):
    """The message completes the sentence "Nothing is saved, because..."."""


@dataclass
class _Mark:
    position: Position
    moving: dict[str, Any]
    lightnings: dict[str, Any]  # replaces these keys of a later dump
    fit_loop: dict[str, Any]
    groups: list[list[dict[str, Any]]]
    buffers: list[tuple[torch.nn.Module, str, torch.Tensor]]
    extra_states: list[tuple[torch.nn.Module, Any]]
    watched: list[torch.Tensor]
    versions: list[int]
    samples: list[torch.Tensor] | None


class Rollback:
    def __init__(self, state: TrainingState) -> None:
        self._state, self._trainer = state, state.trainer
        self._mark: _Mark | None = None
        self._why_not = "no boundary had been reached"
        self._buffer_versions: dict[tuple[int, str], int] = {}
        self._moving_buffers: set[tuple[int, str]] = set()
        self._hook_state: dict[str, Any] = {}
        self._hook_state_is_marked = self.batch_began = self._materialised = False

    @property
    def position(self) -> Position | None:
        return self._mark.position if self._mark else None

    def forget(self, why: str) -> None:
        self._mark, self._why_not = None, why

    def mark(self, position: Position) -> None:
        if not self._materialised:
            self._materialised = not any(is_lazy(buffer) for buffer in self._trainer.lightning_module.buffers())
            self._materialised &= not any(map(is_lazy, self._state.parameters.values()))
            if not self._materialised:
                return
        trainer, watched = self._trainer, list[torch.Tensor](self._state.parameters.values())

        def hold(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and leaf.numel() * leaf.element_size() > _COPIED_BYTES:
                watched.append(leaf)
                return leaf
            return copy_leaf(leaf)

        lightnings: dict[str, Any] = {
            "callbacks": {c.state_key: state for c in callbacks_of(trainer) if (state := c.state_dict())}
        }
        if (datamodule := datamodule_of(trainer)) and (data_state := datamodule.state_dict()):
            lightnings[type(datamodule).__qualname__] = data_state
        validating = position.stage is Stage.PREVAL
        # Save hooks can be slow and have effects of their own, so they are not called at every step.
        self._hook_state_is_marked = validating and self._has_save_hooks()
        if self._hook_state_is_marked:
            lightnings |= self._added_by_hooks(self._state.dump())
        self.batch_began = False
        self._mark = _Mark(
            position=position,
            moving=self._state.moving_parts(),
            lightnings=map_leaves(lightnings, hold),
            fit_loop=progress.capture_loop(trainer.fit_loop),
            groups=[[map_leaves(group_settings(group), hold) for group in o.param_groups] for o in trainer.optimizers],
            buffers=list(self._hold_buffers(watched)),
            extra_states=[(m, map_leaves(m.get_extra_state(), hold)) for m in self._with_extra_state()],
            watched=watched,
            versions=[tensor._version for tensor in watched],
            # Averaged weights are swapped in for validation through `.data`, which no version counter sees.
            samples=[_sample(tensor) for tensor in watched] if validating else None,
        )

    def note_dump(self, checkpoint: dict[str, Any]) -> None:
        """Remember what the save hooks add at an ordinary save, to tell later whether that moves."""
        added = self._added_by_hooks(checkpoint)
        self._hook_state = map_leaves(added, lambda leaf: _sample(leaf) if torch.is_tensor(leaf) else copy_leaf(leaf))

    def dump(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Lightning's part and the moving parts, as at the mark. The live objects are left as they are."""
        mark = self._mark
        if mark is None:
            raise CannotRollBackError(self._why_not)
        with self._put_back(mark):
            checkpoint = self._state.dump()
        if [tensor._version for tensor in mark.watched] != mark.versions or (
            mark.samples and first_difference(mark.samples, [_sample(tensor) for tensor in mark.watched])
        ):
            raise CannotRollBackError("weights or other large tensors have been changed in place since the boundary")
        added = map_leaves(
            self._added_by_hooks(checkpoint), lambda leaf: _sample(leaf) if torch.is_tensor(leaf) else leaf
        )
        if self.batch_began and not self._hook_state_is_marked and (key := first_difference(self._hook_state, added)):
            raise CannotRollBackError(f"{key!r}, which on_save_checkpoint adds, may have changed since the boundary")
        checkpoint["loops"]["fit_loop"] = mark.fit_loop
        for optimizer, groups in zip(checkpoint["optimizer_states"], mark.groups, strict=True):
            for group, settings in zip(optimizer["param_groups"], groups, strict=False):
                group.update(settings)
        return checkpoint | mark.lightnings, mark.moving

    def _hold_buffers(self, watched: list[torch.Tensor]) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor]]:
        for module in self._state.modules.values():
            for name, buffer in module._buffers.items():
                if buffer is None or name in module._non_persistent_buffers_set:
                    continue
                key = id(module), name
                if self._buffer_versions.setdefault(key, buffer._version) != buffer._version:
                    self._moving_buffers.add(key)
                if buffer.numel() * buffer.element_size() <= _COPIED_BYTES or key in self._moving_buffers:
                    yield module, name, buffer.detach().clone()
                else:
                    watched.append(buffer)
                    yield module, name, buffer

    @contextmanager
    def _put_back(self, mark: _Mark) -> Iterator[None]:
        live_buffers = [(module, name, module._buffers[name]) for module, name, _ in mark.buffers]
        live_extras = [(module, map_leaves(module.get_extra_state(), copy_leaf)) for module, _ in mark.extra_states]
        _install(mark.buffers, mark.extra_states)
        try:
            yield
        finally:
            _install(live_buffers, live_extras)

    def _with_extra_state(self) -> Iterator[torch.nn.Module]:
        plain = torch.nn.Module.get_extra_state
        return (module for module in self._state.modules.values() if type(module).get_extra_state is not plain)

    def _has_save_hooks(self) -> bool:
        return is_overridden("on_save_checkpoint", self._trainer.lightning_module, LightningModule) or any(
            is_overridden("on_save_checkpoint", callback, Callback) for callback in callbacks_of(self._trainer)
        )

    def _added_by_hooks(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        others = {type(datamodule_of(self._trainer)).__qualname__, type(self._trainer.precision_plugin).__qualname__}
        return {key: value for key, value in checkpoint.items() if key not in _LIGHTNINGS_KEYS | others}


def _install(buffers: list[tuple[torch.nn.Module, str, Any]], extra_states: list[tuple[torch.nn.Module, Any]]) -> None:
    for module, name, tensor in buffers:
        module._buffers[name] = tensor
    for module, extra_state in extra_states:
        module.set_extra_state(map_leaves(extra_state, copy_leaf))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    values = local_part(tensor).detach()
    if values.layout != torch.strided or values.dim() == 0:
        return values.clone()
    return values[tuple(slice(None, None, max(1, size // 8)) for size in values.shape)].clone()
