import os

import pytest
import torch
import toy
from torch.profiler import profile
from toy_experiment import toy_experiment

import lorakit as lk
from lorakit.compat import cpu_matmul


@pytest.mark.parametrize(
    "layout", [lk.Layout(shard=3, prefetch=2), lk.Layout(replicate=2, shard=2)], ids=repr
)
def test_large_blocks_gather_through_shared_memory_with_the_same_result(layout, ranks_of):
    def job(setting):
        os.environ["LORAKIT_SHARED_MEMORY"] = setting
        sizes = {"width": 701, "hidden": 2503}  # Uneven shards, each larger than a slot.
        model = toy.build(layout, toy.adapted_weights(**sizes), **sizes)
        with profile() as profiled:
            model(torch.tensor([[lk.rank(), 5]])).square().mean().backward()
        lk.sync_gradients(model)
        assert model.layers[0].up.weight.to_local().shape[0] <= -(-2503 // layout.shard)
        return sum(
            event.name.startswith("c10d::") and "allgather" in event.name for event in profiled.events()
        ), toy.gradients(model)

    shared, plain = (ranks_of(layout.ranks).run(job, setting)[-1] for setting in "10")
    assert (shared[0], plain[0]) == (0 if hasattr(os, "memfd_create") else 5, 5)
    toy.assert_equal(shared[1], plain[1])


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_fp32_matmuls_round_the_fp32_product_once(precision, dtype, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "cpu_features", set)
    torch.manual_seed(0)
    total, a, b = torch.randn(3, 40, 40).to(dtype)
    product, exact = a.float() @ b.float(), torch.addmm(total.float(), a.float(), b.float(), alpha=2)
    with cpu_matmul.fp32_matmuls(precision, torch.device("cpu")), profile() as profiled:
        results = [
            a @ b,
            torch.bmm(a[None], b[None])[0],
            torch.addmm(total, a, b, alpha=2),
            total.addmm_(a, b, alpha=2),
        ]
        toy.assert_equal(a.float() @ b.float(), product)
    toy.assert_equal(results, [value.to(dtype) for value in (product, product, exact, exact)])
    assert sum(event.name == "aten::mm" for event in profiled.events()) == 4  # Each call, and its fp32 form.


def test_timeline_shows_a_shared_memory_gather_as_one_collective(tmp_path, monkeypatch):
    def gathers(setting):
        monkeypatch.setenv("LORAKIT_SHARED_MEMORY", setting)
        experiment = toy_experiment(model=lambda: toy.Toy(width=701, hidden=2503), weights=None, steps=1)
        spans = lk.train(experiment, tmp_path / setting, device="cpu").timeline().data
        return spans.query("kind == 'all-gather'")[["rank", "module", "bytes"]].values.tolist()

    shared = gathers("1")
    assert len(shared) == 2 * 5 and shared == gathers("0")
