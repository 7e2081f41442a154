"""FSDP2's collectives through shared memory, against gloo's."""

import os
import time

import pytest
import torch
import toy
from torch.profiler import profile
from toy_experiment import toy_experiment

import lorakit as lk

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
#: Uneven shards, of blocks that go through the buffers in pieces, and of blocks that fit them.
LARGE, SMALL = {"width": 701, "hidden": 2503}, {"width": 301, "hidden": 1001, "depth": 6}


def shared_and_plain(ranks, job):
    def with_setting(setting):
        os.environ["LORAKIT_SHARED_MEMORY"] = setting
        return job()

    return (ranks.run(with_setting, setting) for setting in "10")


@pytest.mark.parametrize(
    "layout", [lk.Layout(shard=3, prefetch=2), lk.Layout(replicate=2, shard=2)], ids=repr
)
def test_large_blocks_go_through_shared_memory_with_the_same_result(layout, ranks_of):
    def job():
        model, found = toy.build(layout, toy.adapted_weights(**LARGE), **LARGE), []
        # Each shard group leaves out one rank at a time, since a sum of three depends on its order.
        for left_out in range(3 if layout.shard == 3 else 1):
            model.zero_grad()
            with profile() as profiled:
                loss = model(torch.tensor([[lk.rank(), 5]])).square().mean()
                (loss * (layout.shard == 2 or lk.rank() != left_out)).backward()
            lk.sync_gradients(model)
            found.append(toy.gradients(model))
        assert model.layers[0].up.weight.to_local().shape[0] <= -(-2503 // layout.shard)
        calls = [event.name for event in profiled.events() if event.name.startswith("c10d::")]
        return [sum(kind in name for name in calls) for kind in ("allgather", "reduce_scatter")], found

    shared, plain = (by_rank[-1] for by_rank in shared_and_plain(ranks_of(layout.ranks), job))
    assert (shared[0], plain[0]) == ([0, 0], [5, 2])
    toy.assert_equal(shared[1], plain[1])


@pytest.mark.parametrize(
    ("options", "sizes", "precision"),
    [({}, SMALL, None), ({"prefetch": 2, "recompute": True}, SMALL, "bf16-mixed"), ({}, LARGE, None)],
    ids=["small", "prefetched", "large"],
)
def test_whole_model_trains_the_same_while_a_rank_reads_late(two_ranks, options, sizes, precision):
    def job():
        weights = toy.seeded(**sizes).state_dict()
        model = toy.build(lk.Layout(shard=2, **options), weights, lora=False, precision=precision, **sizes)
        optimizer, copy_out = torch.optim.SGD(model.parameters(), lr=0.01), torch.split_with_sizes_copy

        def late_copy_out(*args, **kwargs):
            time.sleep(0.01 * lk.rank())
            copy_out(*args, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "split_with_sizes_copy", late_copy_out)
            for _ in range(2):
                model(torch.tensor([[lk.rank(), 5]])).float().square().mean().backward()
                lk.sync_gradients(model)
                optimizer.step()
        return toy.gradients(model)

    shared, plain = shared_and_plain(two_ranks, job)
    toy.assert_equal(shared, plain)


def test_more_blocks_than_buffers_can_be_gathered_at_once(two_ranks):
    def job():
        weights = toy.adapted_weights(**SMALL)
        model = toy.build(lk.Layout(shard=2), weights, **SMALL)
        for handle in [block.unshard(async_op=True) for block in model.layers]:
            handle.wait()
        for name, gathered in model.layers.named_parameters("layers"):
            toy.assert_equal(gathered.detach(), weights[name])

    two_ranks.run(job)


def test_timeline_shows_the_same_collectives(tmp_path, monkeypatch):
    def collectives(setting):
        monkeypatch.setenv("LORAKIT_SHARED_MEMORY", setting)
        experiment = toy_experiment(model=lambda: toy.Toy(**LARGE), weights=None, steps=1)
        spans = lk.train(experiment, tmp_path / setting, device="cpu").timeline().data
        sent = spans[spans["kind"].isin(["all-gather", "reduce-scatter"])]
        return sent[["rank", "kind", "module", "bytes"]].values.tolist()

    shared = collectives("1")
    assert len(shared) == 2 * (5 + 2) and shared == collectives("0")
