"""Downloads from a mock hub: who asks it, what is pinned, and what happens when it refuses or is gone."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import mock_hub
import pytest
import torch
import toy
import transformers
from huggingface_hub import constants
from mock_hub import TOKEN, run_card
from safetensors.torch import load_file, save_file

import lorakit as lk
from lorakit.api.preflight import preflight
from lorakit.models import hub as hub_module
from lorakit.models.sources import weight_files
from lorakit.models.tokenizer import model_text

NAME = "org/gated"
PAIRS = lk.Data(
    [{"q": f"Count to {n}.", "a": "one two"} for n in range(4)], eval=0.25, prompt="q", response="a"
)
TOKENS = torch.arange(5, 17)[None]


@pytest.fixture(scope="module")
def sharded(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")).save_pretrained(
        folder, max_shard_size="40KB"
    )
    transformers.AutoTokenizer.from_pretrained(tiny("llama")).save_pretrained(folder)
    for unused in ("pytorch_model.bin", "original/state_dict.pth", "checkpoint-5/tokenizer.json"):
        (folder / unused).parent.mkdir(exist_ok=True)
        (folder / unused).write_text("unused")
    return folder


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    with mock_hub.running(tmp_path / "home", monkeypatch) as hub:
        hub.publish(NAME, sharded, gated=True)
        hub.log_in(TOKEN, monkeypatch)
        yield hub


def as_in_a_new_process(hub):
    hub_module._known.clear()
    hub.requests.clear()


def move_on(hub, sharded, folder):
    shutil.copytree(sharded, folder)
    for file in folder.glob("*.safetensors"):
        save_file({name: value + 1 for name, value in load_file(file).items()}, file, {"format": "pt"})
    return hub.publish(NAME, folder)


@pytest.mark.parametrize(
    ("model", "token", "message"),
    [
        (
            lk.Pretrained(NAME),
            None,
            r"gated, and you aren't logged in.*/org/gated, and log in with `hf auth login`",
        ),
        (lk.Pretrained(NAME), "hf_other", "gated, and your token has no access"),
        (lk.Pretrained("org/absent"), None, "no such model, or it is private.*hf auth login"),
        (lk.Pretrained(NAME, revision="v9"), TOKEN, "has no revision 'v9'"),
    ],
)
def test_refusal_says_what_to_do_before_anything_is_downloaded(hub, monkeypatch, model, token, message):
    hub.log_in(token, monkeypatch)
    with pytest.raises(lk.ConfigError, match=message):
        preflight(lk.Experiment(model, PAIRS))
    assert len(hub.requests) <= 2


def test_only_needed_files_are_downloaded_and_a_plan_needs_only_the_config(hub):
    lk.plan(NAME, lk.LoRA(), lk.Layout())
    assert {path.rpartition("/")[2] for _, path, _ in hub.requests[1:]} == {"config.json"}
    preflight(lk.Experiment(NAME, PAIRS))
    assert len(weight_files(NAME)) > 1
    assert [path for _, path, _ in hub.requests if "/api/" in path] == [f"/api/models/{NAME}/revision/main"]
    assert not any(name in path for _, path, _ in hub.requests for name in (".bin", "original", "checkpoint"))
    assert model_text(lk.Pretrained(NAME)).config.name_or_path == NAME


def test_cached_model_takes_one_request_when_the_hub_is_down(hub):
    preflight(experiment := lk.Experiment(NAME, PAIRS))
    files, hub.is_down = weight_files(NAME), True
    as_in_a_new_process(hub)
    preflight(experiment)
    assert weight_files(NAME) == files and len(hub.requests) == 1


def test_cached_model_waits_briefly_for_a_hub_that_never_answers(hub, monkeypatch):
    files = weight_files(NAME)
    as_in_a_new_process(hub)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(hub_module, "_SECONDS_IF_CACHED", 0.1)
        began = time.monotonic()
        assert weight_files(NAME) == files and time.monotonic() - began < hub_module._SECONDS / 2


@pytest.mark.parametrize("has_config", [False, True])
def test_failed_connection_is_said_as_that_and_not_remembered(hub, has_config):
    if has_config:
        model_text(lk.Pretrained(NAME))
        as_in_a_new_process(hub)
    hub.is_down = True
    for load in (weight_files, lambda name: lk.Pretrained(name).load_tokenizer()):
        with pytest.raises(lk.ConfigError, match="can't reach the hub for the files of 'org/gated'"):
            load(NAME)
    hub.is_down = False
    assert weight_files(NAME) and len(lk.Pretrained(NAME).load_tokenizer()) > 256


def test_all_files_come_from_one_commit_though_the_hub_moves_on(hub, sharded, tmp_path):
    first = hub.repositories[NAME].head
    model_text(lk.Pretrained(NAME))
    move_on(hub, sharded, tmp_path / "moved")
    assert {file.parent.name for file in weight_files(NAME)} == {first}


@pytest.fixture
def ranks(hub, tmp_path, monkeypatch):
    """They know the mock hub's address and the cache, but not the token."""
    for name, value in hub.environment(tmp_path / "home").items():
        monkeypatch.setenv(name, value)
    with lk.Ranks(2, device="cpu") as ranks:
        yield ranks


def requests_of_ranks(hub):
    return [request for request in hub.requests if not request[2]]


@pytest.mark.slow
def test_ranks_need_no_token_and_exports_pin_the_commit(hub, ranks, sharded, tmp_path):
    commit = hub.repositories[NAME].head
    experiment = lk.Experiment(
        NAME, PAIRS, layout=lk.Layout(shard=2), steps=1, batch_size=2, lr=0.1, samples=1
    )
    run = lk.train(experiment.replace(sample_options={"max_new_tokens": 2}), tmp_path / "run", ranks=ranks)
    info = json.loads((run.path / "run.json").read_text())
    assert (info["experiment"]["model"], info["model_revision"]) == (NAME, commit)
    expected, loss = run.model()(TOKENS).logits, run.evals.loss[0]

    move_on(hub, sharded, tmp_path / "moved")
    hub_module._known.clear()
    reopened = lk.Run(run.path, ranks=ranks)
    assert reopened.evaluate(PAIRS)["loss"] == loss
    folder = reopened.export(tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, commit)
    assert (
        f'---\nbase_model: "{NAME}"\nbase_model_relation: "adapter"\n' in (folder / "README.md").read_text()
    )
    toy.assert_matches(run_card(folder)["model"](TOKENS).logits, expected, 1e-5)

    with lk.Trainer(
        experiment.replace(adapter=folder, samples=0), tmp_path / "later", ranks=ranks
    ) as trainer:
        trainer.train(1)
        trainer.generate("Count", max_new_tokens=2)
    assert requests_of_ranks(hub) == []

    hub.publish("org/open", sharded)
    assert ranks.run(lambda: len(weight_files("org/open"))) == [len(weight_files(NAME))] * 2
    assert requests_of_ranks(hub), "a function of the user's downloads for itself"


@pytest.mark.full
def test_ranks_of_a_pipeline_and_of_verify_never_ask_the_hub(hub, ranks, tmp_path):
    commit = hub.publish("org/pipeline", lk.bundled("tiny-diffusion"), gated=True)
    data = lk.Data(lk.bundled("sketches"), image="image", caption="caption", resolution=32)
    experiment = lk.Experiment(
        "org/pipeline", data, layout=lk.Layout(shard=2), steps=1, batch_size=2, lr=0.01
    )
    run = lk.train(experiment, tmp_path / "run", ranks=ranks)
    assert run.generate("a red circle", num_inference_steps=1).size == (32, 32)
    assert lk.verify(
        lk.Experiment(NAME, PAIRS, layout=lk.Layout(shard=2), batch_size=2), ranks=ranks, steps=1
    )
    assert requests_of_ranks(hub) == []
    assert f'revision="{commit}"' in (run.export(tmp_path / "adapter") / "README.md").read_text()
    whole = run_card(run.export(tmp_path / "whole", merge=True))["model"]
    toy.assert_matches(whole.state_dict(), lk.merge(run.model()).state_dict())

    hub.is_down = True
    as_in_a_new_process(hub)
    assert lk.Run(run.path, ranks=ranks).generate("a blue square", num_inference_steps=1).size == (32, 32)
    assert len(hub.requests) == 1


@pytest.mark.full
def test_ranks_load_a_processor_and_another_repositorys_tokenizer(hub, ranks, sharded, tmp_path):
    hub.publish("org/tokenizer", sharded, private=True)
    (tmp_path / "vit").mkdir()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(tmp_path / "vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(settings))
    hub.publish("org/vit", tmp_path / "vit", gated=True)
    rows = [
        {"image": str(file), "label": file.stem} for file in sorted(lk.bundled("sketches").glob("*.png"))[:2]
    ]
    shared = {"layout": lk.Layout(replicate=2), "steps": 1, "batch_size": 2}
    pictures = lk.Experiment("org/vit", lk.Data(rows, image="image", label="label"), **shared)
    run = lk.train(pictures, tmp_path / "pictures", ranks=ranks)
    pixels, card = torch.rand(1, 3, 32, 32), run_card(run.export(tmp_path / "adapter"))
    toy.assert_matches(
        card["model"](pixel_values=pixels).logits, run.model()(pixel_values=pixels).logits, 1e-5
    )
    assert card["processor"].size["height"] == 32
    text = lk.Experiment(lk.Pretrained(NAME, tokenizer="org/tokenizer"), PAIRS, **shared)
    lk.train(text, tmp_path / "text", ranks=ranks).generate("Count", max_new_tokens=1)
    assert requests_of_ranks(hub) == []


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

class OwnTokenizer(PreTrainedTokenizerFast):
    pass

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.full
@pytest.mark.parametrize("module", ["own", "org/code--own"])
def test_ranks_run_a_gated_models_own_code(module, hub, ranks, sharded, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "home/modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = shutil.copytree(sharded, tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    hub.publish("org/code", folder, gated=True)
    classes = {"AutoConfig": f"{module}.OwnConfig", "AutoModelForCausalLM": f"{module}.OwnModel"}
    changes = {"model_type": "own_llama", "architectures": ["OwnModel"], "auto_map": classes}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"auto_map": {"AutoTokenizer": [None, f"{module}.OwnTokenizer"]}}))
    hub.publish("org/own", folder, gated=True)
    base = lk.Pretrained("org/own", trust_remote_code=True)
    run = lk.train(
        lk.Experiment(base, PAIRS, layout=lk.Layout(shard=2), steps=1, batch_size=2),
        tmp_path / "run",
        ranks=ranks,
    )
    run.generate("Count", max_new_tokens=1)
    assert requests_of_ranks(hub) == [] and type(base.load_tokenizer()).__name__ == "OwnTokenizer"
    exported = run.export(tmp_path / "adapter")
    assert json.loads((exported / "adapter_config.json").read_text())["base_model_name_or_path"] == "org/own"
    toy.assert_matches(run_card(exported)["model"](TOKENS).logits, run.model()(TOKENS).logits, 1e-5)


@pytest.mark.full
def test_under_torchrun_only_the_first_rank_asks_and_uploads(hub, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import lorakit as lk\n"
        "data = lk.Data([{'text': 'One, two.'}] * 2, text='text')\n"
        f"exp = lk.Experiment({NAME!r}, data, layout=lk.Layout(shard=2), steps=1, batch_size=2)\n"
        "lk.train(exp, 'run', device='cpu').push_to_hub('me/tuned')\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    environment = os.environ | hub.environment(tmp_path / "home") | {"HF_TOKEN": TOKEN}
    subprocess.run([*launch, "--local-addr=127.0.0.1", script], check=True, cwd=tmp_path, env=environment)
    paths = [path for _, path, _ in hub.requests]
    assert paths.count(f"/api/models/{NAME}/revision/main") == paths.count("/api/repos/create") == 1
    config = json.loads(hub.repositories["me/tuned"].files["adapter_config.json"])
    assert config["revision"] == hub.repositories[NAME].head
