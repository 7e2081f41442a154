from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import lorakit as lk
from lorakit.data.prepare import prepare
from lorakit.tasks.cross_entropy import summed_cross_entropy
from lorakit.tasks.packing import PACKABLE, pack, takes_packed

ROWS = [{"q": "abcdefghij"[:size], "a": "xyz" * (size % 3 + 1)} for size in (9, 2, 5, 2, 1, 7)]
WINDOWS = {
    "mistral": {"sliding_window": 4},
    "phi3": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "qwen2": {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1},
}


@pytest.fixture
def setup(build):
    """A task, its batch, an attached model and an untouched one."""

    def make(pretrained):
        prepared = prepare(lk.Data(ROWS, prompt="q", response="a"), model=pretrained)
        task = prepared.task
        model, oracle = build(task, pretrained), build(task, pretrained)
        task.attach(model)
        return task, task.collate(list(prepared.train)), model, oracle

    return make


def assert_same_answer(task, batch, model, oracle):
    total, count = task.loss(model, batch, len(ROWS))
    expected = oracle(**batch).loss
    (total / count).backward()
    expected.backward()
    torch.testing.assert_close(total / count, expected, rtol=1e-6, atol=1e-6)
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("family", PACKABLE)
def test_packed_model_gives_the_padded_answer_also_when_recomputed(tiny, setup, family):
    task, batch, model, oracle = setup(tiny(family, **WINDOWS.get(family, {})))
    assert takes_packed(model)
    assert torch.equal(model(**batch).logits, oracle(**batch).logits)
    for block in [module for module in model.modules() if hasattr(module, "mlp")]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    assert_same_answer(task, batch, model, oracle)


def test_only_real_tokens_are_computed_and_only_labelled_ones_get_logits(tiny, setup):
    task, batch, model, _ = setup(tiny("llama"))
    seen = []
    for module in (model.model.norm, model.lm_head):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2].numel()))
    task.loss(model, batch, len(ROWS))
    assert seen == [batch["attention_mask"].sum(), (batch["labels"] >= 0).sum()]


def test_packed_example_sees_no_other(tiny, setup):
    _, batch, model, _ = setup(tiny("llama"))
    arguments, _ = pack(batch)
    first = arguments["packed_lengths"][0]
    arguments["logits_to_keep"] = 0
    before = model(**arguments, use_cache=False).logits
    arguments["input_ids"][0, :first] += 1
    after = model(**arguments, use_cache=False).logits
    assert torch.equal(before[0, first:], after[0, first:]) and not torch.equal(before, after)


@pytest.mark.parametrize("why", ["family", "chosen attention"])
def test_other_models_take_the_padded_path(tiny, setup, why):
    task, batch, model, oracle = setup(tiny("gemma2" if why == "family" else "llama"))
    if why == "chosen attention":
        model.set_attn_implementation("eager")
        task.attach(model)
    assert not takes_packed(model)
    assert_same_answer(task, batch, model, oracle)


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_batch_with_no_label_gives_a_zero_with_gradients(tiny, setup, family):
    task, batch, model, _ = setup(tiny(family))
    batch["labels"].fill_(-100)
    total, count = task.loss(model, batch, len(ROWS))
    total.backward()
    assert (total.item(), count) == (0, 0)
    assert all(not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_model_has_an_fp32_loss(tiny, setup, dtype):
    task, batch, model, oracle = setup(tiny("llama"))
    total, count = task.loss(model.to(dtype), batch, len(ROWS))
    total.backward()
    assert total.dtype == torch.float32
    assert total.item() / count == pytest.approx(oracle(**batch).loss.item(), rel=torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cross_entropy_matches_torchs_and_its_gradient_takes_no_new_memory(dtype):
    generator = torch.Generator().manual_seed(0)
    leaf = (4 * torch.randn(23, 50_000, generator=generator)).to(dtype).requires_grad_()
    labels = torch.randint(50_000, (23,), generator=generator).index_fill(0, torch.tensor([0, 7]), -100)
    expected = cross_entropy(leaf.float(), labels, reduction="sum")
    logits = leaf.clone()
    total, count = summed_cross_entropy(logits, labels)
    (gradient,) = torch.autograd.grad(1024 * total, logits)
    assert count == 21 and gradient.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(1024 * expected, leaf)[0])
