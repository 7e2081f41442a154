"""A small recorded loop, for the tests of views."""

import torch
from torch import nn

import lorakit as lk
from lorakit.storage.folder import RunFolder


class Net(nn.Module):
    def __init__(self, name, blocks=3):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential() for _ in range(blocks))
        for block in self.blocks:
            block.add_module(name, nn.Linear(6, 6))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def train(path, *, steps=3, decay=0.5, name="up", blocks=3, **layout):
    torch.manual_seed(0)
    model = Net(name, blocks)
    lk.inject(model, lk.LoRA(rank=2))
    lk.parallelize(model, lk.Layout(**layout)) if layout else None
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    ema = lk.EMA(model, decay) if decay else None
    with lk.record(path, model, optimizer, ema=ema) as log:
        for step in range(1, steps + 1):
            loss = model(torch.randn(4, 6) + lk.rank())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.update() if ema else None
            log(loss=loss, tokens=24)
            log.evaluation(step, "live", {"loss": 1 / step})
    return RunFolder(path)
