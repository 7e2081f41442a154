"""Loops that reduce their gradients, or fail to."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import lorakit as lk
from training_loops.parts import (
    Adapter,
    adam,
    adapted,
    all_reduce_gradients,
    batches,
    bug_is,
    mine,
    network,
    right,
    step,
    train,
)


@bug_is("gradient", "0.lora_A", "Add adapters before wrapping")
def adapters_after_wrapping(bug):
    model = network() if bug else adapted()
    model[0].requires_grad_(not bug)
    wrapped = DistributedDataParallel(model)
    if bug:
        model[0] = Adapter(model[0])
    train(wrapped, batches())


@bug_is("gradient", "0.lora_A", "too large by a factor of 2")
def sum_instead_of_mean(bug, clip=False):
    model = adapted()

    def sync():
        all_reduce_gradients(model, 1 if bug else lk.world_size())
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    train(model, batches(), sync)


@bug_is("gradient", "0.lora_A", "too large by a factor of 2")
def sum_behind_clipping(bug):
    sum_instead_of_mean(bug, clip=True)


@bug_is("gradient", "layers.0.up.lora_A", "mean of per-rank means")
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


@bug_is("gradient", "0.lora_A", "local norm")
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


@bug_is("gradient", "lora_A", "replicated factor")
def unreduced_replicated_factor(bug):
    model = ColumnParallel()
    optimizer = adam(model)
    x, _ = next(batches(split=False))
    model(x).tanh().square().sum().backward()  # One step: with lora_B at zero, lora_A would have no gradient.
    if not bug:
        dist.all_reduce(model.lora_A.grad)
    optimizer.step()


@bug_is("gradient", "0.lora_A", "not its .module")
def module_called_past_ddp(bug):
    wrapped = DistributedDataParallel(adapted())
    train(wrapped.module if bug else wrapped, batches())


@bug_is("gradient", "0.lora_A", "ran under no_sync")
def last_micro_batch_under_no_sync(bug):
    model = DistributedDataParallel(adapted())
    optimizer = adam(model)
    for x, y in batches():
        for part in (0, 1):
            with model.no_sync() if bug or part == 0 else nullcontext():
                (mse_loss(model(x.chunk(2)[part]), y.chunk(2)[part]) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


@bug_is("gradient", "0.weight", "unfrozen after")
def layer_unfrozen_after_wrapping(bug):
    model = network()
    model[0].requires_grad_(not bug)
    train(DistributedDataParallel(model).requires_grad_(), batches())


@bug_is("gradient", "3.lora_A", "before fully_shard")
def adapters_after_fully_shard(bug):
    model = network()
    model.append(nn.Identity())
    adapter = Adapter(nn.Linear(3, 3))
    if not bug:
        model[3] = adapter
    fully_shard(model)
    model[3] = adapter
    train(model, batches())


@bug_is("gradient", "0.lora_A", "Call lk.sync_gradients")
def replicated_adapters_never_synced(bug):
    model = lk.parallelize(adapted(), lk.Layout(shard=lk.world_size(), adapters="replicated"))
    train(model, batches(), lambda: bug or lk.sync_gradients(model))


@bug_is("gradient", "parameter 1", "outside the wrapped model")
def temperature_beside_the_wrapper(bug):
    model, temperature = DistributedDataParallel(network()), torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
    if not bug:
        temperature.register_post_accumulate_grad_hook(
            lambda p: dist.all_reduce(p.grad.div_(lk.world_size()))
        )
    for x, y in batches():
        step(mse_loss(model(x) / temperature, y), optimizer)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branch, self.head = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(x + 1e-7 * self.branch(x))


@bug_is("gradient", "branch.weight", "The ranks disagree")
def small_layer_unsynced(bug):
    model = Gated()
    train(model, batches(), lambda: all_reduce_gradients(model.head if bug else model, lk.world_size()))


@bug_is("gradient", "branch.weight", "too large by a factor of 2")
def small_layer_summed(bug):
    model = Gated()

    def sync():
        all_reduce_gradients(model.head, lk.world_size())
        all_reduce_gradients(model.branch, 1 if bug else lk.world_size())

    train(model, batches(), sync)


@bug_is("gradient", "0.lora_A", "a constant seems to stand for the number of ranks")
def gradients_divided_by_a_constant(bug):
    model = adapted()
    train(model, batches(), lambda: all_reduce_gradients(model, 2 if bug else lk.world_size()))


def summed_gradients(loss_of):
    model = network()
    optimizer = adam(model)
    for x, y in batches():
        loss_of(model(x), y).backward()
        all_reduce_gradients(model, 1)
        optimizer.step()
        optimizer.zero_grad()


@bug_is("gradient", "0.weight", "a constant seems to stand for the number of ranks")
def loss_divided_by_a_constant_number_of_ranks(bug):
    summed_gradients(lambda output, y: mse_loss(output, y) / (2 if bug else lk.world_size()))


@right
def constant_global_count_and_a_sum_over_ranks():
    summed_gradients(lambda output, y: (output - y).square().sum() / 8)


def averaged_gradients(loss_of):
    model = DistributedDataParallel(network())
    optimizer = adam(model)
    for x, y in batches():
        step(loss_of(model(x), y), optimizer)


@bug_is("gradient", "0.weight", "Both runs divide by the constant 4")
def loss_divided_by_a_constant_share_of_the_batch(bug):
    averaged_gradients(lambda output, y: (output - y).square().sum() / (4 if bug else len(y)))


@bug_is("gradient", "0.weight", "divided by the number of ranks once too often")
def loss_divided_by_the_ranks_under_ddp(bug):
    averaged_gradients(lambda output, y: mse_loss(output, y) / (lk.world_size() if bug else 1))


@bug_is("gradient", "0.weight", "The cause is unknown")
def contrastive_loss_that_sees_only_its_ranks_negatives(bug):
    def loss_of(output, y):
        everyones = [torch.empty_like(y) for _ in range(lk.world_size())]
        dist.all_gather(everyones, y)
        negatives = y if bug else torch.cat(everyones)
        return ((output @ negatives.T).logsumexp(1) - (output * y).sum(1)).mean()

    averaged_gradients(loss_of)


@bug_is("gradient", "0.weight", "BatchNorm")
def batch_norm_per_rank(bug):
    model = nn.Sequential(*network(), nn.BatchNorm1d(3).train(bug))
    train(DistributedDataParallel(model), batches())


@bug_is("gradient", "weight", "too large by a factor of 2")
def sparse_gradients_scaled_by_the_ranks(bug):
    model = DistributedDataParallel(toy.seeded(lambda: nn.Embedding(20, 4, sparse=True)))
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)
    for tokens in torch.randint(20, (3, 8, 2)):
        step(model(mine(tokens)).square().mean() * (lk.world_size() if bug else 1), optimizer)


@bug_is("gradient", "parameter 1", "The ranks disagree")
def imaginary_part_unsynced(bug):
    weight = torch.ones(6, dtype=torch.complex64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for x, y in batches():
        (mse_loss(x @ weight.real, y[:, 0]) + mse_loss(x @ weight.imag, y[:, 1])).backward()
        for part in [weight.grad.real] if bug else [weight.grad.real, weight.grad.imag]:
            dist.all_reduce(total := part.clone())
            part.copy_(total / lk.world_size())
        optimizer.step()
        optimizer.zero_grad()


@right
def gradients_compressed_to_fp16():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = DistributedDataParallel(network())
    model.register_comm_hook(None, fp16_compress_hook)
    train(model, batches())
