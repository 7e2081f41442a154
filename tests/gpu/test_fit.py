"""The plan against the bytes that a GPU holds, and what follows from it before a run starts."""

import re

import pytest
import torch
from tiny_models import tiny_model

import lorakit as lk
from lorakit.api.cli import main

pytestmark = pytest.mark.gpu
LENGTH = 128
#: They differ from the first token on, so no prefix is shared.
TEXTS = lk.Data([{"text": letter * (LENGTH - 2)} for letter in "abcdefgh"], text="text")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8, "head_dim": 32}
    return tiny_model("llama", tmp_path_factory.mktemp("model"), vocab_size=2048, **sizes)


def experiment(model, **changes):
    return lk.Experiment(model, TEXTS, **{"steps": 2, "batch_size": 8, "precision": "fp32"} | changes)


@pytest.mark.parametrize(
    ("layout", "quantize"),
    [
        (lk.Layout(replicate=2), None),
        (lk.Layout(shard=2), None),
        (lk.Layout(tensor=2), None),
        (lk.Layout(shard=2, recompute=True), None),
        (lk.Layout(shard=2), "nf4"),
    ],
    ids=repr,
)
def test_plan_is_near_the_measured_peak(layout, quantize, model, pretend, gpu_ranks_of, tmp_path):
    base = lk.Pretrained(model, quantize=quantize)
    with lk.Trainer(experiment(base, layout=layout, steps=100), tmp_path, ranks=gpu_ranks_of(2)) as trainer:
        trainer.train(1)
        own = torch.cuda.memory_allocated()
        pretend.reset_machine_peak()
        trainer.train(1)
        measured = pretend.machine_peak() - own
    planned = lk.plan(base, lk.LoRA(), layout, batch_size=8, length=LENGTH, precision="fp32").data
    assert planned.query("rank == 0").bytes.sum() == pytest.approx(measured, rel=0.15)


def test_run_that_cannot_fit_is_told_what_would_and_auto_finds_it(
    model, pretend, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("PRETEND_GPU_BYTES", str(36 * 10**6))
    with pytest.raises(lk.RankError, match=r"out of memory(.|\n)*By the plan it fits with") as raised:
        lk.train(experiment(model), tmp_path / "whole")
    assert "this run needs about" in capfd.readouterr().err
    advised = int(re.search(r"micro_batch_size=(\d+)", str(raised.value))[1])
    run = lk.train(experiment(model, micro_batch_size="auto"), tmp_path / "auto")
    assert f'micro_batch_size="auto" is {advised}.' in capfd.readouterr().out
    assert 1 < advised < 8 and run.status == "finished" and run.evaluate(TEXTS)["examples"] == 8


def test_trainer_makes_way_for_another_run_and_goes_on_exactly(model, pretend, gpu_ranks_of, tmp_path):
    noisy = experiment(model, lora=lk.LoRA(1, dropout=0.1), batch_size=2, layout=lk.Layout(shard=2))
    with lk.Trainer(noisy, tmp_path / "live") as trainer:
        trainer.train(1)
        held = pretend.machine_held()
        lk.launch(lk.rank, ranks=1)
        assert held - pretend.machine_held() > (model / "model.safetensors").stat().st_size / 2
        trainer.train(1)
        assert len(trainer.sample(["a", "bc"], n=2, max_new_tokens=2)) == 4
    torch.testing.assert_close(
        trainer.run.adapter(), lk.train(noisy, tmp_path / "whole").adapter(), rtol=0, atol=0
    )


@pytest.mark.full
def test_check_passes(gpu_ranks_of, capsys):
    assert main(["check", "--device", "cuda"]) == 0, capsys.readouterr().out
