"""A loop of a user's own, for the recorder's tests."""

import torch
from torch import nn

import lorakit as lk
from lorakit.storage.folder import RunFolder


def plain():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def inputs(rank):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(rank))


def step(model, optimizer, before_update=lambda: None):
    loss = model(inputs(lk.rank())).square().mean()
    loss.backward()
    before_update()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def run(path, count, **options):
    model, optimizer = plain()
    with lk.record(path, model, optimizer, **options) as log:
        for _ in range(count):
            log(loss=step(model, optimizer))
    return RunFolder(path)


def sampled(folder, view="gradients"):
    return sorted(set(getattr(lk.Run(folder.path), view)().data["step"]))
