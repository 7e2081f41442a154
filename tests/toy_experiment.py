"""Experiments on the toy model, for the trainer's tests."""

import time

import toy

import lorakit as lk


def toy_experiment(**changes):
    experiment = lk.Experiment(
        model=toy.Toy,
        weights=toy.adapted_weights(),
        data=toy.examples(21),
        loss=toy.summed_loss,
        lora=lk.LoRA(rank=2, alpha=4, targets=["up", "down"]),
        layout=lk.Layout(shard=2),
        steps=5,
        lr=0.1,
        optimizer="sgd",
        shuffle=False,
    )
    return experiment.replace(**changes)


def stateful_experiment(**changes):
    """One with all the state that a resume can lose."""
    settings = {
        "lora": lk.LoRA(rank=2, alpha=4, targets=["up", "down"], dropout=0.2),
        "data": lk.Data(toy.examples(21), eval=toy.examples(5)),
        "steps": 12,
        "optimizer": "adamw",
        "lr": 0.01,
        "shuffle": True,
        "warmup": 2,
        "schedule": "cosine",
        "ema": 0.9,
        "ema_snapshots": 4,
        "eval_every": 4,
    }
    return toy_experiment(**settings | changes)


def slow_loss(model, batch):
    time.sleep(0.05)
    return toy.summed_loss(model, batch)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def assert_same_run(run, expected, check=toy.assert_equal):
    for weights in ("live", "ema", lk.PostHoc(0.1)):
        check(run.adapter(weights), expected.adapter(weights))
    for column in ("step", "loss", "lr"):
        check(run.metrics[column].tolist(), expected.metrics[column].tolist())
    check(run.evals[["step", "loss"]].values.tolist(), expected.evals[["step", "loss"]].values.tolist())
