"""The record of a model's state, and the order in which the stages of the build wrap a forward."""

import copy
import inspect
import itertools
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from toy_experiment import toy_experiment

import lorakit as lk
from lorakit.engine.build import build_model
from lorakit.engine.objective import ModelSpec
from lorakit.parallel.state import parallel_state, wrap_forward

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


def test_build_turns_fast_paths_on_between_adapting_and_parallelizing_and_adds_no_checks():
    seen = {}

    def fast_paths(model):
        seen["adapted"] = any("lora_A" in name for name, _ in model.named_parameters())
        seen["on meta"] = all(parameter.is_meta for parameter in model.parameters())
        seen["parallelized"] = parallel_state(model) is not None

    model = build_model(toy_experiment(layout=lk.Layout()), ModelSpec(fast_paths=fast_paths))
    assert seen == {"adapted": True, "on meta": True, "parallelized": False} and parallel_state(model)
    assert not any("_lorakit_stale" in vars(parameter) for parameter in model.parameters())
