"""Under FSDP2 no rank is left holding a cast copy of the model, and the gradients are as without it."""

import pytest
import torch
import toy
from torch import nn

import lorakit as lk

pytestmark = pytest.mark.gpu
SIZES = {"width": 64, "hidden": 256, "depth": 12}
CASTING = [("bf16-mixed", True), ("bf16-mixed", False), ("bf16", False), ("fp16", False)]


def weights(lora, **sizes):
    return toy.adapted_weights(**sizes) if lora else toy.seeded(**sizes).state_dict()


@pytest.mark.parametrize(("precision", "lora"), CASTING)
def test_forward_keeps_no_copy_of_the_weights(gpu_ranks_of, precision, lora):
    def kept_share(values):
        model = toy.build(lk.Layout(shard=2), values, precision=precision, lora=lora, **SIZES)
        before = torch.cuda.memory_allocated()
        loss = model(torch.tensor([[1]])).sum()
        kept = torch.cuda.memory_allocated() - before
        loss.backward()
        return kept / (2 * sum(parameter.numel() for parameter in model.parameters()))

    # FSDP2 holds on to the last block's buffer, which is a twelfth.
    assert max(gpu_ranks_of(2).run(kept_share, weights(lora, **SIZES))) < 0.2


@pytest.mark.parametrize(("precision", "lora"), CASTING)
@pytest.mark.parametrize("options", [{}, {"recompute": True, "cpu_offload": True}], ids=str)
def test_accumulated_gradients_equal_those_of_ddp(gpu_ranks_of, precision, lora, options):
    def gradients(layout, values):
        model = toy.build(layout, values, precision=precision, lora=lora, width=7, hidden=9)
        first, second = ([part[None].cuda() for part in row] for row in toy.examples(4)[2 * lk.rank() :][:2])
        with lk.no_sync(model):
            toy.summed_loss(model, first)[0].backward()
        toy.summed_loss(model, second)[0].backward()
        lk.sync_gradients(model)
        return {name: toy.whole(p.grad.cuda()) for name, p in model.named_parameters() if p.requires_grad}

    ranks, values = gpu_ranks_of(2), weights(lora, width=7, hidden=9)
    sharded = ranks.run(gradients, lk.Layout(shard=2, **options), values)
    toy.assert_matches(sharded, ranks.run(gradients, lk.Layout(replicate=2), values))


class Routed(nn.Module):
    """Each rank uses one branch, none uses the third, and the gate runs with autocast off."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4)
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            x = self.gate(x)
        assert x.dtype == torch.float32
        return (self.a, self.b)[lk.rank()](x)


def test_unused_layers_and_a_layer_outside_autocast(gpu_ranks_of):
    def gradients(layout):
        model = toy.seeded(Routed).bfloat16().float()  # So that gathering in bf16 rounds nothing.
        lk.parallelize(model, layout, precision="bf16-mixed")
        model(torch.ones(4)).sum().backward()
        lk.sync_gradients(model)
        return toy.gradients(model)

    sharded, whole = (
        gpu_ranks_of(2).run(gradients, lk.Layout(**{axis: 2})) for axis in ("shard", "replicate")
    )
    assert {name.partition(".")[0] for name in sharded[0]} == {"gate", "a", "b"}
    for found, expected in zip(sharded, whole, strict=True):
        # The gate's own gradient passes through its bf16 twin.
        torch.testing.assert_close(found.pop("gate.weight"), expected.pop("gate.weight"), rtol=2**-7, atol=0)
        toy.assert_matches(found, expected)
