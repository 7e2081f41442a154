"""The record of a model's state, and the order in which the stages of the build wrap a forward."""

import copy
import inspect
import itertools
import pickle
from functools import partial

import pytest
import torch
from torch import nn

import lorakit as lk
from lorakit.parallel.state import wrap_forward

OUTSIDE_IN = ["recompute", "tensor parallel", "fast paths", "autocast"]


def note(calls, name, forward, *args):
    calls.append(name)
    return forward(*args)


def test_wrappers_nest_in_one_order_however_they_are_added():
    for order in itertools.permutations(OUTSIDE_IN):
        layer, calls = nn.Identity(), []
        for stage in order:
            wrap_forward(layer, stage, partial(note, calls, stage))
        assert layer(7) == 7 and calls == OUTSIDE_IN
        assert list(inspect.signature(layer.forward).parameters) == ["input"]


def test_forward_that_the_user_replaced_between_two_stages_still_runs():
    layer, calls = nn.Identity(), []
    wrap_forward(layer, "autocast", partial(note, calls, "autocast"))
    layer.forward = partial(note, calls, "user", layer.forward)
    wrap_forward(layer, "recompute", partial(note, calls, "recompute"))
    assert layer(7) == 7 and calls == ["recompute", "user", "autocast"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_a_wrapped_model_computes_with_its_own_weights(clone):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    lk.inject(model, lk.LoRA(rank=1))
    lk.parallelize(model, lk.Layout(recompute=True), precision="bf16-mixed", device="cpu")
    copied = clone(model)
    nn.init.ones_(model[0].weight), nn.init.zeros_(copied[0].weight)
    assert model(torch.ones(2)).tolist() == [2, 2] and copied(torch.ones(2)).tolist() == [0, 0]
