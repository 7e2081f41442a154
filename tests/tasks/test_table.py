"""A new task is an encoder, an objective and an entry in the table."""

import numpy as np
import pytest
import torch

import lorakit as lk
from lorakit.engine.objective import Objective
from lorakit.tasks import table
from lorakit.tasks.columns import as_score
from lorakit.tasks.encoder import Encoded, Encoder


class Doubling(Encoder):
    """Learns to double a number."""

    kind = "doubling"
    takes = (("score",),)
    readers = {"score": as_score}  # noqa: RUF012
    answers = "predict"

    def encode(self, rows):
        return [Encoded([{"x": np.array([row["score"]], np.float32)}]) for row in rows]

    def objective(self):
        return SquaredError()


class SquaredError(Objective):
    def collate(self, examples):
        return torch.tensor(np.stack([example["x"] for example in examples]))

    def loss(self, model, batch):
        return (model(batch) - 2 * batch).square().sum(), len(batch)

    def answer(self, model, inputs):
        return model(torch.tensor(inputs)[:, None])[:, 0].tolist()


def line():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def test_a_task_on_floats_trains_predicts_and_reopens(train, monkeypatch):
    monkeypatch.setattr(table, "TASKS", [*table.TASKS, Doubling])
    rows = [{"x": 0.5}, {"x": 1.5}]
    settings = {
        "lora": None,
        "optimizer": "sgd",
        "lr": 0.1,
        "max_grad_norm": None,
        "steps": 1,
        "batch_size": 2,
    }
    experiment = lk.Experiment(
        line, lk.Data(rows, eval=rows, score="x"), layout=lk.Layout(replicate=2), **settings
    )
    run = lk.Run(train(experiment).path, experiment=experiment)
    # The mean of x * x is 1.25, so the gradient at zero is -5, and the weight becomes 0.5.
    assert run.predict([1.0, 3.0]) == pytest.approx([0.5, 1.5])
    assert run.evaluate() == pytest.approx({"loss": 1.5**2 * 1.25, "examples": 2})
    assert "Examples per second" in run.report(run.path / "report.html").read_text()
    assert repr(experiment.data.preview(line)).startswith("The first 2 of 2 training examples.\n")
