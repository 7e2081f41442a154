"""A plan's seconds, against torch's own count of FLOPs and against arithmetic."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import lorakit as lk

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "vocab_size": 512}
CONFIG = transformers.LlamaConfig(num_hidden_layers=8, **SIZES)


@pytest.mark.parametrize("lora", [lk.LoRA(rank=4), None], ids=["adapters", "everything"])
def test_compute_is_what_torch_counts_in_a_real_step(lora):
    model, tokens = transformers.LlamaForCausalLM(CONFIG), torch.zeros(2, 16, dtype=torch.long)
    if lora:
        lk.inject(model, lora)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, labels=tokens).loss.backward()
    plan = lk.plan(CONFIG, lora, lk.Layout(), batch_size=2, length=16, tflops=2, bandwidth=1)
    assert plan.seconds == {
        "compute": pytest.approx(counter.get_total_flops() / 2e12, rel=0.05),
        "traffic": 0,
    }


def test_traffic_goes_at_the_rate_of_its_slowest_link():
    def model():
        return nn.Sequential(nn.Linear(1000, 1000, bias=False))

    options = {"example": torch.zeros(1, 1000), "tflops": 1, "bandwidth": (100, 10)}
    inside, between = (lk.plan(model, None, lk.Layout(replicate=4), per_machine=n, **options) for n in (4, 2))
    assert inside.seconds["traffic"] == pytest.approx(2 * 3 / 4 * 4e6 / 100e9)
    assert between.seconds["traffic"] == pytest.approx(10 * inside.seconds["traffic"])
    assert inside.seconds["compute"] == pytest.approx(3 * 2e6 / 1e12)
    assert "computes for" in inside.text() and "traffic_seconds" in inside.layouts


@pytest.mark.parametrize("rates", [{"tflops": 1}, {"bandwidth": 1}, {"tflops": 0, "bandwidth": 1}], ids=str)
def test_rates_come_together_and_are_positive(rates):
    with pytest.raises(lk.ConfigError, match="tflops"):
        lk.plan(CONFIG, None, lk.Layout(), **rates)
