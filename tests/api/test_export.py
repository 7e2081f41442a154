"""Exports that serve, opened by transformers and PEFT."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import toy
import transformers
from safetensors.torch import load_file
from tiny_models import tiny_model

import lorakit as lk
from lorakit.api.cli import main
from lorakit.formats.export_folder import MANIFEST

ROWS = [{"q": f"Count to {n}.", "a": "one two"} for n in range(8)]
PAIRS = lk.Data(ROWS, eval=ROWS[:2], prompt="q", response="a")
TOKENS = torch.arange(5, 17)[None]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits.float()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Stored in bf16. Its template ends a turn with token 4, which its settings don't stop at."""
    folder = tiny_model("qwen2", tmp_path_factory.mktemp("base"))
    load(folder).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7], "temperature": 0.6}))
    return folder


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    experiment = lk.Experiment(base, PAIRS, lora=lk.LoRA(4, alpha=8), steps=4, lr=0.02, save_every=2)
    return lk.train(experiment, tmp_path_factory.mktemp("run"), device="cpu")


def test_model_keeps_its_generation_settings_and_stops_where_generate_does(run, tmp_path):
    stored = transformers.GenerationConfig.from_pretrained(run.export(tmp_path / "adapter"))
    for settings in (
        load(run.export(tmp_path / "merged", merge=True)).generation_config,
        run.model().generation_config,
        stored,
    ):
        assert (settings.eos_token_id, settings.temperature) == ([2, 7, 4], 0.6)


@pytest.mark.parametrize(
    ("dtype", "expected"), [(None, torch.float32), ("base", torch.bfloat16), (torch.float16, torch.float16)]
)
def test_dtype_of_a_merged_model(run, tmp_path, dtype, expected):
    stored = load_file(run.export(tmp_path, merge=True, dtype=dtype) / "model.safetensors")
    toy.assert_equal(
        stored, {name: value.to(expected) for name, value in lk.merge(run.model()).state_dict().items()}
    )
    assert load(tmp_path).dtype == expected


def test_rank_keeps_each_updates_largest_singular_values(run, base, tmp_path):
    whole, cut = run.adapter(), run.export(tmp_path / "adapter", rank=2)
    merged, before = load(run.export(tmp_path / "merged", merge=True, rank=2)), load(base).float()
    for name in (name.removesuffix("lora_A") for name in whole if name.endswith("lora_A")):
        u, s, vt = torch.linalg.svd(2 * whole[name + "lora_B"] @ whole[name + "lora_A"])
        change = merged.state_dict()[name + "weight"] - before.state_dict()[name + "weight"]
        toy.assert_matches(change, u[:, :2] * s[:2] @ vt[:2], 1e-5)
    assert json.loads((cut / "adapter_config.json").read_text())["r"] == 2
    toy.assert_matches(logits(peft.PeftModel.from_pretrained(before, cut)), logits(merged), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bf16"}, "merge=True"),
        ({"merge": True, "dtype": "int8"}, "'base'"),
        ({"rank": 0}, "at least 1"),
    ],
)
def test_bad_option_writes_nothing(run, tmp_path, options, message):
    with pytest.raises(lk.ConfigError, match=message):
        run.export(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_card_has_the_base_settings_and_results_and_spares_a_users_readme(run, base, tmp_path):
    card = (run.export(tmp_path) / "README.md").read_text()
    for wanted in (
        f"| base | {base.name} |",
        "| lora.rank | 4 |",
        f"| held-out loss | {run.evals.loss[0]:.4g} |",
    ):
        assert wanted in card
    assert str(base.parent) not in card
    assert "| step | 2 |" in (run.at(2).export(tmp_path) / "README.md").read_text()
    (tmp_path / "README.md").write_text("Mine.")
    assert (run.export(tmp_path) / "README.md").read_text() == "Mine."


def test_command_line_exports_a_step_at_a_lower_rank(run, tmp_path):
    assert main(["export", str(run.path), str(tmp_path / "a"), "--step", "2", "--rank", "1"]) == 0
    expected = run.at(2).export(tmp_path / "b", rank=1)
    toy.assert_equal(
        *(load_file(folder / "adapter_model.safetensors") for folder in (tmp_path / "a", expected))
    )


def test_chats_of_a_model_with_no_template_export_the_one_that_trained(tiny, train, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    data = lk.Data([{"messages": chat}], messages="messages")
    run = train(lk.Experiment(tiny("llama"), data, batch_size=1))
    trained_on = "".join(token.text for token in data.preview(tiny("llama")).examples[0])
    for merge in (False, True):
        tokenizer = transformers.AutoTokenizer.from_pretrained(run.export(tmp_path / str(merge), merge=merge))
        assert tokenizer.apply_chat_template(chat, tokenize=False) == trained_on


def test_small_update_of_a_bf16_run_is_merged_in_fp32_and_refused_in_16_bits(base, train, tmp_path):
    experiment = lk.Experiment(base, PAIRS, steps=1, lr=5e-6, precision="bf16")
    run = train(experiment)
    merged, adapter = load(run.export(tmp_path / "merged", merge=True)), run.adapter()
    name = "model.layers.0.mlp.up_proj"
    change = merged.get_submodule(name).weight - load(base).get_submodule(name).weight
    update = adapter[f"{name}.lora_B"] @ adapter[f"{name}.lora_A"]
    assert merged.dtype == torch.float32 and (change - update).norm() < 0.01 * update.norm()
    for small in (run, train(experiment.replace(lora=None), "full")):
        with pytest.raises(lk.ConfigError, match=r'bfloat16 would round away .*dtype="fp32"'):
            small.export(tmp_path / "narrow", merge=True, dtype="base")
    large = train(experiment.replace(lr=0.02), "large")
    assert load(large.export(tmp_path / "wide enough", merge=True)).dtype == torch.bfloat16


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_export_takes_away_the_earlier_one_and_spares_the_users_files(run, base, train, tmp_path):
    grown = train(lk.Experiment(lk.Pretrained(base, add_tokens=["<date>"]), PAIRS, steps=1))
    out, fresh = grown.export(tmp_path / "out"), contents(run.export(tmp_path / "fresh"))
    assert "tokenizer.json" in contents(out).keys() - fresh.keys()
    (out / "notes.txt").write_text("Mine.")
    assert contents(run.export(out)) == fresh | {"notes.txt": b"Mine."}

    for name, change in (("tokenizer.json", lambda file: file.write_text("{}")), (MANIFEST, Path.unlink)):
        change(grown.export(out) / name)
        before = contents(out)
        with pytest.raises(lk.ConfigError, match=r"may be your own work"):
            run.export(out)
        assert contents(out) == before


def test_failed_export_leaves_the_earlier_one(run, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("the disk is gone")

    before = contents(run.at(2).export(tmp_path, merge=True))
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", fail)
    with pytest.raises(lk.CheckpointError, match="the disk is gone"):
        run.export(tmp_path, merge=True)
    assert contents(tmp_path) == before


def test_merged_model_has_the_sentencepiece_file(train, tmp_path):
    base = shutil.copytree(lk.bundled("tiny-decoder"), tmp_path / "base")
    (base / "tokenizer.model").write_bytes(b"pieces")
    merged = train(lk.Experiment(base, PAIRS, steps=1)).export(tmp_path / "merged", merge=True)
    assert (merged / "tokenizer.model").read_bytes() == b"pieces"


EXPORTING = """
import sys, threading, time, lorakit as lk
def anonymous():
    return 1024 * int(next(line for line in open("/proc/self/status") if "RssAnon" in line).split()[1])
def watch():
    while True:
        seen.append(anonymous()); time.sleep(0.002)
from lorakit.api import export
export._SHARD_SIZE = "10MB"
small, large, out = sys.argv[1:]
lk.Run(small).export(out + "/small", merge=True)
seen = [anonymous()]
threading.Thread(target=watch, daemon=True).start()
lk.Run(large).export(out + "/large", merge=True, dtype="bf16")
print(max(seen) - seen[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.full
def test_merge_never_holds_the_model_in_memory(run, train, tmp_path):
    base = tiny_model(
        "llama", tmp_path / "base", hidden_size=512, intermediate_size=2048, num_hidden_layers=24
    )
    large = train(lk.Experiment(base, lk.Data(ROWS, text="a"), lora=lk.LoRA(1), steps=1))
    command = [sys.executable, "-c", EXPORTING, run.path, large.path, tmp_path]
    growth = int(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])
    assert growth < (base / "model.safetensors").stat().st_size / 4
