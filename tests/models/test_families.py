"""Each of transformers' causal language models trains on two FSDP2 ranks, with transformers as the oracle."""

import copy

import causal_families
import peft
import pytest
import torch
import toy
import transformers
from torch.nn.functional import cross_entropy

import lorakit as lk

TEXTS = ["One, two.", "Three and four make seven.", "Five!", "Six by six."]
TOKENS = torch.arange(5, 17)[None]
#: One of each kind of checkpoint: renamed, fused, split, a file entry for each expert, hybrid, recurrent.
DOZEN = (
    "llama", "gpt_neox", "mixtral", "qwen3_moe", "qwen3_5", "gpt_oss",
    "deepseek_v3", "granitemoe", "gemma3", "falcon_mamba", "phi3", "opt",
)  # fmt: skip
#: The families that lorakit refuses, and a word of each refusal. docs/models.md lists them.
SEE_AHEAD = ("cpmant", "prophetnet", "xlnet")
REFUSED = dict.fromkeys(SEE_AHEAD, "sees those that follow it") | {"reformer": "no gradient"}
REFUSED_PLANS = {"minicpm5_moe": "unknown tensor style", "dory": "doesn't say how to split"}
#: Read without being called, attention with parameters that the plan leaves out, latent attention.
UNUSUAL_PLANS = ("qwen3_5_text", "gemma3n_text", "doge", "deepseek_v3")


def their_loss(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor([*tokenizer(text)["input_ids"], tokenizer.eos_token_id]) for text in TEXTS]
    scores = torch.cat([logits(model, row[None])[0, :-1] for row in rows])
    return cross_entropy(scores, torch.cat([row[1:] for row in rows])).item()


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits


def experiment_on(folder, **changes):
    data = lk.Data([{"text": text} for text in TEXTS], text="text")
    settings = {"layout": lk.Layout(shard=2), "steps": 1, "batch_size": 4, "optimizer": "sgd", "lr": 0.5}
    return lk.Experiment(folder, data, **settings | changes)


@pytest.mark.parametrize("family", DOZEN)
def test_first_loss_is_transformers_own(family, train, tmp_path):
    theirs = causal_families.save_family(family, tmp_path / "base")
    run = train(experiment_on(tmp_path / "base"))
    toy.assert_matches(run.metrics.loss[0].item(), their_loss(theirs, tmp_path / "base"), 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("family", causal_families.ALL)
def test_every_family_trains_and_exports_or_is_refused(family, train, tmp_path):
    theirs = causal_families.save_family(family, tmp_path / "base")
    if theirs is None:
        pytest.skip("transformers can't run it at a tiny size")
    other_ending = TOKENS.where(TOKENS < 11, 40)
    is_causal = torch.allclose(logits(theirs)[:, :6], logits(theirs, other_ending)[:, :6], atol=1e-5)
    assert is_causal == (family not in SEE_AHEAD)
    if family in REFUSED:
        with pytest.raises(lk.ConfigError, match=REFUSED[family]):
            train(experiment_on(tmp_path / "base"))
        return
    run = train(experiment_on(tmp_path / "base"))
    toy.assert_matches(run.metrics.loss[0].item(), their_loss(theirs, tmp_path / "base"), 1e-5)
    before, ours = logits(theirs), logits(run.model())
    if family == "laguna":  # PEFT renames its shared experts twice, and so can't load even its own adapter.
        own = peft.get_peft_model(
            copy.deepcopy(theirs), peft.LoraConfig(target_modules=".*shared_experts.up_proj")
        )
        own.save_pretrained(tmp_path / "own")
        with pytest.warns(UserWarning, match="missing adapter keys"):
            peft.PeftModel.from_pretrained(theirs, tmp_path / "own")
        merged = transformers.AutoModelForCausalLM.from_pretrained(
            run.export(tmp_path / "merged", merge=True)
        )
        toy.assert_matches(logits(merged), ours, 1e-4)
        return
    adapted = peft.PeftModel.from_pretrained(theirs, run.export(tmp_path / "adapter"))
    toy.assert_matches(logits(adapted), ours, 1e-4)
    assert (logits(adapted) - ours).norm() < (before - ours).norm() / 10


def assert_splits_alike(family, folder, ranks, layout):
    """With every parameter trainable, so that a gradient which lacks its all-reduce shows wherever it is."""
    theirs = causal_families.save_family(family, folder)
    if theirs is None:
        pytest.skip("transformers can't run it at a tiny size")

    def job():
        whole = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
        try:
            split = lk.parallelize(copy.deepcopy(whole), layout)
        except lk.ConfigError as error:
            return str(error)
        results = []
        for model in (split, whole):
            scores = model(input_ids=TOKENS, attention_mask=torch.ones_like(TOKENS), use_cache=False).logits
            cross_entropy(scores[0], TOKENS[0] + 1).backward()
            results.append({"logits": scores.detach(), **toy.gradients(model)})
        return results

    for result in ranks.run(job):
        if isinstance(result, str):
            assert family not in UNUSUAL_PLANS
            assert REFUSED_PLANS.get(family, "no tensor plan of its own") in result
            pytest.skip("refused")
        split, whole = result
        assert split.keys() == whole.keys()
        for name, expected in whole.items():
            assert (split[name] - expected).abs().max() <= 1e-4 * expected.abs().max().clamp(1), name


@pytest.mark.parametrize("family", UNUSUAL_PLANS)
def test_unusual_tensor_plan_gives_the_gradients_of_one_process(family, two_ranks, tmp_path):
    assert_splits_alike(family, tmp_path, two_ranks, lk.Layout(tensor=2, recompute=family == "qwen3_5_text"))


@pytest.mark.full
@pytest.mark.parametrize("family", causal_families.ALL)
def test_every_tensor_plan_gives_the_gradients_of_one_process_or_is_refused(family, two_ranks, tmp_path):
    assert_splits_alike(family, tmp_path, two_ranks, lk.Layout(tensor=2))
