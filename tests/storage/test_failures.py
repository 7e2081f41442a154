"""A failure, a shutdown or a rewind costs no step that was taken."""

import math

import pytest
import torch
import toy
from toy_experiment import assert_same_run, stateful_experiment

import lorakit as lk


def failing_at(step, how):
    """A loss that goes wrong on rank 1 alone, in the given step."""
    calls = []

    def loss(model, batch):
        calls.extend([1] * model.training)
        fails = len(calls) == step and lk.rank() == 1
        if fails and how == "before the forward":
            raise ValueError("a bad row")
        if fails and how == "inside the forward":
            model.layers[1].register_forward_pre_hook(lambda *_: int("a bad row"))
        total, count = toy.summed_loss(model, batch)
        if fails and how == "after the forward":
            raise ValueError("a bad row")
        return total + (math.nan if fails and how == "NaN" else 0), count

    return loss


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    runs = {}

    def run(layout):
        if repr(layout) not in runs:
            runs[repr(layout)] = lk.train(short(layout=layout), tmp_path_factory.mktemp("run"), device="cpu")
        return runs[repr(layout)]

    return run


def short(**changes):
    return stateful_experiment(steps=4, **changes)


@pytest.mark.parametrize(
    ("layout", "how"),
    [
        (lk.Layout(shard=2), "before the forward"),
        (lk.Layout(shard=2), "inside the forward"),
        (lk.Layout(shard=2), "NaN"),
        (lk.Layout(replicate=2), "after the forward"),
    ],
    ids=str,
)
def test_failure_on_one_rank_saves_the_last_good_step_exactly(layout, how, train, tmp_path, uninterrupted):
    with pytest.raises(lk.LorakitError, match="NaN" if how == "NaN" else "a bad row"):
        train(short(layout=layout, loss=failing_at(3, how)))
    run = lk.Run(tmp_path / "run")
    assert (run.status, run.checkpoints) == ("failed", [2])
    assert not (run.path / ".rescue").exists()
    assert_same_run(train(short(layout=layout), resume=True), uninterrupted(layout))


def test_nan_row_leaves_no_trace_in_the_saved_statistics(train, tmp_path):
    rows = torch.arange(12.0)[:, None]
    settings = {
        "lora": None,
        "batch_size": 4,
        "shuffle": False,
        "loss": lambda model, x: model(x).square().mean(),
    }
    expected = train(lk.Experiment(lambda: torch.nn.BatchNorm1d(1), rows, steps=2, **settings), "clean")
    experiment = lk.Experiment(lambda: torch.nn.BatchNorm1d(1), rows.where(rows != 9, math.nan), **settings)
    with pytest.raises(lk.LorakitError, match=r"(?s)NaN at step 3.*Step 2 is saved"):
        train(experiment)
    toy.assert_equal(
        lk.Run(tmp_path / "run", experiment=experiment).model().state_dict(), expected.model().state_dict()
    )


def test_trainer_keeps_its_steps_when_one_rank_raises_or_the_ranks_are_shut_down(tmp_path, capsys):
    with lk.Ranks(2, device="cpu") as ranks:
        trainer = lk.Trainer(short(loss=failing_at(3, "after the forward")), tmp_path, ranks=ranks)
        with pytest.raises(lk.RankError, match="a bad row"):
            trainer.train()
        assert trainer.train(1).step.tolist() == [3]
    trainer.close()
    assert trainer.run.checkpoints == [3] and "lost" not in capsys.readouterr().out


def test_each_timed_checkpoint_replaces_the_last_and_no_other(tmp_path):
    with lk.Trainer(short(save_minutes=1e-9, save_every=2, keep=1), tmp_path, device="cpu") as trainer:
        saved = []
        for _ in range(5):
            trainer.train(1)
            saved.append(trainer.run.checkpoints)
    assert saved == [[1], [2], [2, 3], [4], [4, 5]]
    assert trainer.run.checkpoints == [5]


def test_save_minutes_can_be_switched_off_in_a_toml_file(tmp_path):
    experiment = lk.Experiment("base", lk.Data("rows.csv", text="text"), save_minutes=None)
    experiment.save(tmp_path / "run.toml")
    assert lk.Experiment.load(tmp_path / "run.toml").save_minutes is None


def test_every_rewind_keeps_the_checkpoints_that_it_sets_aside(tmp_path):
    with lk.Trainer(short(), tmp_path, device="cpu") as trainer:
        branches = set()
        for lr in (0.1, 0.2, 0.3):
            trainer.train(1, lr=lr)
            trainer.save()
            branches.add((tmp_path / "checkpoints/step-00000001/adapter_model.safetensors").read_bytes())
            trainer.rewind(0)
    kept = {file.read_bytes() for file in tmp_path.glob("checkpoints/.rewound-*/adapter_model.safetensors")}
    assert kept == branches and len(kept) == 3
