"""verify on an Experiment: every layout and precision passes, and a model that can't be split doesn't."""

import gc

import pytest
import torch
import toy
from tiny_models import tiny_model
from torch import nn

import lorakit as lk

pytestmark = pytest.mark.usefixtures("ranks_of")


def toy_experiment(**settings):
    usual = {"lora": lk.LoRA(rank=2, targets=["up", "down"]), "layout": lk.Layout(shard=2), "lr": 1e-2}
    return lk.Experiment(toy.Toy, toy.examples(13), loss=toy.summed_loss, batch_size=5, **usual | settings)


def word_problems(model, **settings):
    data = lk.Data(lk.bundled("word_problems.jsonl"), prompt="question", response="answer")
    return lk.Experiment(model, data, **{"batch_size": 4, "ema": 0.9} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": lk.Layout(replicate=2), "micro_batch_size": 2},
        {"layout": lk.Layout(shard=2, adapters="replicated", recompute=True)},
        {"layout": lk.Layout(tensor=2, tensor_plan=toy.PLAN), "optimizer": "sgd", "lr": 1e-5},
        {"layout": lk.Layout(replicate=2, shard=2), "lora": None},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"precision": "bf16-mixed", "layout": lk.Layout(tensor=2, tensor_plan=toy.PLAN)},
    ],
    ids=str,
)
def test_layouts_and_precisions_match_one_process(settings):
    parity = lk.verify(toy_experiment(ema=0.9, **settings), device="cpu")
    assert parity, parity
    for kind in ("input", "loss", "gradient", "clipped", "weight", "ema", "ema_updates"):
        assert set(parity.data.step[parity.data.kind == kind]) == {1, 2, 3}


def test_tolerance_follows_the_precision():
    exact, rough = (lk.verify(toy_experiment(precision=p), steps=1, device="cpu") for p in ("fp32", "bf16"))
    assert exact.data.tolerance.max() == 2e-4 and rough.data.tolerance.max() == 0.1
    deep = toy_experiment(precision="bf16").replace(model=lambda: toy.Toy(depth=20))
    assert lk.verify(deep, steps=1, device="cpu").data.tolerance.max() == 0.2
    assert not lk.verify(toy_experiment(precision="bf16"), steps=1, device="cpu", tolerance=1e-6)


def test_dropout_is_switched_off_and_the_result_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parity = lk.verify(toy_experiment(lora=lk.LoRA(targets=["up"], dropout=0.5)), device="cpu")
    assert parity, parity
    assert "Dropout was switched off" in repr(parity) and "dropout" in set(parity.data.kind)
    assert not list(tmp_path.iterdir())


def test_batch_norm_that_sees_only_its_ranks_examples_is_caught():
    def model():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    rows = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    layout = lk.Layout(replicate=2)
    exp = lk.Experiment(model, rows, loss=lambda m, x: m(x).square().mean(), lora=None, layout=layout)
    found = lk.verify(exp, device="cpu").first_mismatch
    assert (found.step, found.kind) == (1, "gradient") and "BatchNorm" in found.cause


def linears():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def points_experiment(loss, **settings):
    rows = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    return lk.Experiment(linears, rows, loss=loss, lora=None, **{"layout": lk.Layout(shard=2)} | settings)


def test_one_process_recomputes_and_takes_no_more_examples_at_once_than_a_rank(tmp_path):
    def loss(model, x):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
            output = model(x)
        with open(tmp_path / str(lk.world_size()), "a") as file:
            print(len(x), kept.count((4, 4)), file=file)
        return output.square().mean()

    def seen(recompute):
        assert lk.verify(points_experiment(loss, batch_size=6, layout=layout(recompute)), device="cpu")
        found = [set((tmp_path / ranks).read_text().splitlines()) for ranks in "12"]
        for file in tmp_path.iterdir():
            file.unlink()
        return found

    def layout(recompute):
        return lk.Layout(replicate=2, recompute=recompute)

    # Without recomputation the second layer keeps its weight for backward.
    assert seen(recompute=True) == [{"3 0"}] * 2 and seen(recompute=False) == [{"3 1"}] * 2


def contrastive(gathers):
    def loss(model, x):
        everyones = [torch.empty_like(x) for _ in range(lk.world_size())]
        torch.distributed.all_gather(everyones, x)
        return (model(x) @ (torch.cat(everyones) if gathers else x).T).logsumexp(1).mean()

    return loss


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("gathers", [True, False])
def test_loss_that_spans_examples_is_judged_by_the_whole_batch(gathers, batch_size):
    assert (
        lk.verify(points_experiment(contrastive(gathers), batch_size=batch_size), device="cpu").ok == gathers
    )


def test_mismatch_stands_with_a_remark_if_the_whole_batch_does_not_fit():
    def loss(model, x):
        if len(x) > 4:
            raise torch.OutOfMemoryError
        return contrastive(False)(model, x)

    parity = lk.verify(points_experiment(loss), device="cpu", steps=1)
    assert not parity and "The whole batch didn't fit" in repr(parity)


def test_models_own_token_mean_is_told_to_return_a_sum_and_a_count():
    exp = word_problems(lk.bundled("tiny-decoder"), loss=lambda model, batch: model(**batch).loss)
    found = lk.verify(exp.replace(layout=lk.Layout(replicate=2)), device="cpu", steps=1).first_mismatch
    assert "(sum, count)" in found.cause and "BatchNorm" not in found.cause and "random" not in found.cause


def test_tiny_llama_under_fsdp2_and_tensor_parallelism(tmp_path):
    exp = word_problems(tiny_model("llama", tmp_path), layout=lk.Layout(shard=2, tensor=2))
    parity = lk.verify(exp, device="cpu")
    assert parity, parity


def test_tiny_qwen3_trained_whole_under_tensor_parallelism(tmp_path):
    exp = word_problems(tiny_model("qwen3", tmp_path), lora=None, layout=lk.Layout(tensor=2))
    parity = lk.verify(exp, device="cpu")
    assert parity, parity
    assert any("q_norm" in name for name in parity.data.name)


def test_adam_on_a_key_bias_whose_gradient_is_only_rounding_is_no_mismatch(tmp_path):
    model = tiny_model("gpt2", tmp_path, attn_pdrop=0.1)
    parity = lk.verify(word_problems(model, lora=None, layout=lk.Layout(shard=2), lr=1e-2), device="cpu")
    assert parity, parity


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "settings"),
    [(lk.Layout(shard=2), {}), (lk.Layout(shard=2), {"micro_batch_size": 1}), (lk.Layout(tensor=3), {})],
    ids=str,
)
def test_smollm2(layout, settings):
    data = lk.Data(lk.bundled("task/train.jsonl"), prompt="prompt", response="response")  # Short rows.
    exp = lk.Experiment("HuggingFaceTB/SmolLM2-135M", data, layout=layout, batch_size=2, ema=0.9, **settings)
    parity = lk.verify(exp, device="cpu")
    assert parity, parity
    assert (parity.data.kind == "gradient").sum() == 3 * 30 * 7 * 2


def test_ranks_keep_nothing_of_what_was_verified(two_ranks):
    def models():
        gc.collect()
        return sum(type(each).__name__.endswith("Toy") for each in gc.get_objects())

    before = two_ranks.run(models)
    assert lk.verify(toy_experiment(), device="cpu")
    assert two_ranks.run(models) == before


def test_in_batch_negatives_are_not_blamed_on_a_large_frozen_weight():
    def build():
        return nn.Sequential(nn.Embedding(200_000, 128), nn.Linear(128, 4))

    def loss(model, pairs):
        return nn.functional.cross_entropy(
            model(pairs[:, 0]) @ model(pairs[:, 1]).T, torch.arange(len(pairs))
        )

    experiment = lk.Experiment(build, torch.arange(32).view(16, 2), loss=loss, layout=lk.Layout(shard=2))
    cause = lk.verify(experiment, steps=1, device="cpu").first_mismatch.cause
    assert "span several examples" in cause and "frozen" not in cause
