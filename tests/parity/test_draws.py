"""Random numbers in the loss or the data: each example gets the same on both sides, or they are named."""

import random

import numpy as np
import pytest
import torch
import toy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training_loops.parts import batches, network, train

import lorakit as lk
from lorakit.compat.observing import intercept_draws
from lorakit.parity.draws import Draws, row_seeds

pytestmark = pytest.mark.usefixtures("two_ranks")

POINTS = torch.randn(21, 6, generator=torch.Generator().manual_seed(0))


def squared(model, x):
    return (model(x) - x[:, :3]).square().mean()


def denoise(model, x):
    level, noise = torch.rand(len(x), 1, device=x.device), torch.randn_like(x)
    return (model(x.lerp(noise, level)) - noise[:, :3]).square().mean()


def noisy(data=POINTS, loss=squared, **settings):
    usual = {"lora": lk.LoRA(2), "layout": lk.Layout(shard=2)}
    return lk.Experiment(settings.pop("model", network), data, loss=loss, **usual | settings)


class Augmented:
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        return POINTS[index] + self.noise()


class Jitter(nn.Linear):
    def forward(self, x):
        return super().forward(x) * torch.normal(torch.ones_like(x), 0.3)


def masking(examples):
    tokens = nn.utils.rnn.pad_sequence(examples, batch_first=True)
    hidden = (torch.rand(tokens.shape) < 0.5) & (tokens != 0)
    return tokens * ~hidden, tokens.masked_fill(~hidden, -100)


EXPERIMENTS = {
    "loss": noisy(loss=denoise),
    "micro-batches": noisy(loss=denoise, batch_size=7, micro_batch_size=3, layout=lk.Layout(replicate=2)),
    "dataset": noisy(Augmented(lambda: torch.randn(6) + random.random() + np.random.rand())),
    "collate": noisy(
        lk.Data([torch.arange(1, 3 + n % 9) for n in range(24)], collate=masking),
        toy.summed_loss,
        model=toy.Toy,
    ),
    "recomputed model": noisy(
        model=lambda: nn.Sequential(Jitter(6, 6), Jitter(6, 6), nn.Linear(6, 3)),
        lora=None,
        layout=lk.Layout(shard=2, recompute=True),
    ),
    "one number a batch": noisy(loss=lambda model, x: squared(model, x * torch.rand(()) * random.random())),
    "a table as long as a rank's batch": noisy(
        loss=lambda model, x: squared(model, x + torch.randn(4, 6).sum(0))
    ),
}


@pytest.mark.parametrize("source", EXPERIMENTS)
def test_experiment_that_draws_random_numbers_passes(source):
    parity = lk.verify(EXPERIMENTS[source], device="cpu")
    assert parity, parity


def test_matched_draws_do_not_hide_a_mean_over_randomly_chosen_tokens():
    def mean(model, batch):
        total, count = toy.summed_loss(model, batch)
        return total / max(count, 1)

    cause = lk.verify(EXPERIMENTS["collate"].replace(loss=mean), device="cpu").first_mismatch.cause
    assert "(sum, count)" in cause and "random" not in cause


def mixup(model, x):
    return squared(model, (x + x[torch.randperm(len(x))]) / 2)


def numpy_noise(model, x):
    return squared(model, x + torch.tensor(np.random.rand(*x.shape), dtype=x.dtype))


@pytest.mark.parametrize(
    ("experiment", "words"),
    [
        (noisy(loss=mixup), "random numbers drawn in mixup"),
        (noisy(loss=numpy_noise), "random numbers drawn by numpy.random"),
        (
            noisy(Augmented(lambda: np.random.default_rng().random())),
            "random numbers from a generator of its",
        ),
    ],
    ids=["permutation", "numpy", "own generator"],
)
def test_draws_that_cannot_be_matched_are_named_as_the_cause(experiment, words):
    assert words in lk.verify(experiment, device="cpu", steps=1).first_mismatch.cause


def test_pythons_random_in_a_function_is_named_only_if_it_draws():
    def fit(draws):
        random.seed(lk.rank())
        shifts = (random.random() if draws else lk.rank() for _ in range(3))
        train(DistributedDataParallel(network()), ((x + next(shifts), y) for x, y in batches()))

    assert "by Python's random" in lk.verify(fit, True, device="cpu").first_mismatch.cause
    assert "random" not in lk.verify(fit, False, device="cpu").first_mismatch.cause


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda: torch.randn(200, 100), 0, 1),
        (lambda: torch.normal(torch.full((200, 100), 3.0), torch.tensor(2.0)), 3, 2),
        (lambda: torch.empty(200, 100).uniform_(2, 4), 3, 3**-0.5),
        (lambda: torch.randint(1, 4, (200, 100)), 2, (2 / 3) ** 0.5),
        (lambda: torch.bernoulli(torch.full((200, 100), 0.2)), 0.2, 0.4),
        (lambda: torch.empty(200, 100).exponential_(2), 0.5, 0.5),
        (lambda: torch.multinomial(torch.tensor([0.2, 0.8]).repeat(20000, 1), 1), 0.8, 0.4),
    ],
)
def test_replaced_draws_keep_their_distribution_and_depend_on_the_seeds_alone(draw, mean, deviation):
    draws = Draws({})
    draws.seeder = lambda step, site, made: (row_seeds(range(made.rows)), made)
    with intercept_draws(draws.handle):
        first, second = draw().float(), draw().float()
    assert torch.equal(first, second) and not torch.equal(draw(), draw())
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)


@pytest.mark.gpu
def test_noise_is_matched_on_gpus():
    parity = lk.verify(noisy(loss=denoise), device="cuda")
    assert parity, parity
