import weakref

import pytest
import torch
import toy
from torch import nn

import lorakit as lk
from lorakit.compat.tensors import local_tensor
from lorakit.ema.posthoc import PowerAverages, exponent, rebuild


@pytest.mark.parametrize(("sigma_rel", "published"), [(0.05, 16.97), (0.10, 6.94), (0.15, 3.56)])
def test_exponents_are_the_published_ones(sigma_rel, published):
    assert exponent(sigma_rel) == pytest.approx(published, abs=0.005)


@pytest.mark.parametrize("sigma_rel", [0, -0.1, 0.29, float("nan"), "0.1", True])
def test_width_that_no_average_has_is_refused(sigma_rel):
    with pytest.raises(lk.ConfigError, match="sigma_rel"):
        lk.PostHoc(sigma_rel)


def test_rebuilt_average_agrees_with_one_tracked_directly():
    torch.manual_seed(0)
    model, teacher = nn.Linear(32, 8, bias=False), torch.randn(32, 8)
    optimizer, averages = torch.optim.Adam(model.parameters(), lr=1e-2), PowerAverages(model)
    direct, snapshots = torch.zeros(8, 32, dtype=torch.float64), {}
    for step in range(1, 1025):
        x = torch.randn(16, 32)
        optimizer.zero_grad()
        (model(x) - x @ teacher - torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
        averages.update()
        decay = (1 - 1 / step) ** (3.558 + 1)
        direct = decay * direct + (1 - decay) * model.weight.detach()
        if step % 32 == 0:
            snapshots[step] = averages.snapshot()

    error = (rebuild({step: s.copy for step, s in snapshots.items()}, 0.15)["weight"] - direct).norm()
    others = [model.weight.detach(), *(stored for s in snapshots.values() for stored in s.values())]
    assert len(others) == 65 and error < 0.1 * min((other - direct).norm() for other in others)


def walk(model, averages, steps):
    for step in steps:
        for parameter in model.parameters():
            local_tensor(parameter).add_((-1) ** step / step)
        averages.update()
    return averages.snapshot()


def test_averages_on_shards_resume_and_equal_those_of_one_process(two_ranks):
    def resume(snapshot):
        model = toy.seeded()
        walk(model, PowerAverages(model), range(1, 4))
        averages = PowerAverages(lk.parallelize(model, lk.Layout(shard=2)))
        averages.restore(snapshot, 3)
        return walk(model, averages, range(4, 8))

    model = toy.seeded()
    averages = PowerAverages(model)
    early, late = walk(model, averages, range(1, 4)), walk(model, averages, range(4, 8))
    for snapshot in two_ranks.run(resume, early):
        toy.assert_equal(snapshot, late)


def test_tracked_width_comes_back_as_stored_and_one_snapshot_is_read_at_a_time():
    model = toy.seeded()
    averages, read = PowerAverages(model), []
    stored = {step: walk(model, averages, range(step - 9, step + 1)) for step in (10, 20, 30)}

    def reader(step):
        assert all(earlier() is None for earlier in read)
        snapshot = {key: tensor.clone() for key, tensor in stored[step].items()}
        read.append(weakref.ref(snapshot["0.1/head.weight"]))
        return snapshot

    rebuilt = rebuild({step: lambda step=step: reader(step) for step in stored}, 0.1)
    toy.assert_matches(rebuilt["head.weight"], stored[30]["0.1/head.weight"])


def test_absent_or_foreign_snapshots_are_errors():
    with pytest.raises(lk.ConfigError, match="no snapshots"):
        rebuild({}, 0.1)
    one, other = (PowerAverages(nn.Linear(2, size)).snapshot for size in (2, 3))
    with pytest.raises(lk.CheckpointError, match="update 2"):
        rebuild({1: one, 2: other}, 0.1)
