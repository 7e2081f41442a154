"""A stored run of each format version, which every later lorakit must open whole and resume."""

import json
import shutil
from pathlib import Path

import pytest
import stored_runs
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
        assert set(view.data["rank"]) == {0, 1} and "image/png" in view.picture()[0]

    train(experiment, resume=True)
    for weights in ("live", "ema", lk.PostHoc(0.1)):
        toy.assert_matches(run.adapter(weights)[name], expected[f"{weights} at 4"])


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    """`stored_run(fixtures, name)` is a copy of that run, its experiment, and what was measured then."""
    monkeypatch.chdir(tmp_path)

    def copied(fixtures, name):
        folder = FIXTURES / fixtures
        experiment = stored_runs.experiment(name, folder)
        run = lk.Run(shutil.copytree(folder / name, "run"), experiment=experiment)
        return run, experiment, json.loads((folder / f"{name}.json").read_text())

    return copied


@pytest.mark.parametrize(
    ("fixtures", "name"),
    [
        *(("text-runs-628e192", name) for name in ("instruction", "multimodal")),
        *(("text-runs-9253315", name) for name in ("instruction", "scores", "documents")),
        *(("media-runs-format-1", name) for name in stored_runs.MEDIA),
    ],
)
def test_run_of_each_task_and_release_evaluates_exports_and_resumes_as_it_did(
    fixtures, name, stored_run, train, capsys
):
    if name == "multimodal":
        pytest.importorskip("transformers.models.qwen3_5")
    run, experiment, expected = stored_run(fixtures, name)
    assert run.evaluate() == pytest.approx(expected["evaluation"], abs=1e-4)
    assert "data has changed" not in capsys.readouterr().out
    assert list(run.export("adapter").glob("*.safetensors"))
    if name == "diffusion":
        assert "data:image/" in run.report("report.html").read_text() and run.samples.step.tolist() == [2]
    resumed = train(experiment.replace(steps=4), resume=True)
    assert resumed.metrics.loss.tolist() == pytest.approx(expected["losses"], abs=1e-4)
    stored = json.loads((FIXTURES / fixtures / name / "run.json").read_text())
    again = train(experiment.replace(steps=5), resume=True)  # The first resume wrote run.json anew.
    assert json.loads((again.path / "run.json").read_text())["data"]["counts"] == stored["data"]["counts"]


@pytest.mark.parametrize("commit", ["628e192", "9253315"])
def test_text_run_of_each_release_notices_an_edited_row(commit, stored_run, train):
    _, experiment, _ = stored_run(f"text-runs-{commit}", "instruction")
    Path("rows.json").write_text(Path("rows.json").read_text().replace("Count to 5", "Count to 9"))
    with pytest.raises(lk.ConfigError, match="training data has changed"):
        train(experiment.replace(steps=4), resume=True)


def test_run_whose_rows_now_give_other_tokens_opens_and_says_how_to_go_on(stored_run, train):
    run, experiment, _ = stored_run("text-runs-628e192", "chat")  # That release read no system column.
    assert run.evaluate()["examples"] == 2
    with pytest.raises(lk.ConfigError, match=r"training data has changed.*adapter="):
        train(experiment.replace(steps=4), resume=True)
    assert train(experiment.replace(adapter=run.export("adapter")), "next").status == "finished"


def steered_experiment():
    """It made the steered fixture, stopped after 2 steps. Its model is a copy of the bundled one."""
    pairs = [{"q": f"Count to {n}.", "good": "one two", "bad": "no"} for n in range(4)]
    return lk.Experiment(
        lk.Pretrained("base", quantize="nf4"),
        lk.Data(pairs, eval=pairs[:2], prompt="q", chosen="good", rejected="bad"),
        lora=lk.LoRA(rank=1, targets=["q_proj"]),
        steps=4,
        batch_size=2,
        lr=1e-2,
        eval_every=1,
        best="min loss",
        samples=1,
    )


def test_stored_run_with_pairs_four_bits_and_a_held_rate_opens_and_resumes(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(lk.bundled("tiny-decoder"), "base")
    folder = FIXTURES / "steered-run-format-1"
    run = lk.Run(shutil.copytree(folder / "run", tmp_path / "run"), experiment=steered_experiment())
    assert run.samples.step.tolist() == [1, 2] and run.at("best").checkpoints == [1, 2]
    assert "4-bit" in run.shards().text() and "in backward" in run.timeline().html(module="model.layers.1")
    assert run.evaluate()["loss"] == pytest.approx(run.evals.loss.iloc[-1], abs=1e-4)
    resumed = train(steered_experiment(), resume=True).metrics
    expected = json.loads((folder / "losses.json").read_text())
    assert resumed.loss.tolist() == pytest.approx(expected, abs=1e-4) and set(resumed.lr) == {0.02}
