"""Adam on the local shards, against Adam on DTensors."""

import pytest
import torch
import toy
from torch.distributed.tensor import DTensor

import lorakit as lk
from lorakit.compat.optimizers import step_on_local_shards


@pytest.mark.parametrize("layout", [lk.Layout(shard=2), lk.Layout(tensor=2, tensor_plan=toy.PLAN)], ids=repr)
def test_adam_on_local_shards_has_the_same_weights_and_state(two_ranks, layout):
    def train(options, on_shards):
        model = toy.build(layout, toy.adapted_weights(rank=1), rank=1)  # One rank's shard of A is empty.
        optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), 0.1, **options)
        if on_shards:
            step_on_local_shards(optimizer)
        for _ in range(2):
            model(torch.tensor([[1, 5]])).square().mean().backward()
            lk.sync_gradients(model)
            with torch.profiler.profile() as profiled:
                optimizer.step()
            optimizer.zero_grad()
        states = list(optimizer.state.values())
        assert all(isinstance(state["exp_avg"], DTensor) for state in states)
        whole = [{key: toy.whole(value) for key, value in state.items()} for state in states]
        calls = sum(event.name == "aten::_fused_adamw_" for event in profiled.events())
        return calls, toy.trainables(model), whole

    for options in ({"amsgrad": True}, {"foreach": True}, {"fused": True}):
        local, plain = (two_ranks.run(train, options, on_shards)[-1] for on_shards in (True, False))
        toy.assert_equal(local[1:], plain[1:])
    assert (local[0], plain[0]) == (1, 2)  # The call on DTensors makes a second one on their shards.
