import json
import os
import random
import resource
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import toy
from safetensors.torch import load_file
from toy_experiment import assert_same_run, stateful_experiment, toy_experiment, wait_until

import lorakit as lk


def cut_back(run, step, to):
    """A copy of a run as a kill after `step` would have left it, with later rows still in its logs."""
    shutil.copytree(run.path, to)
    for folder in (to / "checkpoints").iterdir():
        if int(folder.name[5:]) > step:
            shutil.rmtree(folder)


def test_checkpoint_holds_the_whole_state_and_no_frozen_weight(train):
    run = train(stateful_experiment(steps=7, save_every=2, keep=2, metadata={"owner": "me"}))
    older, folder = sorted((run.path / "checkpoints").iterdir())
    assert (older.name, folder.name) == ("step-00000006", "step-00000007")
    state = json.loads((folder / "state.json").read_text())
    assert (state["metadata"], state["data_position"]) == ({"owner": "me"}, {"epoch": 2, "batch": 1})
    assert state["scheduler"]["schedule"] == "cosine"
    assert load_file(folder / "random.safetensors").keys() == {"0", "1"}
    assert len(load_file(folder / "optimizer.safetensors")) == 3 * 8
    assert all("lora_" in key for file in folder.rglob("[ao]*.safetensors") for key in load_file(file))
    assert all(
        (folder / "COMPLETE").stat().st_mtime_ns >= file.stat().st_mtime_ns for file in folder.rglob("*")
    )
    for weights, place in (("live", folder), ("ema", folder / "ema")):
        model = toy.seeded()
        lk.load_adapter(model, place)
        toy.assert_equal(toy.trainables(model), run.adapter(weights))


@pytest.mark.parametrize(
    "changes",
    [
        {"layout": lk.Layout()},
        {"layout": lk.Layout(replicate=2), "micro_batch_size": 3},
        {
            "layout": lk.Layout(shard=3),
            "precision": "fp16",
            "loss": lambda m, b: m(b[0]).float().square().mean() * 10,
        },
        {"layout": lk.Layout(shard=2, tensor=2, tensor_plan=toy.PLAN)},
        {"lora": None, "weights": None, "optimizer": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9)},
    ],
    ids=["one", "ddp", "fp16", "2d", "full"],
)
def test_resume_equals_the_uninterrupted_run(changes, train, tmp_path):
    experiment = stateful_experiment(save_every=7, **changes)
    whole = train(experiment, "whole")
    cut_back(whole, 7, tmp_path / "run")
    seen = []
    assert_same_run(train(experiment, resume=True, callbacks=[seen.append]), whole)
    assert [row["step"] for row in seen] == [8, 9, 10, 11, 12]
    if experiment.precision == "fp16":
        state = json.loads((whole.path / "checkpoints/step-00000007/state.json").read_text())
        assert state["scaler"]["scale"] < 2**16 and state["ema_steps"] == 7  # No step is skipped.


@pytest.mark.parametrize(
    "layout", [lk.Layout(), lk.Layout(shard=3), lk.Layout(shard=2, tensor=2, tensor_plan=toy.PLAN)], ids=repr
)
def test_resume_on_another_layout_matches(layout, train, tmp_path):
    experiment = stateful_experiment(save_every=7, lora=toy_experiment().lora)
    whole = train(experiment, "whole")
    cut_back(whole, 7, tmp_path / "run")
    assert_same_run(train(experiment.replace(layout=layout), resume=True), whole, toy.assert_matches)


def test_finished_run_is_extended_and_says_that_the_schedule_changed(train, capsys):
    experiment = toy_experiment(schedule="linear", steps=4)
    assert len(train(experiment, resume=True).metrics) == len(train(experiment, resume=True).metrics) == 4
    run = train(experiment.replace(steps=8), resume=True)
    assert "linear schedule is recomputed for 8 steps" in capsys.readouterr().out
    assert run.metrics.lr.tolist() == pytest.approx([0.1, 0.075, 0.05, 0.025, 0.05, 0.0375, 0.025, 0.0125])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"weights": toy.adapted_weights() | {"head.bias": torch.zeros(toy.VOCAB)}},
            "base model has changed",
        ),
        ({"data": toy.examples(22)}, "training data has changed"),
        ({"lora": lk.LoRA(rank=3, alpha=4, targets=["up", "down"])}, "lora.rank was 2 and is now 3"),
        ({"batch_size": 4}, "batch_size was 8 and is now 4"),
        ({"steps": 3}, "has done 5 steps"),
    ],
)
def test_resume_with_a_change_is_refused_and_the_run_stays(changes, message, train):
    run = train(toy_experiment())
    before = (run.path / "run.json").read_text()
    with pytest.raises(lk.ConfigError, match=message):
        train(toy_experiment(**{"steps": 8} | changes), resume=True)
    assert (run.status, len(run.metrics), (run.path / "run.json").read_text()) == ("finished", 5, before)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("optimizer.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-10])),
        ("adapter_model.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\x01")),
        ("COMPLETE", Path.unlink),
    ],
)
def test_damaged_checkpoint_is_named_and_resume_falls_back(file, damage, train, tmp_path, capsys):
    experiment = stateful_experiment(save_every=5)
    whole = train(experiment, "whole")
    cut_back(whole, 10, tmp_path / "run")
    damage(tmp_path / "run/checkpoints/step-00000010" / file)
    assert_same_run(train(experiment, resume=True), whole)
    said = capsys.readouterr().out
    assert "step-00000010" in said and file in said and "Falling back to step 5" in said


def test_newer_checkpoint_format_is_refused(train):
    run = train(toy_experiment())
    (run.path / "checkpoints/step-00000005/COMPLETE").write_text('{"lorakit_checkpoint_format": 2}')
    with pytest.raises(lk.CheckpointError, match=r"format 2.*Upgrade"):
        train(toy_experiment(steps=6), resume=True)


def test_full_disk_fails_once_and_keeps_earlier_checkpoints(train):
    def filling_loss(model, batch):
        # Past this size a write fails as on a full disk. Only the optimizer's file is larger.
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, resource.RLIM_INFINITY))
        return toy.summed_loss(model, batch)

    experiment = toy_experiment(
        lora=lk.LoRA(rank=600), weights=None, optimizer="adamw", lr=1e-3, keep=1, steps=2
    )
    before = train(experiment).adapter()
    with (
        lk.Ranks(2, device="cpu") as ranks,
        pytest.raises(lk.CheckpointError, match=r"can't write .*optimizer"),
    ):
        train(experiment.replace(loss=filling_loss, steps=3), resume=True, ranks=ranks)
    run = lk.Run(train(experiment, resume=True).path)
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-00000002"]
    toy.assert_equal(run.adapter(), before)


def test_unwritable_folder_is_one_clear_error(train, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(lk.CheckpointError, match="can't write"):
        train(toy_experiment(), "file/run")


def kill_and_resume(train, tmp_path, runs):
    """Kill a rank of each run at a random moment. Returns how many kills left a half-written checkpoint."""
    experiment = stateful_experiment(save_every=1, keep=2)
    whole, draw, inside_a_save = train(experiment, "whole"), random.Random(0), 0
    with lk.Ranks(2, device="cpu") as ranks:
        for number in range(runs):
            pids, step = ranks.pids, draw.randint(1, 9)
            run = train(experiment, f"run{number}", ranks=ranks, wait=False)
            draft = run.path / "checkpoints/.draft"
            wait_until(lambda: len(run.metrics) >= step)  # noqa: B023
            if number % 2 == 0:
                while not (draft / "adapter_config.json").exists() and run.status == "running":
                    pass
            else:
                wait_until(lambda: draw.random() < 0.1)
            for pid in pids if number % 4 < 3 else pids[1:]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            with suppress(lk.RankError):
                run.wait(60)
            inside_a_save += draft.exists() and not (draft / "COMPLETE").exists()
            assert_same_run(train(experiment, f"run{number}", ranks=ranks, resume=True), whole)
    return inside_a_save


@pytest.mark.slow
def test_killed_runs_resume_to_the_uninterrupted_result(train, tmp_path):
    assert kill_and_resume(train, tmp_path, runs=5) >= 1


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_fifty_killed_runs_resume_to_the_uninterrupted_result(train, tmp_path):
    inside_a_save = kill_and_resume(train, tmp_path, runs=50)
    print(f"{inside_a_save} of 50 kills were inside a save")
    assert inside_a_save >= 10


def test_post_hoc_average_follows_one_computed_from_every_step(train):
    run = train(stateful_experiment(steps=48, ema_snapshots=16, save_every=1, eval_every=None))
    name, direct = "base_model.model.layers.0.up.lora_B.weight", 0
    for step, folder in enumerate(sorted((run.path / "checkpoints").iterdir()), start=1):
        decay = (1 - 1 / step) ** (3.56 + 1)
        direct = decay * direct + (1 - decay) * load_file(folder / "adapter_model.safetensors")[name]
    rebuilt, live = (run.adapter(weights)["layers.0.up.lora_B"] for weights in (lk.PostHoc(0.15), "live"))
    assert (rebuilt - direct).norm() < 0.1 * (live - direct).norm()
    widths = run.ema_widths([0.05, 0.15]).data
    assert widths.loss[1] == run.evaluate(weights=lk.PostHoc(0.15))["loss"] != widths.loss[0]


def test_state_in_an_optimizers_groups_survives(train):
    class Slowing(torch.optim.SGD):
        def step(self):
            group = self.param_groups[0]
            group["taken"] = group.get("taken", 0) + 1
            group["lr"] = 0.1 / group["taken"]
            super().step()

    experiment = toy_experiment(optimizer=Slowing, metadata={"labels": {0: "a"}})
    train(experiment.replace(steps=2))
    toy.assert_equal(train(experiment, resume=True).adapter(), train(experiment, "whole").adapter())


def test_resume_that_the_ranks_refuse_leaves_the_logs_whole(train):
    run = train(toy_experiment(save_every=2))
    (run.path / "checkpoints/step-00000005/COMPLETE").unlink()
    changed = toy.adapted_weights() | {"head.bias": torch.zeros(toy.VOCAB)}
    with pytest.raises(lk.ConfigError, match="base model has changed"):
        train(toy_experiment(weights=changed), resume=True)
    assert len(run.metrics) == 5 and (run.path / "checkpoints/step-00000005").exists()
