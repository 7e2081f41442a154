"""A stored run of each format version, which every later lorakit must open whole and resume."""

import dataclasses
import json
import shutil
from pathlib import Path

import causal_families
import pytest
import torch
import toy
import transformers
from safetensors.torch import load_file
from tiny_models import byte_tokenizer
from toy_experiment import stateful_experiment

import lorakit as lk
from lorakit.storage.settings import describe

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


def as_the_first_release_wrote_it(run, **entries):
    info = json.loads((run.path / "run.json").read_text()) | entries
    for table, key in ((info, "made_from"), (info["data"], "all_rows"), (info["data"], "held_out")):
        del table[key]
    (run.path / "run.json").write_text(json.dumps(info))
    return lk.Run(run.path)


def test_run_whose_tokens_have_changed_opens_and_says_how_to_go_on(tiny, train, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "rows.json").write_text(json.dumps([{"messages": chat, "system": "Be brief."}] * 4))
    data = lk.Data(tmp_path / "rows.json", eval=0.25, messages="messages")
    experiment = lk.Experiment(tiny("qwen2"), data, steps=1)
    # That release read no system column.
    run = train(experiment.replace(data=dataclasses.replace(data, system="")))
    run = as_the_first_release_wrote_it(run, experiment=describe(experiment))
    assert run.evaluate()["examples"] == 1
    with pytest.raises(lk.ConfigError, match=r"other tokens.*system columns.*adapter='adapter'"):
        train(experiment.replace(steps=2), resume=True)
    assert train(experiment.replace(adapter=run.export(tmp_path / "adapter")), "next").status == "finished"


def test_run_keeps_the_class_and_the_layers_that_it_trained(train, tmp_path):
    config = causal_families.tiny_config("qwen3_5")
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    byte_tokenizer("llama").save_pretrained(tmp_path / "base")
    rows = [{"text": "One, two."}] * 2
    experiment = lk.Experiment(tmp_path / "base", lk.Data(rows, text="text"), steps=1)
    as_it_was = lk.Pretrained(tmp_path / "base", model_class="AutoModelForCausalLM")
    run = train(experiment.replace(model=as_it_was, lora=lk.LoRA(exclude=["up_proj"])))
    expected = run.evaluate(rows)
    assert as_the_first_release_wrote_it(run, experiment=describe(experiment)).evaluate(rows) == expected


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
