"""A stored run of each format version, which every later lorakit must open whole and resume."""

import shutil
from pathlib import Path

import pytest
import torch
import toy
from safetensors.torch import load_file
from toy_experiment import stateful_experiment

import lorakit as lk

FIXTURES = Path(__file__).parents[1] / "fixtures"


def stored_experiment(folder):
    """The experiment that made the fixture, stopped after 2 of its 4 steps. It draws no random numbers."""
    rows = [((torch.arange(6) * i) % toy.VOCAB, (torch.arange(6) + i) % toy.VOCAB) for i in range(21)]
    return stateful_experiment(
        weights=load_file(folder / "base.safetensors"),
        data=lk.Data(rows, eval=rows[:5]),
        lora=lk.LoRA(rank=2, alpha=4, targets=["up", "down"]),
        steps=4,
        save_every=2,
        eval_every=2,
    )


@pytest.mark.parametrize("version", [1])
def test_stored_run_opens_whole_and_resumes(version, train, tmp_path):
    folder = FIXTURES / f"run-format-{version}"
    experiment, expected = stored_experiment(folder), load_file(folder / "expected.safetensors")
    run = lk.Run(shutil.copytree(folder / "run", tmp_path / "run"), experiment=experiment)
    name = "layers.0.up.lora_B"
    assert (run.status, run.metrics.step.tolist()) == ("stopped", [1, 2])
    toy.assert_equal(run.adapter()[name], expected["live at 2"])
    toy.assert_matches(run.evaluate(weights="ema")["loss"], float(run.evals.loss.iloc[-1]))
    for view in (run.shards(), run.gradients(), run.drift(), run.timeline(), run.memory()):
        assert set(view.data["rank"]) == {0, 1} and view.figure().axes

    train(experiment, resume=True)
    for weights in ("live", "ema", lk.PostHoc(0.1)):
        toy.assert_matches(run.adapter(weights)[name], expected[f"{weights} at 4"])
