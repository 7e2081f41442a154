import subprocess
import sys
from pathlib import Path

import pytest
import torch
from prepared_data import prepare
from tiers import only_in_full

import lorakit as lk


def task_data(name):
    return lk.Data(lk.bundled("task") / f"{name}.jsonl", prompt="prompt", response="response")


def test_samples_are_what_their_script_writes(tmp_path):
    subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "scripts/make_samples.py", tmp_path], check=True
    )
    files = [file.relative_to(tmp_path) for file in tmp_path.rglob("*.*")]
    assert len(files) == 5
    for file in files:
        assert (tmp_path / file).read_text() == lk.bundled(str(file)).read_text()


def test_model_is_small_and_no_held_out_answer_is_in_the_training_file():
    assert sum(file.stat().st_size for file in lk.bundled("tiny-decoder").iterdir()) < 2_000_000
    assert not set(task_data("train").rows()["response"]) & set(task_data("test").rows()["response"])


@pytest.mark.parametrize("seed", [0, *only_in_full(*range(1, 5))])
def test_tiny_decoder_does_its_task_only_once_peft_has_adapted_it(build, seed):
    import peft
    import transformers

    pretrained, held_out = lk.Pretrained(lk.bundled("tiny-decoder")), task_data("test").rows()
    prepared = prepare(task_data("train"), model=pretrained)
    task, model = prepared.task, build(prepared.task, pretrained)

    def exact_match():
        return (
            held_out["response"] == task.objective.answer(model, held_out["prompt"], max_new_tokens=12)
        ).mean()

    assert exact_match() < 0.1
    torch.manual_seed(seed)
    peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-3, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, 100)
    for indices in torch.randperm(len(prepared.train)).split(16)[:100]:
        model(**task.objective.collate([prepared.train[index] for index in indices.tolist()])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert exact_match() > 0.9
