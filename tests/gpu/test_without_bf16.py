"""On a GPU like a T4, `"auto"` is fp16, until the model overflows in it."""

import json

import pytest
import torch
import toy
from safetensors.torch import load_file, save_file
from tiny_models import byte_tokenizer, tiny_model

import lorakit as lk

pytestmark = pytest.mark.gpu
ROWS = [{"prompt": letter * 3, "response": letter} for letter in "abcd"]
#: The model overflows in fp16 when it reads this.
RARE = "Z"


@pytest.fixture(autouse=True)
def t4(pretend, gpu_ranks_of, monkeypatch):
    monkeypatch.setenv("PRETEND_GPU_CAPABILITY", "7.5")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model("llama", tmp_path_factory.mktemp("model"), tie_word_embeddings=False)
    weights, token = load_file(folder / "model.safetensors"), byte_tokenizer("llama").vocab[RARE]
    weights["model.embed_tokens.weight"][token, 0] = 1e5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def experiment(model, rows=ROWS, **changes):
    settings = {
        "layout": lk.Layout(shard=2),
        "steps": 2,
        "batch_size": 2,
        "shuffle": False,
        "optimizer": "sgd",
    }
    return lk.Experiment(
        model, lk.Data(rows, prompt="prompt", response="response"), lr=0.5, **settings | changes
    )


def precision_of(run):
    return json.loads(max(run.path.glob("checkpoints/step-*/state.json")).read_text())["precision"]


@pytest.fixture(scope="module")
def exact(model, gpu_ranks_of, tmp_path_factory):
    return lk.train(experiment(model, precision="fp32"), tmp_path_factory.mktemp("exact"))


def test_auto_is_fp16_and_a_prompt_that_overflows_gets_the_answer_of_fp32(model, exact, tmp_path):
    run = lk.train(experiment(model), tmp_path)
    assert precision_of(run) == "fp16"
    toy.assert_matches(run.adapter(), exact.adapter(), 2**-8)
    for options in ({}, {"temperature": 1.0}):
        answers = [each.generate(["a", RARE], max_new_tokens=3, **options) for each in (run, exact)]
        assert answers[0] == answers[1]


def test_trainer_goes_on_in_fp32_after_a_sample_overflows(model, exact, tmp_path):
    with lk.Trainer(experiment(model), tmp_path) as trainer:
        trainer.train(1)
        sampled = trainer.sample(["a", RARE], n=2, max_new_tokens=3)
        found = trainer.logprobs(sampled)
        toy.assert_matches(sum(sampled.logprobs, []), sum(found, []), 1e-4)  # noqa: RUF017
        assert trainer.train(1).step.tolist() == [2]
    assert precision_of(trainer.run) == "fp32"
    toy.assert_matches(trainer.run.adapter(), exact.adapter(), 2**-8)


@pytest.mark.full
def test_four_bit_preference_run_overflows_in_its_references(model, tmp_path):
    rows = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in ("a", "b", "c", RARE)]
    data = lk.Data(rows, prompt="prompt", chosen="chosen", rejected="rejected")
    auto = experiment(lk.Pretrained(model, quantize="nf4")).replace(data=data)
    run, wide = lk.train(auto, tmp_path / "auto"), lk.train(auto.replace(precision="fp32"), tmp_path / "wide")
    assert precision_of(run) == "fp32"
    toy.assert_matches(run.metrics.loss.tolist(), wide.metrics.loss.tolist(), 2**-8)


@pytest.mark.parametrize(
    ("began_on", "precision"), [("cpu", "fp32"), pytest.param("8.0", "bf16", marks=pytest.mark.full)]
)
def test_run_with_auto_resumes_in_the_precision_that_it_began_in(
    began_on, precision, model, tmp_path, monkeypatch
):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("PRETEND_GPU_CAPABILITY", "8.0")
        lk.train(experiment(model, steps=1), tmp_path, device="cpu" if began_on == "cpu" else "cuda")
    run = lk.train(experiment(model), tmp_path, resume=True)
    assert run.metrics.step.tolist() == [1, 2] and precision_of(run) == precision


def test_own_loop_gets_no_fp16_since_it_may_not_scale_its_loss(model):
    def dtype():
        import transformers

        built = transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
        return lk.parallelize(built, lk.Layout(replicate=2), precision="auto").dtype

    assert lk.launch(dtype) == [torch.float32] * 2


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8, "head_dim": 32}
    folder = tiny_model("llama", tmp_path_factory.mktemp("large"), tie_word_embeddings=False, **sizes)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][byte_tokenizer("llama").vocab[RARE], 0] = 1e5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.full
def test_switch_frees_the_fp16_model(large, pretend, tmp_path):
    def held(precision):
        with lk.Trainer(experiment(large, precision=precision), tmp_path / precision) as trainer:
            trainer.train(1)
            trainer.generate(RARE, max_new_tokens=1)
            trainer.train(1)
            return pretend.machine_held()

    assert held("auto") == pytest.approx(held("fp32"), rel=0.05)


@pytest.mark.full
def test_switch_lowers_the_micro_batch_to_fit(large, tmp_path, monkeypatch):
    data = lk.Data([{"text": letter * 126} for letter in "abcdefghijklmno" + RARE], text="text")
    settings = {"batch_size": 8, "length": 128, "gpu": "T4"}
    needs = {
        precision: lk.plan(large, lk.LoRA(), lk.Layout(), precision=precision, **settings).data.bytes.sum()
        for precision in ("auto", "fp16", "fp32")
    }
    assert needs["auto"] == needs["fp16"] < 0.75 * needs["fp32"]
    monkeypatch.setenv("PRETEND_GPU_BYTES", str(int(0.85 * needs["fp32"])))
    run = lk.train(lk.Experiment(large, data, shuffle=False), tmp_path)
    assert run.metrics.step.tolist() == [1, 2] and precision_of(run) == "fp32"


def test_advice_on_memory_names_precision(large, tmp_path, monkeypatch):
    monkeypatch.setenv("PRETEND_GPU_BYTES", str((large / "model.safetensors").stat().st_size))
    wide = experiment(large, layout=lk.Layout(), lora=lk.LoRA(1), precision="fp32")
    with pytest.raises(lk.RankError, match=r'out of memory(.|\n)*it fits with .*precision="fp16"'):
        lk.train(wide, tmp_path)
