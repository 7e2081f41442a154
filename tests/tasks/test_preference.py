"""DPO, with its formula on a plain transformers model, and TRL, as the oracles."""

import math

import pandas as pd
import peft
import pytest
import torch
import toy
import transformers
from prepared_data import engine_of
from toy_experiment import assert_same_run

import lorakit as lk
from lorakit.api.preflight import preflight

ROWS = [{"q": "Which one? " * (1 + n % 3), "good": "yes" * (1 + n % 2), "bad": f"no {n}"} for n in range(8)]
COLUMNS = {"prompt": "q", "chosen": "good", "rejected": "bad"}
PAIRS = lk.Data(ROWS, eval=ROWS[:5], **COLUMNS)


def experiment_on(model, **changes):
    settings = {"layout": lk.Layout(shard=2), "steps": 4, "batch_size": 4, "lr": 0.01, "beta": 0.3}
    return lk.Experiment(model, PAIRS, **settings | changes)


def logprob(model, tokenizer, prompt, answer):
    before, after = tokenizer(prompt + "\n")["input_ids"], [*tokenizer(answer)["input_ids"][1:], 2]
    scores = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1].log_softmax(-1)
    return scores[range(len(after)), after].sum().item()


def by_hand(policy, reference, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def reward(row, side):
        new, old = (logprob(model, tokenizer, row["q"], row[side]) for model in (policy, reference))
        return 0.3 * (new - old)

    margins = torch.tensor([reward(row, "good") - reward(row, "bad") for row in ROWS[:5]])
    means = {"loss": -margins.sigmoid().log(), "accuracy": (margins > 0).float(), "margin": margins}
    return {name: values.mean().item() for name, values in means.items()} | {"examples": 5}


@pytest.mark.parametrize(
    "lora", [lk.LoRA(), lk.LoRA(also_train=["norm"]), None], ids=["lora", "also", "full"]
)
def test_metrics_follow_the_formula(lora, tiny, train):
    run = train(experiment_on(tiny("llama").name, lora=lora))
    assert run.metrics.loss[0] == pytest.approx(math.log(2), abs=1e-5)
    expected = by_hand(run.model(), run.model("base"), tiny("llama").name)
    assert expected["margin"] > 0.05
    toy.assert_matches(run.evaluate(), expected, 1e-4)
    toy.assert_matches(run.evals.loss[0].item(), expected["loss"], 1e-4)
    assert isinstance(run.generate("Which one?", max_new_tokens=2), str)


def test_starting_adapter_is_the_reference(tiny, train, tmp_path):
    first = train(lk.Experiment(tiny("llama").name, lk.Data(ROWS, text="bad"), steps=3, lr=0.05), "first")
    run = train(experiment_on(tiny("llama").name, adapter=first.export(tmp_path / "start")))
    assert run.metrics.loss[0] == pytest.approx(math.log(2), abs=1e-5)
    train(experiment_on(tiny("gpt2").name, steps=1), "another model takes the ranks")
    for weights, policy in [("base", first.model("base")), ("live", run.model())]:
        toy.assert_matches(
            run.evaluate(weights=weights), by_hand(policy, first.model(), tiny("llama").name), 1e-4
        )


@pytest.mark.parametrize("layout", [lk.Layout(replicate=2), lk.Layout(shard=2)], ids=repr)
def test_evaluating_the_base_first_leaves_the_starting_adapter_as_the_reference(layout, tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama").name)
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, lora_alpha=64)).save_pretrained(
        tmp_path / "start"
    )
    experiment = experiment_on(tiny("llama").name, adapter=tmp_path / "start", layout=layout)
    with lk.Trainer(experiment, tmp_path / "run", device="cpu") as trainer:
        assert abs(trainer.evaluate(weights="base")["margin"]) > 1e-3
        untrained = trainer.evaluate()
    assert (untrained["loss"], untrained["margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)


def test_resume_with_ema_and_four_bits_is_exact(tiny, train):
    model = lk.Pretrained(tiny("qwen2").name, quantize="nf4")
    experiment = experiment_on(model, lora=lk.LoRA(dropout=0.1), ema=0.5, ema_snapshots=2, eval_every=1)
    whole = train(experiment, "whole")
    with lk.Trainer(experiment, whole.path.with_name("run"), device="cpu") as trainer:
        trainer.train(3)
    assert_same_run(train(experiment, resume=True), whole)


@pytest.mark.parametrize(
    "layout", [lk.Layout(replicate=2), lk.Layout(shard=2), lk.Layout(tensor=2)], ids=repr
)
def test_verify_passes(layout, tiny):
    parity = lk.verify(experiment_on(tiny("qwen2").name, layout=layout), device="cpu")
    assert parity, parity.text()


def test_prompt_goes_through_once_and_the_reference_once_for_each_pair(tiny):
    experiment = experiment_on(tiny("llama").name, layout=lk.Layout(), batch_size=1, shuffle=False)
    prepared, calls = preflight(experiment), []
    engine = engine_of(experiment, prepared)
    with engine.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: calls.append(args[0].numel())
    ):
        for done in (0, 8, 16):  # Each epoch starts with the same pair.
            engine.done = done
            engine.step()
    assert len(calls) == 3 + 1
    assert max(calls) <= len("^Which one? \n") + len("yes$") + len("no 0$")


def test_preview_marks_both_answers_and_chats_work(tiny):
    assert repr(PAIRS.preview(tiny("llama").name, rows=1)).count("⟦") == 1 + 2
    asked = [{"role": "user", "content": "Hi"}]
    row = {"q": asked, **{side: [*asked, {"role": "assistant", "content": side}] for side in ("good", "bad")}}
    tokens = lk.Data([row], **COLUMNS).preview(tiny("qwen2").name).examples[0]
    assert "".join(token.text for token in tokens if token.loss).split() == [
        "good<|im_end|>",
        "bad<|im_end|>",
    ]
    same = lk.Data([{"q": "a", "good": "b", "bad": "b"}], **COLUMNS).preview(tiny("llama").name)
    assert "teach nothing" in same.notes[0]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_ten_steps_on_real_data_follow_trl(real_data, train, tmp_path):
    import datasets
    import trl

    name = "HuggingFaceTB/SmolLM2-135M"
    rows = pd.read_json(real_data / "qa_preferences/train.jsonl", lines=True)[
        ["prompt", "chosen", "rejected"]
    ]
    # TRL takes over a minute for a step of whole pairs.
    rows = rows[:40].map(lambda text: text[:120].rstrip())
    data = lk.Data(rows, prompt="prompt", chosen="chosen", rejected="rejected")
    run = train(lk.Experiment(name, data, layout=lk.Layout(shard=2), steps=10, batch_size=4, shuffle=False))
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, run.export(tmp_path / "first", "base"), is_trainable=True)
    settings = trl.DPOConfig(
        tmp_path / "trl",
        max_steps=10,
        per_device_train_batch_size=4,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        max_length=None,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
    )
    pairs = datasets.Dataset.from_pandas(rows.assign(prompt=rows.prompt + "\n"))
    theirs = trl.DPOTrainer(model, args=settings, train_dataset=pairs)
    theirs.train()
    difference = (run.metrics.loss - [row["loss"] for row in theirs.state.log_history[:10]]).abs().max()
    print("largest difference:", difference)
    assert difference < 1e-3
