"""The table, and the parts that its loops share."""

import torch
import torch.distributed as dist
from torch import nn

import lorakit as lk

#: Loops that take `bug`, with the first mismatch that it must cause: step, kind, name, words of the cause.
WRONG = {}
#: Loops that must pass. Each of the wrong ones is here too, without its bug.
RIGHT = {}


def bug_is(kind, name, cause, step=1):
    def add(loop):
        WRONG[loop.__name__] = (loop, step, kind, name, cause)
        RIGHT[loop.__name__] = lambda: loop(False)
        return loop

    return add


def right(loop):
    RIGHT[loop.__name__] = loop
    return loop


def mine(batch):
    return batch.chunk(lk.world_size())[lk.rank()]


def step(loss, *optimizers):
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_A = nn.Parameter(torch.randn(2, base.in_features) * 0.3)
        self.lora_B = nn.Parameter(torch.zeros(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + x @ self.lora_A.T @ self.lora_B.T


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def adapted():
    model = network()
    model[0] = Adapter(model[0])
    return model


def batches(steps=3, split=True):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        x, y = torch.randn(8, 6, generator=generator), torch.randn(8, 3, generator=generator)
        yield (x.chunk(lk.world_size())[lk.rank()], y.chunk(lk.world_size())[lk.rank()]) if split else (x, y)


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)


def train(model, data, before_step=lambda: None):
    optimizer = adam(model)
    for x, y in data:
        nn.functional.mse_loss(model(x), y).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def all_reduce_gradients(model, divide_by):
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)
            parameter.grad /= divide_by
