"""Marks: copies made at a boundary, from which it can still be saved after training has moved on.

Weights and optimizer do not move between a boundary and the next update, so copies of the small things that do are
enough to save that boundary later: after a crash, in mid-validation, or in a long accumulation window.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch.nn.parameter import is_lazy

from expmgr.runs.format.manifest import Position, Stage
from expmgr.state.copies import copy_together
from expmgr.state.modules import ModuleIndex
from expmgr.state.trees import copy_leaf, first_unequal_path, local_part, map_leaves

Own = TypeVar("Own")

# Larger tensors are only watched, not copied, unless they are buffers that have been seen to change.
_COPIED_BYTES = 1 << 18


class CannotRollBackError(Exception):
    """The message completes the sentence "Nothing is saved, because..."."""


@dataclass
class Mark(Generic[Own]):
    """The small state that was copied at one boundary, and the versions of the large tensors that were not."""

    position: Position
    own: Own  # the front end's. What it has passed through `keep` needs `as_marked`
    states: dict[str, Any]  # of the small objects, such as callbacks and schedules
    groups: list[list[dict[str, Any]]]
    buffers: list[tuple[torch.nn.Module, str, torch.Tensor]]
    extra_states: list[tuple[torch.nn.Module, Any]]
    watched: list[torch.Tensor]
    versions: list[int]
    samples: list[torch.Tensor] | None
    parameters: int  # how many of the watched tensors, from the first
    is_self_contained: bool  # of the large tensors, none but parameters and buffers were left uncopied
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]]  # by the original's id: that, and its copy

    def as_marked(self, tree: Any) -> Any:
        """``tree`` with each live tensor replaced by its copy. Marking leaves this until needed, to stay cheap."""
        return map_leaves(tree, lambda leaf: self.copies[id(leaf)][1] if id(leaf) in self.copies else leaf)

    def put_back_settings(self, optimizer_states: Iterable[dict[str, Any]]) -> None:
        for optimizer, groups in zip(optimizer_states, self.groups, strict=True):
            for group, settings in zip(optimizer["param_groups"], groups, strict=False):
                group.update(self.as_marked(settings))


class Rollback(Generic[Own]):
    """Owns the copies that were made at the last boundary."""

    def __init__(self, index: ModuleIndex) -> None:
        self._index = index
        self._mark: Mark[Own] | None = None
        self._why_not: str | None = "no boundary had been reached"
        self._buffer_versions: dict[tuple[int, str], int] = {}
        self._moving_buffers: set[tuple[int, str]] = set()
        self._materialised = False
        self._to_copy: list[torch.Tensor] = []

    @property
    def position(self) -> Position | None:
        return None if self._why_not else self.last_position

    @property
    def last_position(self) -> Position | None:
        return self._mark.position if self._mark else None

    def forget(self, why: str) -> None:
        """Declare the mark unusable, for the reason ``why``.

        The copies stay, since another rank may still have the weights that go with them.
        """
        self._why_not = why

    def clear(self) -> None:
        """Drop the old mark. Call it before any part of a new one is made."""
        self._mark, self._why_not = None, self._why_not or "the boundary was still being marked"
        self._to_copy = []

    def keep(self, leaf: Any) -> Any:
        """Queue a tensor for ``mark`` to copy, or copy any other leaf now. Call it between ``clear`` and ``mark``."""
        if type(leaf) is not torch.Tensor:
            return copy_leaf(leaf)
        self._to_copy.append(leaf)
        return leaf

    def is_possible(self) -> bool:
        """Whether a mark can be made, which needs every lazy layer to have its shape."""
        self._materialised = self._materialised or self._index.is_materialised()
        return self._materialised

    def mark(
        self, position: Position, own: Own, states: dict[str, Any], optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        watched = list[torch.Tensor](self._index.parameters.values())

        def hold(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and not is_lazy(leaf) and _is_large(leaf):
                watched.append(leaf)
                return leaf
            return self.keep(leaf)

        parameters, states = len(watched), map_leaves(states, hold)
        is_self_contained = len(watched) == parameters
        groups = [[map_leaves(group_settings(group), hold) for group in o.param_groups] for o in optimizers]
        buffers = self._hold_buffers(watched)
        extra_states = [(module, map_leaves(module.get_extra_state(), hold)) for module in self._index.with_extra_state]
        copies = copy_together(self._to_copy)
        self._mark = Mark(
            position=position,
            own=own,
            states=states,
            parameters=parameters,
            is_self_contained=is_self_contained,
            groups=groups,
            buffers=buffers,
            extra_states=extra_states,
            copies={id(tensor): (tensor, copies[id(tensor)]) for tensor in self._to_copy},
            watched=watched,
            versions=[tensor._version for tensor in watched],
            # Averaged weights are swapped in for validation through `.data`, which no version counter sees.
            samples=[sample(tensor) for tensor in watched] if position.stage is Stage.PREVAL else None,
        )
        self._why_not = None

    @contextmanager
    def rolled_back(self, *, only_own: bool = False) -> Iterator[Mark[Own]]:
        """Inside the block the modules are as at the mark. Leaving it checks that the large tensors were too."""
        mark = self._mark
        if mark is None or (self._why_not and not (only_own and mark.is_self_contained)):
            raise CannotRollBackError(self._why_not)
        live_buffers = [(module, name, module._buffers[name]) for module, name, _ in mark.buffers]
        live_extras = [(module, map_leaves(module.get_extra_state(), copy_leaf)) for module, _ in mark.extra_states]
        _install(mark.as_marked(mark.buffers), mark.as_marked(mark.extra_states))
        try:
            yield replace(mark, states=mark.as_marked(mark.states))
        finally:
            _install(live_buffers, live_extras)
        first = mark.parameters if only_own else 0
        if [tensor._version for tensor in mark.watched[first:]] != mark.versions[first:] or (
            mark.samples and first_unequal_path(mark.samples[first:], [sample(t) for t in mark.watched[first:]])
        ):
            raise CannotRollBackError("weights or other large tensors have been changed in place since the boundary")

    def _hold_buffers(self, watched: list[torch.Tensor]) -> list[tuple[torch.nn.Module, str, torch.Tensor]]:
        buffers = [
            (module, name, buffer)
            for module in self._index.modules.values()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        for module, name, buffer in buffers:
            at_rest = _is_large(buffer) and not self._has_moved((id(module), name), buffer)
            (watched if at_rest else self._to_copy).append(buffer)
        return buffers

    def _has_moved(self, key: tuple[int, str], buffer: torch.Tensor) -> bool:
        if self._buffer_versions.setdefault(key, buffer._version) != buffer._version:
            self._moving_buffers.add(key)
        return key in self._moving_buffers


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() > _COPIED_BYTES


def group_settings(group: dict[str, Any]) -> dict[str, Any]:
    """An optimizer group without its parameters."""
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A few of a tensor's values, to tell cheaply whether all were replaced."""
    values = local_part(tensor).detach()
    if values.layout != torch.strided or values.dim() == 0:
        return values.clone()
    return values[tuple(slice(None, None, max(1, size // 8)) for size in values.shape)].clone()


def _install(buffers: list[tuple[torch.nn.Module, str, Any]], extra_states: list[tuple[torch.nn.Module, Any]]) -> None:
    for module, name, tensor in buffers:
        module._buffers[name] = tensor
    for module, extra_state in extra_states:
        module.set_extra_state(map_leaves(extra_state, copy_leaf))
