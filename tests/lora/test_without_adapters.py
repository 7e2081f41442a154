"""The oracle is the base itself, built with no adapters."""

import pytest
import torch
import toy
from torch import nn

import lorakit as lk

TOKENS = torch.tensor([[1, 5, 2, 9, 0, 3]])
LAYOUTS = {
    "ddp": lk.Layout(replicate=2),
    "fsdp": lk.Layout(shard=2),
    "replicated adapters": lk.Layout(shard=2, adapters="replicated"),
    "tensor": lk.Layout(tensor=2, tensor_plan=toy.PLAN | {"embed": "embedding_rowwise"}),
}


def trained(layout=None, **options):
    model = toy.seeded()
    lk.inject(model, lk.LoRA(2, targets=["embed", "up", "down", "head"], **options))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.3 * parameter.requires_grad
    return lk.parallelize(model, layout) if layout else model


def pulled_to_the_base(model):
    adapted = model(TOKENS)
    with torch.no_grad(), lk.without_adapters(model):
        base = model(TOKENS)
    (adapted - base).square().mean().backward()
    lk.sync_gradients(model)
    return base, toy.gradients(model)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_base_outputs_between_a_forward_and_its_backward(layout, dora, two_ranks):
    base, model = toy.seeded()(TOKENS).detach(), trained(dora=dora)
    (model(TOKENS) - base).square().mean().backward()
    for found, gradients in two_ranks.run(lambda: pulled_to_the_base(trained(LAYOUTS[layout], dora=dora))):
        toy.assert_matches(found, base)
        toy.assert_matches(gradients, toy.gradients(model), 1e-5)


def test_blocks_nest_and_an_error_puts_the_adapters_back():
    model = trained()
    adapted = model(TOKENS)
    with pytest.raises(ZeroDivisionError), lk.without_adapters(model):
        with lk.without_adapters(model):
            pass
        toy.assert_equal(model(TOKENS), toy.seeded()(TOKENS))
        raise ZeroDivisionError
    toy.assert_equal(model(TOKENS), adapted)


def test_moved_statistics_are_the_bases_inside_and_are_left_alone():
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    model, x = toy.seeded(build), torch.randn(8, 4)
    lk.inject(model, lk.LoRA(2))
    model(x + 3)
    moved = model[1].running_mean.clone()
    with lk.without_adapters(model):
        toy.assert_equal(model.eval()(x), toy.seeded(build).eval()(x))
        model.train()(x)
    toy.assert_equal(model[1].running_mean, moved)


@pytest.mark.parametrize(
    ("lora", "message"), [(None, "no adapters"), (lk.LoRA(also_train=["head"]), "values of head are gone")]
)
def test_model_with_no_base_to_go_back_to_is_refused(lora, message):
    model = toy.seeded()
    if lora:
        lk.inject(model, lora)
    with pytest.raises(lk.ConfigError, match=message), lk.without_adapters(model):
        pass
