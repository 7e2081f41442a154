"""In 16 bits, inputs are rounded only where a layer needs that."""

import pytest
import torch
from torch import nn

import lorakit as lk


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.layer = nn.Parameter(torch.eye(2)), nn.Linear(2, 2)

    def forward(self, first, second, context):
        self.seen = first, second
        return self.layer(context) + context @ self.mix + torch.einsum("bi,ij->bj", context, self.mix)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("shapes", [((), (2, 5)), ((2,), (2,)), ((2, 1, 1), (2, 1))], ids=str)
def test_timesteps_keep_their_value_while_products_get_narrow_inputs(precision, dtype, shapes):
    lk.inject(model := Denoiser(), lk.LoRA(1))
    lk.parallelize(model, lk.Layout(), precision=precision, device="cpu")
    timesteps, context = [torch.full(shape, 777.7) for shape in shapes], torch.rand(2, 2)
    output = model(*timesteps, context)
    assert all(torch.equal(seen, given) for seen, given in zip(model.seen, timesteps, strict=True))
    assert output.dtype == dtype and torch.equal(output, model(*timesteps, context.to(dtype)))
    with pytest.raises(RuntimeError):
        model(*timesteps, torch.rand(2, 3))
    with pytest.raises(RuntimeError):  # The casts end with the forward, also if it fails.
        context @ model.mix
