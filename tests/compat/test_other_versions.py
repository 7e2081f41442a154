"""What happens on a torch or a transformers whose internals differ."""

import warnings

import pytest
import torch
import toy
from tiny_models import tiny_model
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import lorakit as lk
from lorakit.compat import versions
from lorakit.kernels.attention import PackedRows
from lorakit.kernels.packing import enable_packing, packed_arguments


def test_untried_versions_get_one_warning(monkeypatch):
    monkeypatch.setattr(versions, "is_checked", False)
    monkeypatch.setattr(versions, "TRIED", {"torch": ((1, 0), (1, 9)), "transformers": ((9, 0), (9, 0))})
    with warnings.catch_warnings(record=True, action="always") as caught:
        versions.warn_if_untried()
        versions.warn_if_untried()
    assert len(caught) == 1
    assert f"torch {versions.metadata.version('torch')} (tried: 1.0 to 1.9) or transformers" in str(
        caught[0].message
    )


def recorded(path, clip=lambda parameters: clip_grad_norm_(parameters, 1e-3)):
    torch.manual_seed(0)
    model = nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with lk.record(path, model, optimizer) as log:
        loss = model(torch.tensor([[2.0, 3.0, 6.0]])).sum()
        loss.backward()
        clip(model.parameters())
        optimizer.step()
        log(loss=loss)
    return lk.Run(path)


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_clipping_is_seen_when_it_was_imported_by_name(clip, tmp_path):
    assert recorded(tmp_path, lambda parameters: clip(parameters, 1e-3)).metrics.grad_norm.tolist() == [7]


@pytest.mark.parametrize(
    ("view", "owner", "name"),
    [
        ("timeline", torch._C, "_current_autograd_node"),
        ("timeline", torch._C, "_dispatch_keyset_full_after"),
        ("memory", torch._C._autograd, "_top_saved_tensors_default_hooks"),
        ("gradients", nn.utils, "clip_grads_with_norm_"),
    ],
)
def test_a_hook_that_no_longer_fits_switches_only_its_view_off(view, owner, name, tmp_path, monkeypatch):
    expected = recorded(tmp_path / "fitting")
    monkeypatch.delattr(owner, name)
    with pytest.warns(UserWarning, match=f"The ({view}|replay) view is off"):
        run = recorded(tmp_path / "changed")
    assert run.status == "finished" and run.metrics.loss.equals(expected.metrics.loss)
    views = ("timeline", "memory", "gradients", "shards")
    assert [each for each in views if "view is off" in getattr(run, each)().text()] == [view]
    assert ("view is off" in run.replay().text()) == (view != "gradients")  # It needs the other two's hooks.
    # A norm that may have been taken after the clipping is left out.
    assert run.metrics.grad_norm.fillna(0).tolist() == [0 if view == "gradients" else 7]


def test_sharding_is_refused_when_fsdp2_has_changed():
    def job():
        from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

        del FSDPParam.reset_sharded_param
        with pytest.raises(lk.ConfigError, match="sharding relies on internals that differ in torch"):
            lk.parallelize(toy.Toy(), lk.Layout(shard=2))

    with lk.Ranks(2, device="cpu") as ranks:
        ranks.run(job)


@pytest.mark.parametrize("has_public_hook", [True, False])
def test_ranks_that_skip_different_layers_get_the_mean_with_either_hook(has_public_hook):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = nn.ParameterList(torch.ones(2) for _ in range(3))

        def forward(self, x):
            return x * self.branches[lk.rank()]

    def job():
        from torch.distributed.fsdp import FSDPModule

        if not has_public_hook and hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            del FSDPModule.set_reduce_scatter_unused_params
        model = lk.parallelize(Branches(), lk.Layout(shard=2))
        model(torch.tensor([2.0, 4.0]) * (1 + lk.rank())).sum().backward()
        lk.sync_gradients(model)
        return [None if p.grad is None else p.grad.full_tensor().tolist() for p in model.parameters()]

    with lk.Ranks(2, device="cpu") as ranks:
        assert ranks.run(job) == [[[1, 2], [2, 4], None]] * 2


def test_packing_is_refused_when_the_lengths_no_longer_reach_attention(tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model("llama", tmp_path))
    enable_packing(model)
    arguments = packed_arguments(PackedRows([torch.arange(3, 6).numpy()], model.device, share=True))
    del arguments["packed_rows"]
    with pytest.raises(lk.ConfigError, match="packing relies on internals"):
        model(**arguments, use_cache=False)
