"""A hand-written loop of twelve steps, whose parts a test replaces. It takes a few milliseconds."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import expmgr
from tests.helpers.loops import manager_in


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def rows(seed=0):
    return TensorDataset(torch.randn(16, 4, generator=torch.Generator().manual_seed(seed)))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def train(root, *, model=network, optimizer=adam, data=rows, batch_size=4, stop=None, crash=None, **sections):
    """The parts are built by calling the arguments. Returns the run and the model."""
    manager = manager_in(root, **sections)
    net, loader = model(), DataLoader(data(), batch_size, shuffle=True)
    stepper = optimizer(net)
    schedule = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.9)
    with manager.loop(model=net, optimizer=stepper, schedule=schedule) as loop:
        for _ in loop.epochs(3):
            for (x,) in loop.batches(loader):
                if loop.global_step == crash:
                    raise MemoryError
                stepper.zero_grad()
                loss = (net(x.to(next(net.parameters()).dtype)).float() - x.sum(1, keepdim=True)).square().mean()
                loss.backward()
                stepper.step()
                schedule.step()
                loop.step(loss=loss)
                if loop.global_step == stop:
                    os.kill(os.getpid(), signal.SIGTERM)
    return manager.run, net


def preempted(root, stop=5, **parts):
    with pytest.raises(expmgr.Preempted):
        train(root, stop=stop, **parts)
    return root


def weights(model):
    return [parameter.detach().clone() for parameter in model.parameters()]
