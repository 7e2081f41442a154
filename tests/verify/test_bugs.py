"""Real bugs, written as a user would write them. verify names each one, and passes its corrected form."""

import pytest
import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lorakit as lk

pytestmark = pytest.mark.usefixtures("two_ranks")


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_A = nn.Parameter(torch.randn(2, base.in_features) * 0.3)
        self.lora_B = nn.Parameter(torch.zeros(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + x @ self.lora_A.T @ self.lora_B.T


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def adapted():
    model = network()
    model[0] = Adapter(model[0])
    return model


def batches(steps=3, split=True):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        x, y = torch.randn(8, 6, generator=generator), torch.randn(8, 3, generator=generator)
        yield (x.chunk(lk.world_size())[lk.rank()], y.chunk(lk.world_size())[lk.rank()]) if split else (x, y)


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)


def train(model, data, before_step=lambda: None):
    optimizer = adam(model)
    for x, y in data:
        nn.functional.mse_loss(model(x), y).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def all_reduce_gradients(model, divide_by):
    for parameter in model.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)
            parameter.grad /= divide_by


def adapters_after_wrapping(bug):
    model = network() if bug else adapted()
    model[0].requires_grad_(not bug)
    wrapped = DistributedDataParallel(model)
    if bug:
        model[0] = Adapter(model[0])
    train(wrapped, batches())


def sum_instead_of_mean(bug, clip=False):
    model = adapted()

    def sync():
        all_reduce_gradients(model, 1 if bug else lk.world_size())
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    train(model, batches(), sync)


def sum_behind_clipping(bug):
    sum_instead_of_mean(bug, clip=True)


def mean_of_means(bug):
    model, layout = toy.seeded(), lk.Layout(shard=lk.world_size())
    lk.inject(model, lk.LoRA(rank=2, targets=["up", "down"]))
    optimizer = adam(lk.parallelize(model, layout))
    for batch in lk.loader(toy.examples(12), layout, batch_size=4):
        total, count = toy.summed_loss(model, batch)
        (total / count if bug else total).backward()
        lk.sync_gradients(model, count=None if bug else count)
        optimizer.step()
        optimizer.zero_grad()


def clipping_by_the_local_norm(bug):
    model = fully_shard(adapted())

    def clip():
        parts = [p.grad.to_local() for p in model.parameters() if p.grad is not None]
        squares = sum(part.square().sum() for part in parts)
        if not bug:
            dist.all_reduce(squares)
        for part in parts:
            part *= min(1.0, 0.01 / squares.sqrt())

    train(model, batches(), clip)


def same_data_on_every_rank(bug):
    train(DistributedDataParallel(adapted()), batches(split=not bug))


def different_initial_adapters(bug):
    model = network()
    torch.manual_seed(lk.rank() if bug else 0)
    model[0] = Adapter(model[0])
    train(model, batches(), lambda: all_reduce_gradients(model, lk.world_size()))


class ColumnParallel(nn.Module):
    """An adapted layer whose outputs are split by hand: lora_B is a slice, and lora_A is on every rank."""

    def __init__(self):
        super().__init__()
        whole = adapted()[0]
        self.weight = nn.Parameter(self.mine(whole.base.weight), requires_grad=False)
        self.lora_A, self.lora_B = whole.lora_A, nn.Parameter(self.mine(whole.lora_B))

    @staticmethod
    def mine(tensor):
        return tensor.detach().chunk(lk.world_size())[lk.rank()].clone()

    def forward(self, x):
        return x @ (self.weight + self.lora_B @ self.lora_A).T


def unreduced_replicated_factor(bug):
    model = ColumnParallel()
    optimizer = adam(model)
    x, _ = next(batches(split=False))
    model(x).tanh().square().sum().backward()  # One step: with lora_B at zero, lora_A would have no gradient.
    if not bug:
        dist.all_reduce(model.lora_A.grad)
    optimizer.step()


def ema_per_micro_batch(bug):
    model = lk.parallelize(adapted(), lk.Layout(replicate=lk.world_size()))
    optimizer, ema = adam(model), lk.EMA(model, 0.9)
    for x, y in batches():
        for inputs, targets in zip(x.chunk(2), y.chunk(2), strict=True):
            (nn.functional.mse_loss(model(inputs), targets) / 2).backward()
            if bug:
                ema.update()
        lk.sync_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        if not bug:
            ema.update()


def same_dropout_masks(bug):
    model = DistributedDataParallel(nn.Sequential(nn.Dropout(0.5), adapted()))
    torch.manual_seed(0 if bug else lk.rank())
    train(model, batches())


def other_data(bug):
    train(DistributedDataParallel(adapted()), ((x + bug * lk.rank(), y) for x, y in batches()))


def rate_scaled_by_the_ranks(bug):
    model = DistributedDataParallel(adapted())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3 * (lk.world_size() if bug else 1))
    for x, y in batches():
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


BUGS = [
    (adapters_after_wrapping, "gradient", "0.lora_A", "ranks disagree"),
    (sum_instead_of_mean, "gradient", "0.lora_A", "too large by a factor of 2"),
    (sum_behind_clipping, "gradient", "0.lora_A", "too large by a factor of 2"),
    (mean_of_means, "gradient", "layers.0.up.lora_A", "mean of per-rank means"),
    (clipping_by_the_local_norm, "gradient", "0.lora_A", "local norm"),
    (same_data_on_every_rank, "input", "inputs", "same data"),
    (different_initial_adapters, "initial", "0.lora_A", "start from different weights"),
    (unreduced_replicated_factor, "gradient", "lora_A", "replicated factor"),
    (ema_per_micro_batch, "ema_updates", "EMA updates", "6 times in 3 optimizer steps"),
    (same_dropout_masks, "dropout", "dropout masks", "same dropout masks"),
    (other_data, "input", "inputs", "other data"),
    (rate_scaled_by_the_ranks, "weight", "0.lora_A", "the update doesn't"),
]
NAMES = [bug[0].__name__ for bug in BUGS]


@pytest.mark.parametrize(("fn", "kind", "name", "cause"), BUGS, ids=NAMES)
def test_bug_is_caught_at_its_first_step_and_explained(fn, kind, name, cause):
    parity = lk.verify(fn, True, device="cpu")
    found = parity.first_mismatch
    assert not parity and not parity.ok
    assert (found.step, found.kind, found.name) == (1, kind, name), parity
    assert cause in found.cause


@pytest.mark.parametrize("fn", [bug[0] for bug in BUGS], ids=NAMES)
def test_corrected_form_passes(fn):
    parity = lk.verify(fn, False, device="cpu")
    assert parity, parity
    assert parity.first_mismatch is None and parity.data.ok.all()
