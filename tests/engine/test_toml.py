import pytest
import toy
from toy_experiment import toy_experiment

import lorakit as lk


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("q,a\n" + "1,2\n" * 10)
    return lk.Experiment(
        lk.Pretrained("org/model", revision="v1", attention_dropout=0.1),
        lk.Data("rows.csv", eval=0.1, prompt="q", response="a"),
        lora=lk.LoRA(rank=4, targets=["q_proj"], rank_pattern={r"0\..*": 2}),
        layout=lk.Layout(shard="auto", tensor=2, tensor_plan=toy.PLAN, blocks=["Block"]),
        max_grad_norm=None,
        metrics={"again": toy.summed_loss},
        metadata={"tags": ["a"], "empty": {}},
    )


@pytest.mark.parametrize("file", ["exp.toml", "nested/exp.toml"])
def test_experiment_comes_back_equal(experiment, file):
    for each in (experiment, experiment.replace(model=toy.Toy, loss=toy.summed_loss, lora=None)):
        each.save(file)
        assert lk.Experiment.load(file) == each


def test_paths_are_found_beside_the_file_from_anywhere(experiment, tmp_path, monkeypatch):
    experiment.save("nested/exp.toml")
    monkeypatch.chdir(tmp_path / "nested")
    assert (
        lk.Experiment.load("exp.toml").data.rows().values.tolist()
        == experiment.replace(data=lk.Data(tmp_path / "rows.csv", eval=0.1, prompt="q", response="a"))
        .data.rows()
        .values.tolist()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_file_saved_on_windows_reads_alike(experiment, encoding, tmp_path):
    experiment.save("exp.toml")
    (tmp_path / "exp.toml").write_text((tmp_path / "exp.toml").read_text(), encoding=encoding, newline="\r\n")
    assert lk.Experiment.load("exp.toml") == experiment


def test_what_a_file_cannot_name_is_refused(experiment, tmp_path):
    with pytest.raises(lk.ConfigError, match=r"loss is a function from a cell.*\.py file"):
        experiment.replace(loss=lambda model, batch: 0).save("exp.toml")
    with pytest.raises(lk.ConfigError, match="data is held in memory"):
        toy_experiment().save("exp.toml")
    assert not (tmp_path / "exp.toml").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = "m"\nstep = 3\n[data]\ntrain = "f"', "no setting 'step'. Nearest: steps"),
        ('model = "m"\nlearning_rate = 0.1\n[data]\ntrain = "f"', "Nearest: lr"),
        ('model = "m"\n[data]\ntrain = "f"\n[lora]\nr = 3', "LoRA has no setting 'r'"),
        ('model = "m"', "needs the setting 'data'"),
        ('model = "absent:build"', "can't import 'absent:build'"),
        ("model = ", "as TOML: Invalid value"),
    ],
)
def test_bad_file_is_named_with_its_fault(text, message, tmp_path):
    (tmp_path / "exp.toml").write_text(text)
    with pytest.raises(lk.ConfigError, match=message):
        lk.Experiment.load(tmp_path / "exp.toml")
