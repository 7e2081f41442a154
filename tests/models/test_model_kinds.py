"""Models other than a plain decoder, with their own libraries and PEFT as the oracles."""

import causal_families
import diffusers
import peft
import pytest
import torch
import toy
import transformers
from tiers import only_in_full
from tiny_models import byte_tokenizer, tiny_model
from torch.nn.functional import cross_entropy

import lorakit as lk
from lorakit.api.preflight import preflight
from lorakit.storage.digests import base_digest

TEXTS = lk.Data([{"text": text} for text in ("One, two.", "Three!", "Four by four.", "Five")], text="text")
TOKENS = torch.arange(5, 17)[None]
SETTINGS = {"layout": lk.Layout(shard=2), "steps": 2, "batch_size": 4, "optimizer": "sgd", "lr": 0.5}


def saved(kind, config, folder):
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    byte_tokenizer("llama").save_pretrained(folder)
    return folder


def logits(model, **inputs):
    with torch.no_grad():
        return model.eval()(**inputs or {"input_ids": TOKENS}).logits


@pytest.mark.parametrize(
    ("family", "class_name"),
    [
        ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
        pytest.param("mistral3", "Mistral3ForConditionalGeneration", marks=pytest.mark.full),
        pytest.param("gemma3", "Gemma3ForConditionalGeneration", marks=pytest.mark.full),
        pytest.param("qwen3_vl", "Qwen3VLForConditionalGeneration", marks=pytest.mark.full),
    ],
)
def test_multimodal_checkpoint_trains_on_text_and_keeps_its_tower(family, class_name, train, tmp_path):
    kind = getattr(transformers, class_name)
    base = saved(kind, causal_families.tiny_config(family), tmp_path / "base")
    run = train(lk.Experiment(base, TEXTS, **SETTINGS))
    theirs, ours = kind.from_pretrained(base), logits(run.model())
    toy.assert_matches(logits(run.model("base")), logits(theirs), 1e-5)
    assert not torch.allclose(ours, logits(theirs), atol=1e-4)

    merged = kind.from_pretrained(run.export(tmp_path / "merged", merge=True))
    toy.assert_matches(logits(merged), ours, 1e-5)
    tower = {name: value for name, value in theirs.state_dict().items() if "vis" in name}
    assert tower
    toy.assert_equal({name: merged.state_dict()[name] for name in tower}, tower)
    adapted = peft.PeftModel.from_pretrained(theirs, run.export(tmp_path / "adapter"))
    toy.assert_matches(logits(adapted), ours, 1e-5)


def whisper():
    config = causal_families.tiny_config("whisper")
    config.update({"num_mel_bins": 8, "max_source_positions": 4, "decoder_start_token_id": 0})
    config.update({"begin_suppress_tokens": None, "encoder_layers": 1, "decoder_layers": 1})
    inputs = {"input_features": torch.randn(4, 8, 8), "decoder_input_ids": TOKENS.expand(4, -1)}
    return transformers.WhisperForConditionalGeneration, config, inputs


def vit():
    config = causal_families.tiny_config("vit")
    config.update({"image_size": 8, "patch_size": 4, "num_hidden_layers": 1})
    return transformers.ViTForImageClassification, config, {"pixel_values": torch.randn(4, 3, 8, 8)}


def first_class_loss(model, batch):
    scores = model(**batch).logits.flatten(0, -2)
    return cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long))


@pytest.mark.parametrize("make", [vit, *only_in_full(whisper)])
def test_model_class_trains_a_model_that_reads_no_text(make, train, tmp_path):
    torch.manual_seed(0)
    kind, config, inputs = make()
    kind(config).save_pretrained(tmp_path / "base")
    rows = [{name: values[row] for name, values in inputs.items()} for row in range(4)]
    model = lk.Pretrained(tmp_path / "base", model_class=kind.__name__)
    run = train(lk.Experiment(model, rows, loss=first_class_loss, **SETTINGS))
    theirs = kind.from_pretrained(tmp_path / "base")
    toy.assert_matches(run.metrics.loss[0].item(), first_class_loss(theirs, inputs).item(), 1e-5)
    adapted = peft.PeftModel.from_pretrained(theirs, run.export(tmp_path / "adapter"))
    toy.assert_matches(logits(adapted, **inputs), logits(run.model(), **inputs), 1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [("LlamaForCausalML", "Nearest: LlamaForCausalLM"), ("ViTModel", "checkpoint names LlamaForCausalLM")],
)
def test_model_class_that_cant_be_built_is_refused(name, message, tiny):
    with pytest.raises(lk.ConfigError, match=message):
        preflight(lk.Experiment(lk.Pretrained(tiny("llama"), model_class=name), TEXTS))


def denoising_loss(model, images):
    return (model(images, 3).sample - images).square().mean()


def test_diffusers_model_loads_by_folder(train, tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(4, 1, 1, **blocks, block_out_channels=[8], norm_num_groups=2)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "pipeline")
    images = torch.randn(4, 1, 4, 4)
    experiment = lk.Experiment(tmp_path / "pipeline/unet", images, loss=denoising_loss, **SETTINGS)
    run = train(experiment)
    toy.assert_matches(run.metrics.loss[0].item(), denoising_loss(unet, images).item(), 1e-5)
    merged = diffusers.UNet2DModel.from_pretrained(run.export(tmp_path / "merged", merge=True))
    toy.assert_matches(denoising_loss(merged, images), denoising_loss(run.model(), images), 1e-5)
    for number, model in enumerate(
        [tmp_path / "pipeline", lk.Pretrained(tmp_path / "pipeline", subfolder="unet")]
    ):
        assert list(train(experiment.replace(model=model), f"run-{number}").metrics.loss) == list(
            run.metrics.loss
        )


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("family", ["t5", "gpt_oss", "glm4_moe"])
def test_weights_stay_fp32_where_transformers_keeps_them_so(family, precision, dtype, tmp_path):
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    if family == "t5":
        tiny_model(family, tmp_path)
    else:
        causal_families.save_family(family, tmp_path)
    theirs, ours = auto.from_pretrained(tmp_path, dtype=dtype), auto.from_pretrained(tmp_path)
    lk.parallelize(ours.requires_grad_(False), lk.Layout(), precision=precision)
    toy.assert_equal(dict(ours.named_parameters()), dict(theirs.named_parameters()))
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if family == "t5" else {})
    toy.assert_matches(logits(ours, **inputs), logits(theirs, **inputs), 2**-6)


def test_t5_whose_sums_overflow_fp16_trains_in_it(tiny, train, tmp_path):
    model = transformers.T5ForConditionalGeneration.from_pretrained(tiny("t5"))
    model.decoder.block[0].layer[-1].DenseReluDense.wo.weight.data *= 1e6
    model.save_pretrained(tmp_path / "base")
    pairs = lk.Data([{"q": "One", "a": "two"}] * 4, prompt="q", response="a")
    base = lk.Pretrained(tmp_path / "base", tokenizer=tiny("t5"))
    experiment = lk.Experiment(base, pairs, **SETTINGS | {"steps": 1})
    exact, narrow = train(experiment, "exact"), train(experiment.replace(precision="fp16"))
    toy.assert_matches(narrow.metrics.loss.tolist(), exact.metrics.loss.tolist(), 2**-8)


def test_base_with_weights_in_fp32_has_the_digest_of_one_that_is_narrow_throughout(tiny):
    """That is how the first release held it, and its runs must know their base again."""
    models = [transformers.T5ForConditionalGeneration.from_pretrained(tiny("t5")) for _ in range(2)]
    kept, narrow = (model.requires_grad_(False) for model in models)
    lk.parallelize(kept, lk.Layout(), precision="fp16")
    assert {parameter.dtype for parameter in kept.parameters()} == {torch.float16, torch.float32}
    assert base_digest(kept) == base_digest(narrow.half())


def test_tensor_plan_that_leaves_most_weights_whole_gets_a_note(tiny, tmp_path):
    def notes(folder):
        return " ".join(preflight(lk.Experiment(folder, TEXTS, layout=lk.Layout(tensor=2))).notes)

    assert "splits only" in notes(tiny_model("mixtral", tmp_path))
    assert "splits only" not in notes(tiny("llama"))
