import json
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import toy
from safetensors.torch import save_file
from tiers import only_in_full
from toy_experiment import slow_loss, toy_experiment, wait_until

import lorakit as lk

LAYOUTS = [
    lk.Layout(),
    lk.Layout(replicate=2),
    lk.Layout(shard=2),
    lk.Layout(shard=3, adapters="replicated", recompute=True),
    lk.Layout(shard=4),
    lk.Layout(replicate=2, shard=2),
    lk.Layout(shard=2, tensor=2, tensor_plan=toy.PLAN),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
@pytest.mark.parametrize("micro_batch_size", [3, *only_in_full(None)])
def test_every_layout_follows_the_oracle(layout, micro_batch_size, train):
    # The third batch has one example, so most ranks have none, and the second has no label on rank 0.
    rows = toy.examples(17, unlabelled=range(8, 12))
    run = train(
        toy_experiment(
            data=rows, layout=layout, micro_batch_size=micro_batch_size, max_grad_norm=0.5, ema=0.5
        )
    )
    weights, sgd = toy.adapted_weights(), partial(torch.optim.SGD, lr=0.1)
    expected = toy.oracle(weights, rows, batch_size=8, steps=5, make_optimizer=sgd, max_norm=0.5)
    assert (run.status, run.metrics.step.tolist()) == ("finished", [1, 2, 3, 4, 5])
    toy.assert_matches(run.metrics.loss.tolist(), [step["loss"] for step in expected])
    toy.assert_matches(run.metrics.grad_norm.tolist(), [step["norm"] for step in expected])
    toy.assert_matches(run.adapter(), expected[-1]["weights"])
    for step in expected:
        weights = {name: (weights[name] + value) / 2 for name, value in step["weights"].items()}
    toy.assert_matches(run.adapter("ema"), weights)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_adamw_with_a_schedule_follows_the_oracle(schedule, shares, train):
    run = train(toy_experiment(optimizer="adamw", lr=0.01, weight_decay=0.1, warmup=2, schedule=schedule))
    adamw = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    options = {"make_optimizer": adamw, "max_norm": 1.0, "rate": lambda step: shares[step - 1]}
    expected = toy.oracle(toy.adapted_weights(), toy.examples(21), batch_size=8, steps=5, **options)
    assert run.metrics.lr.tolist() == pytest.approx([0.01 * share for share in shares])
    toy.assert_matches(run.adapter(), expected[-1]["weights"])


def test_full_fine_tuning_follows_the_oracle_and_exports_a_whole_model(train, tmp_path):
    run = train(toy_experiment(lora=None, weights=None, micro_batch_size=2, max_grad_norm=None))
    sgd = partial(torch.optim.SGD, lr=0.1)
    expected = toy.oracle(
        toy.seeded().state_dict(), toy.examples(21), batch_size=8, steps=5, make_optimizer=sgd
    )
    model = toy.Toy()
    lk.load_weights(model, run.export(tmp_path / "whole"))
    toy.assert_matches(dict(model.state_dict()), expected[-1]["weights"])


def test_mean_loss_is_weighed_by_its_rows_and_gets_at_most_a_micro_batch(train):
    def mean_loss(model, batch):
        assert len(batch[0]) <= 2 or lk.world_size() == 1
        return model(batch[0]).square().mean()

    experiment = toy_experiment(loss=mean_loss, batch_size=7, steps=None, epochs=2)
    alone = train(experiment.replace(layout=lk.Layout()), "alone")
    assert len(alone.metrics) == 6
    toy.assert_matches(train(experiment.replace(micro_batch_size=2)).adapter(), alone.adapter())


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[3], LAYOUTS[6]], ids=repr)
def test_evaluation_counts_each_example_once(layout, train):
    held_out = toy.examples(10)
    metrics = {"first_token": lambda model, batch: batch[0][:, 0].float().mean()}
    run = train(
        toy_experiment(
            data=lk.Data(toy.examples(21), eval=held_out), layout=layout, metrics=metrics, eval_every=2
        )
    )
    batch = torch.utils.data.default_collate(held_out)
    for weights in ("base", "live"):
        total, count = toy.summed_loss(run.model(weights), batch)
        expected = {
            "loss": total.item() / count,
            "first_token": batch[0][:, 0].float().mean().item(),
            "examples": 10,
        }
        toy.assert_matches(run.evaluate(weights=weights), expected)
    assert run.evals.step.tolist() == [2, 4, 5]
    toy.assert_matches(float(run.evals.loss.iloc[-1]), expected["loss"])


def test_evaluating_changes_no_result(train):
    def noisy(model, batch):
        total, count = toy.summed_loss(model, batch)
        return total * torch.rand(()), count

    experiment = toy_experiment(data=lk.Data(toy.examples(21), eval=0.2), loss=noisy, ema=0.5)
    toy.assert_equal(train(experiment.replace(eval_every=1)).adapter(), train(experiment, "quiet").adapter())


def test_callbacks_get_each_step_once_and_may_fail(train):
    seen = []
    with pytest.warns(UserWarning, match="ZeroDivisionError.* at step 1"):
        run = train(
            toy_experiment(data=lk.Data(toy.examples(21), eval=0.2), eval_every=2),
            callbacks=[lambda row: 1 / 0, seen.append],
        )
    assert [row["loss"] for row in seen] == run.metrics.loss.tolist()
    assert [(row["step"], row["eval_loss"]) for row in seen if "eval_loss" in row] == list(
        zip(run.evals.step, run.evals.loss, strict=True)
    )


def test_run_in_the_background_has_one_writer_and_stops_with_a_checkpoint(train):
    experiment = toy_experiment(loss=slow_loss, steps=10_000)
    run = train(experiment, wait=False)
    assert run.status == "running"
    wait_until(lambda: len(run.metrics) >= 2)
    with pytest.raises(lk.ConfigError, match="another process is writing"):
        train(experiment, resume=True)
    lk.Run(run.path).stop()
    assert run.wait(60).status == "stopped"
    last = len(run.metrics)
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == [f"step-{last:08d}"]
    assert run.gradients().data.step.max() == last


def test_folder_with_a_run_needs_resume_or_overwrite(train):
    run = train(toy_experiment())
    (run.path / "notes.txt").write_text("mine")
    before = run.adapter()
    with pytest.raises(lk.ConfigError, match="already holds a run"):
        train(toy_experiment())
    with pytest.raises(lk.ConfigError, match="no layer matches"):
        train(toy_experiment(lora=lk.LoRA(targets=["upp"])), overwrite=True)
    assert (run.status, len(run.metrics)) == ("finished", 5)
    toy.assert_equal(run.adapter(), before)
    assert len(train(toy_experiment(steps=2), overwrite=True).metrics) == 2
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-00000002"]
    assert (run.path / "notes.txt").read_text() == "mine"


def test_default_folders_are_new_ones_under_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [lk.train(toy_experiment(steps=1), device="cpu") for _ in range(2)]
    assert sorted(run.path for run in runs) == sorted((tmp_path / "runs").iterdir())


def test_users_error_reaches_the_caller_and_leaves_no_folder(train, tmp_path):
    with pytest.raises(lk.RankError, match="ZeroDivisionError"):
        train(toy_experiment(loss=lambda model, batch: 1 / 0))
    assert not list(tmp_path.iterdir())
    run = train(toy_experiment(lora=lk.LoRA(targets=["upp"])), wait=False)
    with pytest.raises(lk.ConfigError, match="Nearest: up"):
        run.wait()
    assert run.status == "failed"


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(train, tmp_path):
    def loss(model, batch):
        total, count = toy.summed_loss(model, batch)
        return total * (math.nan if len(batch[0]) < 4 and lk.rank() == 1 else 1), count

    with pytest.raises(lk.LorakitError, match="loss turned NaN at step 3"):
        train(toy_experiment(loss=loss, save_every=1, keep=1))
    run = lk.Run(tmp_path / "run")
    assert run.status == "failed"
    toy.assert_equal(run.adapter(), train(toy_experiment(steps=2), "good").adapter())


def test_reopened_run_asks_for_its_functions_and_runs_no_code(train, tmp_path):
    experiment = toy_experiment(data=lk.Data(toy.examples(21), eval=0.2))
    run = train(experiment)
    reopened = lk.Run(run.path)
    toy.assert_equal(reopened.adapter(), run.adapter())
    assert (reopened.export(tmp_path / "adapter") / "adapter_config.json").exists()
    with pytest.raises(lk.ConfigError, match=r"model, .*experiment=exp"):
        reopened.evaluate()
    assert lk.Run(run.path, experiment=experiment).evaluate() == run.evaluate()
    info = json.loads((run.path / "run.json").read_text())
    (run.path / "run.json").write_text(json.dumps(info | {"lorakit_run_format": 2}))
    with pytest.raises(lk.CheckpointError, match=r"format 2.*Upgrade"):
        lk.Run(run.path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 1}, "can't feed 2 data ranks"),
        ({"steps": 2, "epochs": 1}, "Give one of them"),
        ({"lr": "1e-3"}, "lr must be a number"),
        ({"precision": "fp8"}, "'bf16-mixed', not 'fp8'"),
        ({"ema": 1.0}, "below 1"),
        ({"data": "train.jsonl"}, r"lk\.Data\(file"),
        ({"model": toy.Toy()}, "Pass a function"),
        ({"metadata": {"when": object()}}, "metadata must be"),
        ({"step": 3}, "Nearest: steps"),
    ],
)
def test_bad_experiment_is_refused_when_it_is_made(changes, message):
    with pytest.raises(lk.ConfigError, match=message):
        toy_experiment(**changes)


def test_sweep_survives_a_failure_and_skips_what_is_finished(tmp_path, two_ranks):
    experiment, pids = toy_experiment(weights=None), two_ranks.pids
    grid = {"lora.targets": [["upp"], ["up"]], "lr": [0.1, 0.2]}
    runs = lk.sweep(experiment, grid, tmp_path, device="cpu")
    assert [run.status for run in runs] == ["failed", "failed", "finished", "finished"]
    assert [run.metrics.lr[0] for run in runs[2:]] == [0.1, 0.2]
    assert two_ranks.pids == pids
    written = (runs[2].path / "run.json").stat().st_mtime_ns
    again = lk.sweep(experiment, grid, tmp_path, device="cpu")
    assert [run.path for run in again] == [run.path for run in runs]
    assert (runs[2].path / "run.json").stat().st_mtime_ns == written
    assert len(lk.compare(again).data) == 4
    with pytest.raises(lk.ConfigError, match=r"weight_decay was 0\.0 and is now 0\.1"):
        lk.sweep(experiment.replace(weight_decay=0.1), grid, tmp_path, device="cpu")
    with pytest.raises(lk.ConfigError, match="Nearest: rank"):
        lk.sweep(experiment, {"lora.rnk": [1]}, tmp_path)


def test_sweep_tells_functions_of_one_name_apart_and_takes_numpy_values(tmp_path):
    optimizers = [lambda p: torch.optim.SGD(p, lr=0.1), lambda p: torch.optim.SGD(p, lr=0.2)]
    grid = {"optimizer": optimizers, "lora.rank": np.array([3])}
    runs = lk.sweep(toy_experiment(weights=None, steps=1), grid, tmp_path, device="cpu")
    assert [run.metrics.lr[0] for run in runs] == [0.1, 0.2]


def test_run_refuses_another_scale_and_an_export_over_its_base(train, tmp_path):
    (tmp_path / "base").mkdir()
    save_file(toy.adapted_weights(), tmp_path / "base/model.safetensors")
    experiment = toy_experiment(weights=tmp_path / "base/model.safetensors", steps=1)
    run = train(experiment)
    with pytest.raises(lk.ConfigError, match="holds the base model"):
        run.export(tmp_path / "base", merge=True)
    with pytest.raises(lk.ConfigError, match="lora_alpha is 4 in"):
        lk.Run(run.path, experiment=experiment.replace(lora=replace(experiment.lora, alpha=8))).model()


def test_run_with_a_damaged_record_is_not_written_over(train):
    run = train(toy_experiment(steps=1))
    (run.path / "run.json").write_text("{")
    with pytest.raises(lk.ConfigError, match="no readable run"):
        train(toy_experiment())
    assert (run.path / "checkpoints/step-00000001/COMPLETE").exists()
