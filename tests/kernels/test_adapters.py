"""Fused adapters and sliced MLPs give the plain layers' results."""

import pytest
import torch
from packed_families import (
    TASK,
    branching_rows,
    enable_every_fast_path,
    family_model,
    weighted_backward,
    with_adapters,
)
from torch.utils.flop_counter import FlopCounterMode

import lorakit as lk
from lorakit.kernels import adapters, sliced_mlp
from lorakit.kernels.adapters import fuse_adapters
from lorakit.parallel import shards
from lorakit.tasks.text.causal import token_logprobs

TOKENS = torch.randint(200, (3, 20), generator=torch.Generator().manual_seed(0))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_near(found, expected, tolerance):
    assert {name for name in found if found[name] is None} == {n for n in expected if expected[n] is None}
    for name, gradient in expected.items():
        assert gradient is None or (found[name] - gradient).norm() <= tolerance * gradient.norm(), name


@pytest.fixture
def group_sizes(monkeypatch):
    sizes, apply = [], adapters._Products.apply
    monkeypatch.setattr(
        adapters._Products,
        "apply",
        lambda x, bases, *factors: sizes.append(len(bases)) or apply(x, bases, *factors),
    )
    return sizes


@pytest.mark.parametrize(
    ("family", "dtype", "lora", "quantize", "groups"),
    [
        (
            "llama",
            torch.float32,
            {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 9}},
            False,
            [3, 1, 2, 1],
        ),
        ("qwen2", torch.bfloat16, {"alpha": 8}, False, [3, 1, 2, 1]),
        ("qwen2", torch.float32, {"targets": ["q_proj", "v_proj", "up_proj"]}, True, [2, 1]),
        ("phi3", torch.float32, {}, False, [1, 1, 1, 1]),
        ("llama", torch.float32, {"dropout": 0.5}, False, []),
    ],
)
def test_fused_adapters_give_the_plain_gradients(family, dtype, lora, quantize, groups, group_sizes):
    model, oracle = (
        with_adapters(each.to(dtype), **lora) for each in family_model(family, num_hidden_layers=2)
    )
    fuse_adapters(model)
    for each in (model, oracle):
        if quantize:
            lk.quantize(each)
        torch.manual_seed(0)
        weighted_backward(each(input_ids=TOKENS, use_cache=False).logits.float())
    assert group_sizes == 2 * groups
    assert_near(gradients(model), gradients(oracle), 1e-5 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize("change", ["another input", "in place", "never called", "switched off"])
def test_sibling_that_is_not_called_as_expected_still_gets_its_own_result(change):
    def forward(mlp, x):
        x = x.clone()
        gate = mlp.gate_proj(x)
        if change == "in place":
            return gate.detach() * mlp.up_proj(x.mul_(2))
        return gate if change == "never called" else gate * mlp.up_proj(x + 1 if "input" in change else x)

    model, oracle = map(with_adapters, family_model("llama", num_hidden_layers=1))
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    for each in (model, oracle):
        mlp = each.model.layers[0].mlp
        mlp.__class__ = type("Changed", (type(mlp),), {"forward": forward})
        mlp.up_proj.lora_on = change != "switched off"
    fuse_adapters(model)
    for each in (model, oracle):
        weighted_backward(each.model.layers[0].mlp(x))
    assert_near(gradients(model), gradients(oracle), 1e-5)


def test_all_fast_paths_can_be_differentiated_twice():
    model, oracle = map(with_adapters, family_model("llama", num_hidden_layers=2))
    enable_every_fast_path(model)
    for each in (model, oracle):
        each.set_attn_implementation("eager")
        embedded = each.get_input_embeddings()(TOKENS[:1, :9]).requires_grad_()
        output = each(inputs_embeds=embedded).logits.square().mean()
        torch.autograd.grad(output, embedded, create_graph=True)[0].square().sum().backward()
    assert_near(gradients(model), gradients(oracle), 1e-4)


def recomputed_step(family, tokens, layout, **lora):
    model = with_adapters(family_model(family, num_hidden_layers=2)[0], **lora)
    enable_every_fast_path(model)
    lk.parallelize(model, lk.Layout(recompute=True, **layout))
    widest, stock = [], sliced_mlp.SLICE_TOKENS
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, x: widest.append(x[0].shape[-2]))
    sliced_mlp.SLICE_TOKENS = tokens
    try:
        with FlopCounterMode(display=False) as counter:
            logprobs = weighted_backward(token_logprobs(model, TASK.collate(branching_rows(scale=2))))
        with torch.no_grad():
            torch.testing.assert_close(token_logprobs(model, TASK.collate(branching_rows(scale=2))), logprobs)
    finally:
        sliced_mlp.SLICE_TOKENS = stock
    lk.sync_gradients(model)
    found = {name: shards.full_tensor(gradient) for name, gradient in gradients(model).items()}
    return found | {"logprobs": logprobs}, max(widest), counter.get_total_flops()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3"])
def test_mlp_in_slices_gives_the_whole_ones_gradients(family):
    (found, widest, flops), (expected, whole, whole_flops) = (
        recomputed_step(family, n, {}) for n in (16, 4096)
    )
    assert widest <= 16 < whole
    assert_near(found, expected, 1e-5)
    assert flops == whole_flops or family == "gemma3_text"  # Gemma has a norm after its MLP.


@pytest.mark.parametrize(
    "layout", [{"shard": 2}, {"tensor": 2}, {"shard": 2, "adapters": "replicated"}], ids=str
)
def test_mlp_in_slices_on_two_ranks(two_ranks, layout):
    found, widest, _ = two_ranks.run(recomputed_step, "llama", 16, layout)[0]
    assert widest <= 16
    assert_near(found, recomputed_step("llama", 4096, {})[0], 1e-5)


def test_slices_repeat_their_dropout_in_backward(monkeypatch):
    monkeypatch.setattr(sliced_mlp, "SLICE_TOKENS", 16)
    model, oracle = (with_adapters(each, dropout=0.5) for each in family_model("llama", num_hidden_layers=2))
    enable_every_fast_path(model)
    lk.parallelize(model, lk.Layout(recompute=True))
    for block in oracle.model.layers:
        block.mlp.forward = lambda x, stock=block.mlp.forward: torch.cat(
            list(map(stock, x.flatten(0, 1).chunk(4)))
        ).view(x.shape)
    for each in (model, oracle):
        torch.manual_seed(0)
        weighted_backward(each(input_ids=TOKENS, use_cache=False).logits)
    assert_near(gradients(model), gradients(oracle), 1e-5)
