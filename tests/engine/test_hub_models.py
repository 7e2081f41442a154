"""Real weights from the hub. The short forms use bundled samples, the full ones public data."""

import json

import pandas as pd
import peft
import pytest
import torch
import transformers
from real_kernel import Kernel

import lorakit as lk

SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
PROBLEMS = {"prompt": "question", "response": "answer"}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.run(
            "import torch, lorakit as lk\ntorch.ones(300, 300, requires_grad=True).square().sum().backward()"
        )
        yield running


def with_peft(auto_class, name, run, folder, **options):
    base = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32, **options)
    return peft.PeftModel.from_pretrained(base, run.export(folder)).eval()


@torch.no_grad()
def largest_logit_gap(name, run, theirs):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        "Tom has 3 apples and buys 4.", return_tensors="pt"
    )
    if theirs.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    expected = theirs(**inputs).logits
    with theirs.disable_adapter():
        assert (theirs(**inputs).logits - expected).abs().max() > 1e-3
    return (run.model().cpu()(**inputs).logits - expected).abs().max().item()


def check_smollm(kernel, tmp_path, data, settings):
    kernel.run(
        f"exp = lk.Experiment({SMOL!r}, {data}, lora=lk.LoRA(rank=16, alpha=32),\n"
        f"                    layout=lk.Layout(shard=2), {settings})\n"
        f"run = lk.train(exp, {str(tmp_path / 'run')!r}, device='cpu')",
        timeout=1500,
    )
    run = lk.Run(tmp_path / "run")
    before, after = kernel.value("run.evaluate(weights='base')['loss']", timeout=600), run.evals.loss.iloc[-1]
    gap = largest_logit_gap(SMOL, run, with_peft("AutoModelForCausalLM", SMOL, run, tmp_path / "adapter"))
    print(f"held-out loss {before:.4f} -> {after:.4f}, largest logit gap to PEFT {gap:.1e}")
    assert after < before and gap < 1e-4


def check_minilm(kernel, tmp_path, files, label, settings):
    kernel.run(
        f"data = lk.Data({str(files[0])!r}, eval={str(files[1])!r}, text='text', label={label!r})\n"
        f"exp = lk.Experiment({MINILM!r}, data, lora=lk.LoRA(rank=16, alpha=32),\n"
        "                    layout=lk.Layout(replicate=2),\n"
        f"                    batch_size=32, lr=2e-3, schedule='linear', {settings})\n"
        f"run = lk.train(exp, {str(tmp_path / 'run')!r}, device='cpu')",
        timeout=1500,
    )
    run, rows = lk.Run(tmp_path / "run"), pd.read_csv(files[1])
    ours = kernel.value(f"run.predict({rows.text.tolist()!r})", timeout=600)
    labels = run.model().config.id2label
    theirs = with_peft(
        "AutoModelForSequenceClassification", MINILM, run, tmp_path / "adapter", num_labels=len(labels)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    with torch.no_grad():
        batches = (
            tokenizer(rows.text[i : i + 64].tolist(), padding=True, return_tensors="pt")
            for i in range(0, len(rows), 64)
        )
        assert ours == [labels[i] for batch in batches for i in theirs(**batch).logits.argmax(-1).tolist()]
    accuracy = (rows[label] == ours).mean()
    assert run.evals.accuracy.iloc[-1] == pytest.approx(accuracy)
    print(f"accuracy {accuracy:.4f} after {run.metrics.seconds.sum():.0f} s of steps")
    return accuracy


@pytest.mark.full
def test_smollm_learns_from_a_kernel_and_peft_agrees(kernel, tmp_path):
    data = f"lk.Data(lk.bundled('word_problems.jsonl'), eval=0.02, **{PROBLEMS})"
    check_smollm(kernel, tmp_path, data, "steps=3, batch_size=4, lr=1e-3")


@pytest.mark.full
def test_minilm_classifies_from_a_kernel_and_peft_agrees(kernel, tmp_path):
    rows, files = pd.read_csv(lk.bundled("intents.csv")), (tmp_path / "train.csv", tmp_path / "test.csv")
    rows[60:].to_csv(files[0], index=False)
    rows[:60].to_csv(files[1], index=False)
    assert check_minilm(kernel, tmp_path, files, "label", "warmup=3, epochs=2") >= 0.87


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_smollm_on_gsm8k(kernel, tmp_path, real_data):
    train, test = (str(real_data / "gsm8k" / name) for name in ("train.jsonl", "test.jsonl"))
    check_smollm(
        kernel, tmp_path, f"lk.Data({train!r}, eval={test!r}, eval_limit=64, **{PROBLEMS})", "steps=20"
    )


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_minilm_on_banking77(kernel, tmp_path, real_data):
    files = [real_data / "banking77" / name for name in ("train.csv", "test.csv")]
    assert check_minilm(kernel, tmp_path, files, "category", "warmup=30, epochs=2") >= 0.87


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "auto_class", "file", "columns"),
    [
        (f"{SMOL}-Instruct", "AutoModelForCausalLM", "chat.jsonl", {"messages": "messages"}),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "word_problems.jsonl", {"text": "answer"}),
        (
            "FacebookAI/roberta-base",
            "AutoModelForSequenceClassification",
            "intents.csv",
            {"text": "text", "label": "label"},
        ),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", "word_problems.jsonl", PROBLEMS),
    ],
)
def test_family_trains_on_real_weights_and_peft_agrees(name, auto_class, file, columns, train, tmp_path):
    data = lk.Data(lk.bundled(file), eval=0.03, **columns)
    run = train(lk.Experiment(name, data, layout=lk.Layout(shard=2), steps=3, batch_size=4, lr=5e-4))
    options = {"num_labels": data.rows().label.nunique()} if "label" in columns else {}
    assert (
        largest_logit_gap(name, run, with_peft(auto_class, name, run, tmp_path / "adapter", **options)) < 1e-4
    )
    assert json.loads((run.path / "run.json").read_text())["model_revision"]
    merged = getattr(transformers, auto_class).from_pretrained(run.export(tmp_path / "merged", merge=True))
    assert len(list(merged.parameters())) == len(
        [n for n, _ in run.model().named_parameters() if "lora_" not in n]
    )
    if "label" not in columns:
        assert run.evaluate()["loss"] < run.evaluate(weights="base")["loss"]
        assert run.generate("Tom has 3 apples. He buys", max_new_tokens=4)


@pytest.mark.parametrize(
    "name", ["tiny-decoder", pytest.param(SMOL, marks=[pytest.mark.full, pytest.mark.timeout(900)])]
)
def test_twenty_steps_follow_peft_in_one_process(name, train, tmp_path):
    name = SMOL if name == SMOL else lk.bundled(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    theirs.save_pretrained(tmp_path / "start")
    data = lk.Data(lk.bundled("task/train.jsonl"), prompt="prompt", response="response")
    run = train(
        lk.Experiment(
            name,
            data,
            adapter=tmp_path / "start",
            layout=lk.Layout(shard=2),
            steps=20,
            batch_size=4,
            shuffle=False,
        )
    )

    tokenizer, rows, losses = transformers.AutoTokenizer.from_pretrained(name), data.rows(), []
    optimizer = torch.optim.AdamW(
        (p for p in theirs.parameters() if p.requires_grad), lr=2e-4, weight_decay=0
    )
    for start in range(0, 80, 4):
        inputs, labels = [], []
        for row in rows[start : start + 4].itertuples():
            prompt = tokenizer(row.prompt + "\n")["input_ids"]
            answer = [*tokenizer(row.response, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
            inputs.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
        pad = torch.nn.utils.rnn.pad_sequence
        loss = theirs(pad(inputs, True), labels=pad(labels, True, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"largest loss gap to PEFT {(run.metrics.loss - losses).abs().max():.1e}")
    torch.testing.assert_close(run.metrics.loss.tolist(), losses, rtol=0, atol=1e-4)
