"""The model, layouts and batches on which the recorder is tested."""

import torch
from torch import nn

import lorakit as lk

STEPS, DECAY, LR, MAX_NORM = 3, 0.6, 0.3, 0.05


PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
LAYOUTS = {
    "one": {},
    "ddp": {"replicate": 2},
    "fsdp": {"shard": 2},
    "fsdp-recomputed": {"shard": 2, "recompute": True},
    "replicated-adapters": {"shard": 2, "adapters": "replicated"},
    "empty-shards": {"shard": 4},
    "hsdp": {"replicate": 2, "shard": 2},
    "fsdp-tensor": {"shard": 2, "tensor": 2, "tensor_plan": PLAN},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 44, bias=False), nn.Linear(44, 7, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().sum()


def build():
    torch.manual_seed(0)
    model = Net()
    lk.inject(model, lk.LoRA(rank=3))
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            nn.init.normal_(parameter, std=0.2)
    return model


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def batch(step, data_rank):
    """Ranks have different numbers of rows, so a mean of their means would be wrong."""
    return torch.randn(2 + 2 * data_rank, 7, generator=torch.Generator().manual_seed(10 * step + data_rank))
