"""A model's processor and class, and the exports of runs with their own loss, as transformers opens them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny_models import byte_tokenizer

import lorakit as lk
from lorakit.models.pretrained import saved_class
from lorakit.models.processor import load_processor
from lorakit.storage.identity import RunIdentity, describe

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURE = Image.fromarray(np.random.RandomState(0).randint(0, 256, (20, 30, 3), np.uint8))
OPTIONS = {"image_mean": (0.1, 0.2, 0.3)}


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    config = transformers.ViTConfig(**TOWER, image_size=8, patch_size=4, initializer_range=0.3)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llava"), byte_tokenizer("llama")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**TOWER, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**TOWER, vocab_size=264),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder)
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    transformers.LlavaProcessor(pictures, tokenizer, patch_size=4).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    return folder


def on_pictures(model, **changes):
    def loss(model, batch):
        return model(pixel_values=batch).logits.square().mean()

    return lk.Experiment(model, torch.ones(2, 3, 8, 8), loss=loss, steps=1, batch_size=2, lr=0.1, **changes)


def on_tokens(model, **changes):
    def loss(model, batch):
        return model(input_ids=batch)[0].square().mean()

    tokens = torch.arange(5, 13).view(2, 4)
    return lk.Experiment(model, lk.Data(tokens, eval=tokens), loss=loss, steps=1, batch_size=2, **changes)


def test_options_reach_the_processor_and_its_parts(llava):
    options = OPTIONS | {"patch_size": 2}
    model = lk.Pretrained(llava, processor_options=options, add_tokens=["<new>"], chat_template="{{ 1 }}")
    processor = load_processor(model)
    assert (processor.patch_size, tuple(processor.image_processor.image_mean)) == (2, OPTIONS["image_mean"])
    assert processor.tokenizer.tokenize("<new>") == ["<new>"] and processor.chat_template == "{{ 1 }}"
    assert load_processor(model) is processor and load_processor(lk.Pretrained(llava)).patch_size == 4


def test_bad_options_are_refused_before_training(vit, tiny, train):
    with pytest.raises(lk.ConfigError, match=r"no setting 'do_resise'\. Nearest: do_resize"):
        train(on_pictures(lk.Pretrained(vit, processor_options={"do_resise": False})))
    text = lk.Data([{"text": "a"}] * 8, text="text")
    with pytest.raises(lk.ConfigError, match="Leave processor_options out"):
        train(lk.Experiment(lk.Pretrained(tiny("llama"), processor_options=OPTIONS), text))
    with pytest.raises(lk.ConfigError, match="must be a dict"):
        lk.Pretrained(vit, processor_options=["do_resize"])


def test_options_are_stored_only_where_they_are_used(vit, tmp_path):
    model = lk.Pretrained(vit, processor_options={"size": {"height": 4, "width": 4}, **OPTIONS})
    lk.Experiment(model, lk.Data("rows.jsonl", text="text")).save(tmp_path / "exp.toml")
    assert lk.Experiment.load(tmp_path / "exp.toml").model == model
    assert (
        "processor_options"
        not in describe(lk.Experiment(lk.Pretrained(vit), lk.Data("rows.jsonl", text="text")))["model"]
    )


def test_options_travel_with_exports_and_into_the_next_run(vit, train, tmp_path):
    model = lk.Pretrained(vit, processor_options=OPTIONS)
    run = train(on_pictures(model))
    with torch.no_grad():
        logits = run.model()(**load_processor(model)(PICTURE, return_tensors="pt")).logits
    adapter, merged = lk.Run(run.path).export(tmp_path / "adapter"), run.export(tmp_path / "all", merge=True)
    for folder, parts in ((adapter, {"image_processor": str(adapter)}), (merged, {})):
        classify = transformers.pipeline("image-classification", str(folder), device="cpu", **parts)
        assert classify(PICTURE)[0]["score"] == pytest.approx(logits.softmax(-1).max().item(), abs=1e-5)

    with pytest.raises(lk.LorakitError, match=r"processor_options\.image_mean was"):
        train(on_pictures(model.changed(processor_options={"image_mean": [0, 0, 0]})), resume=True)
    after = train(on_pictures(vit, adapter=adapter), "after")
    stored = json.loads((after.path / "run.json").read_text())["experiment"]["model"]
    assert stored["processor_options"] == {"image_mean": [0.1, 0.2, 0.3]}


def test_model_is_the_checkpoints_class_with_its_generation_config(llava, train, tmp_path):
    metrics = {"new_tokens": lambda model, batch: model.generation_config.max_new_tokens}
    run = train(on_tokens(lk.Pretrained(llava, processor_options=OPTIONS), metrics=metrics))
    assert type(run.model()) is transformers.LlavaForConditionalGeneration
    assert run.evals.new_tokens.iloc[-1] == 7
    for merge in (False, True):
        processor = transformers.AutoProcessor.from_pretrained(run.export(tmp_path / str(merge), merge=merge))
        assert tuple(processor.image_processor.image_mean) == OPTIONS["image_mean"]
        assert processor.chat_template == "{{ messages }}" and processor.tokenizer.tokenize("<image>") == [
            "<image>"
        ]


def test_run_that_built_the_model_without_its_head_opens_and_resumes(llava, train):
    run = train(on_tokens(lk.Pretrained(llava, model_class="AutoModel")))
    info = json.loads((run.path / "run.json").read_text())
    info["experiment"]["model"], info["task"]["auto_class"] = str(llava), "AutoModel"
    (run.path / "run.json").write_text(json.dumps(info))
    assert type(lk.Run(run.path, experiment=on_tokens(llava)).model()) is transformers.LlavaModel
    resumed = train(on_tokens(llava).replace(steps=2), resume=True)
    assert list(resumed.metrics.step) == [1, 2] and type(resumed.model()) is transformers.LlavaModel


@pytest.mark.parametrize(
    ("family", "saved_as", "own_code", "built"),
    [
        ("bert", "BertModel", {}, "AutoModel"),
        ("t5", "T5EncoderModel", {}, "T5EncoderModel"),
        ("whisper", "WhisperForConditionalGeneration", {}, "WhisperForConditionalGeneration"),
        ("clip_vision_model", "CLIPVisionModelWithProjection", {}, "CLIPVisionModelWithProjection"),
        ("mistral", "LlamaForCausalLM", {}, "AutoModelForCausalLM"),
        (
            "bert",
            "Mine",
            {"AutoModel": "code.Body", "AutoModelForMaskedLM": "code.Mine"},
            "AutoModelForMaskedLM",
        ),
    ],
)
def test_class_follows_the_checkpoint(family, saved_as, own_code, built):
    config = transformers.AutoConfig.for_model(family, architectures=[saved_as], auto_map=own_code)
    assert saved_class(config) == built


def test_embedding_models_exports_have_its_tokenizer_and_pooling(train, tmp_path):
    base = tmp_path / "base"
    transformers.BertModel(transformers.BertConfig(**TOWER, vocab_size=264)).save_pretrained(base)
    byte_tokenizer("bert").save_pretrained(base)
    files = {
        "modules.json": json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Normalize", "..")]),
        "sentence_bert_config.json": '{"max_seq_length": 16}',
        "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
    }
    (base / "1_Pooling").mkdir()
    for name, text in files.items():
        (base / name).write_text(text)
    run = train(on_tokens(base, lr=0.1))
    with torch.no_grad():
        expected = run.model()(byte_tokenizer("bert")("hi", return_tensors="pt").input_ids)[0]
    for merge in (False, True):
        folder = run.export(tmp_path / str(merge), merge=merge)
        assert {name: (folder / name).read_text() for name in files} == files
        embed = transformers.pipeline("feature-extraction", str(folder), tokenizer=str(folder), device="cpu")
        torch.testing.assert_close(embed("hi", return_tensors=True), expected, rtol=1e-4, atol=1e-4)


def test_starting_adapter_that_is_one_file_is_hashed(tiny, tmp_path):
    file = tmp_path / "style.safetensors"

    def identity(content):
        file.write_bytes(content)
        return RunIdentity.of(on_tokens(tiny("llama"), adapter=file, lora=lk.LoRA(rank=2)))

    versions = {"versions": {"transformers": transformers.__version__}}
    info = identity(b"one").entries({}) | versions | {"lora_from_adapter": False}
    assert identity(b"one").differences_from(info) == []
    assert [each.subject for each in identity(b"other").differences_from(info)] == ["starting adapter"]
    info["made_from"]["adapter"] = {}  # A run that has no digest of it.
    assert identity(b"other").differences_from(info) == []


def test_export_says_so_if_a_tokenizer_that_the_run_never_used_is_broken(vit, train, tmp_path, capsys):
    base = shutil.copytree(vit, tmp_path / "base")
    (base / "tokenizer_config.json").write_text("{")
    folder = train(on_pictures(base)).export(tmp_path / "adapter")
    assert (folder / "preprocessor_config.json").exists()
    assert "goes without a tokenizer" in capsys.readouterr().out
