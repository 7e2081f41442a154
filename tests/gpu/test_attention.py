"""Packed attention on a GPU: one call where `varlen_attn` is right, and SDPA where it is wrong or absent."""

import inspect
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen

import lorakit as lk
from lorakit.api import check
from lorakit.kernels import attention
from lorakit.kernels.attention import PackedRows

pytestmark = pytest.mark.gpu
ROWS = [np.arange(12), np.r_[:8, 20:23], np.arange(30, 35)]
SIGNATURE = inspect.signature(varlen.varlen_attn)


def without(*names):
    return SIGNATURE.replace(parameters=[p for p in SIGNATURE.parameters.values() if p.name not in names])


def flash_attention(calls, *, aligns_ends, signature=SIGNATURE):
    """What its documentation says, written out, by default with the installed function's arguments."""

    def attend(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        assert given.get("enable_gqa") or "enable_gqa" not in signature.parameters
        calls.append(given)
        query, key, value, query_offsets, key_offsets = list(given.values())[:5]
        (left, _), groups, outputs = given["window_size"], query.shape[1] // key.shape[1], []
        for (a, b), (c, d) in zip(
            pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True
        ):
            keys, values = (each[c:d].repeat_interleave(groups, 1) for each in (key, value))
            scores = torch.einsum("qhd,khd->hqk", query[a:b], keys) * (given["scale"] or key.shape[2] ** -0.5)
            behind = torch.arange(b - a)[:, None] + ((d - c) - (b - a)) * aligns_ends - torch.arange(d - c)
            hidden = ((behind < 0) | (behind > (left if left >= 0 else d))).to(query.device)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -1e9).softmax(-1), values))
        return torch.cat(outputs)

    attend.__signature__ = signature
    return attend


def attended(device):
    packed = PackedRows(ROWS, torch.device(device), share=True)
    torch.manual_seed(0)
    states = [torch.randn(len(packed.tokens), heads, 8).to(device) for heads in (4, 2, 2)]
    return attention.packed_attention(packed, *states, window=6).cpu()


@pytest.fixture(autouse=True)
def untried():
    attention.varlen_obstacle.cache_clear()
    yield
    attention.varlen_obstacle.cache_clear()


@pytest.mark.parametrize("signature", [SIGNATURE, without("enable_gqa")], ids=["installed", "torch 2.11"])
def test_one_call_gives_the_cpus_answer(signature, monkeypatch):
    calls = []
    monkeypatch.setattr(varlen, "varlen_attn", flash_attention(calls, aligns_ends=True, signature=signature))
    torch.testing.assert_close(attended("cuda"), attended("cpu"))
    calls.clear()
    attended("cuda")
    assert len(calls) == 1


def test_kernel_that_is_wrong_is_found_out_at_first_use(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", flash_attention([], aligns_ends=False))
    with pytest.warns(UserWarning, match="varlen_attn differs"):
        torch.testing.assert_close(attended("cuda"), attended("cpu"))


def test_check_says_why_a_fast_path_is_off(monkeypatch):
    def on_a_t4(*args, **kwargs):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")

    on_a_t4.__signature__ = SIGNATURE
    monkeypatch.setattr(varlen, "varlen_attn", on_a_t4)
    assert check._fast_attention().endswith(": FlashAttention only supports Ampere GPUs or newer")
    on_a_t4.__signature__ = without("scale", "window_size", "enable_gqa")
    assert "before torch 2.11" in check._fast_attention()
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(check, "bitsandbytes_obstacle", check.bitsandbytes_obstacle.__wrapped__)
    assert "not by bitsandbytes: ModuleNotFoundError" in check._decoder()


def test_sdpa_gets_ungrouped_heads_and_no_cudnn(tiny, tmp_path, monkeypatch):
    stock, heads = torch.nn.functional.scaled_dot_product_attention, set()

    def note(query, key, *args, **kwargs):
        heads.add((query.shape[1], key.shape[1]))
        return stock(query, key, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", note)
    attended("cuda")  # In fp32 there is no varlen_attn.
    assert heads == {(4, 4)}
    data = lk.Data([{"text": "a"}], eval=[{"text": "b"}], text="text")
    metrics = {"cudnn": lambda model, batch: int(torch.backends.cuda.cudnn_sdp_enabled())}
    assert lk.train(lk.Experiment(tiny("llama"), data, metrics=metrics), tmp_path).evals.cudnn[0] == 0
