"""A hand-written loop that survives interruption.

python -m expmgr.examples.loop
torchrun --nproc-per-node 2 -m expmgr.examples.loop
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import expmgr

LR, EPOCHS = 3e-3, 20


def main() -> None:
    ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    manager = expmgr.ExperimentManager(
        "loop", identity={"lr": LR, "epochs": EPOCHS}, checkpoint={"keep": {"monitor": "val_loss"}}
    )

    points = torch.randn(9000, 2)
    heights = points.prod(1, keepdim=True).sin()
    rows = TensorDataset(points[1000:], heights[1000:])
    sampler = DistributedSampler[int](rows, ranks, rank)
    loader = DataLoader(rows, batch_size=32, sampler=sampler)

    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.05), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    trained = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    with manager.loop(model=trained, optimizer=optimizer, scheduler=scheduler) as loop:
        for epoch in loop.epochs(EPOCHS):
            sampler.set_epoch(epoch)
            model.train()
            for x, y in loop.batches(loader):
                loss = (trained(x) - y).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                loop.step(loss=loss)
            scheduler.step()
            model.eval()
            with torch.no_grad():
                loop.state["val_loss"] = (model(points[:1000]) - heights[:1000]).square().mean().item()
            loop.log(val_loss=loop.state["val_loss"])

    if rank == 0:
        print(f"val_loss {loop.state['val_loss']!r} after {loop.global_step} steps")


if __name__ == "__main__":
    main()
