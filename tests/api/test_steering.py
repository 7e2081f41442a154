"""The best step, earlier steps, sample answers, rates and callbacks."""

import pytest
import torch
import toy
from tiers import only_in_full
from toy_experiment import slow_loss, stateful_experiment, toy_experiment

import lorakit as lk
from lorakit.api.cli import main

ROWS = [{"q": f"{n} + 1 =", "a": str(n + 1), "n": n} for n in range(9)]


def overfitting(**changes):
    """Its held-out loss is least at an early step."""
    held_out = [
        (tokens, labels.where(labels < 0, (labels + 1) % toy.VOCAB)) for tokens, labels in toy.examples(5)
    ]
    settings = {"data": lk.Data(toy.examples(21), eval=held_out), "eval_every": 2, "steps": 30, "lr": 0.03}
    return stateful_experiment(**settings | {"schedule": "constant", "ema_snapshots": None} | changes)


def live(run):
    return run.evals[run.evals.weights == "live"].set_index("step").loss


def test_best_step_is_saved_kept_and_exported(train, tmp_path):
    run = train(overfitting(best="min loss", keep=1, save_every=3))
    best = live(run).idxmin()
    assert run.checkpoints == [best, 30] and best < 30
    at_best = run.at("best")
    assert at_best.evaluate()["loss"] == live(run)[best] < run.evaluate()["loss"]
    toy.assert_equal(at_best.adapter(), train(overfitting(steps=int(best)), "short").adapter())
    assert main(["export", str(run.path), str(tmp_path / "best"), "--step", "best"]) == 0
    assert f"| step | {best} |" in (tmp_path / "best/README.md").read_text()
    with pytest.raises(lk.ConfigError, match=f"no checkpoint of step 29, only of {best}, 30"):
        run.at(29)


def test_patience_ends_the_run_at_the_same_step_across_a_resume(train):
    whole = train(overfitting(patience=3, keep=1), "whole")
    end = live(whole).idxmin() + 3 * 2
    assert (whole.status, whole.metrics.step.iloc[-1]) == ("finished", end)
    train(overfitting(patience=3, keep=1, steps=int(end) - 2))
    resumed = train(overfitting(patience=3, keep=1), resume=True)
    assert resumed.checkpoints == whole.checkpoints
    toy.assert_equal(resumed.adapter(), whole.adapter())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"best": "max accuracy"}, "names no metric of this run. It has: loss"),
        ({"best": "min loss", "data": toy.examples(4), "eval_every": None}, "best needs held-out data"),
        ({"patience": 2, "eval_every": None}, "Pass eval_every="),
        ({"samples": 2}, "answer held-out prompts"),
        ({"lr_scales": {"lora_C": 2}}, "Nearest: lora_"),
    ],
)
def test_setting_that_cannot_work_is_refused_before_a_step(train, tmp_path, changes, message):
    with pytest.raises(lk.ConfigError, match=message):
        train(overfitting(**changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("family", ["llama", "qwen2", *only_in_full("t5")])
def test_samples_and_grades_change_no_bit_of_the_training(family, tiny, train):
    data = lk.Data(ROWS, eval=ROWS[:3], prompt="Sum: {q}", response="a")
    settings = {"lora": lk.LoRA(dropout=0.2), "layout": lk.Layout(shard=2), "steps": 4, "eval_every": 2}
    # A random decoder never stops by itself, so a short context keeps its answers short.
    plain = lk.Experiment(tiny(family, max_position_embeddings=32), data, **settings)
    run = train(plain.replace(samples=2, grade=lambda answer, row: row["n"] + (len(answer) > 10**6)))
    toy.assert_equal(run.adapter(), train(plain, "plain").adapter())
    assert run.samples.drop(columns="answer").values.tolist() == [
        [step, f"Sum: {n} + 1 =", str(n + 1)] for step in (2, 4) for n in (0, 1)
    ]
    assert run.samples.answer.tolist()[2:] == run.generate(ROWS[:2])
    assert run.evals.grade.tolist() == [1, 1] and run.evaluate(ROWS[4:7])["grade"] == 5


def test_exact_grade_rises_as_the_task_is_learnt(train):
    files = [lk.bundled(f"task/{name}.jsonl") for name in ("train", "test")]
    data = lk.Data(*files, prompt="prompt", response="response", eval_limit=16)
    settings = {"steps": 60, "eval_every": 60, "batch_size": 16, "lr": 5e-3, "grade": "exact", "samples": 16}
    run = train(lk.Experiment(lk.bundled("tiny-decoder"), data, **settings))
    assert run.evals.grade[0] == (run.samples.answer == run.samples.expected).mean() > 0.3
    assert run.evaluate(weights="base")["grade"] == 0


def test_warmup_as_a_share_and_rates_by_name(train):
    assert train(toy_experiment(steps=8, warmup=0.25), "share").metrics.lr.tolist() == [0.05] + [0.1] * 7
    start, one = toy.adapted_weights(), toy_experiment(steps=1, max_grad_norm=None)
    plain, scaled = train(one, "plain").adapter(), train(one.replace(lr_scales={"lora_B": 4})).adapter()
    for name in plain:
        toy.assert_matches(
            scaled[name] - start[name], (plain[name] - start[name]) * (4 if "lora_B" in name else 1)
        )


def test_typo_is_answered_with_the_nearest_name():
    with pytest.raises(lk.ConfigError, match=r"no setting 'warmup_steps'\. Nearest: warmup"):
        lk.Experiment("model", [], warmup_steps=3)


def test_new_settings_go_through_a_toml_file(tmp_path):
    model = lk.Pretrained(
        "name", quantize="nf4", add_tokens=["<a>"], chat_template="{{ 1 }}", model_class="X"
    )
    (tmp_path / "a.csv").touch()
    columns = {"prompt": "p", "chosen": "c", "rejected": "r", "system": "s"}
    data = lk.Data([tmp_path / "a.csv"] * 2, **columns, template_options={"enable_thinking": False})
    settings = {
        "best": "max grade",
        "patience": 2,
        "samples": 3,
        "grade": "exact",
        "beta": 0.2,
        "warmup": 0.1,
    }
    experiment = lk.Experiment(
        model, data, lora=lk.LoRA(experts=True), lr_scales={"lora_B": 16}, micro_batch_size="auto", **settings
    )
    experiment.save(tmp_path / "exp.toml")
    assert lk.Experiment.load(tmp_path / "exp.toml") == experiment


def test_quiet_shows_nothing(train, capfd):
    train(toy_experiment(), quiet=True)
    assert capfd.readouterr() == ("", "")


def test_callback_of_a_saved_step_finds_its_checkpoint_and_cannot_use_the_ranks(train, tmp_path):
    experiment, found = toy_experiment(loss=slow_loss, steps=12, save_every=2), {}

    def look(row):
        found[row["step"]] = row["step"] in lk.Run(tmp_path / "run").checkpoints

    def ask(row):
        lk.Run(tmp_path / "run", experiment=experiment).evaluate(toy.examples(2))

    with pytest.warns(UserWarning, match="lk.Trainer"):
        run = train(experiment, callbacks=[look, ask])
    assert found == {step: step % 2 == 0 for step in range(1, 13)}
    assert run.status == "finished" and all(map(torch.is_tensor, run.adapter().values()))


def test_answers_are_shown_as_text_in_the_report_and_in_compare(tiny, train, tmp_path):
    rows = [{"q": "<script>$\\frac{$", "a": "x"}]
    run = train(lk.Experiment(tiny("llama"), lk.Data(rows, eval=rows, prompt="q", response="a"), samples=1))
    report, compared = run.report(tmp_path / "report.html").read_text(), lk.compare([run])
    assert "At step 1, 0 of 1 answer matched exactly" in report
    assert "&lt;script&gt;$\\frac{$" in report and "<script>" not in report
    assert compared.data.answer[0] == run.samples.answer[0] and "answers '<script>$" in compared.text()
    assert "image/png" in compared.picture()[0]


def test_sweep_takes_the_new_settings(tiny, tmp_path):
    experiment = lk.Experiment(tiny("llama"), lk.Data(ROWS, prompt="q", response="a"), steps=1)
    grid = {"model.quantize": [None, "nf4"], "lr_scales": [{"lora_B": 4}]}
    dense, rounded = lk.sweep(experiment, grid, tmp_path, device="cpu")
    assert "4-bit" in rounded.shards().text() and "4-bit" not in dense.shards().text()
    assert lk.compare([dense, rounded]).data["model.quantize"].tolist()[1] == "nf4"
