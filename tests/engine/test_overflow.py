"""A model that overflows in fp16 goes on in fp32, wherever that happens, and no step is lost."""

import json

import pytest
import torch
import toy
from tiers import only_in_full
from toy_experiment import assert_same_run, stateful_experiment, toy_experiment

import lorakit as lk

#: The token whose embedding is infinite in fp16.
RARE = toy.VOCAB - 1


def precision_of(run):
    return json.loads(max(run.path.glob("checkpoints/step-*/state.json")).read_text())["precision"]


def examples(count, rare_in=None):
    rows = [(tokens.clamp(max=RARE - 1), labels) for tokens, labels in toy.examples(count)]
    if rare_in is not None:
        rows[rare_in][0][0] = RARE
    return rows


def normalised_loss(model, batch):
    """In fp32 the rare token's loss is like any other's."""
    return toy.summed_loss(lambda tokens: torch.layer_norm(model(tokens).float(), [toy.VOCAB]), batch)


def overflowing(*, train_row=None, held_out_row=None, **changes):
    weights = toy.adapted_weights()
    weights["embed.weight"][RARE, 0] = 1e5
    data = lk.Data(examples(21, train_row), eval=examples(5, held_out_row))
    settings = {"shuffle": False, "steps": 6, "eval_every": 2, "optimizer": "sgd", "precision": "fp16"}
    return stateful_experiment(data=data, weights=weights, loss=normalised_loss, **settings | changes)


def within_fp16_rounding(found, expected):
    toy.assert_matches(found, expected, 2**-7)


def test_overflow_in_the_first_step_gives_exactly_the_fp32_run(train, capfd):
    experiment = overflowing(train_row=1, optimizer="adamw")
    run = train(experiment)
    assert "goes on in fp32 from the start" in capfd.readouterr().out
    assert_same_run(run, train(experiment.replace(precision="fp32"), "exact"))
    assert precision_of(run) == "fp32" and run.model().head.weight.dtype == torch.float32
    assert len(run.gradients().data) and len(run.memory().data)


@pytest.mark.parametrize(
    "layout",
    [lk.Layout(shard=2), *only_in_full(lk.Layout(replicate=2), lk.Layout(tensor=2, tensor_plan=toy.PLAN))],
    ids=repr,
)
def test_later_overflow_on_one_rank_keeps_all_state_and_a_resume_stays_in_fp32(layout, train, capfd):
    experiment = overflowing(
        train_row=20, layout=layout, optimizer=lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9)
    )
    run, exact = train(experiment), train(experiment.replace(precision="fp32"), "exact")
    assert "goes on in fp32 after step 2" in capfd.readouterr().out
    assert_same_run(run, exact, within_fp16_rounding)
    assert run.checkpoints == [6]
    assert precision_of(train(experiment.replace(steps=7), resume=True)) == "fp32"
    assert "overflows" not in capfd.readouterr().out


def test_switch_moves_the_optimizer_the_averages_and_the_random_state_exactly(train, tmp_path):
    """The checkpoint that the switch writes is the one before it, and the run equals a resume from it."""
    experiment = overflowing(train_row=20, optimizer="adamw", save_every=2)
    with lk.Trainer(experiment, tmp_path / "live", device="cpu") as trainer:
        trainer.train(2)
        saved = trainer.run.path / "checkpoints" / "step-00000002"
        before = {file: file.read_bytes() for file in saved.rglob("*.safetensors")}
        assert trainer.train(2).step.tolist() == [3, 4]
        assert json.loads((saved / "state.json").read_text())["precision"] == "fp32"
        assert len(before) > 4 and before == {file: file.read_bytes() for file in before}
        switched = trainer.run.adapter()
        trainer.rewind(2)
        trainer.train(2)
    toy.assert_equal(trainer.run.adapter(), switched)


def test_overflow_in_the_last_evaluation_is_measured_and_recorded_in_fp32(train):
    experiment = overflowing(held_out_row=4, steps=2)
    run = train(experiment)
    assert_same_run(run, train(experiment.replace(precision="fp32"), "exact"), within_fp16_rounding)
    assert precision_of(run) == "fp32"


@pytest.mark.full
def test_stored_fp16_run_is_evaluated_in_fp32_where_it_has_to_be(train):
    run, rows = train(overflowing(steps=2)), examples(3, rare_in=2)
    exact = train(overflowing(steps=2, precision="fp32"), "exact")
    for weights in ("live", "ema", "base"):
        within_fp16_rounding(run.evaluate(rows, weights)["loss"], exact.evaluate(rows, weights)["loss"])
    assert precision_of(run) == "fp16"


def test_step_whose_gradient_overflows_is_repeated_at_a_lower_scale(train):
    experiment = toy_experiment(
        precision="fp16", steps=2, loss=lambda m, b: 50 * m(b[0]).float().square().mean()
    )
    run, exact = train(experiment), train(experiment.replace(precision="fp32"), "exact")
    state = json.loads((run.path / "checkpoints/step-00000002/state.json").read_text())
    assert state["precision"] == "fp16" and state["scaler"]["scale"] < 2**16
    within_fp16_rounding(run.adapter(), exact.adapter())
    within_fp16_rounding(run.metrics.grad_norm.tolist(), exact.metrics.grad_norm.tolist())


@pytest.mark.full
def test_gradient_that_no_scale_keeps_in_range_moves_the_run_to_fp32(train):
    experiment = toy_experiment(precision="fp16", steps=1, loss=lambda m, b: 1e8 * m(b[0]).float().sum())
    toy.assert_equal(
        train(experiment).adapter(), train(experiment.replace(precision="fp32"), "exact").adapter()
    )


@pytest.mark.full
def test_nan_that_is_no_overflow_is_still_an_error(train):
    with pytest.raises(lk.LorakitError, match="the loss turned NaN at step 1"):
        train(toy_experiment(precision="fp16", loss=lambda m, b: m(b[0]).float().sum() * torch.nan))


@pytest.mark.full
def test_verify_compares_an_overflowing_model_in_fp32():
    parity = lk.verify(overflowing(train_row=1), steps=1, device="cpu")
    assert parity and parity.data.tolerance.max() < 1e-3
