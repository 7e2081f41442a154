"""A sweep returns the runs that were asked for, and `compare` judges them as `best=` does."""

import datetime
import decimal
import fractions
import random
import re
from collections import deque

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import lorakit as lk
from lorakit.storage.code_digest import code_digests


def line(**changes):
    """Fits w = 2 from w = 0, while the held-out data is best at w = 1."""

    def build():
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    data = lk.Data(torch.tensor([[1.0, 2.0]] * 8), eval=torch.ones(4, 2))
    settings = {"lora": None, "optimizer": "sgd", "max_grad_norm": None, "steps": 4, "lr": 0.1}
    settings["loss"] = lambda model, rows: (model(rows[:, :1]) - rows[:, 1:]).square().mean()
    return lk.Experiment(build, data, **settings | changes)


def sweep(experiment, out):
    return lk.sweep(experiment, {}, out, device="cpu")[0]


@pytest.mark.parametrize(
    ("settings", "steps"), [({}, 2), ({"schedule": "cosine"}, 8), ({"warmup": 0.5}, 8)], ids=str
)
def test_steps_that_a_fresh_run_would_not_take_are_refused(settings, steps, tmp_path):
    sweep(line(**settings), tmp_path)
    with pytest.raises(lk.ConfigError, match="the steps"):
        sweep(line(**settings, steps=steps), tmp_path)


def test_more_steps_at_the_same_rates_resume(train, tmp_path):
    sweep(line(warmup=2), tmp_path / "sweep")
    longer = line(warmup=2, steps=6)
    assert sweep(longer, tmp_path / "sweep").metrics.loss.tolist() == train(longer).metrics.loss.tolist()


def reading(value):
    cell = {"__name__": "__main__", "RULE": value}
    exec("def loss(model, rows): return model(rows[:, :1]).mean() + len([RULE])", cell)
    return cell["loss"]


@pytest.mark.parametrize("taken", [4, 2])
def test_changed_pattern_is_refused(taken, tmp_path):
    experiment = line(loss=reading(re.compile("yes")))
    with lk.Trainer(experiment, tmp_path / "run", device="cpu") as trainer:
        trainer.train(taken)
    with pytest.raises(lk.ConfigError, match="reads RULE, which changed"):
        sweep(line(loss=reading(re.compile("no"))), tmp_path)
    assert len(sweep(line(loss=reading(re.compile("yes"))), tmp_path).metrics) == 4


LIBRARY_OBJECTS = {
    "pattern": lambda n: re.compile("a" * n),
    "pattern's method": lambda n: re.compile("a" * n).search,
    "frame": lambda n: pd.DataFrame({"word": ["a", "b"], "points": [1.0, n], "list": [[], [object()]]}),
    "frame's labels": lambda n: pd.DataFrame({n: [1.0]}),
    "series": lambda n: pd.Series([1, 2], index=["a", "b" * n]),
    "date": lambda n: datetime.date(2020, 1, n),
    "decimal": decimal.Decimal,
    "fraction": fractions.Fraction,
    "deque": lambda n: deque([n]),
    "generator": np.random.default_rng,
}


@pytest.mark.parametrize("kind", LIBRARY_OBJECTS)
def test_digest_follows_the_private_state_of_a_library_object(kind):
    first, same, other = (code_digests(reading(LIBRARY_OBJECTS[kind](n)), private=True) for n in (1, 1, 2))
    assert first == same != other


def test_using_an_object_does_not_change_its_digest():
    frame = pd.DataFrame({"a": [1.0]})
    frame["b"] = 2.0
    tokenizer = transformers.AutoTokenizer.from_pretrained(lk.bundled("tiny-decoder"))
    loss = reading((frame, tokenizer, random.choice, random.random, np.random.rand))
    before = code_digests(loss, private=True)
    tokenizer("Some words", truncation=True, max_length=2)
    frame.sum(), frame.loc[0, "a"], random.random(), np.random.rand()
    assert code_digests(loss, private=True) == before


def test_compare_follows_best_in_direction_and_in_step(train):
    metrics = {"gap": lambda model, rows: (model(rows[:, :1]) - rows[:, 1:]).abs().mean()}
    experiment = line(metrics=metrics, eval_every=1, best="min gap")
    view = lk.compare([train(experiment.replace(lr=lr), str(lr)) for lr in (0.04, 0.25)])
    assert "lr=0.25 has the lowest held-out gap, 0" in view.text()
    assert view.data["best_step"].tolist() == [4, 1]


def test_compare_names_no_winner_for_a_metric_with_no_direction(train):
    experiment = line(metrics={"error": lambda model, rows: model(rows[:, :1]).mean()})
    text = lk.compare([train(experiment.replace(lr=lr), str(lr)) for lr in (0.04, 0.25)]).text(metric="error")
    assert text.splitlines()[0] == "A comparison of 2 runs" and 'best="min error"' in text
