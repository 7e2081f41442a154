"""Loops that split their data and draw their random numbers, rightly or not."""

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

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


@bug_is("input", "inputs", "same data")
def same_data_on_every_rank(bug):
    train(DistributedDataParallel(adapted()), batches(split=not bug))


@bug_is("input", "inputs", "other data")
def other_data(bug):
    train(DistributedDataParallel(adapted()), ((x + bug * lk.rank(), y) for x, y in batches()))


@bug_is("initial", "0.lora_A", "start from different weights")
def different_initial_adapters(bug):
    model = network()
    torch.manual_seed(lk.rank() if bug else 0)
    model[0] = Adapter(model[0])
    train(model, batches(), lambda: all_reduce_gradients(model, lk.world_size()))


@bug_is("dropout", "dropout masks", "same dropout masks")
def same_dropout_masks(bug):
    model = DistributedDataParallel(nn.Sequential(nn.Dropout(0.5), adapted()))
    torch.manual_seed(0 if bug else lk.rank())
    train(model, batches())


@bug_is("gradient", "0.lora_A", "The frozen weight 0.base.weight")
def other_frozen_weights(bug):
    model = adapted()
    model[0].base.weight *= 1 + bug * lk.rank()
    train(model, batches(), lambda: all_reduce_gradients(model, lk.world_size()))


@bug_is("input", "inputs", "8 examples for 4")
def batch_size_per_rank(bug):
    size = 4 if bug else 4 // lk.world_size()
    rows = list(zip(*next(batches(split=False)), strict=True))
    loader = DataLoader(rows, size, sampler=DistributedSampler(rows))
    train(DistributedDataParallel(network()), loader)


@bug_is("input", "inputs", "random numbers drawn in shuffled_by_each_rank")
def shuffled_by_each_rank(bug):
    model, (x, y) = DistributedDataParallel(network()), next(batches(split=False))
    order = torch.randperm(8, generator=torch.Generator().manual_seed(lk.rank() if bug else 0))
    train(model, [(x[mine(order)], y[mine(order)])])


@bug_is("input", "inputs", "same data", step=2)
def second_model_on_the_same_data(bug):
    first, second = DistributedDataParallel(network()), DistributedDataParallel(network())
    optimizers = adam(first), adam(second)
    for (x, y), (other_x, other_y) in zip(batches(), batches(split=not bug), strict=True):
        step(mse_loss(first(x), y), optimizers[0])
        step(mse_loss(second(other_x), other_y), optimizers[1])


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = network(), network()

    def forward(self, class_prompts, images):
        return self.image(images) @ self.text(class_prompts).T


@bug_is("input", "inputs", "other data")
def other_data_behind_a_shared_argument(bug):
    model, prompts = DistributedDataParallel(Scorer()), torch.randn(3, 6)
    optimizer = adam(model)
    for x, y in batches():
        step(mse_loss(model(prompts, x + bug * lk.rank()), y), optimizer)


@right
def shared_input_of_a_model_of_its_own():
    text, image, prompts = (
        DistributedDataParallel(network()),
        DistributedDataParallel(network()),
        torch.eye(3, 6),
    )
    optimizer = adam(nn.ModuleList([text, image]))
    for x, y in batches():
        classes = text(prompts)
        step(mse_loss(image(x) @ classes, y), optimizer)


def padded_by_each_rank(bug, side):
    model = DistributedDataParallel(toy.seeded())
    rows, optimizer = [torch.randint(1, toy.VOCAB, (length,)) for length in (2, 3, 7, 5)], adam(model)
    tokens = pad_sequence([rows[i] for i in mine(torch.arange(4))], True, padding_side=side)
    logits, labels = model(tokens).flatten(0, 1), tokens.flatten()
    if bug:
        return step(nn.functional.cross_entropy(logits, labels, ignore_index=0), optimizer)
    total = nn.functional.cross_entropy(logits, labels, ignore_index=0, reduction="sum")
    step(total * lk.world_size() / sum(map(len, rows)), optimizer)


@bug_is("gradient", "embed.weight", "mean of per-rank means")
def token_mean_with_right_padding(bug):
    padded_by_each_rank(bug, "right")


@bug_is("gradient", "embed.weight", "mean of per-rank means")
def token_mean_with_left_padding(bug):
    padded_by_each_rank(bug, "left")


def tensor_group(dropout_at, seed):
    layers = [
        *toy.seeded(lambda: nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)))
    ]
    model = nn.Sequential(*layers[:dropout_at], nn.Dropout(0.5), *layers[dropout_at:])
    plan = {"2" if dropout_at == 1 else "1": ColwiseParallel(), "4": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (lk.world_size(),)), plan)
    torch.manual_seed(seed)
    train(model, batches(split=False))


@bug_is("dropout", "dropout masks", "tensor group draw different dropout masks")
def tensor_group_with_different_masks(bug):
    tensor_group(dropout_at=1, seed=lk.rank() if bug else 0)


@right
def tensor_group_with_its_own_masks_for_its_own_columns():
    tensor_group(dropout_at=3, seed=lk.rank())


@bug_is("dropout", "dropout masks", "same dropout masks", step=2)
def same_masks_after_a_reseeding(bug):
    model = DistributedDataParallel(nn.Sequential(nn.Dropout(0.5), network()))
    torch.manual_seed(lk.rank())
    train(model, batches(), lambda: torch.manual_seed(7 if bug else 7 + lk.rank()))


def denoising_loss(model, x):
    level, noise = torch.randint(1, 10, (len(x), 1)) / 10, torch.randn_like(x)
    return mse_loss(model(x.lerp(noise, level)), noise[:, :3])


def diffusion(model, data, seed, before_step=lambda: None):
    optimizer = adam(model)
    torch.manual_seed(seed)
    for x, _ in data:
        denoising_loss(model, x).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


@bug_is("noise", "random numbers", "same random numbers in denoising_loss")
def diffusion_with_the_same_noise(bug):
    diffusion(DistributedDataParallel(network()), batches(), 0 if bug else lk.rank())


@bug_is("gradient", "0.weight", "too large by a factor of 2")
def diffusion_with_a_sum_and_a_distributed_sampler(bug):
    model, rows = network(), list(zip(*next(batches(split=False)), strict=True))
    loader = DataLoader(rows, 4 // lk.world_size(), sampler=DistributedSampler(rows))
    diffusion(model, loader, lk.rank(), lambda: all_reduce_gradients(model, 1 if bug else lk.world_size()))


@bug_is("gradient", "embed.weight", "mean of per-rank means")
def masked_tokens_with_a_mean_per_rank(bug):
    model, rows = DistributedDataParallel(toy.seeded()), torch.randint(1, toy.VOCAB, (2, 4, 30))
    optimizer = adam(model)
    torch.manual_seed(lk.rank())
    for tokens in map(mine, rows):
        hidden = torch.bernoulli(torch.full(tokens.shape, 0.4)).bool()
        total, count = toy.summed_loss(model, (tokens * ~hidden, tokens.masked_fill(~hidden, -100)))
        dist.all_reduce(everyones := torch.tensor(count))
        step(total / count if bug else total / everyones * lk.world_size(), optimizer)


@right
def noise_for_each_micro_batch():
    model = DistributedDataParallel(network())
    optimizer = adam(model)
    torch.manual_seed(lk.rank())
    for x, _ in batches(split=False):
        step(sum(denoising_loss(model, mine(part)) for part in x.chunk(2)), optimizer)


@right
def augmentation_in_the_dataset():
    x, y = next(batches(split=False))

    class Augmented:
        def __len__(self):
            return len(x)

        def __getitem__(self, index):
            return x[index] + torch.randn(6), y[index]

    model, rows = DistributedDataParallel(network()), Augmented()
    torch.manual_seed(lk.rank())
    train(model, DataLoader(rows, 4 // lk.world_size(), sampler=DistributedSampler(rows)))


@right
def each_rank_samples_its_own_batches():
    model, (x, y) = DistributedDataParallel(network()), next(batches(split=False))
    torch.manual_seed(lk.rank())
    picks = (torch.randint(8, (8 // lk.world_size(),)) for _ in range(3))
    train(model, ((x[rows], y[rows]) for rows in picks))


@right
def variational_layer_under_recomputation():
    class Variational(nn.Sequential):
        def sample(self, x):
            mean = self[0](x)
            return torch.distributions.Normal(mean, mean.sigmoid()).rsample()

        def forward(self, x):
            return self[2](checkpoint(self.sample, x, use_reentrant=False))

    model = DistributedDataParallel(Variational(*network()))
    torch.manual_seed(lk.rank())
    train(model, batches())
