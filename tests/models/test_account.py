"""Each parameter comes from the checkpoint or is a new head, and each stored tensor is used or reported."""

import json
import shutil

import pytest
import torch
import toy
from safetensors.torch import load_file, save_file
from tiny_models import byte_tokenizer

import lorakit as lk
from lorakit.api.preflight import preflight

PAIRS = lk.Data([{"q": f"Count to {n}.", "a": "one two"} for n in range(4)], prompt="q", response="a")
LABELLED = lk.Data([{"text": text, "label": text} for text in "abcd"], text="text", label="label")
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of a tiny Qwen2 with other tensors, None for those to leave out, and other settings."""

    def edit(tensors, **settings):
        folder = shutil.copytree(tiny("qwen2"), tmp_path / "base")
        stored = load_file(folder / "model.safetensors") | tensors
        save_file({name: v for name, v in stored.items() if v is not None}, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    return edit


def notes(model, data=PAIRS, **settings):
    return " ".join(preflight(lk.Experiment(model, data, batch_size=4, **settings)).notes)


def test_larger_vocabulary_keeps_the_old_rows(tiny, train, tmp_path):
    tokenizer = byte_tokenizer("qwen2")
    tokenizer.add_tokens([f"<{number}>" for number in range(9)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    model = lk.Pretrained(tiny("qwen2"), tokenizer=tmp_path / "tokenizer", vocab_size=270)
    lora, layout = lk.LoRA(also_train=["embed_tokens", "lm_head"]), lk.Layout(shard=2)
    run = train(lk.Experiment(model, PAIRS, lora=lora, layout=layout, steps=1, batch_size=4, lr=0.0))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = load_file(tiny("qwen2") / "model.safetensors")[name]
        toy.assert_equal(run.adapter()[name][:264], old)
        toy.assert_matches(run.adapter()[name][264:], old.mean(0).expand(6, -1))


@pytest.mark.parametrize("module", ["model.norm", "lm_head", UP])
@pytest.mark.parametrize("stored", [None, torch.ones(7)], ids=["absent", "other shape"])
def test_module_that_trains_whole_is_never_made_random(module, stored, edited):
    with pytest.raises(lk.CheckpointError, match=rf"{module}\.weight") as caught:
        notes(edited({f"{module}.weight": stored}), lora=lk.LoRA(also_train=[module]))
    assert "rename=" not in str(caught.value) and "strict=" not in str(caught.value)


def test_tensor_with_no_place_is_reported_unless_it_is_known_to_be_spare(edited):
    spare = "model.layers.0.self_attn.rotary_emb.inv_freq"
    said = notes(edited({"model.extra.weight": torch.ones(2), spare: torch.ones(2)}))
    assert "no place for the checkpoint's model.extra.weight." in said
    assert "inv_freq" not in said


def test_fewer_layers_than_the_checkpoint_has_are_reported(tiny):
    model = lk.Pretrained(tiny("llama"), num_hidden_layers=1)
    assert "no place for the checkpoint's model.layers.1." in notes(model)


def test_new_head_and_the_head_that_it_replaces_need_no_note(tiny):
    assert "checkpoint" not in notes(tiny("qwen2"), LABELLED)


@pytest.mark.parametrize("method", ["fp8", "gptq", "awq", "mxfp4"])
def test_quantisation_that_the_config_names_is_refused_by_name(method, edited):
    with pytest.raises(lk.ConfigError, match=f"quantised with {method}"):
        notes(edited({}, quantization_config={"quant_method": method}))


@pytest.mark.parametrize(
    ("dtype", "beside", "message"),
    [(torch.float8_e4m3fn, "weight_scale_inv", "weight_scale_inv.*FP8"), (torch.int8, "SCB", "SCB.*integer")],
)
def test_quantised_tensor_is_refused_when_no_config_names_it(dtype, beside, message, edited):
    tensors = {f"{UP}.weight": torch.ones(64, 32).to(dtype), f"{UP}.{beside}": torch.ones(1)}
    with pytest.raises(lk.CheckpointError, match=message):
        notes(edited(tensors))
