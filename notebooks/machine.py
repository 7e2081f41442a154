"""For the planning lesson: this machine's compute rate and bandwidth, and the time of a real step."""

import time

import torch
import torch.distributed as dist
from torch import nn

import lorakit as lk

WIDTH = 1024


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))


def rates():
    """The `tflops` and `bandwidth` of a rank, while all are at work. Call it on every rank."""
    matrix, ranks = torch.randn(WIDTH, WIDTH), lk.world_size()
    layers = lk.parallelize(stack(), lk.Layout(shard=ranks), device="cpu")

    def gather_all():
        for layer in layers:
            layer.unshard()
            layer.reshard()

    sent = len(layers) * matrix.nbytes * (ranks - 1) / ranks
    return {
        "tflops": 2 * WIDTH**3 / _seconds(lambda: matrix @ matrix) / 1e12,
        "bandwidth": sent / _seconds(gather_all) / 1e9,
    }


def step_seconds(layout, batch_size):
    """Of the stack with adapters. Call it on every rank."""
    model, batch = stack(), torch.randn(batch_size // lk.world_size(), WIDTH)
    lk.inject(model, lk.LoRA())
    lk.parallelize(model, layout, device="cpu")
    return _seconds(lambda: model(batch).square().mean().backward())


def _seconds(work):
    """The quickest of four tries, which is the one least disturbed."""
    times = []
    for _ in range(4):
        dist.barrier()
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
