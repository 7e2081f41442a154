import gc
import weakref

import pytest
import torch
from packed_families import TASK, family_model, saved_bytes, with_adapters
from torch import nn

from lorakit.kernels import lean_blocks
from lorakit.kernels.lean_blocks import make_lean, rebuilding, rebuilt_in_backward
from lorakit.tasks.text.causal import token_logprobs

TOKENS = torch.randint(200, (3, 150), generator=torch.Generator().manual_seed(0))
BATCH = TASK.collate([{"input_ids": row, "labels": row} for row in TOKENS.tolist()])


def lean_modules(model):
    return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}


def gradients(model):
    loss = model(input_ids=TOKENS[:, :20], labels=TOKENS[:, :20], use_cache=False).loss
    found = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    return loss, torch.cat([each.flatten() for each in found])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "lean"),
    [
        ("llama", {"LlamaRMSNorm", "LlamaMLP"}),
        ("qwen3", {"Qwen3RMSNorm", "Qwen3MLP"}),
        ("gemma3_text", {"Gemma3RMSNorm", "Gemma3MLP"}),
        ("olmo2", {"Olmo2RMSNorm", "Olmo2MLP"}),
        ("phi3", {"Phi3RMSNorm", "Phi3MLP"}),
        ("gpt2", {"LayerNorm"}),
    ],
)
def test_lean_modules_give_the_stock_loss_and_gradients(family, lean, dtype):
    model, oracle = (with_adapters(each.to(dtype)) for each in family_model(family))
    make_lean(model)
    assert lean < lean_modules(model)
    (loss, found), (stock_loss, expected) = gradients(model), gradients(oracle)
    assert loss == stock_loss
    assert (found - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 10.5), (torch.bfloat16, 11.5)])
def test_block_of_smollm2s_shape_keeps_about_ten_vectors_a_token(dtype, most):
    def kept(layers):
        shape = {
            "hidden_size": 144,
            "intermediate_size": 384,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
        }
        model = with_adapters(family_model("llama", num_hidden_layers=layers, **shape)[0].to(dtype))
        TASK.spec.fast_paths(model)
        return saved_bytes(model, lambda: token_logprobs(model, BATCH))

    # In bf16 a CPU keeps attention's output in fp32.
    assert 9.5 < (kept(3) - kept(2)) / (TOKENS.numel() * 144 * dtype.itemsize) < most


@pytest.mark.parametrize(("layers", "is_lean"), [(15, False), (16, True)])
def test_small_model_keeps_its_stock_norms_and_attention(layers, is_lean, monkeypatch):
    monkeypatch.undo()
    model = with_adapters(family_model("llama", num_hidden_layers=layers)[0])
    TASK.spec.fast_paths(model)
    assert ("LlamaRMSNorm" in lean_modules(model)) == ("LlamaAttention" in lean_modules(model)) == is_lean


def test_norm_that_a_gpu_runs_as_one_kernel_gives_the_stock_gradients(monkeypatch):
    monkeypatch.setattr(lean_blocks, "_has_fused_rms_norm", lambda x: True)
    model, oracle = map(with_adapters, family_model("llama"))
    make_lean(model)
    assert "LlamaRMSNorm" in lean_modules(model)
    torch.testing.assert_close(gradients(model), gradients(oracle))


def test_what_is_rebuilt_is_really_freed():
    model = with_adapters(family_model("llama")[0])
    TASK.spec.fast_paths(model)
    block, inputs = model.model.layers[1], []
    for layer in (block.self_attn.q_proj, block.self_attn.o_proj, block.mlp.up_proj, block.mlp.down_proj):
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    gc.disable()
    try:
        logprobs = token_logprobs(model, BATCH)
        assert [storage() for storage in inputs] == [None] * 4 and logprobs.requires_grad
    finally:
        gc.enable()


@pytest.mark.parametrize("change", ["clamp", "swap", "noise", "centre", "epsilon"])
def test_module_that_only_looks_like_a_known_one_stays_stock(change):
    model = with_adapters(family_model("llama", num_hidden_layers=1)[0])
    block = model.model.layers[0]
    module = block.input_layernorm if change in ("centre", "epsilon") else block.mlp
    stock = type(module).forward
    forwards = {
        "clamp": lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x).clamp(max=30)) * m.up_proj(x)),
        "swap": lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x)),
        "noise": lambda m, x: nn.functional.dropout(stock(m, x), 0.1, m.training),
        "centre": lambda m, x: stock(m, x - x.mean(-1, keepdim=True)),
        "epsilon": lambda m, x: (
            m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + m.variance_epsilon)
        ),
    }
    module.__class__ = type("Changed", (type(module),), {"forward": forwards[change]})
    make_lean(model.eval())
    assert "Changed" not in lean_modules(model) and "LlamaRMSNorm" in lean_modules(model)


def test_lean_model_can_be_differentiated_twice():
    def penalty_gradient(model):
        model.set_attn_implementation("eager")
        embedded = model.get_input_embeddings()(TOKENS[:1, :9]).requires_grad_()
        output = model(inputs_embeds=embedded).logits.square().mean()
        torch.autograd.grad(output, embedded, create_graph=True)[0].square().sum().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    model, oracle = map(with_adapters, family_model("llama", num_hidden_layers=2))
    make_lean(model)
    found, expected = penalty_gradient(model), penalty_gradient(oracle)
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def test_result_that_was_changed_in_place_is_kept_and_a_changed_input_is_an_error():
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    with rebuilding():
        changed = (rebuilt_in_backward(torch.neg, x).mul_(5) * weight).sum()
        unchanged = (rebuilt_in_backward(torch.neg, x) * weight).sum()
    x += 1
    assert torch.autograd.grad(changed, weight)[0].tolist() == [-5] * 3
    with pytest.raises(RuntimeError, match="changed in place"):
        unchanged.backward()
