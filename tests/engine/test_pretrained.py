"""Experiments on transformers models, with PEFT as the oracle."""

import json
import os
import subprocess
import sys

import peft
import psutil
import pytest
import torch
import toy
import transformers
from safetensors.torch import load_file, save_file
from tiers import only_in_full
from tiny_models import tiny_model

import lorakit as lk

PROBLEMS = {"prompt": "question", "response": "answer"}
TOKENS = torch.tensor([[5, 40, 70, 90, 2]])
AUTO_CLASSES = {"bert": "SequenceClassification", "roberta": "SequenceClassification", "t5": "Seq2SeqLM"}


def experiment_on(model, classifies=False, **changes):
    if classifies:
        data = lk.Data(lk.bundled("intents.csv"), eval=0.03, text="text", label="label")
    else:
        data = lk.Data(lk.bundled("word_problems.jsonl"), eval=0.03, **PROBLEMS)
    settings = {"layout": lk.Layout(shard=2), "steps": 5, "batch_size": 5, "optimizer": "sgd", "lr": 0.5}
    return lk.Experiment(model, data, **settings | changes)


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **extra).logits


@pytest.mark.parametrize(
    "family", ["llama", "bert", "t5", *only_in_full("gpt2", "qwen2", "qwen3", "roberta")]
)
def test_family_trains_alike_in_every_layout_and_exports(family, tiny, train, tmp_path):
    classifies = family in ("bert", "roberta")
    experiment = experiment_on(tiny(family), classifies)
    alone = train(experiment.replace(layout=lk.Layout()), "alone")
    layouts = [lk.Layout(replicate=2), lk.Layout(shard=2, recompute=True)]
    for number, layout in enumerate(layouts + [lk.Layout(tensor=2)] * (family[0] in "lq")):
        run = train(experiment.replace(layout=layout), str(number))
        toy.assert_matches(run.metrics.loss.tolist(), alone.metrics.loss.tolist(), 1e-5)
        toy.assert_matches(run.adapter(), alone.adapter(), 1e-5)
        toy.assert_matches(run.evaluate(), alone.evaluate(), 1e-5)
        assert run.metrics.tokens.tolist() == alone.metrics.tokens.tolist()
        if classifies:
            assert run.predict(["play a song", "hi"]) == alone.predict(["play a song", "hi"])
        else:
            assert run.generate(["a", "b c d"], max_new_tokens=4) == alone.generate(
                ["a", "b c d"], max_new_tokens=4
            )

    auto = getattr(transformers, f"AutoModelFor{AUTO_CLASSES.get(family, 'CausalLM')}")
    ours = lk.Run(run.path).model()
    assert not torch.allclose(logits(ours), logits(run.model("base")), atol=1e-4)
    for adapter in (run.export(tmp_path / "adapter"), run.path / "checkpoints/step-00000005"):
        base = auto.from_pretrained(tiny(family), num_labels=ours.config.num_labels)
        toy.assert_matches(logits(peft.PeftModel.from_pretrained(base, adapter)), logits(ours), 1e-5)
    merged = auto.from_pretrained(run.export(tmp_path / "merged", merge=True))
    toy.assert_matches(logits(merged), logits(ours), 1e-5)


def test_full_fine_tuning_exports_a_model_that_transformers_opens(tiny, train, tmp_path):
    run = train(experiment_on(tiny("llama"), lora=None, ema=0.5))
    exported = transformers.AutoModelForCausalLM.from_pretrained(run.export(tmp_path / "whole", "ema"))
    toy.assert_equal({name: p.detach() for name, p in exported.named_parameters()}, run.adapter("ema"))
    assert run.evaluate(weights="base")["loss"] > run.evaluate()["loss"]


@pytest.mark.parametrize("precision", ["bf16", "fp16", *only_in_full("bf16-mixed")])
@pytest.mark.parametrize("family", ["llama", *only_in_full("bert")])
def test_narrow_precision_follows_fp32(precision, family, tiny, train):
    experiment = experiment_on(tiny(family), family == "bert", lr=0.05)
    exact, run = train(experiment, "exact"), train(experiment.replace(precision=precision))
    assert run.metrics.loss.tolist() != exact.metrics.loss.tolist()
    toy.assert_matches(run.metrics.loss[:1].tolist(), exact.metrics.loss[:1].tolist(), 2**-8)
    toy.assert_matches(run.evaluate()["loss"], exact.evaluate()["loss"], 2**-6)
    assert {tensor.dtype for tensor in run.adapter().values()} == {torch.float32}


def test_training_starts_from_an_adapter_with_its_own_settings(tiny, train, tmp_path):
    first = train(experiment_on(tiny("llama"), lora=lk.LoRA(rank=3, targets=["v_proj"], dora=True)), "first")
    second = train(experiment_on(tiny("llama"), adapter=first.export(tmp_path / "adapter"), lr=0.0))
    toy.assert_equal(second.adapter(), first.adapter())
    assert second.evaluate(weights="base") == first.evaluate(weights="base") != second.evaluate()


def test_warm_ranks_keep_the_base_and_the_model_but_no_trained_state(tiny, train, two_ranks):
    def kept():
        from lorakit.ranks.worker import state

        model = state.cache.model
        return id(model), model.lm_head.weight.to_local().data_ptr()

    experiment = experiment_on(tiny("llama"), lora=lk.LoRA(also_train=["norm"]))
    first = train(experiment, "first")
    first.generate("a", max_new_tokens=2)
    before = two_ranks.run(kept)
    first.generate("b", max_new_tokens=2)
    assert two_ranks.run(kept) == before
    plain = train(experiment.replace(lora=lk.LoRA(rank=2)), "plain")
    assert [storage for _, storage in two_ranks.run(kept)] == [storage for _, storage in before]
    assert plain.metrics.loss[0] == first.metrics.loss[0]
    toy.assert_equal(train(experiment).adapter(), first.adapter())


def test_run_records_what_repeats_it_and_trusts_no_remote_code(tiny, train):
    run = train(experiment_on(lk.Pretrained(tiny("llama"), trust_remote_code=True), steps=1))
    info = json.loads((run.path / "run.json").read_text())
    assert torch.__version__.startswith(info["versions"]["torch"])
    assert (info["experiment"]["lr"], len(info["data"]["fingerprint"])) == (0.5, 64)
    with pytest.raises(lk.ConfigError, match="trust_remote_code can't come from its folder"):
        lk.Run(run.path).model()


def test_remote_code_runs_only_on_request(train, tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(lk.ConfigError, match=r"lk\.Pretrained\(name, trust_remote_code=True\)"):
        train(experiment_on(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "device", "message"),
    [
        ({"model": "/no/such/model"}, "cpu", "can't load the model '/no/such/model'"),
        ({"data": lk.Data(lk.bundled("word_problems.jsonl"), text="qestion")}, "cpu", "qestion.*question"),
        ({"lora": lk.LoRA(targets=["q_prj"])}, "cpu", "'q_prj'. Nearest: q_proj"),
        ({"layout": lk.Layout(tensor=3)}, "cpu", "sizes that work: 1, 2"),
        ({"layout": lk.Layout(shard=64), "batch_size": 64}, "cuda", 'device="cpu"'),
    ],
)
def test_bad_setting_is_one_early_error_that_leaves_nothing(changes, device, message, tiny, tmp_path):
    experiment = experiment_on(tiny("llama")).replace(**{"layout": lk.Layout(shard=5)} | changes)
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(lk.LorakitError, match=message):
        lk.train(experiment, tmp_path / "run", device=device)
    assert not list(tmp_path.iterdir())
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("saved_as", ["MaskedLM", "SequenceClassification"])
def test_classifier_starts_from_a_base_with_no_pooler_or_with_other_labels(saved_as, tiny, train, tmp_path):
    auto = getattr(transformers, f"AutoModelFor{saved_as}")
    auto.from_pretrained(tiny("bert")).save_pretrained(tmp_path / "base")
    run = train(experiment_on(lk.Pretrained(tmp_path / "base", tokenizer=tiny("bert")), classifies=True))
    assert ("bert.pooler.dense.weight" in run.adapter()) == (saved_as == "MaskedLM")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=run.model().config.num_labels, ignore_mismatched_sizes=True
    )
    theirs = peft.PeftModel.from_pretrained(base, run.export(tmp_path / "adapter"))
    toy.assert_matches(logits(theirs), logits(run.model()), 1e-5)


@pytest.mark.slow
def test_reopened_run_keeps_its_base_when_the_hub_moves_on(train, tmp_path):
    repository, old, new = tmp_path / "hub/models--org--tiny", "a" * 40, "b" * 40
    base, moved = (tiny_model("llama", repository / "snapshots" / commit) for commit in (old, new))
    weights = load_file(base / "model.safetensors")
    save_file({name: value + 1 for name, value in weights.items()}, moved / "model.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(new)
    run = train(experiment_on(base, steps=1))
    info = json.loads((run.path / "run.json").read_text())
    assert info["model_revision"] == old
    info["experiment"]["model"] = "org/tiny"
    (run.path / "run.json").write_text(json.dumps(info))

    merge = [sys.executable, "-m", "lorakit", "export", run.path, tmp_path / "merged", "--merge"]
    subprocess.run(
        merge, check=True, env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    )
    name = "model.embed_tokens.weight"
    toy.assert_equal(load_file(tmp_path / "merged/model.safetensors")[name], weights[name])
