"""A hand-written training, as a function and as a script: ``python -m tests.helpers.loops ROOT [WRAPPER]``.

It has the points of tests/helpers/trouble.py that a loop can have. It imports Lightning only for ``fabric``.
``LOOP_OPTIONS`` holds further arguments of ``train``, as JSON.
"""

import json
import os
import random
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import expmgr
from tests.helpers.trouble import reached


class Rows(Dataset):
    def __init__(self, size, seed=0):
        self.rows = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index, self.rows[index] + 0.1 * (torch.randn(6) + random.random() + np.random.rand())


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))


def loss_of(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def manager_in(root, **sections):
    return expmgr.ExperimentManager("test", root=root, seed=7, **{"mlflow": {"enabled": False}} | sections)


def train(root, *, wrapper="", window=1, epochs=3, workers=0, **sections):
    """Each rank has five batches an epoch. A validation follows each epoch, and every fourth step."""
    if wrapper.startswith("fabric"):
        import lightning  # before the seed is set, since importing it draws random numbers
    manager = manager_in(root, **sections)
    model, size = network(), int(os.environ.get("WORLD_SIZE", "1"))
    if wrapper in ("ddp", "fsdp"):
        torch.distributed.init_process_group("gloo")
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if wrapper == "fsdp":
        torch.distributed.fsdp.fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    sampler = DistributedSampler(range(20 * size)) if wrapper in ("ddp", "fsdp") else None
    loader = DataLoader(Rows(20 * size), 4, shuffle=not sampler, sampler=sampler, num_workers=workers)
    held_out, backward = DataLoader(Rows(8, seed=1), 4), torch.Tensor.backward
    if wrapper.startswith("fabric"):
        fabric = lightning.Fabric(accelerator="cpu", devices=int(wrapper[-1]))
        fabric.launch()
        model, optimizer = fabric.setup(model, optimizer)
        loader = fabric.setup_dataloaders(DataLoader(Rows(20 * fabric.world_size), 4, shuffle=True))
        backward = fabric.backward
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def validate(batches):
        model.eval()
        with torch.no_grad():
            score = sum(loss_of(model, x) for _, x in batches) + 0.01 * torch.rand(())
        model.train()
        return score

    with manager.loop(model=model, optimizer=optimizer, scheduler=scheduler) as loop:
        seen = loop.state.setdefault("ids", [])
        for epoch in loop.epochs(epochs):
            loop.state["total"], scale = 0.0, 1 + random.random()
            if sampler:
                sampler.set_epoch(epoch)
            for ids, x in loop.batches(loader):
                reached("batch", len(seen) // 4)
                loss = loss_of(model, x) * scale
                backward(loss)
                reached("backward", len(seen) // 4)
                seen += ids.tolist()
                loop.state["total"] += loss.item()
                if (loop.batch_index + 1) % window == 0:
                    optimizer.step()
                    reached("update", loop.global_step)
                    optimizer.zero_grad()
                    loop.step(loss=loss)
                    if loop.global_step % 4 == 0:
                        loop.log(probe=validate(loop.batches(held_out)))
            reached("epoch_end", epoch)
            loop.log(val_loss=validate(loop.batches(held_out)), total=loop.state["total"], last=loss)
            scheduler.step()
    return manager.run


if __name__ == "__main__":
    import torch.distributed.fsdp

    options = json.loads(os.environ.get("LOOP_OPTIONS", "{}"))
    train(sys.argv[1], wrapper="".join(sys.argv[2:3]), mlflow={"enabled": "mlflow" in sys.argv}, **options)
    print("imported Lightning:", any("lightning" in name.partition(".")[0] for name in sys.modules))
