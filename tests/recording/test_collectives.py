"""The timeline has the collectives that torch's profiler sees, with their modules and bytes."""

from collections import Counter

import torch
import torch.distributed as dist
from measured_model import PLAN, batch, build, trainable
from torch import nn

import lorakit as lk

STEPS, DECAY, LR, MAX_NORM = 3, 0.6, 0.3, 0.05


def profiled_step(path, options):
    """The collectives of one step as torch's profiler sees gloo's backend, and the timeline of another."""
    model = lk.parallelize(build(), lk.Layout(**options))
    optimizer = torch.optim.SGD(trainable(model).values(), lr=LR)

    def step():
        model(batch(1, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step()  # DDP orders its buckets anew in its second step.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    dist.barrier()
    with lk.record(path, model, optimizer) as log:
        step()
        log(loss=0)
    return Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))


def traffic(path, ranks, options):
    calls = ranks.run(profiled_step, path, options)[0]
    data = lk.Run(path).timeline().data
    sent = data[(data["rank"] == 0) & (data["bytes"] > 0)]
    assert len(sent) == calls.total()
    return Counter(zip(sent["kind"], sent["module"], sent["bytes"], strict=True))


def test_fsdp_collectives_name_their_block_and_its_padded_bytes(two_ranks, tmp_path):
    adapters = 4 * (4 * 7 + 44 * 3 + 4 * 44 + 8 * 3)  # Rows are padded to a multiple of two.
    block = adapters + 4 * (44 * 7 + 8 * 44)
    assert traffic(tmp_path, two_ranks, {"shard": 2}) == {
        ("all-gather", "blocks.0", block): 2,
        ("all-gather", "blocks.1", block): 2,
        ("reduce-scatter", "blocks.0", adapters): 1,
        ("reduce-scatter", "blocks.1", adapters): 1,
    }


def wide_step(path):
    model = lk.parallelize(nn.Linear(2000, 1500, bias=False), lk.Layout(shard=2))
    with lk.record(path, model, torch.optim.SGD(model.parameters())) as log:
        model(torch.ones(1, 2000)).sum().backward()
        log(loss=0)


def test_gather_through_shared_memory_is_one_collective_of_the_whole_size(two_ranks, tmp_path):
    two_ranks.run(wide_step, tmp_path)
    sent = lk.Run(tmp_path).timeline().data.query("rank == 0 and module != ''")
    assert list(sent["kind"]) == ["all-gather", "all-gather", "reduce-scatter"]
    assert set(sent["bytes"]) == {2000 * 1500 * 4}
    assert (sent["seconds"] > 0).all()


def test_ddps_reducer_is_seen_although_it_calls_from_cpp(two_ranks, tmp_path):
    sent = traffic(tmp_path, two_ranks, {"replicate": 2})
    assert max(sent, key=lambda span: span[2])[:2] == ("all-reduce", "(model)")
    adapters = sum(p.nbytes for p in trainable(build()).values())
    assert adapters <= max(size for *_, size in sent) <= adapters + 4  # The reducer may add an anchor.


def test_hsdp_all_reduces_each_blocks_shard(ranks_of, tmp_path):
    sent = traffic(tmp_path, ranks_of(4), {"replicate": 2, "shard": 2})
    shard = 2 * (4 * 7 + 44 * 3 + 4 * 44 + 8 * 3)
    assert {span for span in sent if span[0] == "all-reduce"} == {
        ("all-reduce", f"blocks.{i}", shard) for i in (0, 1)
    }


def test_tensor_parallel_exchanges_name_their_layer_in_backward_too(two_ranks, tmp_path):
    sent = traffic(tmp_path, two_ranks, {"tensor": 2, "tensor_plan": PLAN})
    activations, factor = 2 * 7 * 4, 3 * 7 * 4
    expected = {("all-reduce", "blocks.1.up", activations): 1}  # The first block's input needs no gradient.
    for block in ("blocks.0", "blocks.1"):
        expected["all-reduce", f"{block}.down", activations] = 1
        expected |= {("all-reduce", f"{block}.{layer}", factor): 1 for layer in ("up", "down")}
    assert sent == expected
