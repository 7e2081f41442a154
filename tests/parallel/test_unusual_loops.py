"""Ordinary PyTorch that isn't one forward and one backward of a plain stack."""

import copy

import pytest
import torch
import toy
from torch import nn

import lorakit as lk


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x, skip=False):
        self.cache = x.new_zeros(len(x))
        return (x if skip else self.first(x)) * self.temperature


def two_forwards_two_backwards(model, x):
    for output in [model(x), model(2 * x)]:
        output.square().sum().backward()


def retained_graph(model, x):
    output = model(x)
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()


def two_graphs_one_backward(model, x):
    (model(x).sum() + model(x, skip=True).sum()).backward()


def evaluation_around_a_step(model, x):
    model(x).sum().backward()
    with torch.no_grad():
        model(x)
    model.zero_grad()
    model(x).square().sum().backward()
    with torch.no_grad():
        model(x)


def head_outside_forward(model, x):
    model.head(model(x)).sum().backward()
    model.head(x).sum().backward()


def unfrozen_later(model, x):
    model.first.requires_grad_(False)
    model(x).sum().backward()
    model.first.requires_grad_(True)
    model(x).sum().backward()


def forward_with_no_backward_first(model, x):
    model(x)
    with lk.no_sync(model):
        model(x).sum().backward()
    model(x).sum().backward()


EVERYWHERE = [two_forwards_two_backwards, retained_graph, two_graphs_one_backward, evaluation_around_a_step]
UNDER_DDP = [head_outside_forward, unfrozen_later, forward_with_no_backward_first]


@pytest.mark.parametrize(
    ("axis", "backward"),
    [(axis, each) for axis in ("replicate", "shard") for each in EVERYWHERE]
    + [("replicate", each) for each in UNDER_DDP],
)
def test_gradients_are_the_mean_over_ranks(axis, backward, two_ranks):
    def inputs(rank):
        return torch.arange(4.0 * (rank + 1)).view(-1, 4) / 8

    def job():
        model = lk.parallelize(toy.seeded(Net), lk.Layout(**{axis: 2}))
        for _ in range(2):
            model.zero_grad()
            backward(model, inputs(lk.rank()))
            lk.sync_gradients(model)
        return toy.gradients(model)

    model = toy.seeded(Net)
    backward(model, torch.cat([inputs(0), inputs(1)]))
    for gradients in two_ranks.run(job):
        toy.assert_matches(gradients, {name: total / 2 for name, total in toy.gradients(model).items()})


def test_copy_of_a_mixed_precision_model_is_its_own():
    model = toy.build(lk.Layout(), toy.adapted_weights(), precision="bf16-mixed")
    teacher, tokens = copy.deepcopy(model), torch.tensor([[1, 2]])
    before = teacher(tokens)
    nn.init.normal_(model.layers[0].up.lora_B)
    assert torch.equal(teacher(tokens), before) and not torch.equal(model(tokens), before)
