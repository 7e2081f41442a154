"""Adapters on fused experts and on tokens' rows, and others from the wild, with PEFT as the oracle."""

import json

import causal_families
import diffusers
import peft
import pytest
import torch
import toy
import transformers
from tiny_models import tiny_model

import lorakit as lk
from lorakit.api.preflight import preflight, with_adapters_tokenizer

TOKENS = torch.tensor([[5, 6, 260, 8, 9, 261, 11, 12]])
TEXTS = lk.Data([{"text": text} for text in ("One, two.", "Three!", "Four by four.", "Five")], text="text")
SETTINGS = {"steps": 2, "batch_size": 4, "optimizer": "sgd", "lr": 0.5}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(input_ids=tokens).logits


def disturbed(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_adapters_train_sharded_and_open_in_peft(family, train, tmp_path):
    base = tmp_path / "base"
    theirs = causal_families.save_family(family, base)
    experiment = lk.Experiment(base, TEXTS, lora=lk.LoRA(2, alpha=4), **SETTINGS)
    alone, run = train(experiment, "alone"), train(experiment.replace(layout=lk.Layout(shard=2)))
    toy.assert_matches(run.adapter(), alone.adapter(), 1e-5)
    assert all(value.any() for name, value in run.adapter().items() if "experts" in name and "lora_B" in name)
    ours = logits(run.model())
    toy.assert_matches(logits(peft.PeftModel.from_pretrained(theirs, run.export(tmp_path / "a"))), ours, 1e-5)
    toy.assert_matches(logits(load(run.export(tmp_path / "merged", merge=True))), ours, 1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_pefts_target_parameters_load(family, tmp_path):
    base = causal_families.save_family(family, tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    theirs = disturbed(peft.get_peft_model(base, config))
    theirs.save_pretrained(tmp_path / "adapter")
    lk.load_adapter(ours := load(tmp_path / "base"), tmp_path / "adapter")
    toy.assert_matches(logits(ours), logits(theirs), 1e-5)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_all_linear_reaches_the_experts_that_pefts_does(family, tmp_path):
    theirs = peft.get_peft_model(
        causal_families.save_family(family, tmp_path), peft.LoraConfig(target_modules="all-linear")
    )

    def experts(model):
        return {
            n.partition(".experts.")[0].split("layers.")[1]
            for n, p in model.named_parameters()
            if p.requires_grad and ".experts." in n
        }

    def adapted(**settings):
        lk.inject(model := load(tmp_path), lk.LoRA(**settings))
        return model

    assert experts(adapted()) == experts(theirs) != set()
    assert not experts(adapted(experts=False)) and not experts(adapted(targets=["q_proj"]))
    lk.save_adapter(ours := disturbed(adapted(dropout=0.1)), tmp_path / "adapter")
    toy.assert_matches(
        logits(peft.PeftModel.from_pretrained(load(tmp_path), tmp_path / "adapter")), logits(ours), 1e-5
    )
    with pytest.raises(lk.ConfigError, match="experts=False"):
        adapted(dora=True)


def test_default_experts_are_planned_and_train_alike_in_a_tensor_group(train, tmp_path):
    causal_families.save_family("qwen3_moe", tmp_path / "base")
    experiment = lk.Experiment(tmp_path / "base", TEXTS, **SETTINGS)
    split = train(experiment.replace(layout=lk.Layout(tensor=2))).adapter()
    toy.assert_matches(split, train(experiment, "alone").adapter(), 1e-5)
    assert any(value.any() for name, value in split.items() if name.endswith("down_proj_lora_B"))
    default, asked, without = (
        lk.plan(tmp_path / "base", lk.LoRA(experts=experts), lk.Layout(shard=2)).text()
        for experts in (None, True, False)
    )
    assert default == asked != without


def test_run_that_left_out_the_experts_goes_on_without_them(train, tmp_path):
    causal_families.save_family("qwen3_moe", tmp_path / "base")
    default = lk.Experiment(tmp_path / "base", TEXTS, **SETTINGS)
    without = default.replace(lora=lk.LoRA(experts=False))
    without.replace(data=lk.Data("rows.jsonl", text="text")).save(tmp_path / "without.toml")
    assert lk.Experiment.load(tmp_path / "without.toml").lora.experts is False
    expected = train(without, "whole").adapter()
    run = train(without.replace(steps=1))
    started = train(default.replace(lora=lk.LoRA(), adapter=run.export(tmp_path / "adapter")), "started")
    assert started.adapter().keys() == expected.keys()

    # Earlier releases recorded neither of these.
    info = json.loads((run.path / "run.json").read_text())
    del info["experiment"]["lora"]["experts"], info["made_from"]["version"]
    (run.path / "run.json").write_text(json.dumps(info))
    assert {name for name in lk.Run(run.path).model().state_dict() if "lora_" in name} == expected.keys()
    toy.assert_equal(train(default, resume=True).adapter(), expected)


def test_routers_loss_counts_when_the_config_asks(train, tmp_path):
    theirs = causal_families.save_family("mixtral", tmp_path / "base")
    base = lk.Pretrained(tmp_path / "base", output_router_logits=True, router_aux_loss_coef=0.5)
    experiment = lk.Experiment(base, TEXTS, **SETTINGS)
    prepared = preflight(experiment)
    batch = prepared.task.objective.collate([prepared.train[index] for index in range(4)])
    theirs.router_aux_loss_coef = 0.5
    expected = theirs(**batch, output_router_logits=True).loss.item()
    assert expected > theirs(**batch).loss.item() + 0.1
    toy.assert_matches(train(experiment).metrics.loss[0].item(), expected, 1e-5)


@pytest.mark.parametrize(
    ("is_tied", "layout"),
    [
        (True, lk.Layout(shard=2)),
        (False, lk.Layout(replicate=2)),
        pytest.param(True, lk.Layout(tensor=2), marks=pytest.mark.full),
    ],
)
def test_added_tokens_train_alone_and_travel_in_the_adapter(is_tied, layout, train, tmp_path):
    base = tiny_model("llama", tmp_path / "base", tie_word_embeddings=is_tied, vocab_size=261)
    rows = lk.Data([{"q": "Agreed?", "a": "<yes>"}, {"q": "No?", "a": "<no>"}] * 2, prompt="q", response="a")
    model = lk.Pretrained(base, add_tokens=["<yes>", "<no>"])
    run = train(lk.Experiment(model, rows, layout=layout, steps=60, batch_size=4, lr=0.02))
    assert run.generate(["Agreed?", "No?"], max_new_tokens=1) == ["<yes>", "<no>"]
    assert run.generate("Agreed?", max_new_tokens=1, skip_special_tokens=True) == ""

    tokens = torch.tensor([[5, 261, 7, 262]])
    ours, folder = logits(run.model(), tokens), run.export(tmp_path / "adapter")
    assert transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<no>") == 262
    toy.assert_matches(logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder), tokens), ours, 1e-4)
    lk.load_adapter(again := load(base), folder)
    toy.assert_matches(logits(again, tokens), ours, 1e-4)
    merged = load(run.export(tmp_path / "merged", merge=True))
    toy.assert_matches(logits(merged, tokens), ours, 1e-4)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        toy.assert_equal(merged.state_dict()[name][:261], load(base).state_dict()[name])


def test_token_that_the_base_never_trained_gets_its_rows_trained(train, tmp_path):
    base = tiny_model("qwen2", tmp_path / "base", initializer_range=0.3)
    rows = lk.Data([{"q": "One?", "a": "a"}] * 2, prompt="q", response="a")
    experiment = lk.Experiment(base, rows, layout=lk.Layout(shard=2), steps=20, batch_size=2, lr=0.03)
    assert not preflight(experiment).task.objective.spec.untrained_tokens
    model = load(base)
    model.lm_head.weight.data[3:5] = 0.01
    model.save_pretrained(base)
    train(experiment.replace(steps=10))
    run = lk.Run(train(experiment, resume=True).path)
    assert run.generate("One?", max_new_tokens=9) == "a"
    named = train(experiment.replace(model=lk.Pretrained(base, add_tokens=["<|im_end|>"])), "named")
    toy.assert_equal(run.adapter(), named.adapter())
    assert lk.verify(experiment, steps=1, device="cpu")

    tokens, folder = torch.tensor([[5, 4, 7]]), run.export(tmp_path / "adapter")
    ours = logits(run.model(), tokens)
    toy.assert_matches(logits(peft.PeftModel.from_pretrained(load(base), folder), tokens), ours, 1e-4)
    toy.assert_matches(logits(load(run.export(tmp_path / "merged", merge=True)), tokens), ours, 1e-4)
    assert not preflight(experiment.replace(adapter=folder)).notes
    for name, rows_of in (("no rows", None), ("other rows", [9])):
        config = peft.LoraConfig(
            target_modules=["v_proj"], init_lora_weights=False, trainable_token_indices=rows_of
        )
        peft.get_peft_model(load(base), config).save_pretrained(tmp_path / name)
    with pytest.raises(lk.ConfigError, match=r"<\|im_end\|>.*Merge that adapter"):
        preflight(experiment.replace(adapter=tmp_path / "other rows"))
    later = train(experiment.replace(adapter=tmp_path / "no rows", steps=1, lr=0), "later")
    assert "lm_head.lora_tokens" in later.adapter()
    started = peft.PeftModel.from_pretrained(load(base), tmp_path / "no rows")
    toy.assert_matches(logits(later.model(), tokens), logits(started, tokens), 1e-4)


def test_starting_adapter_brings_its_template_and_tokens(train, tmp_path):
    base = tiny_model("llama", tmp_path / "base", vocab_size=261)
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<stop>{% endfor %}"
    template += "{{ '[assistant]' if add_generation_prompt }}"
    rows = [{"q": "One?", "a": "a"}] * 2
    experiment = lk.Experiment(
        base, lk.Data(rows, eval=rows, prompt="q", response="a"), batch_size=2, lr=0.02
    )
    first = train(
        experiment.replace(model=lk.Pretrained(base, add_tokens=["<stop>"], chat_template=template)), "first"
    )
    experiment = experiment.replace(adapter=first.export(tmp_path / "start"))
    second = train(experiment, "second")
    toy.assert_matches(second.metrics.loss[0].item(), first.evals.loss[0].item(), 1e-5)
    resumed = train(experiment.replace(steps=2), "second", resume=True)
    toy.assert_matches(resumed.metrics.loss[1].item(), resumed.evals.loss[0].item(), 1e-5)
    for number, run in enumerate((lk.Run(second.path), lk.Run(second.path, experiment=experiment))):
        toy.assert_matches(run.evaluate(rows)["loss"], resumed.evals.loss[1].item(), 1e-5)
        tokenizer = transformers.AutoTokenizer.from_pretrained(run.export(tmp_path / f"export-{number}"))
        assert (tokenizer.chat_template, tokenizer.convert_tokens_to_ids("<stop>")) == (template, 261)
    for _ in range(2):  # The second sweep finds its run done.
        (swept,) = lk.sweep(experiment, {"lr": [0.02]}, tmp_path / "sweep", device="cpu")
    toy.assert_matches(swept.metrics.loss[0].item(), first.evals.loss[0].item(), 1e-5)
    own = lk.Pretrained(base, chat_template="{{ messages }}")
    assert with_adapters_tokenizer(experiment.replace(model=own)).model == own.changed(add_tokens=["<stop>"])


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [260, 265]},
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.filterwarnings("ignore")
def test_pefts_adapter_on_grown_embeddings_loads(options, is_tied, tmp_path):
    base = tiny_model("llama", tmp_path / "base", tie_word_embeddings=is_tied)

    def grown():
        torch.manual_seed(0)
        model = load(base)
        model.resize_token_embeddings(266, mean_resizing=False)
        return model

    theirs = disturbed(
        peft.get_peft_model(grown(), peft.LoraConfig(**{"target_modules": ["q_proj"]} | options))
    )
    theirs.save_pretrained(tmp_path / "adapter")
    lk.load_adapter(ours := grown(), tmp_path / "adapter")
    tokens = torch.tensor([[5, 260, 265, 8]])
    toy.assert_matches(logits(ours, tokens), logits(theirs, tokens), 1e-5)


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"cross_attention_dim": 8, "attention_head_dim": 2, "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.UNet2DConditionModel(8, block_out_channels=[8], **blocks, **sizes).eval()


def denoised(model):
    with torch.no_grad():
        return model(torch.linspace(-1, 1, 256).view(1, 4, 8, 8), 1, torch.eye(2, 8)[None]).sample


@pytest.mark.filterwarnings("ignore")
def test_diffusers_reads_our_adapter_in_a_model_and_a_pipeline_and_we_read_its(tmp_path):
    lk.inject(ours := unet(), lk.LoRA(4, alpha=8, targets=["to_q", "to_out.0"]))
    lk.save_adapter(disturbed(ours), tmp_path / "ours")
    assert not torch.allclose(denoised(ours), denoised(unet()), atol=1e-4)

    (theirs := unet()).load_lora_adapter(
        tmp_path / "ours", weight_name="pytorch_lora_weights.safetensors", prefix="unet"
    )
    toy.assert_matches(denoised(theirs), denoised(ours), 1e-5)
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(unet=unet(), scheduler=scheduler, **absent)
    pipeline.load_lora_weights(tmp_path / "ours", weight_name="pytorch_lora_weights.safetensors")
    toy.assert_matches(denoised(pipeline.unet), denoised(ours), 1e-5)

    theirs.save_lora_adapter(tmp_path / "theirs", adapter_name=theirs.active_adapters()[0])
    lk.load_adapter(back := unet(), tmp_path / "theirs")
    toy.assert_matches(denoised(back), denoised(ours), 1e-5)
