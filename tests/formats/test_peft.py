"""PEFT is the oracle: adapters go to it and come from it with the same outputs."""

import copy
import dataclasses
import json

import causal_families
import peft
import pytest
import torch
import toy
import transformers
from safetensors.torch import save_file
from torch import nn

import lorakit as lk
from lorakit.formats import peft_format

TOKENS = torch.tensor([[1, 5, 2, 9, 0, 3]])
SIZES = {"vocab_size": 13, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=22, tie_word_embeddings=True, mlp_bias=True)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0))


def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, intermediate_size=8))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.flat = nn.Conv2d(1, 5, 3, padding=1, padding_mode="circular")
        self.line = nn.Conv1d(5, 4, 2, stride=2)

    def forward(self, tokens):
        return self.line(self.flat(tokens.view(1, 1, 2, 3) / 9).flatten(2))


CASES = {
    "all-linear": (llama, {}),
    "regex and exclude": (llama, {"targets": r".*\.[qkv]_proj", "exclude": ["0.self_attn.k_proj"]}),
    "patterns": (llama, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 1}}),
    "rslora": (llama, {"rslora": True, "dropout": 0.3}),
    "dora": (llama, {"dora": True}),
    "embedding": (llama, {"targets": ["embed_tokens", "lm_head"]}),
    "dora embedding": (llama, {"targets": ["embed_tokens"], "dora": True}),
    "tied head trained whole": (llama, {"targets": ["v_proj"], "also_train": ["lm_head"]}),
    "conv1d": (gpt2, {}),
    "dora conv1d": (gpt2, {"dora": True}),
    "classifier": (bert, {"also_train": ["classifier"]}),
    "convolutions": (Convolutions, {"targets": ["flat", "line"]}),
    "dora convolutions": (Convolutions, {"targets": ["flat", "line"], "dora": True}),
}
PEFT_WORDS = {
    "targets": "target_modules",
    "exclude": "exclude_modules",
    "also_train": "modules_to_save",
    "rslora": "use_rslora",
    "dora": "use_dora",
    "dropout": "lora_dropout",
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def outputs(model):
    with torch.no_grad():
        result = model.eval()(TOKENS)
    return getattr(result, "logits", result)


def shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
    return model


def made_by_peft(build, options, folder):
    given = {
        PEFT_WORDS.get(name, name): value for name, value in ({"targets": "all-linear"} | options).items()
    }
    model = shaken(peft.get_peft_model(toy.seeded(build), peft.LoraConfig(r=4, lora_alpha=6, **given)))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("case", CASES)
def test_peft_loads_our_adapter(case, tmp_path):
    build, options = CASES[case]
    model = toy.seeded(build)
    base = outputs(model)
    lk.inject(model, lk.LoRA(rank=4, alpha=6, **options))
    toy.assert_matches(outputs(model), base)
    lk.save_adapter(shaken(model), tmp_path)
    toy.assert_matches(
        outputs(peft.PeftModel.from_pretrained(toy.seeded(build), tmp_path)), outputs(model), 1e-5
    )
    assert not torch.allclose(outputs(model), base, atol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_we_load_and_merge_pefts_adapter(case, tmp_path):
    build, options = CASES[case]
    expected = outputs(made_by_peft(build, options, tmp_path))
    model = toy.seeded(build)
    lk.load_adapter(model, tmp_path)
    toy.assert_matches(outputs(model), expected, 1e-5)
    lk.merge(model)
    assert model.state_dict().keys() == build().state_dict().keys()
    toy.assert_matches(outputs(model), expected, 1e-5)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(tmp_path / "merged")
        toy.assert_matches(outputs(type(model).from_pretrained(tmp_path / "merged")), expected, 1e-5)


def sharded_round_trip(build, layout, folder):
    weights = toy.seeded(build).state_dict()
    with lk.empty_model():
        model = build()
    lk.load_adapter(model, folder)
    lk.parallelize(model, layout)
    lk.load_weights(model, weights)
    lk.save_adapter(model, folder / "again")
    loaded = outputs(model)
    model(TOKENS) if build is Convolutions else model(TOKENS).logits.square().mean().backward()
    lk.sync_gradients(model)
    return loaded, toy.gradients(model)


@pytest.mark.parametrize("case", CASES)
def test_sharded_and_split_models_give_pefts_outputs_and_gradients(case, two_ranks, tmp_path):
    build, options = CASES[case]
    theirs = made_by_peft(build, options, tmp_path)
    expected = outputs(theirs)
    if build is not Convolutions:
        theirs(TOKENS).logits.square().mean().backward()
    norms = sorted(p.grad.norm().item() for p in theirs.parameters() if p.grad is not None)
    splits = build is llama and "also_train" not in options
    for layout in [lk.Layout(shard=2), *[lk.Layout(tensor=2)] * splits]:
        for loaded, gradients in two_ranks.run(sharded_round_trip, build, layout, tmp_path):
            toy.assert_matches(loaded, expected, 1e-5)
            toy.assert_matches(sorted(gradient.norm().item() for gradient in gradients.values()), norms, 1e-5)
        again = peft.PeftModel.from_pretrained(toy.seeded(build), tmp_path / "again")
        toy.assert_matches(outputs(again), expected, 1e-5)


def test_sharded_adapter_comes_back_equal_and_merges(two_ranks, tmp_path):
    def job():
        model = toy.build(lk.Layout(shard=2), toy.adapted_weights())
        before, expected = toy.trainables(model), outputs(model)
        lk.save_adapter(model, tmp_path)
        with torch.no_grad():
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                parameter.zero_()
        lk.load_adapter(model, tmp_path)
        toy.assert_equal(toy.trainables(model), before)
        toy.assert_matches(outputs(lk.merge(model)), expected, 1e-5)
        return toy.trainables(model)["layers.0.up.lora_B"].count_nonzero().item()

    assert two_ranks.run(job) == [0, 0]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("bias", "all"),
        ("init_lora_weights", "pissa"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("alora_invocation_tokens", [1]),
    ],
)
def test_option_that_we_lack_is_refused_by_name(option, value, tmp_path):
    made_by_peft(llama, {}, tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {option: value}))
    with pytest.raises(lk.ConfigError, match=f"PEFT's {option}="):
        lk.load_adapter(llama(), tmp_path)


def test_layers_to_transform_and_targets_that_the_model_lacks_load(tmp_path):
    options = {"targets": ["q_proj", "absent"], "layers_to_transform": [1]}
    expected = outputs(made_by_peft(llama, options, tmp_path))
    model = toy.seeded(llama)
    lk.load_adapter(model, tmp_path)
    toy.assert_matches(outputs(model), expected, 1e-5)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (lk.LoRA(rank=2, alpha=3, targets=["q_proj"]), r"is \(4, 16\) in .* but \(2, 16\)"),
        (lk.LoRA(rank=4, alpha=4, targets=["q_proj"]), "by 1.5 but the model by 1"),
        (lk.LoRA(rank=4, alpha=6, targets=["q_proj", "k_proj"]), "lacks .*k_proj"),
    ],
)
def test_adapter_that_does_not_fit_changes_nothing(lora, message, tmp_path):
    made_by_peft(llama, {"targets": ["q_proj"]}, tmp_path)
    model = llama()
    lk.inject(model, lora)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(lk.CheckpointError, match=message):
        lk.load_adapter(model, tmp_path)
    toy.assert_equal(model.state_dict(), before)


def test_pickled_adapter_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    made_by_peft(llama, {}, tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink()
    torch.save({"x": Payload()}, tmp_path / "adapter_model.bin")
    with pytest.raises(lk.CheckpointError, match="more than tensors"):
        lk.load_adapter(llama(), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_adapter_of_another_model_leaves_a_plain_model_plain(tmp_path):
    made_by_peft(llama, {}, tmp_path)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=10))
    with pytest.raises(lk.CheckpointError, match="in the model"):
        lk.load_adapter(model, tmp_path)
    assert all(p.requires_grad and "lora" not in name for name, p in model.named_parameters())


def test_each_of_pefts_options_is_read_or_refused_or_known_to_change_nothing():
    """lorakit ignores a key that it doesn't know, so a new option of PEFT's has to be looked at."""
    selects_layers = (
        "ensure_weight_tying layers_to_transform layers_pattern target_parameters trainable_token_indices"
    )
    follows_the_initialisation = "astra_config corda_config eva_config loftq_config lora_ga_config"
    without_effect = (
        "auto_mapping base_model_name_or_path fan_in_fan_out inference_mode megatron_core peft_version "
        "qalora_group_size revision runtime_config task_type"
    )
    known = {*peft_format._LORA_SETTINGS, *peft_format._ACCEPTED, *peft_format._NOT_IMPLEMENTED}
    known.update(f"{selects_layers} {follows_the_initialisation} {without_effect}".split())
    assert {option.name for option in dataclasses.fields(peft.LoraConfig)} - known == set()


def written_by_hand(folder, shapes, **config):
    """An adapter of rank 2 for layers of these (outputs, inputs)."""
    torch.manual_seed(0)
    tensors = {}
    for layer, (outputs, inputs) in shapes.items():
        tensors[f"base_model.model.{layer}.lora_A.weight"] = 0.2 * torch.randn(2, inputs)
        tensors[f"base_model.model.{layer}.lora_B.weight"] = 0.2 * torch.randn(outputs, 2)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({layer.rpartition(".")[2] for layer in shapes})
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return {key.removeprefix("base_model.model."): value for key, value in tensors.items()}


def assert_loads_as_in_peft(model, folder):
    before, expected = outputs(model), outputs(peft.PeftModel.from_pretrained(copy.deepcopy(model), folder))
    lk.load_adapter(ours := copy.deepcopy(model), folder)
    assert not torch.allclose(expected, before, atol=1e-3)
    toy.assert_matches(outputs(ours), expected, 1e-5)
    lk.save_adapter(ours, folder / "again")
    toy.assert_matches(outputs(peft.PeftModel.from_pretrained(model, folder / "again")), expected, 1e-5)


def test_keys_that_peft_does_not_know_are_ignored(tmp_path):
    written_by_hand(tmp_path / "a", {"model.layers.0.self_attn.v_proj": (16, 16)}, trained_by="someone")
    assert_loads_as_in_peft(toy.seeded(llama), tmp_path / "a")


@pytest.mark.parametrize(
    ("family", "block", "names"),
    [("mixtral", "block_sparse_moe", "w1 w3 w2"), ("qwen3_moe", "mlp", "gate_proj up_proj down_proj")],
)
def test_factors_for_each_expert_and_the_router_load(family, block, names, tmp_path):
    model, shapes = causal_families.save_family(family, tmp_path / "base"), {}
    for number, layer in enumerate(model.model.layers):
        experts, hidden, width = layer.mlp.experts.down_proj.shape
        shapes[f"model.layers.{number}.{block}.gate"] = (experts, hidden)
        for name, shape in zip(names.split(), [(width, hidden)] * 2 + [(hidden, width)], strict=True):
            shapes |= {f"model.layers.{number}.{block}.experts.{n}.{name}": shape for n in range(experts)}
    written_by_hand(tmp_path / "a", shapes, peft_version="0.18.0")
    assert_loads_as_in_peft(model, tmp_path / "a")


def test_factors_for_one_part_of_one_expert_load_at_their_own_scale(tmp_path):
    model, layer = (
        causal_families.save_family("qwen3_moe", tmp_path / "base"),
        "model.layers.0.mlp.experts.1.up_proj",
    )
    experts = model.model.layers[0].mlp.experts
    expected, (_, hidden, width) = experts.gate_up_proj.detach().clone(), experts.down_proj.shape
    factors = written_by_hand(
        tmp_path / "a",
        {layer: (width, hidden)},
        use_rslora=True,
        alpha_pattern={"up_proj": 5},
        lora_dropout=0.1,
    )
    expected[1, width:] += 5 / 2**0.5 * factors[f"{layer}.lora_B.weight"] @ factors[f"{layer}.lora_A.weight"]
    lk.load_adapter(model, tmp_path / "a")
    lk.merge(model)
    toy.assert_matches(experts.gate_up_proj.detach(), expected)


def test_earlier_layer_names_of_a_multimodal_model_load(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"intermediate_size": 8, "head_dim": 4, "num_key_value_heads": 4},
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    layers = {f"language_model.model.layers.{n}.self_attn.o_proj": (16, 16) for n in range(2)}
    written_by_hand(tmp_path / "a", layers)
    assert_loads_as_in_peft(transformers.Gemma3ForConditionalGeneration(config), tmp_path / "a")


def test_mlx_adapter_is_refused_by_name(tmp_path):
    save_file(
        {"model.layers.0.self_attn.q_proj.lora_a": torch.ones(16, 2)}, tmp_path / "adapters.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 2, "scale": 20}}))
    for path in (tmp_path, tmp_path / "adapters.safetensors"):
        with pytest.raises(lk.CheckpointError, match="MLX's format"):
            lk.load_adapter(llama(), path)
