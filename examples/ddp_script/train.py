"""Fits a surface on several processes: ``torchrun --nproc-per-node 2 FILE``."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import expmgr

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=6)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(1500, 2)
heights = points.prod(1, keepdim=True).sin()
rows = TensorDataset(points[220:], heights[220:])
sampler = DistributedSampler(rows)
loader = DataLoader(rows, batch_size=32, sampler=sampler)

net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.05), nn.Linear(64, 1))
model = nn.parallel.DistributedDataParallel(net)
opt = torch.optim.AdamW(model.parameters(), args.lr)
lrs = torch.optim.lr_scheduler.CosineAnnealingLR(opt, args.epochs)

with expmgr.ExperimentManager("surface", identity=vars(args)).loop(model=model, opt=opt, lrs=lrs) as loop:
    for epoch in loop.epochs(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loop.steps(loader):
            opt.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            opt.step()
        lrs.step()

if dist.get_rank() == 0:
    with torch.no_grad():
        print(f"test score {nn.functional.mse_loss(net.eval()(points[:220]), heights[:220]).item()!r}")
dist.destroy_process_group()
