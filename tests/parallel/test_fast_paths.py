import pytest
import torch
import toy
from torch.profiler import profile

from lorakit.compat import cpu_matmul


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
