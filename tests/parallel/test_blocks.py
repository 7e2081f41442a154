"""Recomputation and its options."""

import pytest
import torch
import toy
from tiny_models import tiny_model
from toy_experiment import toy_experiment

import lorakit as lk

OFFLOADED = lk.Layout(shard=2, recompute=True, offload_activations=True)


def test_offloading_needs_recomputation():
    with pytest.raises(lk.ConfigError, match="Add recompute=True"):
        lk.Layout(offload_activations=True)


def test_offloading_survives_a_toml_file(tmp_path):
    data = lk.Data(lk.bundled("task/train.jsonl"), prompt="prompt", response="response")
    lk.Experiment(lk.bundled("tiny-decoder"), data, layout=OFFLOADED).save(tmp_path / "run.toml")
    assert lk.Experiment.load(tmp_path / "run.toml").layout == OFFLOADED


def test_run_on_a_cpu_resumes_with_offloading_to_the_same_weights(train):
    train(toy_experiment(steps=2, schedule="constant"))
    resumed = train(toy_experiment(steps=3, schedule="constant", layout=OFFLOADED), resume=True)
    toy.assert_equal(
        resumed.adapter(), train(toy_experiment(steps=3, schedule="constant"), "plain").adapter()
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_blocks_that_share_keys_and_values_are_recomputed_exactly(tmp_path, precision):
    import transformers

    settings = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 264,
        "hidden_size_per_layer_input": 8,
    }
    tiny_model("gemma4_text", tmp_path, **settings)

    def gradients(layout):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
        lk.parallelize(model, layout, precision=precision, device="cpu")
        tokens = torch.arange(3, 12)[None]
        model(tokens, labels=tokens).loss.backward()
        return toy.gradients(model)

    toy.assert_equal(gradients(lk.Layout(recompute=True)), gradients(lk.Layout()))


@pytest.mark.gpu
def test_verify_passes_with_offloading_on_gpus(gpu_ranks_of):
    assert lk.verify(toy_experiment(layout=OFFLOADED), ranks=gpu_ranks_of(2), steps=2).ok
