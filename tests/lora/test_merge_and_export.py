"""What is merged or exported is what was evaluated, or it is refused with the reason."""

import contextlib
import copy
import random

import pytest
import torch
import toy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import lorakit as lk

WIDTH = 6


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.inner(x)


class ReadsTheWeight(Residual):
    def forward(self, x):
        return self.inner(x) + x @ self.inner.weight


class CallsTwice(Residual):
    def forward(self, x):
        return self.inner(self.inner(x).tanh())


class Doubling(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, 2 * self.weight, self.bias)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def registered_twice():
    return nn.Sequential(layer := linear(), nn.Tanh(), layer)


def tied():
    pair = nn.Sequential(linear(), nn.Tanh(), linear())
    pair[2].weight = pair[0].weight
    return pair


def convolution():
    return nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten())


MERGEABLE = {
    "linear": linear,
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "called twice": CallsTwice,
    "registered twice": registered_twice,
    "tied": tied,
    "convolution": convolution,
    "recomputed": lambda: checkpoint_wrapper(Residual()),
}
UNMERGEABLE = {
    "weight norm": (lambda: parametrizations.weight_norm(linear()), "parametrisation"),
    "spectral norm": (lambda: parametrizations.spectral_norm(linear()), "parametrisation"),
    "read elsewhere": (ReadsTheWeight, "reads its weight"),
    "own forward": (lambda: Doubling(WIDTH, WIDTH), "does more with its weight"),
}


def built(kinds, seed):
    torch.manual_seed(seed)
    makers = MERGEABLE | {kind: make for kind, (make, _) in UNMERGEABLE.items()}
    return nn.Sequential(linear(), *(makers[kind]() for kind in kinds))


def trained(model, **settings):
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d)]
    targets = "|".join(layers)
    lk.inject(model, lk.LoRA(rank=2, targets=targets, **settings))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.randn(8, WIDTH) + 1) - 1).square().mean().backward()
        optimizer.step()
    return model


def outputs(model):
    with torch.no_grad():
        return model.eval()(torch.linspace(-2, 2, 4 * WIDTH).view(4, WIDTH))


@pytest.mark.filterwarnings("ignore:The model uses")
@pytest.mark.parametrize("seed", range(60))
def test_generated_model_keeps_its_outputs_or_is_refused(seed, tmp_path):
    chance = random.Random(seed)
    kinds = chance.sample([*MERGEABLE, *MERGEABLE, *UNMERGEABLE], chance.randint(1, 3))
    model = trained(built(kinds, seed), dora=seed % 4 == 0 and not set(kinds) & set(UNMERGEABLE))
    expected = outputs(model)
    assert not torch.allclose(expected, outputs(built(kinds, seed)), atol=1e-3)

    lk.save_adapter(model, tmp_path)
    lk.load_adapter(loaded := built(kinds, seed), tmp_path)
    toy.assert_matches(outputs(loaded), expected, 1e-5)

    reasons = "|".join(UNMERGEABLE[kind][1] for kind in kinds if kind in UNMERGEABLE)
    for each in (model, loaded):
        with pytest.raises(lk.ConfigError, match=reasons) if reasons else contextlib.nullcontext():
            lk.merge(each)
        toy.assert_matches(outputs(each), expected, 1e-5)


def test_adapter_of_a_compiled_model_loads_into_a_plain_one(tmp_path):
    model = built(["called twice"], 0)
    plain = copy.deepcopy(model)
    model[1] = torch.compile(model[1], backend="eager")
    lk.save_adapter(trained(model), tmp_path)
    lk.load_adapter(plain, tmp_path)
    toy.assert_matches(outputs(plain), outputs(model))
    toy.assert_matches(outputs(lk.merge(model)), outputs(plain), 1e-5)


def normalised(frozen):
    model = built(["batch norm"], 0)
    model[1].train(not frozen)
    return model


@pytest.mark.parametrize("frozen", [False, True])
def test_exported_adapter_has_the_statistics_that_moved_and_a_frozen_norm_has_none(frozen, train, tmp_path):
    def loss(model, batch):
        return model(batch).square().mean()

    data, lora = torch.linspace(0, 5, 16 * WIDTH).view(16, WIDTH), lk.LoRA(2, targets=["0"])
    run = train(lk.Experiment(lambda: normalised(frozen), data, loss=loss, lora=lora, lr=0.05, steps=2))
    lk.load_adapter(loaded := normalised(frozen), run.export(tmp_path / "adapter"))
    toy.assert_matches(outputs(loaded), outputs(run.model()))
    assert loaded[1].num_batches_tracked == (0 if frozen else 2)


def test_adapter_is_not_written_into_a_models_folder(tiny):
    model = trained(built([], 0))
    with pytest.raises(lk.ConfigError, match="holds a model"):
        lk.save_adapter(model, tiny("llama"))
    assert not (tiny("llama") / "adapter_config.json").exists()


def test_merged_model_trains_with_a_plain_optimizer():
    model = lk.merge(trained(built([], 0))).requires_grad_()
    before, optimizer = outputs(model), torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    assert not torch.equal(outputs(model), before)


def test_absurd_rank_is_refused_before_it_is_allocated():
    with pytest.raises(lk.ConfigError, match="1,000,000,000 is more than any target's width"):
        lk.inject(built([], 0), lk.LoRA(10**9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_merge_refuses_an_update_that_16_bits_would_round_away(dtype):
    model = built([], 0).to(dtype)
    lk.inject(model, lk.LoRA(2))
    before = model[0].weight.clone()
    model[0].lora_B.data.fill_(1e-5)
    with pytest.raises(lk.ConfigError, match="fp32 model"):
        lk.merge(model)
    assert torch.equal(model[0].weight, before)
    model[0].lora_B.data.fill_(0.5)
    expected = (before.float() + model[0].lora_B @ model[0].lora_A).to(dtype)
    assert torch.equal(lk.merge(model)[0].weight, expected)
