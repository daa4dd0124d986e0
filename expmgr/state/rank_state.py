"""What each rank saves for itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from expmgr.lifecycle.group import Group
from expmgr.runs.records import decode
from expmgr.state.trees import back_on_device, checksum, paths_off_the_cpu, portable, size_of, to_device

# A state beyond this is saved for a rank only if it differs from rank 0's.
_SMALL_BYTES = 1 << 20


@dataclass(kw_only=True)
class RankState:
    """The fields' names are part of the checkpoint format. A front end adds its own in a subclass."""

    rng: dict[str, Any]
    epoch_rng: dict[str, Any]  # as they were before the code that starts an epoch
    eval_mode: list[str]  # names of modules
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)  # running statistics that differ among ranks
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # summed, and not yet applied
    attributes: dict[str, Any] | None = None  # the audit's record
    on_device: list[tuple[Any, ...]] | None = None  # the paths in here of the tensors that were not on the CPU

    def without_the_leaders(self, group: Group) -> Self:
        """Without what the shared state, which is rank 0's, already has for this rank. A collective."""
        return replace(self, buffers=unlike_the_leaders(self.buffers, group))

    def to_saved(self) -> dict[str, Any]:
        saved = portable(vars(self))
        return dict(to_device(saved, "cpu"), on_device=paths_off_the_cpu(saved))

    @classmethod
    def of_rank(cls, saved: dict[str, Any], rank: int, device: torch.device) -> Self:
        """After a resize, further ranks take the saved ones' in turn."""
        own = saved["ranks"][rank % len(saved["ranks"])]
        return decode(cls, back_on_device(own, own.get("on_device") or (), device))


def unlike_the_leaders(states: Mapping[str, Any], group: Group) -> dict[str, Any]:
    """Those that this rank must save for itself, since the shared state has rank 0's. A collective."""
    if group.size == 1:
        return {}
    sums = {name: checksum(state) for name, state in states.items() if size_of(state) > _SMALL_BYTES}
    leaders = group.broadcast(sums)
    return {} if group.is_leader else {n: s for n, s in states.items() if n not in sums or sums[n] != leaders.get(n)}
