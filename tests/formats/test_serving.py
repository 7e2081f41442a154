"""Exports as servers read them, their cards, and `push_to_hub` to a mock hub."""

import json
import re

import causal_families
import mock_hub
import peft
import pytest
import torch
import toy
import transformers
from huggingface_hub import ModelCard
from mock_hub import TOKEN, run_card
from safetensors.torch import load_file
from tiers import only_in_full

import lorakit as lk
from lorakit.formats.peft_format import adapter_format
from lorakit.models.pretrained import ModelFiles

SECRET = "Unpublished"
ROWS = [{"q": f"{SECRET} {n}.", "a": "one two"} for n in range(4)]
PAIRS = lk.Data(ROWS, eval=ROWS[:1], prompt="q", response="a")
TOKENS = torch.arange(5, 17)[None]
SETTINGS = {"steps": 2, "batch_size": 4, "optimizer": "sgd", "lr": 0.5}
UNEVEN = {"alpha": 3, "rslora": True, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {"o_proj": 0.5}}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def written(base, lora, folder):
    """A model whose adapters have random values, and which is saved into `folder`."""
    lk.inject(model := load(base), lora)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    lk.save_adapter(model, folder)
    return model


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", lk.LoRA(8, alpha=16, rslora=True)),
        ("llama", lk.LoRA(3, **UNEVEN)),
        ("llama", lk.LoRA(3, dora=True, **UNEVEN)),
        ("qwen3", lk.LoRA(2, targets=["embed_tokens", "lm_head", "q_proj", "o_proj"], **UNEVEN)),
        ("gpt2", lk.LoRA(2, alpha=0.5, rank_pattern={"c_fc": 1})),
        ("qwen3_moe", lk.LoRA(2, **UNEVEN)),
        ("gpt_oss", lk.LoRA(4, rslora=True, rank_pattern={"gate_up_proj": 1})),
    ],
)
def test_uniform_adapter_gives_the_same_logits_and_reloads_as_it_trained(family, lora, tiny, tmp_path):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    if family in ("qwen3_moe", "gpt_oss"):
        causal_families.save_family(family, base)
    else:
        base = tiny(family)
    model = written(base, lora, folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    assert not (config["use_rslora"] or config["rank_pattern"] or config["alpha_pattern"])
    assert type(config["lora_alpha"]) is int
    assert (logits(model) - logits(load(base))).abs().max() > 1e-2
    toy.assert_matches(logits(peft.PeftModel.from_pretrained(load(base), folder)), logits(model), 1e-5)
    lk.load_adapter(bare := load(base), folder)
    lk.inject(alike := load(base), lora)
    lk.load_adapter(alike, folder)
    for reloaded in (bare, alike):
        toy.assert_matches(toy.trainables(reloaded), toy.trainables(model))
        toy.assert_matches(logits(reloaded), logits(model), 1e-5)


def test_reader_that_knows_only_alpha_and_rank_gets_each_update(tiny, tmp_path):
    merged = lk.merge(written(tiny("llama"), lk.LoRA(3, **UNEVEN), tmp_path)).state_dict()
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    tensors, weights = load_file(tmp_path / "adapter_model.safetensors"), load(tiny("llama")).state_dict()
    for key in (key for key in tensors if "lora_A" in key):
        lora_A, lora_B = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        assert len(lora_A) == config["r"]  # llama.cpp divides by the first, and SGLang by the second.
        weights[key.removeprefix("base_model.model.").replace("lora_A.", "")] += (
            config["lora_alpha"] / config["r"] * lora_B @ lora_A
        )
    toy.assert_matches(weights, merged)


def test_factors_in_16_bits_come_back_equal(tiny, tmp_path):
    model = written(tiny("llama"), lk.LoRA(3, **UNEVEN), tmp_path).bfloat16()
    before = toy.trainables(model)
    lk.save_adapter(model, tmp_path)
    lk.load_adapter(model, tmp_path)
    toy.assert_equal(toy.trainables(model), before)


def test_edited_alpha_counts_in_lorakit_as_in_peft(tiny, tmp_path):
    written(tiny("llama"), lk.LoRA(3, **UNEVEN), tmp_path)
    config = json.loads((file := tmp_path / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"lora_alpha": 2 * config["lora_alpha"]}))
    lk.load_adapter(ours := load(tiny("llama")), tmp_path)
    toy.assert_matches(
        logits(ours), logits(peft.PeftModel.from_pretrained(load(tiny("llama")), tmp_path)), 1e-5
    )


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory, ranks_of):
    """Its base has another config and a new token, and its data has options with private text."""
    rope = {"rope_type": "default", "rope_theta": 50.0}
    base = lk.Pretrained(
        tiny("qwen3"), add_tokens=[f"<{n}>" for n in "abcde"], rope_parameters=rope, rms_norm_eps=0.01
    )
    chats = [
        {"messages": [{"role": "user", "content": r["q"]}, {"role": "assistant", "content": "<e>"}]}
        for r in ROWS
    ]
    data = lk.Data(chats, messages="messages", template_options={"persona": SECRET})
    experiment = lk.Experiment(base, data, lora=lk.LoRA(3, **UNEVEN), metadata={"note": SECRET}, **SETTINGS)
    return lk.train(experiment, tmp_path_factory.mktemp("run"), device="cpu")


@pytest.mark.parametrize("merge", [False, True])
def test_cards_code_loads_the_model_with_its_config_and_tokens(run, tiny, tmp_path, merge, capsys):
    made = run_card(run.export(tmp_path, merge=merge), **{tiny("qwen3").name: tiny("qwen3")})
    toy.assert_matches(logits(made["model"]), logits(run.model()), 1e-5)
    assert made["tokenizer"].convert_tokens_to_ids("<e>") == 265
    assert ModelCard.load(tmp_path / "README.md").data.base_model is None
    advice = (
        r"rows for new tokens and a base with a changed config \(rope_parameters, rms_norm_eps\).*merge=True"
    )
    assert bool(re.search(advice, capsys.readouterr().out)) != merge


@pytest.mark.parametrize("kind", ["classifier", *only_in_full("four bits", "encoder-decoder")])
def test_cards_code_for_other_models(kind, tiny, train, tmp_path, capsys):
    base, data, inputs = tiny("llama"), PAIRS, {"input_ids": TOKENS}
    if kind == "classifier":
        data = lk.Data([{"text": text, "label": text} for text in "abc"], text="text", label="label")
    elif kind == "encoder-decoder":
        base, inputs = tiny("t5"), inputs | {"decoder_input_ids": TOKENS}
    run = train(
        lk.Experiment(lk.Pretrained(base, quantize="nf4" if kind == "four bits" else None), data, **SETTINGS)
    )
    made, ours = run_card(run.export(tmp_path / "adapter"), **{base.name: base}), run.model()
    # In eval mode, bitsandbytes repacks its weights for a bf16 kernel on some CPUs.
    toy.assert_matches(made["model"].train(kind == "four bits")(**inputs).logits, ours(**inputs).logits, 1e-5)
    assert made["model"].config.id2label == ours.config.id2label and len(made["tokenizer"]) > 256
    assert "merge=True" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("lora", "obstacles"),
    [
        (lk.LoRA(rslora=True), []),
        (lk.LoRA(dora=True), ["DoRA's magnitudes"]),
        (lk.LoRA(also_train=["norm"]), ["whole tensors (model.norm.weight)"]),
        (lk.LoRA(513, targets=["lm_head"]), ["an adapter on a tied head", "a rank above 512"]),
    ],
)
def test_what_servers_cannot_take_is_named(tiny, lora, obstacles):
    lk.inject(model := load(tiny("llama")), lora)
    assert adapter_format(model).obstacles_to_serving(is_tied=True) == obstacles


def test_lineage_lists_each_run_though_their_exports_are_gone(run, tiny, train, tmp_path):
    first = run.export(tmp_path / "adapter")
    base = lk.Pretrained(tiny("qwen3"))
    later = train(lk.Experiment(base, PAIRS, adapter=first, lora=lk.LoRA(3, **UNEVEN), steps=1, batch_size=4))
    card = (later.export(first) / "README.md").read_text()
    ids = [json.loads((each.path / "run.json").read_text())["id"][:8] for each in (run, later)]
    entries = re.findall(r"^- (.*)", card, re.MULTILINE)
    assert entries[0] == f"The base is {tiny('qwen3').name}."
    assert [entry.split()[1] for entry in entries[1:]] == ids and "up to step 1 " in entries[2]


@pytest.fixture
def hub(run, tmp_path, monkeypatch):
    with mock_hub.running(tmp_path / "home", monkeypatch) as hub:
        hub.log_in(TOKEN, monkeypatch)
        yield hub


@pytest.mark.parametrize("merge", [False, True])
def test_pushed_export_is_private_has_nothing_private_and_loads(run, hub, tiny, tmp_path, merge):
    assert run.push_to_hub("tuned", merge=merge) == f"{hub.url}/me/tuned"
    repository = hub.repositories["me/tuned"]
    assert repository.private and not any(name.startswith(".lorakit") for name in repository.files)
    for private in (SECRET, TOKEN, str(tiny("qwen3").parent), str(run.path), "lorakit-"):
        assert [name for name, content in repository.files.items() if private.encode() in content] == []
    (tmp_path / "README.md").write_bytes(repository.files["README.md"])
    made = run_card(tmp_path, **{tiny("qwen3").name: tiny("qwen3")})
    toy.assert_matches(logits(made["model"]), logits(run.model()), 1e-5)


def test_push_replaces_an_earlier_export_and_spares_the_users_files(run, hub):
    run.push_to_hub("me/tuned", private=False)
    repository, theirs = hub.repositories["me/tuned"], {"README.md": b"Mine.", "LICENSE": b"Mine too."}
    repository.commit(repository.files | theirs | {"adapter_model.bin": b"Earlier."})
    run.push_to_hub("me/tuned", private=False, rank=1)
    assert json.loads(repository.files["adapter_config.json"])["r"] == 1 and not repository.private
    assert "adapter_model.bin" not in repository.files and theirs.items() <= repository.files.items()


def test_name_of_a_repository_means_the_latest_push(run, hub):
    for rank in (1, 2):
        run.push_to_hub("me/tuned", rank=rank)
        config = ModelFiles(lk.Pretrained("me/tuned")).require("adapter_config.json")
        assert json.loads(config.read_text())["r"] == rank


@pytest.mark.parametrize(
    ("repo", "options", "message"),
    [
        ("me/public", {}, "exists and is public"),
        ("me/public", {"private": False}, "holds a model"),
        ("other/tuned", {}, "your token can't write to other/tuned"),
        ("a/b/c", {}, "a name such as"),
        ("me/tuned", {"merged": True}, "Nearest: merge"),
        ("me/tuned", {"rank": 0}, "at least 1"),
    ],
)
def test_push_that_cannot_be_right_changes_nothing(run, hub, tiny, repo, options, message):
    commit = hub.publish("me/public", tiny("llama"))
    with pytest.raises(lk.ConfigError, match=message):
        run.push_to_hub(repo, **options)
    assert {name: each.head for name, each in hub.repositories.items()} == {"me/public": commit}


def test_push_without_a_token_says_how_to_log_in(run, hub, monkeypatch):
    hub.log_in(None, monkeypatch)
    with pytest.raises(lk.ConfigError, match="hf auth login"):
        run.push_to_hub("me/tuned")
    assert hub.requests == []
