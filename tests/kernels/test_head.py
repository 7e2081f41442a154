import pytest
import torch
from packed_families import (
    TASK,
    assert_same_logprobs_and_gradients,
    branching_rows,
    enable_every_fast_path,
    family_model,
    plain_logprobs,
    weighted_backward,
    with_adapters,
)
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import lorakit as lk
from lorakit.compat.tensors import tensors_in
from lorakit.kernels import head
from lorakit.kernels.head import tiled_logprobs
from lorakit.parallel import shards
from lorakit.tasks.text.causal import token_logprobs

HEADS = {
    "frozen": {},
    "adapted": {"targets": ["q_proj", "lm_head"]},
    "dora": {"targets": ["q_proj", "lm_head"], "dora": True},
    "trained": None,
}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(head, "CPU_TILE", (16, 16 * 50))
    monkeypatch.setattr(head, "_CPU_CHUNK", 1)
    monkeypatch.setattr(head, "FEW_LOGITS", 0)


class LargestTensor(TorchDispatchMode):
    """The most elements in the memory of any result."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [each.untyped_storage().nbytes() // each.element_size() for each in tensors_in(result)]
        self.elements = max([self.elements, *sizes])
        return result


def softcap(logits):
    return 3 * torch.tanh(logits / 3)


def models(family, kind, **settings):
    pair = family_model(family, **settings)
    return pair if HEADS[kind] is None else [with_adapters(model, **HEADS[kind]) for model in pair]


@pytest.mark.parametrize("finish", [None, softcap])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tiles_give_torchs_log_softmax_and_its_gradients(small_parts, finish, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(37, 8), (201, 8), (201,)]
    leaves = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]
    labels = torch.randint(201, (37,), generator=generator).index_copy(
        0, torch.arange(2), torch.tensor([0, 200])
    )
    weights = torch.randn(37, generator=generator)
    logits = linear(*leaves)
    expected = (finish(logits) if finish else logits).double().log_softmax(1)[range(37), labels]
    found = tiled_logprobs(*leaves, labels, finish)
    torch.testing.assert_close(found, expected.float())
    for ours, theirs in zip(
        *(torch.autograd.grad(x, leaves, weights) for x in (found, expected)), strict=True
    ):
        assert (ours - theirs).float().norm() <= 4 * torch.finfo(dtype).eps * theirs.float().norm()


def test_nearly_certain_token_keeps_its_small_gradient_in_bf16():
    weight = torch.randn(50, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    hidden = (weight[:1] / 3).requires_grad_()
    (found,) = torch.autograd.grad(tiled_logprobs(hidden, weight, None, torch.tensor([0])), hidden)
    (expected,) = torch.autograd.grad(linear(hidden, weight).double().log_softmax(1)[0, 0], hidden)
    assert expected.norm() < 1e-3 and (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize(("family", "tied"), [("gemma2", False), ("granite", True)])
def test_any_head_in_parts_gives_the_answer_of_whole_logits(small_parts, family, tied, kind):
    model, oracle = models(family, kind, tie_word_embeddings=tied)
    TASK.spec.fast_paths(model)
    assert_same_logprobs_and_gradients(model, oracle, TASK.collate(branching_rows(scale=2)))


@pytest.mark.parametrize(
    ("family", "kind"), [("gemma2", "frozen"), ("gemma2", "adapted"), ("falcon", "trained")]
)
def test_no_tensor_is_larger_than_a_tenth_of_the_logits(family, kind):
    model, _ = models(family, kind, vocab_size=24_000, num_hidden_layers=1)
    TASK.spec.fast_paths(model)
    tokens = torch.randint(200, (8, 128), generator=torch.Generator().manual_seed(0)).tolist()
    with LargestTensor() as largest:
        TASK.loss(model, TASK.collate([{"input_ids": row, "labels": row} for row in tokens]))[0].backward()
    assert largest.elements <= 8 * 128 * 24_000 / 10


def test_frozen_head_costs_two_matmuls_on_the_labelled_tokens():
    def flops(vocabulary):
        model, _ = models("llama", "frozen", vocab_size=vocabulary, num_hidden_layers=1)
        TASK.spec.fast_paths(model)
        batch = TASK.collate([{"input_ids": list(range(30)), "labels": [-100] * 20 + list(range(20, 30))}])
        with FlopCounterMode(display=False) as counter:
            TASK.loss(model, batch)[0].backward()
        return counter.get_total_flops()

    assert flops(1300) - flops(300) == 2 * (2 * 10 * 64 * 1000)


def test_step_after_the_head_that_cannot_wait_gets_whole_logits():
    model, oracle = models("llama", "frozen")
    for each in (model, oracle):

        def forward(stock=each.forward, **arguments):
            output = stock(**arguments)
            output.logits = (output.logits * 2).cumsum(-1) + output.logits.float()
            return output

        each.forward = forward
    TASK.spec.fast_paths(model)
    assert_same_logprobs_and_gradients(model, oracle, TASK.collate(branching_rows()))


def test_routers_loss_is_the_models_own_and_takes_no_whole_logits(monkeypatch):
    monkeypatch.delattr(head.DeferredLogits, "whole")
    model, oracle = family_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    TASK.spec.fast_paths(model)
    batch = TASK.collate(branching_rows())
    (total, count), expected = TASK.loss(model, batch), oracle(**batch).loss
    torch.testing.assert_close(total / count, expected)
    torch.testing.assert_close(model(**batch).loss, expected)
    gradients = [
        torch.autograd.grad(loss, m.parameters()) for loss, m in [(total / count, model), (expected, oracle)]
    ]
    torch.testing.assert_close(*gradients)


def test_label_outside_the_vocabulary_is_refused():
    model, _ = family_model("llama")
    TASK.spec.fast_paths(model)
    with pytest.raises(lk.DataError, match="the token 300, and the model has 264"):
        TASK.loss(model, TASK.collate([{"input_ids": [5, 6], "labels": [5, 300]}]))


@pytest.mark.parametrize(
    ("family", "kind", "layout", "precision"),
    [
        ("gemma2", "frozen", {"tensor": 2}, "fp32"),
        ("llama", "trained", {"tensor": 2}, "fp32"),
        ("llama", "adapted", {"tensor": 2}, "fp32"),
        ("llama", "adapted", {"shard": 2}, "fp32"),
        ("llama", "trained", {"shard": 2, "recompute": True}, "fp32"),
        ("llama", "frozen", {"shard": 2, "blocks": ["LlamaDecoderLayer", "lm_head"]}, "fp32"),
        ("qwen3", "adapted", {"replicate": 2}, "fp32"),
        ("llama", "trained", {"shard": 2}, "bf16"),
        ("llama", "adapted", {"shard": 2}, "bf16-mixed"),
        ("qwen3", "frozen", {"tensor": 2}, "bf16-mixed"),
    ],
)
def test_parallel_head_gives_one_process_answer(two_ranks, family, kind, layout, precision):
    rows = branching_rows(scale=4)
    # The ranks' numbers of chunks differ, and a vocabulary of 263 doesn't split evenly.
    by_rank = [rows, rows] if "tensor" in layout else [rows[:6], rows[6:]]
    model, oracle = models(family, kind, vocab_size=263, tie_word_embeddings=False, num_hidden_layers=2)

    def work():
        from unittest.mock import patch

        enable_every_fast_path(model)
        lk.parallelize(model, lk.Layout(**layout), precision=precision)
        with patch.multiple(head, _CPU_CHUNK=1, FEW_LOGITS=0):
            found = weighted_backward(token_logprobs(model, TASK.collate(by_rank[lk.rank()])))
        lk.sync_gradients(model)
        return found, [shards.full_tensor(p.grad) for p in model.parameters() if p.requires_grad]

    expected = [weighted_backward(plain_logprobs(oracle, TASK.collate(part))) for part in by_rank]
    gradient = torch.cat([p.grad.flatten() / 2 for p in oracle.parameters() if p.requires_grad])
    tolerance = 1e-5 if precision == "fp32" else 0.05
    for theirs, (found, gradients) in zip(expected, two_ranks.run(work), strict=True):
        assert (found - theirs).norm() <= tolerance * theirs.norm()
        assert (
            torch.cat([each.flatten() for each in gradients]) - gradient
        ).norm() <= tolerance * gradient.norm()


def test_few_fp32_tokens_sum_over_a_large_vocabulary_in_parts():
    """`test_smollm2` has rows for which one long sum fails `verify` on some CPUs."""
    _, blocks = head._tiles(torch.empty(11, 1), torch.empty(49_152, 1))
    assert len(blocks) == 12 and not head.needs_no_tiles(11, 49_152)


@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 50), (2098, 128_256), (4096, 151_936), (777, 50_257)])
def test_tiles_cover_the_logits_and_start_at_multiples_of_128(tokens, vocabulary):
    chunks, blocks = head._tiles(torch.empty(tokens, 1, device="meta"), torch.empty(vocabulary, 1))
    for parts, length in [(chunks, tokens), (blocks, vocabulary)]:
        assert [part.start for part in parts] + [length] == [0] + [part.stop for part in parts]
        assert all(part.start % 128 == 0 and part.start < part.stop for part in parts)
    tokens, logits = (max(part.stop - part.start for part in parts) for parts in (chunks, blocks))
    assert tokens <= head.GPU_TILE[0] and tokens * logits <= head.GPU_TILE[1]
