"""A small language model in plain PyTorch, and an oracle that trains it with none of lorakit's code."""

import math

import torch
from torch import nn
from torch.nn import functional

import lorakit as lk

PLAN = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}
VOCAB = 11


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Toy(nn.Module):
    def __init__(self, width=8, hidden=12, depth=2):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.layers = nn.ModuleList(Block(width, hidden) for _ in range(depth))
        self.head = nn.Linear(width, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def seeded(build=Toy, **sizes):
    torch.manual_seed(0)
    return build(**sizes)


def examples(count, unlabelled=()):
    """Token rows with uneven numbers of labels."""
    generator = torch.Generator().manual_seed(1)
    rows = []
    for index in range(count):
        tokens, labels = torch.randint(VOCAB, (2, 6), generator=generator)
        labels[0 if index in unlabelled else 1 + index * 7 % 6 :] = -100
        rows.append((tokens, labels))
    return rows


def summed_loss(model, batch):
    tokens, labels = batch
    logits = model(tokens).float().flatten(0, 1)
    return functional.cross_entropy(logits, labels.flatten(), reduction="sum"), int((labels != -100).sum())


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()


def trainables(model):
    return {name: whole(p) for name, p in model.named_parameters() if p.requires_grad}


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def adapted_weights(rank=2, **sizes):
    """A Toy's weights, with nonzero factors for each `up` and `down`."""
    weights = seeded(**sizes).state_dict()
    for name in [name for name in weights if name.endswith(("up.weight", "down.weight"))]:
        outputs, inputs = weights[name].shape
        weights[name.replace("weight", "lora_A")] = torch.randn(rank, inputs) * 0.3
        weights[name.replace("weight", "lora_B")] = torch.randn(outputs, rank) * 0.3
    return weights


def build(layout, weights, *, rank=2, precision=None, lora=True, **sizes):
    """Meta, adapt, parallelize, stream in."""
    with lk.empty_model():
        model = Toy(**sizes)
    if lora:
        lk.inject(model, lk.LoRA(rank=rank, alpha=2 * rank, targets=["up", "down"]))
    lk.parallelize(model, layout, precision=precision)
    lk.load_weights(model, weights)
    return model


def oracle(weights, rows, *, batch_size, steps, make_optimizer, max_norm=None, rate=None, **sizes):
    """Each step's loss, gradient norm and weights, with W + 2 B A written out."""
    model = Toy(**sizes)
    names = [name for name in weights if "lora_" in name] or list(weights)
    trained = {name: weights[name].clone().requires_grad_() for name in names}
    optimizer = make_optimizer(list(trained.values()))
    first_rate = optimizer.param_groups[0]["lr"]

    def forward(tokens):
        effective = {name: trained.get(name, value) for name, value in weights.items() if "lora_" not in name}
        for name in [name for name in trained if name.endswith("lora_A")]:
            update = trained[name.replace("_A", "_B")] @ trained[name]
            effective[name.replace("lora_A", "weight")] = (
                weights[name.replace("lora_A", "weight")] + 2 * update
            )
        return torch.func.functional_call(model, effective, tokens)

    history = []
    for step in range(steps):
        start = step % math.ceil(len(rows) / batch_size) * batch_size
        total, count = summed_loss(
            forward, torch.utils.data.default_collate(rows[start : start + batch_size])
        )
        optimizer.zero_grad()
        (total / max(count, 1)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), max_norm or math.inf)
        optimizer.param_groups[0]["lr"] = first_rate * (rate(step + 1) if rate else 1)
        optimizer.step()
        values = {name: value.detach().clone() for name, value in trained.items()}
        history.append({"loss": total.item() / max(count, 1), "norm": norm.item(), "weights": values})
    return history


def assert_matches(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
