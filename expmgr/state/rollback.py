"""Takes a snapshot at a boundary, from which that boundary can still be saved after training has moved on.

Weights and optimizer do not move between a boundary and the next update, so copies of the small things that do are
enough to save that boundary later: after a crash, in mid-validation, or in a long accumulation window.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from expmgr.runs.format.manifest import Position
from expmgr.state.arrays import sample
from expmgr.state.digests import checksum_each, checksums
from expmgr.state.modules import ModuleIndex
from expmgr.state.optimizers import group_settings
from expmgr.state.trees import Copy, copy_leaf, copy_together, first_unequal_path, local_part, map_leaves

__all__ = ["CannotRollBackError", "Rollback", "checksum_each", "checksums", "copy_sample", "sample_digests"]

# Larger tensors are only watched, not copied, unless they are buffers that have been seen to change.
_COPIED_BYTES = 1 << 18


class CannotRollBackError(Exception):
    """The last boundary can no longer be saved. The message completes "Nothing is saved, because..."."""


@dataclass
class _Mark:
    """Holds the small state of one boundary, and the versions of the large tensors that were not copied."""

    position: Position
    state: Any
    entries: list[tuple[dict[str, Any], str, Any]]  # buffers and optimizer settings: a table, a key and its value
    extra_states: list[tuple[torch.nn.Module, Any]]
    watched: list[torch.Tensor]
    versions: list[int]
    samples: list[torch.Tensor] | None
    parameters: int  # how many of the watched tensors, from the first
    is_self_contained: bool  # of the large tensors, none but parameters and buffers were left uncopied
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]]  # by the original's id: that, and its copy

    def as_marked(self, tree: Any) -> Any:
        """Replace each live tensor by its copy. This is put off until a save, so that a snapshot stays cheap."""
        return map_leaves(tree, lambda leaf: self.copies[id(leaf)][1] if id(leaf) in self.copies else leaf)


class Rollback:
    """Keeps the copies that were made at the last boundary."""

    def __init__(self, index: ModuleIndex) -> None:
        self._index = index
        self._mark: _Mark | None = None
        self._why_not: str | None = "training had not yet reached a point at which it can save"
        self._buffer_versions: dict[tuple[int, str], int] = {}
        self._moving_buffers: set[tuple[int, str]] = set()
        self._materialised = False

    @property
    def position(self) -> Position | None:
        return None if self._why_not else self.last_position

    @property
    def last_position(self) -> Position | None:
        return self._mark.position if self._mark else None

    def forget(self, why: str) -> None:
        """Declare the snapshot unusable. Its copies are kept, since another rank may still have the weights."""
        self._why_not = why

    def clear(self) -> None:
        """Drop the old snapshot. Call it before any part of a new one is taken."""
        self._mark, self._why_not = None, self._why_not or "the snapshot between two steps was not complete"

    def is_possible(self) -> bool:
        """Tell whether a snapshot can be taken, which needs every lazy layer to have its shape."""
        self._materialised = self._materialised or self._index.is_materialised()
        return self._materialised

    def mark(
        self, position: Position, read: Callable[[Copy], Any], groups: Iterable[dict[str, Any]], *, samples: bool
    ) -> None:
        """Take a snapshot. ``read`` returns the small state, passing each leaf through the function that it is given.

        With ``samples``, a few values of each large tensor are copied too. They reveal a change that no version counter
        sees: one made through ``.data``, by a fused kernel or by a CUDA graph.
        """
        watched, to_copy = list[torch.Tensor](self._index.parameters.values()), list[torch.Tensor]()

        def keep(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and not is_lazy(leaf) and _is_large(leaf):
                watched.append(leaf)
            elif type(leaf) is torch.Tensor:
                to_copy.append(leaf)
            else:
                return copy_leaf(leaf)
            return leaf

        parameters, state = len(watched), read(keep)
        is_self_contained = len(watched) == parameters
        entries = [(g, key, value) for g in groups for key, value in map_leaves(group_settings(g), keep).items()]
        for module in self._index.modules.values():
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    entries.append((module._buffers, name, buffer))
                    is_at_rest = _is_large(buffer) and not self._has_moved((id(module), name), buffer)
                    (watched if is_at_rest else to_copy).append(buffer)
        extra_states = [(module, map_leaves(module.get_extra_state(), keep)) for module in self._index.with_extra_state]
        copies = copy_together(to_copy)
        self._mark = _Mark(
            position=position,
            state=state,
            parameters=parameters,
            is_self_contained=is_self_contained,
            entries=entries,
            extra_states=extra_states,
            copies={id(tensor): (tensor, copies[id(tensor)]) for tensor in to_copy},
            watched=watched,
            versions=[tensor._version for tensor in watched],
            samples=list(map(copy_sample, watched)) if samples else None,
        )
        self._why_not = None

    @contextmanager
    def rolled_back(self, *, weights_have_moved: bool = False) -> Iterator[Any]:
        """Roll the modules and optimizer settings back to the snapshot for this block, and yield its state.

        Leaving the block checks that the large tensors have not changed either.
        """
        mark = self._mark
        if mark is None or (self._why_not and not (weights_have_moved and mark.is_self_contained)):
            raise CannotRollBackError(self._why_not)
        live_entries = [(table, key, table.get(key)) for table, key, _ in mark.entries]
        live_extras = [(module, map_leaves(module.get_extra_state(), copy_leaf)) for module, _ in mark.extra_states]
        entries = [(table, key, mark.as_marked(value)) for table, key, value in mark.entries]
        _install(entries, mark.as_marked(mark.extra_states))
        try:
            yield mark.as_marked(mark.state)
        finally:
            _install(live_entries, live_extras)
        first = mark.parameters if weights_have_moved else 0
        if [tensor._version for tensor in mark.watched[first:]] != mark.versions[first:] or (
            mark.samples and first_unequal_path(mark.samples[first:], list(map(copy_sample, mark.watched[first:])))
        ):
            raise CannotRollBackError("weights or other large tensors have been changed in place since the last step")

    def _has_moved(self, key: tuple[int, str], buffer: torch.Tensor) -> bool:
        if self._buffer_versions.setdefault(key, buffer._version) != buffer._version:
            self._moving_buffers.add(key)
        return key in self._moving_buffers


def copy_sample(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a few of a tensor's values, to tell cheaply whether all were replaced."""
    values = local_part(tensor).detach()
    return (sample(values) if values.layout == torch.strided else values).clone()


def sample_digests(tensors: Iterable[torch.Tensor]) -> list[str]:
    return checksums([copy_sample(tensor) for tensor in tensors])


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() > _COPIED_BYTES


def _install(entries: list[tuple[dict[str, Any], str, Any]], extra_states: list[tuple[torch.nn.Module, Any]]) -> None:
    for table, key, value in entries:
        table[key] = value
    for module, extra_state in extra_states:
        module.set_extra_state(map_leaves(extra_state, copy_leaf))
