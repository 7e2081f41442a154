"""Training on rewards: prompts alone, the starting weights, the KL penalty, and losses that are NaN."""

import shutil

import pytest
import torch
import toy
import transformers
from tiers import only_in_full

import lorakit as lk

ROWS = [{"q": "ab" * (1 + n % 4), "a": "c" * (1 + n % 3)} for n in range(8)]
PAIRS = lk.Data(ROWS, eval=ROWS[:3], prompt="q", response="a")
SETTINGS = {"layout": lk.Layout(shard=2), "batch_size": 4, "lr": 0.01}


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    """A finished run, and the folder of its adapter."""
    folder = tmp_path_factory.mktemp("first")
    run = lk.train(lk.Experiment(tiny("llama"), PAIRS, steps=3, **SETTINGS), folder / "run", device="cpu")
    return run, run.export(folder / "adapter")


@pytest.mark.parametrize("family", ["qwen2", *only_in_full("llama")])
def test_prompts_alone_are_written_as_they_are_before_a_response(family, tiny, tmp_path):
    columns = {"prompt": "Say {q}.", "system": "Be {a}." if family == "qwen2" else ""}
    alone = lk.Data(ROWS, eval=ROWS[:3], **columns)
    written = (
        data.preview(tiny(family)).examples[0] for data in (alone, lk.Data(ROWS, response="a", **columns))
    )
    prompt, whole = written
    assert prompt == whole[: [token.loss for token in whole].index(True)]

    experiment = lk.Experiment(tiny(family), alone, grade=lambda answer, row: len(row["a"]), **SETTINGS)
    with pytest.raises(lk.ConfigError, match="no answers to learn from"):
        lk.train(experiment, tmp_path / "train", device="cpu")
    with pytest.raises(lk.ConfigError, match="no answers to compare with"):
        lk.Trainer(experiment.replace(grade="exact"), tmp_path / "exact", device="cpu")
    with lk.Trainer(experiment, tmp_path / "run", device="cpu") as trainer:
        for call in (trainer.train, lambda: trainer.step(ROWS)):
            with pytest.raises(lk.ConfigError, match="no answers to learn from"):
                call()
        rows = trainer.sample(ROWS[:2], n=2, max_new_tokens=3).assign(advantage=[1, -1, 1, -1])
        assert trainer.step(rows)["step"] == 1
        assert trainer.evaluate() == {"examples": 3, "grade": 2}
        answer = trainer.generate(ROWS[0], max_new_tokens=3)
    assert lk.Run(tmp_path / "run", device="cpu").generate(ROWS[0], max_new_tokens=3) == answer


def test_start_is_the_base_with_the_starting_adapter(first, tiny, tmp_path):
    run, adapter = first
    experiment = lk.Experiment(tiny("llama"), PAIRS, adapter=str(adapter), **SETTINGS)
    expected = run.evaluate()
    with lk.Trainer(experiment, tmp_path / "run", device="cpu") as trainer:
        trainer.train(1)
        toy.assert_matches(trainer.evaluate(weights="start"), expected)
        assert expected["loss"] not in [trainer.evaluate(weights=name)["loss"] for name in ("live", "base")]
    toy.assert_matches(trainer.run.evaluate(weights="start"), expected)
    toy.assert_equal(trainer.run.adapter("start"), run.adapter())
    exported = trainer.run.export(tmp_path / "merged", "start", merge=True)
    tokens = torch.arange(9)[None]
    merged = transformers.AutoModelForCausalLM.from_pretrained(exported)
    toy.assert_matches(merged(tokens).logits, run.model()(tokens).logits, 1e-5)


@pytest.mark.parametrize("lora", [None, *only_in_full(lk.LoRA(), lk.LoRA(also_train=["norm"]))], ids=repr)
def test_start_of_a_resumed_run_with_no_starting_adapter_is_the_base(lora, tiny, tmp_path):
    experiment = lk.Experiment(tiny("llama"), PAIRS, lora=lora, **SETTINGS)
    with lk.Trainer(experiment, tmp_path / "run", device="cpu") as trainer:
        before = trainer.evaluate()
        trainer.train(1)
    with lk.Trainer(experiment, tmp_path / "run", device="cpu", resume=True) as trainer:
        live = trainer.evaluate()
        toy.assert_matches(trainer.evaluate(weights="start"), before)
        assert trainer.evaluate() == live != before


def test_kl_of_full_fine_tuning_does_not_load_the_base_again(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    experiment = lk.Experiment(folder, PAIRS, lora=None, **SETTINGS)
    with lk.Trainer(experiment, tmp_path / "run", device="cpu") as trainer:
        rows = trainer.sample(["a", "bb"], max_new_tokens=4).assign(advantage=[9.0, -9.0])
        before = trainer.logprobs(rows)
        trainer.step(rows, kl=1)
        (folder / "model.safetensors").rename(tmp_path / "away")
        assert trainer.step(rows, kl=1)["kl"] > 0
        assert trainer.logprobs(rows, "start") == before
        (tmp_path / "away").rename(folder / "model.safetensors")


def test_kl_adds_the_estimate_and_its_gradient(first, tiny, tmp_path):
    settings = SETTINGS | {"optimizer": "sgd", "lr": 0.5, "max_grad_norm": None, "micro_batch_size": 1}
    experiment = lk.Experiment(tiny("llama"), PAIRS, adapter=str(first[1]), **settings)
    with lk.Trainer(experiment, tmp_path / "run", device="cpu") as trainer:
        # Three rows on two ranks need a dummy batch.
        rows = trainer.sample(["a", "bb", "ccc"], max_new_tokens=4).assign(advantage=[9.0, -9.0, 5.0])
        assert trainer.step(rows, kl=1)["kl"] == pytest.approx(0, abs=1e-9)
        trainer.save()
        model, at_start = trainer.run.model(), trainer.logprobs(rows, "start")
        metrics = trainer.step(rows.assign(advantage=0), kl=3)
    tokenizer, terms = transformers.AutoTokenizer.from_pretrained(tiny("llama")), []
    for row, before in zip(rows.itertuples(), at_start, strict=True):
        tokens = torch.tensor([tokenizer(row.prompt + "\n")["input_ids"] + row.token_ids])
        now = (
            model(tokens).logits[0, -len(before) - 1 : -1].log_softmax(-1)[range(len(before)), row.token_ids]
        )
        ratio = (torch.tensor(before) - now).double().exp()
        terms.append(ratio - 1 - ratio.log())
    (estimate := torch.cat(terms).mean()).backward()
    assert estimate > 1e-4
    assert (metrics["kl"], metrics["loss"]) == pytest.approx((estimate.item(), 3 * estimate.item()), rel=1e-3)
    assert trainer.run.metrics.kl.iloc[-1] == metrics["kl"]
    expected = {name: p.detach() - 1.5 * p.grad for name, p in model.named_parameters() if p.requires_grad}
    toy.assert_matches(trainer.run.adapter(), expected, 1e-5)


@pytest.mark.parametrize("precision", ["fp32", *only_in_full("fp16")])
def test_loss_that_is_nan_takes_no_step_and_leaves_no_trace(precision, tiny, train, tmp_path):
    experiment = lk.Experiment(tiny("llama"), PAIRS, steps=2, precision=precision, **SETTINGS)
    with lk.Trainer(experiment, tmp_path / "live", device="cpu") as trainer:
        trainer.train(1)
        rows = trainer.sample(["a", "b"], max_new_tokens=2).assign(weight=[1, float("nan")])
        with pytest.raises(lk.LorakitError, match=r"loss turned NaN.*row 1.*wasn't taken"):
            trainer.step(rows, lambda logprobs, row: row["weight"] * logprobs.sum())
        assert trainer.run.metrics.step.tolist() == [1]
        trainer.train()
    toy.assert_equal(trainer.run.adapter(), train(experiment).adapter())


@pytest.mark.parametrize("precision", ["bf16", *only_in_full("bf16-mixed", "fp16")])
def test_samples_have_the_logprobs_of_the_weights_that_drew_them(precision, first, tiny, tmp_path):
    settings = SETTINGS | {"adapter": str(first[1]), "precision": precision, "ema": 0.5, "lr": 0.05}
    with lk.Trainer(
        lk.Experiment(tiny("llama"), PAIRS, **settings), tmp_path / "run", device="cpu"
    ) as trainer:
        trainer.train(2)
        before, answers = trainer.evaluate(), set()
        for weights in ("live", "ema", "start", "base"):
            rows = trainer.sample(["a", "bb", "ccc"], n=2, seed=0, max_new_tokens=5, weights=weights)
            for sampled, exact in zip(rows.logprobs, trainer.logprobs(rows, weights), strict=True):
                assert sampled == pytest.approx(exact, abs=0.02)
            answers.add(sum(rows.logprobs.map(sum)))
        assert len(answers) == 4 and trainer.evaluate() == before
