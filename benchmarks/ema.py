"""Time `EMA.update` against the usual per-tensor loop, on adapters the size of SmolLM2-135M's.

python benchmarks/ema.py [--device cuda]
"""

import argparse
import statistics
import time

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import lorakit as lk

DECAY, ROUNDS, UPDATES = 0.99, 15, 10
# A block's linear layers as (inputs, outputs): q, k, v, o, gate, up, down.
SHAPES = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]


def measure(layout: lk.Layout) -> tuple[float, float, float]:
    """The median seconds of an update for lorakit and for the loop, and the median of their ratios."""
    with lk.empty_model(dtype=torch.bfloat16):
        model = nn.Sequential(
            *(nn.Sequential(*(nn.Linear(*s, bias=False) for s in SHAPES)) for _ in range(30))
        )
    lk.inject(model, lk.LoRA(rank=16))
    lk.init_weights(lk.parallelize(model, layout))
    ema = lk.EMA(model, DECAY)
    shadow = {name: part.clone() for name, part in ema.shadow.items()}

    @torch.no_grad()
    def loop() -> None:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                part = parameter.to_local() if isinstance(parameter, DTensor) else parameter
                shadow[name].mul_(DECAY).add_(part.float(), alpha=1 - DECAY)

    def seconds(update) -> float:
        start = time.perf_counter()
        for _ in range(UPDATES):
            update()
        if lk.device().type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / UPDATES

    rounds = [(seconds(ema.update), seconds(loop)) for _ in range(ROUNDS)]
    torch.testing.assert_close(ema.shadow, shadow)
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return ours, theirs, statistics.median(slow / fast for fast, slow in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    print("| layout | lorakit | per-tensor loop | ratio |\n| --- | --- | --- | --- |")
    for layout in (lk.Layout(replicate=2), lk.Layout(shard=2)):
        ours, loop, ratio = lk.launch(measure, layout, ranks=2, device=device)[0]
        print(f"| `{layout}` | {ours * 1000:.1f} ms | {loop * 1000:.1f} ms | {ratio:.1f}x |")


if __name__ == "__main__":
    main()
