"""Chats as people have them: every field reaches the model, or is counted in a note, or is refused."""

import json

import datasets
import pandas as pd
import pytest
import transformers
from prepared_data import prepare
from tiny_models import tiny_model

import lorakit as lk

TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if hurry %}Quick: {% endif %}{% endif %}"
)
TIMER = {"name": "timer", "description": "Rings.", "parameters": {"type": "object"}}
CALL = {"name": "timer", "arguments": {"minutes": 5}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED, DONE = says("user", "Go."), says("assistant", "Done.")
CLEAN = {
    "messages": [
        ASKED,
        says("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
        says("tool", "ok"),
        DONE,
    ],
    "tools": [{"type": "function", "function": TIMER}],
}
SHAREGPT = [("human", "Go."), ("function_call", json.dumps(CALL)), ("observation", "ok"), ("gpt", "Done.")]
SPELLINGS = {
    "OpenAI": CLEAN
    | {
        "messages": [
            ASKED,
            says("assistant", None, tool_calls=[{"function": AS_TEXT}]),
            *CLEAN["messages"][2:],
        ]
    },
    "older OpenAI": {
        "messages": [ASKED, says("assistant", None, function_call=AS_TEXT), says("function", "ok"), DONE],
        "functions": [TIMER],
    },
    "ShareGPT": {
        "messages": [{"from": who, "value": what} for who, what in SHAREGPT],
        "tools": json.dumps([TIMER]),
    },
    "parts": CLEAN
    | {"messages": [says("user", [{"type": "text", "text": "Go."}], tool_calls=[]), *CLEAN["messages"][1:]]},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("qwen2", tmp_path_factory.mktemp("model"), chat_template=TEMPLATE)


def seen(rows, model, **columns):
    preview = lk.Data(rows, **columns or {"messages": "messages"}).preview(model)
    tokens = preview.examples[0]
    return "".join(t.text for t in tokens), "".join(t.text for t in tokens if t.loss), preview.notes


def own_text(model, messages, **options):
    return transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, tokenize=False, **options
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_templates_own_text(spelling, model):
    text, learnt, notes = seen([SPELLINGS[spelling]], model)
    assert (text, notes) == (own_text(model, CLEAN["messages"], tools=CLEAN["tools"]), [])
    assert learnt == json.dumps(CALL) + "<|im_end|>\nDone.<|im_end|>\n"


def test_arrow_and_parquet_add_nothing(model, tmp_path):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    rows = [CLEAN, {"messages": [ASKED, says("assistant", "", tool_calls=[call], weight=1)], "tools": []}]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    for source in (
        datasets.Dataset.from_list(rows),
        tmp_path / "a.parquet",
        pd.read_parquet(tmp_path / "a.parquet"),
    ):
        assert seen(source, model) == seen(rows, model)


def test_weight_zero_and_a_prompts_own_answers_carry_no_loss(model):
    before = [ASKED, says("assistant", "No."), ASKED]
    weighted = [ASKED, says("assistant", "No.", weight=0), ASKED, DONE]
    expected = (own_text(model, [*before, DONE]), "Done.<|im_end|>\n", [])
    assert seen([{"messages": weighted}], model) == expected
    assert seen([{"p": before, "r": [DONE]}], model, prompt="p", response="r") == expected


def test_system_column_is_used_and_what_is_not_used_is_counted(model):
    rows = [{"messages": [ASKED | {"mood": "calm"}, DONE], "system": "Be brief.", "source": "web"}]
    text, _, notes = seen(rows, model)
    assert text == own_text(model, [says("system", "Be brief."), ASKED, DONE])
    assert len(notes) == 2 and "'source' isn't used" in notes[0] and "field 'mood'" in notes[1]
    assert "Be brief." not in seen(rows, model, messages="messages", system="")[0]


def test_image_is_refused_with_its_place(model):
    with pytest.raises(lk.DataError, match=r"row 0.*message 1.*'image_url'"):
        seen([{"messages": [says("user", [{"type": "image_url", "image_url": "x"}]), DONE]}], model)


def test_generate_writes_its_prompt_as_training_did(model, train):
    data = lk.Data([CLEAN], messages="messages", template_options={"hurry": True, "unknown": 1})
    run = lk.Run(train(lk.Experiment(model, data, batch_size=1)).path)
    prepared = prepare(data, model=lk.Pretrained(model))
    assert "never reads unknown" in prepared.notes[0]
    row = {"messages": [ASKED], "tools": [TIMER]}
    expected = own_text(model, [ASKED], tools=CLEAN["tools"], add_generation_prompt=True, hurry=True)
    assert prepared.task.encoder.text.tokenizer.decode(prepared.task.encoder.encode_prompt(row)) == expected
    tokens = transformers.AutoTokenizer.from_pretrained(model)(expected, return_tensors="pt")
    theirs = run.model().generate(**tokens, max_new_tokens=8)[0, tokens["input_ids"].shape[1] :]
    answer = prepared.task.encoder.text.tokenizer.decode(theirs, skip_special_tokens=True)
    assert (
        run.generate(row, max_new_tokens=8) == run.generate("Go.", tools=[TIMER], max_new_tokens=8) == answer
    )


def test_model_with_no_template_learns_the_call(tiny):
    text, learnt, notes = seen([CLEAN], tiny("llama").name)
    assert json.dumps(CALL) in learnt and "Rings." in text and "<tool_call>" in " ".join(notes)


def test_template_that_closes_no_turn_gets_a_stop_and_one_with_a_date_gets_a_fixed_one(tiny):
    template = (
        "{{ strftime_now('%d %b %Y') }}{% for m in messages %}\n#{{ m.role }}: {{ m.content }}{% endfor %}"
    )
    base = lk.Pretrained(
        tiny("llama").name, chat_template=template + "{{ '#assistant: ' if add_generation_prompt }}"
    )
    text, learnt, _ = seen([{"messages": [ASKED, DONE, ASKED, DONE]}], base)
    assert text.startswith("26 Jul 2024") and learnt == "Done.</s>" * 2


def test_special_tokens_are_not_doubled_and_templated_text_is_pointed_out(tiny, model):
    assert seen([{"t": "<s>Hi.</s>"}], tiny("llama").name, text="t")[0] == "<s>Hi.</s>"
    row = {"p": "<|im_start|>user\nGo.<|im_end|>", "r": "Done.<|im_end|>"}
    _, learnt, notes = seen([row], model, prompt="p", response="r")
    assert learnt == "Done.<|im_end|>\n" and "already templated" in notes[0]


@pytest.mark.slow
def test_real_tool_chats_are_read_as_they_are(real_data):
    data = lk.Data(real_data / "tool_chats/chats.json", messages="conversations")
    preview = data.preview("HuggingFaceTB/SmolLM2-135M-Instruct", rows=1)
    assert preview.counts["train"]["examples"] == 300
    assert data.rows().tools[0][0]["function"]["description"] in "".join(t.text for t in preview.examples[0])
