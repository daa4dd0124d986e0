"""Makes DDP's first step in a process like its later ones."""

import copy

import torch
from torch.nn.parallel import DistributedDataParallel

from expmgr.objects import Slots, attributes_of

STATIC_GRAPH_IS_INEXACT = "DDP with static_graph sums the first step of three or more ranks in another order"


def settle_gradient_buckets(ddp: object, world_size: int) -> bool:
    """Make DDP rebuild its gradient buckets before the first step, and tell whether that was possible.

    By itself it rebuilds them after a process's first step. With three ranks or more that changes the order of the
    sums, so a resumed first step would round differently. A communication hook also keeps its state by bucket.
    """
    if not isinstance(ddp, DistributedDataParallel) or (world_size < 3 and not hook_states(ddp)):
        return True
    if ddp.static_graph:
        return False
    if not ddp.find_unused_parameters:
        parameters = [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
        tables = [table for state in hook_states(ddp) for table in (attributes_of(state), Slots(state))]
        before = [{name: copy.copy(v) if type(v) in (dict, list) else v for name, v in t.items()} for t in tables]
        with torch.enable_grad():
            ddp.reducer.prepare_for_forward()
            ddp.reducer.prepare_for_backward([])
            # Backward visits these last to first, which is near the order of a real pass.
            torch.stack([p.sum().float() for p in parameters if p.requires_grad]).sum().mul(0).backward()
        ddp.reducer._rebuild_buckets()
        ddp.zero_grad()
        for table, content in zip(tables, before, strict=True):  # the hook must not count this pass
            table.update(content)
    return True


def hook_states(ddp: object) -> list[object]:
    """Return the states of a DDP wrapper's communication hooks, except those that are only a process group."""
    states = (state for _, state in attributes_of(ddp).get("_comm_hooks", ()))
    return [state for state in states if not isinstance(state, torch.distributed.ProcessGroup | None)]
