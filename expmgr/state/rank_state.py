"""What each rank saves for itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch

from expmgr.lifecycle.group import Group
from expmgr.state.trees import back_on_device, checksum, paths_off_the_cpu, portable, size_of, to_device

# A state beyond this is saved for a rank only if it differs among the ranks.
_SMALL_BYTES = 1 << 20


@dataclass(kw_only=True)
class RankState:
    """The state that differs between ranks. A front end adds its own in a subclass.

    The fields' names are part of the checkpoint format.
    """

    rng: dict[str, Any]
    epoch_rng: dict[str, Any]  # the generators before the code that starts an epoch
    eval_mode: list[str]  # names of modules
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)  # running statistics that differ among ranks
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # summed, and not yet applied
    attributes: dict[str, Any] | None = None  # the audit's record
    on_device: list[tuple[Any, ...]] | None = None  # the paths in here of the tensors that were not on the CPU

    def without_shared(self, group: Group) -> Self:
        """A copy without the buffers that the shared state already covers. A collective."""
        # Rank 0 keeps its buffers too: a sharded checkpoint holds those of whichever rank wrote them.
        return replace(self, buffers=maybe_unlike(self.buffers, group))

    def to_saved(self) -> dict[str, Any]:
        saved = portable(vars(self))
        return dict(to_device(saved, "cpu"), on_device=paths_off_the_cpu(saved))

    @classmethod
    def of_rank(cls, saved: dict[str, Any], rank: int, device: torch.device) -> Self:
        """This rank's state from a checkpoint. Ranks added by a resize reuse the saved ranks' states in turn."""
        own = saved["ranks"][rank % len(saved["ranks"])]
        own = back_on_device(own, own.get("on_device") or (), device)
        return cls(**{known.name: own[known.name] for known in fields(cls) if known.name in own})


def maybe_unlike(states: Mapping[str, Any], group: Group) -> dict[str, Any]:
    """The ``states`` that may differ among the ranks, which each rank must save for itself. A collective."""
    if group.size == 1:
        return {}
    sums = {name: checksum(state) for name, state in states.items() if size_of(state) > _SMALL_BYTES}
    everyones = group.gather(sums)
    alike = group.broadcast({name for name in sums if all(theirs.get(name) == sums[name] for theirs in everyones)})
    return {name: state for name, state in states.items() if name not in alike}
