import pytest
import torch
from prepared_data import prepare, with_fast_paths

import lorakit as lk
from lorakit.engine.objective import batch_loss

pytestmark = pytest.mark.slow

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEMS = {"train": lk.bundled("word_problems.jsonl"), "prompt": "question", "response": "answer"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "data", "question", "answer"),
    [
        (
            INSTRUCT,
            {"train": lk.bundled("chat.jsonl"), "messages": "messages"},
            "Name France's capital.",
            "Paris",
        ),
        ("distilbert/distilgpt2", PROBLEMS, None, None),
        ("google/flan-t5-small", PROBLEMS, "translate English to German: The house is small.", "Haus"),
        (
            "FacebookAI/roberta-base",
            {"train": lk.bundled("intents.csv"), "text": "text", "label": "label"},
            None,
            None,
        ),
    ],
)
def test_real_model_has_transformers_loss_and_answers_sensibly(build, name, data, question, answer):
    prepared = prepare(lk.Data(**data), model=lk.Pretrained(name))
    task, model = prepared.task, build(prepared.task, lk.Pretrained(name))
    batch = task.objective.collate([prepared.train[index] for index in range(3)])
    with torch.no_grad():
        expected = model(**batch).loss
        with_fast_paths(task, model)
        total, count = batch_loss(task.objective, model, batch, 3)
    torch.testing.assert_close(total / count, expected, rtol=1e-5, atol=1e-5)
    assert not prepared.notes
    if question:
        assert answer in task.objective.answer(model, [question], max_new_tokens=12)[0]


def test_real_template_with_no_generation_tag_has_loss_on_the_answers_alone():
    turns = [("human", "Hi"), ("gpt", "Héllo 👋"), ("human", "Bye"), ("gpt", "See you")]
    data = lk.Data([{"chat": [{"from": who, "value": text} for who, text in turns]}], messages="chat")
    (tokens,) = data.preview(INSTRUCT).examples
    assert "".join(token.text for token in tokens if token.loss) == "Héllo 👋<|im_end|>\nSee you<|im_end|>\n"


@pytest.mark.full
def test_real_files_are_read_whole(real_data):
    intents = lk.Data(real_data / "banking77" / "train.csv", text="text", label="category").rows()
    assert (len(intents), intents["category"].nunique()) == (10_003, 77)
    assert (
        len(lk.Data(real_data / "gsm8k" / "train.jsonl", prompt="question", response="answer").rows()) == 7473
    )
