"""One of two ranks whose states differ: ``python -m tests.helpers.unlike_ranks KIND ROOT STOP``."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

from tests.helpers import loops, toy

if __name__ == "__main__":
    kind, root, stop = sys.argv[1:]
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", store=dist.FileStore(f"meeting-{root}{stop}", 2), rank=rank, world_size=2)
    manager = loops.manager_in(root)
    model = torch.nn.parallel.DistributedDataParallel(toy.network())
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    if kind == "compression":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=0)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(period=9))
    with manager.loop(model=model, optimizer=optimizer) as loop:
        for _ in loop.epochs(3):
            for (x,) in loop.steps(torch.utils.data.DataLoader(toy.rows(rank), 4)):
                optimizer.zero_grad()
                (model(x) - 1).square().mean().backward()
                optimizer.step()
                if loop.global_step == int(stop):
                    os.kill(os.getpid(), signal.SIGTERM)
    print([weights.double().sum().item() for weights in model.parameters()])
    dist.destroy_process_group()
