import pytest
import torch
import toy
from packed_families import (
    TASK,
    branching_rows,
    enable_every_fast_path,
    family_model,
    weighted_backward,
    with_adapters,
)
from tiny_models import tiny_model
from torch.profiler import profile

import lorakit as lk
from lorakit.compat import cpu_matmul, onednn
from lorakit.tasks.text.causal import token_logprobs


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_fp32_matmuls_round_the_fp32_product_once(precision, dtype, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "cpu_features", set)
    torch.manual_seed(0)
    total, a, b = torch.randn(3, 40, 40).to(dtype)
    product, exact = a.float() @ b.float(), torch.addmm(total.float(), a.float(), b.float(), alpha=2)
    with cpu_matmul.fp32_matmuls(precision, torch.device("cpu")), profile() as profiled:
        results = [
            a @ b,
            torch.bmm(a[None], b[None])[0],
            torch.addmm(total, a, b, alpha=2),
            total.addmm_(a, b, alpha=2),
        ]
        toy.assert_equal(a.float() @ b.float(), product)
    toy.assert_equal(results, [value.to(dtype) for value in (product, product, exact, exact)])
    assert sum(event.name == "aten::mm" for event in profiled.events()) == 4  # Each call, and its fp32 form.


@pytest.fixture
def onednn_calls(monkeypatch):
    """Makes this CPU count as one of AMD's, and lists the shapes of the products that oneDNN gets."""
    if not onednn.has_onednn():
        pytest.skip("needs oneDNN on x86")
    calls, product = [], onednn._product
    monkeypatch.setattr(onednn, "cpu_features", lambda: {"sse4a", "avx512_f"})
    monkeypatch.setattr(
        onednn, "_product", lambda a, b: calls.append((*a.shape, b.shape[1])) or product(a, b)
    )
    return calls


@pytest.mark.parametrize("transposed", ["", "left", "right", "left right"])
def test_onednn_gives_torchs_products(transposed, onednn_calls):
    torch.manual_seed(0)
    a = torch.randn(130, 300).T if "left" in transposed else torch.randn(300, 130)
    b = torch.randn(110, 130).T if "right" in transposed else torch.randn(130, 110)
    total = torch.randn(300, 110)

    def products():
        return [
            a @ b,
            torch.mm(a, b, out=torch.empty_like(total)),
            torch.addmm(total[0], a, b, beta=3, alpha=0.5),
            torch.addmm(total, a, b, out=torch.empty_like(total)),
            total.clone().addmm_(a, b, alpha=2),
            torch.full((300, 200), torch.nan)[:, :110].addmm_(a, b, beta=0),
            # These are torch's: too small, of another dtype, with gaps, and with an output to resize.
            a[:9] @ b,
            a.double() @ b.double(),
            a.repeat(1, 2)[:, ::2] @ b,
            torch.mm(a, b, out=torch.empty(0)),
        ]

    model = torch.nn.Linear(256, 256)
    with onednn.onednn_matmuls(model), onednn.onednn_matmuls(model):
        found = products()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a @ total
    torch.testing.assert_close(found, products(), rtol=1e-5, atol=1e-4, check_stride=True)
    assert onednn_calls.count((300, 130, 110)) == len(onednn_calls) - 1 == 6


def test_small_model_keeps_torchs_kernels(onednn_calls):
    with onednn.onednn_matmuls(torch.nn.Linear(8, 8)):
        torch.ones(256, 256) @ torch.ones(256, 256)
    assert not onednn_calls


@pytest.fixture
def wide_experiment(tmp_path):
    """Large enough for lean blocks, fused adapters, a tiled head and oneDNN, which tiny models go without."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 16384}
    rows = [{"prompt": "ab" * (9 + n), "response": "cd" * (30 + n)} for n in range(8)]
    data = lk.Data(rows, prompt="prompt", response="response")
    return lk.Experiment(tiny_model("llama", tmp_path / "model", **sizes), data, batch_size=4)


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [
        lk.Layout(replicate=2),
        lk.Layout(shard=2, recompute=True, offload_activations=True),
        lk.Layout(tensor=2),
    ],
    ids=repr,
)
def test_verify_passes_with_the_fast_paths_of_a_large_model(layout, wide_experiment):
    assert lk.verify(wide_experiment.replace(layout=layout), steps=2, device="cpu").first_mismatch is None


def test_step_through_onednn_gives_the_plain_gradients(onednn_calls):
    model, oracle = map(with_adapters, family_model("llama", hidden_size=256, intermediate_size=256))
    enable_every_fast_path(model)
    batch = TASK.collate(branching_rows(scale=2))
    with onednn.onednn_matmuls(model):
        weighted_backward(token_logprobs(model, batch))
    assert len(onednn_calls) > 8
    weighted_backward(token_logprobs(oracle, batch))
    for found, expected in zip(model.parameters(), oracle.parameters(), strict=True):
        assert (
            not expected.requires_grad or (found.grad - expected.grad).norm() <= 1e-5 * expected.grad.norm()
        )
