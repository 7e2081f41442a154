"""Every chat template that TRL ships, with the template's own text and TRL's masks as the oracles."""

import importlib.util
import re
from datetime import datetime
from pathlib import Path

import pytest
import transformers
from prepared_data import prepare
from tiny_models import byte_tokenizer

import lorakit as lk

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
#: What these models' own tokenizers hold as special tokens.
MARKERS = re.compile(
    r"<\|[\w:]+\|?>|<\w+\|>|<\uff5c[^\uff5c<>]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?assistant>"
)
#: Where the masks differ. TRL's also has the empty reasoning that a template puts before an answer. Ours
#: has a turn's opening where the prompt for generating lacks it, as after a tool's result in diffusion_gemma.
DIFFERENCES = re.compile(r"^\s*((<think>)?</think>|<\|turn>model)?\s*|\s*$")
PARAMETERS = {"type": "object", "properties": {"minutes": {"type": "integer", "description": "How long."}}}
TOOL = {
    "type": "function",
    "function": {"name": "timer", "description": "Rings later.", "parameters": PARAMETERS},
}
CALL = {"type": "function", "id": "call00000", "function": {"name": "timer", "arguments": {"minutes": 517}}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


#: Each row, the words that must carry loss, and those that must be there without any.
CHATS = {
    "plain": (
        {"messages": [says("user", "Question."), says("assistant", "Answer.")]},
        ["Answer."],
        ["Question."],
    ),
    "turns": (
        {
            "messages": [
                says("system", "Rules."),
                *(says("user", "First?"), says("assistant", "Earlier.")),
                *(says("user", "Second?"), says("assistant", "Later.")),
            ]
        },
        ["Earlier.", "Later."],
        ["Rules.", "First?", "Second?"],
    ),
    "reasoning": (
        {"messages": [says("user", "Sum?"), says("assistant", "Ten.", reasoning_content="Carry.")]},
        ["Carry.", "Ten."],
        ["Sum?"],
    ),
    "tools": (
        {
            "messages": [
                says("user", "Remind me."),
                says("assistant", "", tool_calls=[CALL]),
                says("tool", "Started.", name="timer", tool_call_id="call00000"),
                says("assistant", "Finished."),
            ],
            "tools": [TOOL],
        },
        ["517", "Finished."],
        ["Remind me.", "Rings later.", "Started."],
    ),
}


def with_template(name, folder):
    tokenizer = byte_tokenizer("gpt2")
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
    tokenizer.add_tokens(sorted(set(MARKERS.findall(tokenizer.chat_template))), special_tokens=True)
    tokenizer.save_pretrained(folder)
    transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192).save_pretrained(folder)
    return tokenizer


def seen(row, folder):
    """The text, its stretches that carry loss, and the notes."""
    preview = lk.Data([row], messages="messages").preview(folder)
    tokens = preview.examples[0]
    marked = "".join(token.text if token.loss else "\0" for token in tokens)
    return "".join(token.text for token in tokens), re.findall("[^\0]+", marked), preview.notes


def rendered(tokenizer, row, **options):
    """By transformers alone, as text or as a list of parts. None if the template takes neither."""
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in row["messages"]]
    for messages in (row["messages"], parts):
        try:
            text = tokenizer.apply_chat_template(messages, tools=row.get("tools"), tokenize=False, **options)
        except Exception:
            continue
        if row["messages"][-1]["content"] in text:
            return messages, text
    return None, None


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_part_reaches_the_model_and_each_answer_ends_in_a_stop(name, tmp_path):
    tokenizer = with_template(name, tmp_path)
    stop = re.compile(rf"(</s>|{MARKERS.pattern})\s*$")
    for kind, (row, answers, others) in CHATS.items():
        text, learnt, notes = seen(row, tmp_path)
        assert [word for word in answers if word not in "".join(learnt)] == [], (kind, text, learnt)
        assert [word for word in others if word not in text or word in "".join(learnt)] == [], (kind, text)
        assert learnt and all(map(stop.search, learnt)), (kind, learnt)
        if kind != "reasoning" and not notes:  # Templates read reasoning under several names.
            assert text == rendered(tokenizer, row)[1], kind
        assert f"{datetime.now():%Y}" not in text or str(datetime.now().year) in tokenizer.chat_template


@pytest.mark.parametrize("name", [name for name in TEMPLATES if (FOLDER / f"{name}_training.jinja").exists()])
@pytest.mark.parametrize("kind", ["plain", "turns", "tools"])
def test_mask_is_that_of_trls_training_template(name, kind, tmp_path):
    tokenizer, row = with_template(name, tmp_path), CHATS[kind][0]
    twin = {"chat_template": (FOLDER / f"{name}_training.jinja").read_text()}
    messages, their_text = rendered(tokenizer, row, **twin)
    if their_text is None:
        pytest.skip("the template refuses this chat")
    text, learnt, _ = seen(row, tmp_path)
    if their_text != text:
        pytest.skip("the twin writes another text")
    theirs = tokenizer.apply_chat_template(
        messages, tools=row.get("tools"), return_dict=True, return_assistant_tokens_mask=True, **twin
    )
    pairs = zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
    marked = tokenizer.decode([token if flag else tokenizer.encode("\0")[0] for token, flag in pairs])
    expected = re.findall("[^\0]+", marked)
    assert [DIFFERENCES.sub("", each) for each in learnt] == [DIFFERENCES.sub("", each) for each in expected]


OTHER_CALL = {
    "type": "function",
    "id": "call00001",
    "function": {"name": "timer", "arguments": {"minutes": 9}},
}
PARALLEL = [
    says("system", "Rules."),
    says("user", "Remind me twice."),
    says("assistant", "", tool_calls=[CALL, OTHER_CALL]),
    says("tool", "Second.", name="timer", tool_call_id="call00001"),
    says("tool", "First.", name="timer", tool_call_id="call00000"),
    says("assistant", "Finished."),
    says("user", "Thanks."),
]
UNCLOSED = (
    "{% for m in messages if m.role != 'system' %}#{{ m.role }}: {{ m.content }} {% endfor %}"
    "{{ '#assistant: ' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    "name", [None, "unclosed", "smollm2", "gemma", "gemma3", "llama3_1", "deepseekv3", "mistral", "idefics3"]
)
def test_exported_template_writes_what_training_wrote(name, tmp_path):
    tokenizer = with_template(name if name in TEMPLATES else "smollm2", tmp_path)
    model = lk.Pretrained(tmp_path, chat_template=UNCLOSED if name == "unclosed" else None)
    if name is None:
        (tmp_path / "chat_template.jinja").unlink()
    data = lk.Data(
        [{"messages": [*PARALLEL, says("assistant", "Welcome.")], "tools": [TOOL]}], messages="messages"
    )
    prepared = prepare(data, model=model)
    prepared.task.encoder.export(tmp_path / "export", whole_model=True)
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    for length in (2, 5, 7):
        asked = PARALLEL[:length]
        text = served.apply_chat_template(asked, tools=[TOOL], add_generation_prompt=True, tokenize=False)
        assert text == tokenizer.decode(
            prepared.task.encoder.encode_prompt({"messages": asked, "tools": [TOOL]})
        )
    assert all(word in text for word in ("Rules.", "Rings later.", "517", "First.", "Second."))
    trained = tokenizer.decode(prepared.train[0]["input_ids"])
    assert served.apply_chat_template(data.train[0]["messages"], tools=[TOOL], tokenize=False) == trained
    again = prepare(data, model=lk.Pretrained(tmp_path, tokenizer=tmp_path / "export"))
    assert tokenizer.decode(again.train[0]["input_ids"]) == trained


def test_exported_template_puts_a_system_column_where_training_did(tmp_path):
    tokenizer, messages = with_template("gemma", tmp_path), CHATS["tools"][0]["messages"]
    row = {"messages": messages, "tools": [TOOL], "system": "Rules."}
    prepared = prepare(lk.Data([row], messages="messages"), model=tmp_path)
    served = prepared.task.encoder.exported_tokenizer()
    text = served.apply_chat_template([says("system", "Rules."), *messages], tools=[TOOL], tokenize=False)
    assert text == tokenizer.decode(prepared.train[0]["input_ids"])
    assert "</tools>\n\nRules.\n\nRemind me." in text
