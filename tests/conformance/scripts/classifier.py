"""A classifier with meters, averaged weights, a best file and early stopping."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import expmgr  # adopted


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, weight):
        self.total += value * weight
        self.count += weight

    @property
    def mean(self):
        return self.total / self.count


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    meter = Meter()
    for points, labels in loader:
        meter.update(nn.functional.cross_entropy(model(points), labels).item(), len(labels))
    return meter.mean


def main(epochs=8, patience=2):
    torch.manual_seed(0)
    points = torch.randn(24, 4)
    labels = (points[:, 0] > 0).long()
    train = DataLoader(TensorDataset(points[:16], labels[:16]), 4, shuffle=True)
    held_out = DataLoader(TensorDataset(points[16:], 1 - labels[16:]), 4)  # so that training soon stops early
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    with expmgr.ExperimentManager("script").loop(model=model, optimizer=optimizer) as loop:  # adopted
        best, stale, history = float("inf"), 0, []
        for epoch in loop.epochs(epochs):  # adopted
            model.train()
            losses = Meter()
            for index, (x, y) in enumerate(tqdm(loop.steps(train), total=len(train))):  # adopted
                loss = nn.functional.cross_entropy(model(x), y) / (1 + index)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                average.update_parameters(model)
                losses.update(loss.item(), len(y))
            scheduler.step()
            history.append(score := evaluate(average, held_out))
            print(f"RESULT epoch {epoch}: {index + 1} batches, {losses.mean!r} {score!r}")
            best, stale = (score, 0) if score < best else (best, stale + 1)
            if stale == 0:
                torch.save(average.state_dict(), "best.pt")
            elif stale == patience:
                break

    print(f"RESULT end: {best!r} {history}")
    torch.save(model.state_dict(), "last.pt")


if __name__ == "__main__":
    main()
