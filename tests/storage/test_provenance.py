"""A run notices a change in what it was made from, and goes on rightly, refuses, or says so."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import toy
from safetensors.torch import load_file, save_file
from toy_experiment import slow_loss, stateful_experiment, toy_experiment, wait_until

import lorakit as lk
from lorakit.storage.code_digest import code_digests
from lorakit.storage.digests import base_digest

CELL = """
import dataclasses, functools, torch
from torch import nn
BETA, UNREAD, WEIGHTS = 0.1, 1, torch.ones(4)
@dataclasses.dataclass
class Options:
    power: int = 2
OPTIONS = Options()
class Base(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * 1.0
class Net(Base):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
@torch.no_grad()
def target(x):
    return (x * WEIGHTS)[:, :1]
def loss(model, x):
    return (model(x) - BETA * target(x)).pow(OPTIONS.power).mean()  # a comment
"""
EDITS = {
    "class": ("Tanh", "ReLU", "model was edited"),
    "parent class": ("* 1.0", "* 2.0", "model was edited"),
    "global": ("0.1", "5.0", "loss reads BETA"),
    "helper": ("[:, :1]", "[:, 1:2]", "loss reads target"),
    "helper's tensor": ("ones(4)", "zeros(4)", "loss reads WEIGHTS"),
    "object": ("Options()", "Options(4)", "loss reads OPTIONS"),
    "loss": (".mean()", ".sum()", "loss was edited"),
}


def from_cell(source):
    exec(source, cell := {"__name__": "__main__"})
    points = torch.linspace(-1, 1, 64).view(16, 4)
    return lk.Experiment(
        cell["Net"], lk.Data(points, eval=points), loss=cell["loss"], lora=lk.LoRA(2), steps=2
    )


def rows_file(file, count):
    rows = ({"q": f"Meet Eva on day {day}.", "a": f"day {day}"} for day in range(count))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def on_files(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    data = lk.Data(rows_file(tmp_path / "rows.jsonl", 20), eval=0.25, prompt="q", response="a")
    return lk.Experiment(base, data, steps=2, lr=1e-2)


@pytest.mark.parametrize("edit", EDITS)
def test_edited_cell_is_refused_by_a_sweep_and_said_by_evaluate_and_resume(edit, tmp_path, capsys):
    old, new, said = EDITS[edit]
    (run,) = lk.sweep(from_cell(CELL), {"lr": [0.01]}, tmp_path, device="cpu")
    edited = from_cell(CELL.replace(old, new))
    with pytest.raises(lk.ConfigError, match=f"{said}|another loss" if edit == "loss" else said):
        lk.sweep(edited, {"lr": [0.01]}, tmp_path, device="cpu")
    lk.Run(run.path, experiment=edited).evaluate()
    assert said in capsys.readouterr().out
    lk.train(edited.replace(steps=3), run.path, device="cpu", resume=True)
    assert said in capsys.readouterr().out


def test_cell_that_is_run_again_or_only_commented_is_the_same(tmp_path, capsys):
    lk.sweep(from_cell(CELL), {"lr": [0.01]}, tmp_path, device="cpu")
    cosmetic = from_cell("\n\n" + CELL.replace("a comment", "another").replace("0.1, 1,", "0.1, 2,"))
    (run,) = lk.sweep(cosmetic, {"lr": [0.01]}, tmp_path, device="cpu")
    run.evaluate()
    assert capsys.readouterr().out.endswith("is finished already.\n")


def test_code_digest_is_the_same_in_another_process(two_ranks):
    def digests():
        experiment = from_cell(CELL)
        return code_digests(experiment.model), code_digests(experiment.loss)

    assert two_ranks.run(digests) == [digests()] * 2


def test_one_changed_row_of_an_own_dataset_is_refused(train):
    experiment = from_cell(CELL).replace(data=torch.randn(1000, 4))
    train(experiment)
    experiment.data[1, 0] += 1
    with pytest.raises(lk.ConfigError, match="training data has changed"):
        train(experiment.replace(steps=3), resume=True)


def test_changed_split_is_refused_and_a_changed_held_out_file_is_said(on_files, train, tmp_path, capsys):
    split = train(on_files, "split")
    held_out = rows_file(tmp_path / "test.jsonl", 3)
    apart = train(on_files.replace(data=lk.Data(on_files.data.train, held_out, prompt="q", response="a")))
    assert apart.evaluate()["examples"] == 3 and "held-out" not in capsys.readouterr().out
    rows_file(tmp_path / "rows.jsonl", 21), rows_file(held_out, 4)
    with pytest.raises(lk.DataError, match="may hold out rows that were trained on"):
        lk.Run(split.path).evaluate()
    assert apart.evaluate()["examples"] == 4 and "held-out data has changed" in capsys.readouterr().out


def test_changed_config_is_refused(on_files, train):
    run, file = train(on_files), Path(on_files.model, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.1}))
    for use in (run.evaluate, run.model, lambda: train(on_files.replace(steps=3), resume=True)):
        with pytest.raises(lk.ConfigError, match=r"rms_norm_eps was .* and is now 0\.1"):
            use()


def test_reordered_base_is_refused_and_said_for_the_base_alone(on_files, tmp_path, capsys):
    (run,), file = lk.sweep(on_files, {}, tmp_path, device="cpu"), Path(on_files.model, "model.safetensors")
    weights = load_file(file)
    name = "model.layers.0.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].flip(0)}, file.with_suffix(".new"), {"format": "pt"})
    file.with_suffix(".new").replace(file)
    with pytest.raises(lk.ConfigError, match="base model has changed"):
        run.evaluate()
    with pytest.raises(lk.ConfigError, match="weights were written anew"):
        lk.sweep(on_files, {}, tmp_path, device="cpu")
    run.evaluate(weights="base")
    assert "weights were written anew" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8])
def test_base_digest_sees_every_swap_of_two_elements(dtype):
    def digest(values):
        return base_digest(torch.nn.ParameterList([torch.nn.Parameter(values.view(2, 2, 3), False)]))

    values, digests = torch.arange(12).to(dtype), set()
    for first, second in torch.combinations(torch.arange(12)).tolist():
        swapped = values.clone()
        swapped[[first, second]] = values[[second, first]]
        digests.add(digest(swapped))
    assert len(digests - {digest(values)}) == 66


def test_relative_paths_stay_those_of_the_directory_that_trained(on_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = lk.Data("rows.jsonl", eval="rows.jsonl", prompt="q", response="a")
    run = lk.train(on_files.replace(model="base", data=data), "run", device="cpu")
    before = run.evaluate()
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    rows_file(Path("rows.jsonl"), 3)
    assert run.evaluate() == lk.Run(run.path).evaluate() == before


def test_missing_parts_of_the_folder_are_said_or_refused(train, capsys):
    experiment = stateful_experiment(save_every=6)
    run = train(experiment)
    next((run.path / "snapshots").glob("*3.safetensors")).unlink()
    with pytest.raises(lk.CheckpointError, match="updates 3 are missing"):
        run.adapter(lk.PostHoc(0.1))
    shutil.rmtree(run.path / "checkpoints/step-00000012")
    run.adapter()
    assert "step 12 is gone, so this uses that of step 6" in capsys.readouterr().out
    shutil.rmtree(run.path / "records")
    train(experiment, resume=True)
    assert "metrics of 6 earlier steps are missing" in capsys.readouterr().out
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(lk.CheckpointError, match="checkpoints are gone"):
        train(experiment, resume=True)
    assert len(run.metrics) == 6


def test_lora_beside_an_adapter_counts_even_if_it_is_the_default(on_files, train, tmp_path):
    adapter = train(on_files.replace(lora=lk.LoRA(rank=3)), "first").export(tmp_path / "adapter")
    unset, explicit = on_files.replace(adapter=adapter), on_files.replace(adapter=adapter, lora=lk.LoRA())
    unset.save(tmp_path / "unset.toml"), explicit.save(tmp_path / "explicit.toml")
    for experiment in (explicit, lk.Experiment.load(tmp_path / "explicit.toml")):
        with pytest.raises(lk.CheckpointError, match="same rank"):
            train(experiment)
    run = train(lk.Experiment.load(tmp_path / "unset.toml"))
    assert json.loads((run.path / "run.json").read_text())["experiment"]["lora"]["rank"] == 3
    assert lk.Run(run.path).evaluate() == run.evaluate()
    assert len(train(unset.replace(steps=3), resume=True).metrics) == 3


@pytest.mark.parametrize("keep", [None, 1])
def test_result_asked_for_during_a_run_waits_and_says_so(keep, train, capsys):
    run = train(stateful_experiment(loss=slow_loss, steps=30, save_every=2, keep=keep), wait=False)
    wait_until(lambda: len(run.metrics) > 3)
    found = run.evaluate()
    assert "waits for them" in capsys.readouterr().out
    assert found == run.wait().evaluate()


def test_a_share_of_an_epoch_is_not_rounded_up_by_floats():
    assert toy_experiment(epochs=1.1).last_step(100 * 8) == 110
    assert toy_experiment(epochs=1.101).last_step(100 * 8) == 111


def test_norm_that_the_user_froze_keeps_its_statistics(train):
    def build():
        return torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4).eval(), torch.nn.BatchNorm1d(4)
        )

    model = train(from_cell(CELL).replace(model=build, lora=None, steps=3, eval_every=1)).model()
    toy.assert_equal([model[1].num_batches_tracked.item(), model[2].num_batches_tracked.item()], [0, 3])
