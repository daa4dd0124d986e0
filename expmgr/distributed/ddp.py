"""The one thing in which DDP's first step differs from its later ones."""

import torch
from torch.nn.parallel import DistributedDataParallel

STATIC_GRAPH_IS_INEXACT = "DDP with static_graph sums the first step of three or more ranks in another order"


def settle_gradient_buckets(ddp: object, world_size: int) -> bool:
    """Have DDP regroup its gradients before any step, and tell whether that could be done.

    By itself it regroups after a process's first step. With three ranks or more that changes the order of the sums,
    so a resumed first step would round differently.
    """
    if not isinstance(ddp, DistributedDataParallel) or world_size < 3:
        return True
    if ddp.static_graph:
        return False
    if not ddp.find_unused_parameters:
        parameters = [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
        with torch.enable_grad():
            ddp.reducer.prepare_for_forward()
            ddp.reducer.prepare_for_backward([])
            # Backward visits these last to first, which is near the order of a real pass.
            torch.stack([p.sum().float() for p in parameters if p.requires_grad]).sum().mul(0).backward()
        ddp.reducer._rebuild_buckets()
        ddp.zero_grad()
    return True
