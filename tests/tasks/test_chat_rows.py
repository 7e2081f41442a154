"""Chats as people have them: every field reaches the model, or is counted in a note, or is refused."""

import json

import datasets
import pandas as pd
import pytest
import transformers
from prepared_data import experiment_of, prepare
from tiny_models import tiny_model

import lorakit as lk
from lorakit.data import prepare as preparing
from lorakit.tasks.table import Task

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


def test_part_that_the_model_cannot_read_is_refused_with_its_place(model):
    for kind, message in (("input_audio", "message 1.*'input_audio'"), ("image_url", "reads only text")):
        with pytest.raises(lk.DataError, match=f"row 0.*{message}"):
            seen([{"messages": [says("user", [{"type": kind, kind: "x"}]), DONE]}], model)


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
    row = {"p": "Quote <|im_start|>.", "r": "Done.<|im_end|>"}
    _, learnt, notes = seen([row], model, prompt="p", response="r")
    assert learnt == "Done.<|im_end|>\n" and "already templated" in notes[0]


PROMPTED = {"prompt": "p", "response": "r"}
SIDES = {"chosen": "good", "rejected": "bad"}
OPENED = "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"
REFUSED = says("assistant", "No.")


def prompt_text(rows, model, prompt, /, **columns):
    encoder = prepare(lk.Data(rows, **columns), model=lk.Pretrained(model)).task.objective.encoder
    return encoder.text.tokenizer.decode(encoder.encode_prompt(prompt))


@pytest.mark.parametrize(
    "row",
    [
        {"good": [ASKED, DONE], "bad": [ASKED, REFUSED]},
        {"good": json.dumps([ASKED, DONE]), "bad": json.dumps([ASKED, REFUSED])},
        {"p": "Go.", "good": "Go. Done.", "bad": "Go.\nNo."},
        {"p": OPENED, "good": "Done.<|im_end|>\n", "bad": "No."},
        {"p": OPENED, "good": OPENED + "Done.<|im_end|>", "bad": OPENED + "No.<|im_end|>"},
        {"p": "<|im_start|>user\nGo.<|im_end|>", "good": "Done.", "bad": "No."},
    ],
)
def test_every_spelling_of_a_pair_gives_the_same_example(row, model):
    expected = seen([{"p": "Go.", "good": "Done.", "bad": "No."}], model, prompt="p", **SIDES)
    columns = {"prompt": "p" if "p" in row else None, **SIDES}
    assert seen([row], model, **columns) == expected
    assert prompt_text([row], model, row.get("p", "Go."), **columns) == OPENED


def test_plain_texts_take_their_common_start_as_the_prompt(model):
    rows = [{"good": "Q: Sum? A: Ten.", "bad": "Q: Sum? A: Two."}]
    text, learnt, _ = seen(rows, model, **SIDES)
    assert text.startswith("Q: Sum? A: Ten.</s>") and learnt == " Ten.</s> Two.</s>"
    prepared = prepare(lk.Data(rows, eval=rows, **SIDES), model=lk.Pretrained(model), samples=1)
    assert prepared.held_out.prompts[0][1:3] == ("Q: Sum? A:", " Ten.")
    assert prompt_text(rows, model, prepared.held_out.prompts[0].prompt, **SIDES) == "Q: Sum? A:"
    with pytest.raises(lk.DataError, match=r"row 0.*prompt="):
        seen([{"good": "Yes.", "bad": "No."}], model, **SIDES)
    words = [{"p": "A", "good": "Apple", "bad": "Ant"}]
    assert seen(words, model, prompt="p", **SIDES)[1].split() == ["Apple<|im_end|>", "Ant<|im_end|>"]


@pytest.mark.parametrize("response", ["ne.", [says("assistant", "ne.")], [ASKED, DONE]])
def test_answer_goes_on_from_its_prefill(response, model):
    rows = [{"p": [ASKED, says("assistant", "Do")], "r": response}]
    assert seen(rows, model, **PROMPTED) == (OPENED + "Done.<|im_end|>\n", "ne.<|im_end|>\n", [])
    (asked,) = prepare(lk.Data(rows, eval=rows, **PROMPTED), model=model, samples=1).held_out.prompts
    assert asked.expected == "ne."
    for prompt in (rows[0], rows[0]["p"], asked.prompt):
        assert prompt_text(rows, model, prompt, **PROMPTED) == OPENED + "Do"


@pytest.mark.parametrize("has_template", [True, False])
def test_system_tools_and_history_are_used_beside_a_prompt(has_template, model, tiny):
    model = model if has_template else tiny("llama").name
    context = {"System": "Be brief.", "tools": [TIMER]}
    row = {"p": "Go.", "r": "Done.", "history": [["Stay.", "No."]], **context}
    chat = {"messages": [says("user", "Stay."), REFUSED | {"weight": 0}, ASKED, DONE], **context}
    text, learnt, _ = seen([row], model, **PROMPTED)
    assert (text, learnt) == seen([chat], model)[:2]
    assert seen([row | {"bad": "No."}], model, prompt="p", chosen="r", rejected="bad")[0].startswith(text)
    assert prompt_text([{"p": "a", "r": "b"}, row], model, row, **PROMPTED) + learnt == text
    without = seen([row], model, **PROMPTED, system="", tools="", history="")
    assert without[0] == seen([{"p": "Go.", "r": "Done."}], model, **PROMPTED)[0]
    assert seen([row], model, prompt="{system} {p}", response="r")[0].count("Be brief.") == 1


def test_loss_flags_and_parts_with_a_value(model):
    expected = seen([{"messages": [ASKED, REFUSED | {"weight": 0}, ASKED, DONE]}], model)
    asked = says("user", [{"type": "text", "value": "Go."}])
    for flag in ("loss", "train"):
        chat = [asked, REFUSED | {flag: False}, ASKED, DONE | {flag: True}]
        assert seen([{"messages": chat}], model) == expected


def test_what_would_teach_something_else_is_refused(model, tiny):
    forgetful = lk.Pretrained(model, chat_template=TEMPLATE.replace("in messages", "in messages[-4:]"))
    for rows, base, options, message in [
        ([ASKED, DONE | {"weight": 0.5}], model, {}, "neither 0 nor 1"),
        ([ASKED, REFUSED | {"weight": 0}] * 2 + [ASKED, DONE], forgetful, {}, "leaves out a user message"),
        ([ASKED, DONE], model, {"template_options": {"hury": True}}, "Nearest: hurry"),
        ([says("user", OPENED), DONE], model, {"system": "s"}, "templated already"),
    ]:
        with pytest.raises(lk.LorakitError, match=message):
            seen([{"messages": rows, "s": "Be brief."}], base, messages="messages", **options)


def test_stored_run_reads_its_rows_as_it_did(model):
    rows = [{"p": [ASKED, REFUSED], "r": [DONE | {"loss": False}], "system": "Be brief."}]
    data = lk.Data(rows, **PROMPTED)
    stored = {"kind": "chat", "columns": PROMPTED, "max_length": 512, "trained_tokens": [4]}
    task = Task.restore(stored, experiment_of(model))
    tokens = task.encoder.show(preparing.prepare(experiment_of(model, data), data, task).train[0])
    assert "".join(token.text for token in tokens) == own_text(model, [ASKED, REFUSED, DONE])
    assert task.objective.spec.untrained_tokens == ()


@pytest.mark.slow
def test_real_tool_chats_are_read_as_they_are(real_data):
    data = lk.Data(real_data / "tool_chats/chats.json", messages="conversations")
    preview = data.preview("HuggingFaceTB/SmolLM2-135M-Instruct", rows=1)
    assert preview.counts["train"]["examples"] == 300
    assert data.rows().tools[0][0]["function"]["description"] in "".join(t.text for t in preview.examples[0])
