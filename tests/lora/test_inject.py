import copy
import pickle

import pytest
import torch
import toy
from torch import nn

import lorakit as lk


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.to_out = nn.Linear(4, 4), nn.Linear(4, 6)


def two_attentions():
    return nn.ModuleDict({"attn": Attention(), "cross": Attention()})


def adapted_names(model):
    return [name for name, module in model.named_modules() if hasattr(module, "lora_A")]


def test_meta_model_is_adapted_by_dotted_suffix():
    with lk.empty_model():
        model = two_attentions()
    assert lk.inject(model, lk.LoRA(rank=3, targets=["attn.to_out"])) == 1
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}
    assert shapes == {"attn.to_out.lora_A": (3, 4), "attn.to_out.lora_B": (6, 3)}
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"targets": r"cross\..*"}, ["cross.to_q", "cross.to_out"]),
        ({"exclude": ["to_q"]}, ["attn.to_out", "cross.to_out"]),
        ({"exclude": r"attn\..*", "also_train": ["cross.to_q"]}, ["cross.to_out"]),
    ],
)
def test_targets_select_layers(options, expected):
    model = two_attentions()
    lk.inject(model, lk.LoRA(**options))
    assert adapted_names(model) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["to_q", "to_ot"]}, "no layer matches target 'to_ot'. Nearest: to_out"),
        ({"targets": "to_q"}, "plain names go in a list"),
        ({"targets": ["attn"]}, "it is a Attention, not a linear"),
        ({"also_train": ["crss"]}, "'crss'. Nearest: cross"),
        ({"rank_pattern": {"to_k": 2}}, "no target matches the pattern 'to_k'"),
        ({"exclude": ".*"}, "no layer is left"),
        ({"rank": 0}, "at least 1"),
        ({"dropout": 1.0}, "below 1"),
        ({"targets": "("}, "isn't a valid regex"),
    ],
)
def test_bad_settings_are_named_and_change_nothing(options, message):
    model = two_attentions()
    with pytest.raises(lk.ConfigError, match=message):
        lk.inject(model, lk.LoRA(**options))
    assert not adapted_names(model)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_linear_that_returns_its_bias_apart_is_adapted():
    class Deferred(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T, self.bias

    model = nn.Sequential(Deferred(4, 3))
    lk.inject(model, lk.LoRA(rank=2, alpha=6))
    layer, x = model[0], torch.randn(5, 4)
    nn.init.normal_(layer.lora_B)
    output, bias = model(x)
    toy.assert_matches(output, x @ layer.weight.T + 3 * x @ layer.lora_A.T @ layer.lora_B.T, 1e-5)
    assert bias is layer.bias


def test_first_values_depend_on_seed_and_name_alone():
    def first_value(global_seed, **options):
        torch.manual_seed(global_seed)
        model = two_attentions()
        before = torch.get_rng_state()
        lk.inject(model, lk.LoRA(**options))
        assert torch.equal(torch.get_rng_state(), before)
        return model

    model = first_value(0)
    assert torch.equal(model.cross.to_q.lora_A, first_value(1, targets=["cross.to_q"]).cross.to_q.lora_A)
    assert not torch.equal(model.cross.to_q.lora_A, model.attn.to_q.lora_A)
    assert not torch.equal(model.cross.to_q.lora_A, first_value(0, seed=1).cross.to_q.lora_A)


def test_multihead_attention_is_refused_and_its_neighbours_work_in_eval():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    with pytest.raises(lk.ConfigError, match="MultiheadAttention reads its weight"):
        lk.inject(layer, lk.LoRA())
    lk.inject(layer, lk.LoRA(exclude=["out_proj"]))
    nn.init.normal_(layer.linear1.lora_B)
    x = torch.randn(2, 3, 8)
    trained = layer(x)
    with torch.no_grad():
        toy.assert_matches(layer.eval()(x), trained, 1e-5)


def test_base_stays_bf16_and_all_that_trains_is_fp32():
    with lk.empty_model(dtype=torch.bfloat16):
        model = toy.Toy()
    lk.inject(model, lk.LoRA(targets=["up"], also_train=["head", "embed"]))
    lk.load_weights(model, toy.seeded().state_dict())
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    output = model(torch.tensor([[1, 2]]))
    output.float().square().sum().backward()
    assert output.dtype == torch.bfloat16
    assert model.head.weight.grad.dtype == model.layers[0].up.lora_B.grad.dtype == torch.float32


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_adapted_model_can_be_copied(clone):
    model = toy.seeded()
    lk.inject(model, lk.LoRA())
    nn.init.normal_(model.head.lora_B)
    tokens = torch.tensor([[1, 2]])
    assert torch.equal(clone(model)(tokens), model(tokens))
