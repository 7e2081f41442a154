import cloudpickle
import pytest
import torch
from prepared_data import eval_examples, prepare, restored, with_fast_paths
from tiny_models import FAMILIES, tiny_model

import lorakit as lk
from lorakit.engine.objective import batch_loss, batch_metrics
from lorakit.tasks.text import generating

ROWS = [
    {"q": "What is " + "very " * (i % 4) + f"{i}?", "a": "It is " + "x" * (3 * i % 7), "label": "abc"[i % 3]}
    for i in range(6)
]
TEXT, PROMPTS, LABELS = {"text": "q"}, {"prompt": "q", "response": "a"}, {"text": "q", "label": "label"}
DECODERS = ("llama", "qwen2", "qwen3", "gpt2")
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Café."},
]


def whole_batch(prepared):
    return prepared.task.objective.collate([prepared.train[index] for index in range(len(prepared.train))])


def shown(data, model):
    """The first example, with what carries loss in brackets."""
    return repr(data.preview(model, rows=1)).split("⟧.\n\n", 1)[1]


@pytest.mark.parametrize(
    ("family", "columns"),
    [(family, columns) for family in DECODERS for columns in (TEXT, PROMPTS)]
    + [("t5", PROMPTS)]
    + [(family, LABELS) for family in FAMILIES],
)
def test_loss_and_gradients_match_transformers(tiny, build, family, columns):
    prepared = cloudpickle.loads(cloudpickle.dumps(prepare(lk.Data(ROWS, **columns), model=tiny(family))))
    task, batch = prepared.task, whole_batch(prepared)
    oracle, model, calls = build(task, tiny(family)), build(task, tiny(family)), []
    expected = oracle(**batch).loss
    expected.backward()
    with_fast_paths(task, model)
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    total, count = batch_loss(task.objective, model, batch, len(ROWS))
    (total / count).backward()
    assert len(calls) == 1
    torch.testing.assert_close(total / count, expected, rtol=1e-6, atol=1e-6)
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "columns", "expected"),
    [
        ("llama", {"text": "q"}, "<s>⟦Hi</s>⟧"),
        ("gpt2", {"text": "{q}, {{{a}}}"}, "H⟦i, {Yo}</s>⟧"),
        ("llama", PROMPTS, "<s>Hi\n⟦Yo</s>⟧"),
        ("qwen2", PROMPTS, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n⟦Yo<|im_end|>\n⟧"),
        ("t5", PROMPTS, "Hi</s> → ⟦Yo</s>⟧"),
        ("bert", {"text": "q", "label": "a"}, "<s>Hi</s> → ⟦Yo⟧"),
    ],
)
def test_example_is_formatted_for_its_task(tiny, family, columns, expected):
    assert shown(lk.Data([{"q": "Hi", "a": "Yo"}, {"q": "b", "a": "c"}], **columns), tiny(family)) == expected


EACH = "{% for m in messages %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            None,
            "<s>system:\nBe brief.\nuser:\nyes\nassistant:\n⟦yes</s>⟧\nuser:\nWhy?\nassistant:\n⟦Café.</s>⟧",
        ),
        (  # only the last answer gets room to think, as in Qwen3
            EACH + "{{ m.role[0] }}:{{ '<t/>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
            "<|im_end|> " + PROMPT + "a:{% endif %}",
            "s:Be brief.<|im_end|> u:yes<|im_end|> a:⟦yes<|im_end|> ⟧"
            "u:Why?<|im_end|> a:⟦<t/>Café.<|im_end|> ⟧",
        ),
        (  # the whole conversation ends with a token of its own, as in Phi-3
            EACH + "{{ m.role[0] }}:{{ m.content }}<|im_end|>" + PROMPT + "a:{% else %}</s>{% endif %}",
            "s:Be brief.<|im_end|>u:yes<|im_end|>a:⟦yes<|im_end|>⟧u:Why?<|im_end|>a:⟦Café.<|im_end|></s>⟧",
        ),
        (  # the system message moves to the last question, as in Mistral
            "{% for m in messages[1:] %}{% if m.role == 'user' %}["
            "{{ messages[0].content if loop.revindex < 3 }}{{ m.content }}]"
            "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            "[yes]⟦yes</s>⟧[Be brief.Why?]⟦Café.</s>⟧",
        ),
    ],
)
def test_loss_is_on_the_assistants_turns_whatever_the_template(tiny, template, expected):
    model = tiny("llama", chat_template=template) if template else tiny("llama")
    assert shown(lk.Data([{"m": CHAT}], messages="m"), model).split("\n\n")[0] == expected


def test_template_that_refuses_a_row_names_it(tiny):
    template = EACH + "{{ raise_exception('Too long') if loop.index == 5 }}{{ m.content }}{% endfor %}"
    with pytest.raises(lk.DataError, match=r"row 1: .*Too long"):
        prepare(
            lk.Data([{"m": CHAT[1:]}, {"m": CHAT}], messages="m"), model=tiny("llama", chat_template=template)
        )


def test_preview_escapes_the_users_text_and_shortens_a_long_example(tiny):
    rows = [{"text": "a" * 450, "label": "<script>"}, {"text": "b", "label": "c"}]
    preview = lk.Data(rows, text="text", label="label").preview(tiny("bert").name)
    html = preview._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<s>" not in html
    assert "54 more tokens" in html and "54 more tokens" in repr(preview)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "t5"])
def test_batched_answers_equal_those_of_transformers_one_at_a_time(tiny, build, family):
    pretrained = tiny(family, initializer_range=0.5) if family != "t5" else tiny(family)
    prepared = prepare(lk.Data(ROWS, **PROMPTS), model=pretrained)
    task, tokenizer = prepared.task, pretrained.load_tokenizer()
    oracle, model = build(task, pretrained), build(task, pretrained)
    answers = []
    for example in prepared.train:
        ids = example["input_ids"] if family == "t5" else example["input_ids"][example["labels"] < 0]
        output = oracle.generate(torch.tensor(ids)[None], max_new_tokens=8, eos_token_id=None)[0].tolist()
        answers.append(output[1 if family == "t5" else len(ids) :])
    stop = answers[0][3]
    answers = [tokens[: tokens.index(stop)] if stop in tokens else tokens for tokens in answers]
    assert family == "t5" or len(set(map(len, answers))) > 1
    with_fast_paths(task, model)
    found = task.objective.answer(
        model, [row["q"] for row in ROWS], max_new_tokens=8, eos_token_id=stop, batch_size=4
    )
    assert found == [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in answers]


def test_prompt_may_be_a_string_columns_or_messages(tiny):
    task = prepare(lk.Data(ROWS, prompt="Say: {q}", response="a"), model=tiny("qwen2")).task
    expected = task.encoder.text.tokenizer.encode(
        "<|im_start|>user\nSay: hi<|im_end|>\n<|im_start|>assistant\n"
    )
    for prompt in ("hi", {"Q": "hi"}, [{"role": "user", "content": "Say: hi"}]):
        assert task.encoder.encode_prompt(prompt) == expected
    assert task.encoder.text.tokenizer.decode(task.encoder.stop_ids()) == "</s><|im_end|>"


def test_generation_samples_when_asked_and_refuses_what_it_cannot_do(tiny, build):
    task = prepare(lk.Data(ROWS, **TEXT), model=tiny("gpt2")).task
    model = build(task, tiny("gpt2"))
    assert len(set(task.objective.answer(model, ["a"] * 4, max_new_tokens=6))) == 1
    assert len(set(task.objective.answer(model, ["a"] * 4, max_new_tokens=6, temperature=1.5))) == 4
    assert len(task.objective.answer(model, ["a" * 510], max_new_tokens=50)[0]) <= 2
    for prompt, options, message in [("a" * 512, {}, "takes 512"), ("a", {"max_tokens": 3}, "max_tokens")]:
        with pytest.raises(lk.ConfigError, match=message):
            task.objective.answer(model, [prompt], **options)


@pytest.mark.parametrize(
    ("family", "head"), [("bert", "classifier"), ("gpt2", "score"), ("t5", "classification_head")]
)
def test_restored_classifier_predicts_and_measures_as_transformers_does(tiny, build, family, head):
    pretrained = tiny(family, initializer_range=0.5) if family != "t5" else tiny(family)
    prepared = prepare(lk.Data(ROWS, **LABELS), model=pretrained)
    task = restored(prepared.task, pretrained)
    model, tokenizer = build(task, pretrained), pretrained.load_tokenizer()
    alone = [model(tokenizer(row["q"], return_tensors="pt").input_ids).logits.argmax() for row in ROWS]
    expected = ["abc"[number] for number in alone]
    assert task.objective.answer(model, [row["q"] for row in ROWS]) == expected
    correct = sum(label == row["label"] for label, row in zip(expected, ROWS, strict=True))
    with torch.no_grad():
        assert batch_metrics(task.objective, model, whole_batch(prepared), 6)["accuracy"] == (correct, 6)
    assert [name for name, _ in model.named_children() if name in task.objective.spec.head] == [head]


def test_labels_are_numbered_alike_in_every_file(tiny, tmp_path):
    rows = [{"q": "a", "label": label} for label in (10, 2, 0)]
    task = prepare(lk.Data(rows, **LABELS), model=tiny("bert")).task
    assert task.encoder.labels == [0, 2, 10]
    (tmp_path / "a.csv").write_text("q,label\na,10\nb,2\n")
    assert [example["labels"].item() for example in eval_examples(task, tmp_path / "a.csv")] == [2, 1]
    (tmp_path / "a.csv").write_text("x,y\na,10\nb,100\n")
    with pytest.raises(lk.DataError, match=r"a\.csv, line 3: the label '100' isn't in the training data"):
        eval_examples(task, lk.Data(tmp_path / "a.csv", text="x", label="y"))


def test_model_that_has_these_labels_keeps_its_numbering(tiny):
    model = lk.Pretrained(tiny("bert").name, id2label={0: "c", 1: "a", 2: "b"})
    assert prepare(lk.Data(ROWS, **LABELS), model=model).task.encoder.labels == ["c", "a", "b"]


def test_labels_that_look_alike_are_merged_with_a_note(tiny):
    rows = [{"q": "a", "label": label} for label in ("Refund", "refund", "-1", "1")]
    (note,) = prepare(lk.Data(rows, **LABELS), model=tiny("bert")).notes
    assert note.endswith("the label 'refund' counts as 'Refund'.")


def test_users_functions_get_a_padded_batch(tiny, build):
    def loss(model, batch):
        return model(**batch).loss

    metrics = {
        "length": lambda _, batch: batch["attention_mask"].sum(1).float().mean(),
        "pair": lambda *_: (3, 4),
    }
    prepared = prepare(lk.Data(ROWS, **PROMPTS), model=tiny("llama"), loss=loss, metrics=metrics)
    model, batch = build(prepared.task, tiny("llama")), whole_batch(prepared)
    with torch.no_grad():
        expected = model(**batch).loss.item()
        with_fast_paths(prepared.task, model)
        found = batch_metrics(prepared.task.objective, model, batch, 6)
    assert found["loss"] == pytest.approx((6 * expected, 6))
    assert found["length"] == pytest.approx((sum(prepared.task.objective.sizes(prepared.train, range(6))), 6))
    assert found["pair"] == (3, 4)


def test_own_task_sums_a_mean_and_takes_a_dict_of_metrics():
    data = lk.Data([torch.tensor([float(i)]) for i in range(4)], collate=torch.cat)
    prepared = prepare(
        data, model=None, loss=lambda _, x: x.mean(), metrics=lambda _, x: {"top": (x.max(), 1)}
    )
    assert batch_metrics(prepared.task.objective, None, whole_batch(prepared), 4) == {
        "loss": (6, 4),
        "top": (3, 1),
    }


@pytest.mark.parametrize(
    ("result", "message"), [(torch.ones(2), r"shape \(2,\)"), (None, "NoneType"), (1.0, "no gradient")]
)
def test_loss_that_returns_the_wrong_thing_is_told_so(result, message):
    with pytest.raises(lk.ConfigError, match=message):
        batch_loss(prepare([1, 2], model=None, loss=lambda *_: result).task.objective, None, None, 2)


@pytest.mark.parametrize(("family", "suffix"), [("gpt2", "ForCausalLM"), ("t5", "ForSeq2SeqLM")])
def test_own_task_builds_a_pretrained_model_with_its_saved_head(tiny, family, suffix):
    task = prepare([1], model=tiny(family), loss=max).task
    assert restored(task, None).objective.spec.auto_class == "AutoModel" + suffix


@pytest.mark.parametrize(
    ("family", "columns", "options", "message"),
    [
        ("bert", TEXT, {}, "is an encoder"),
        ("t5", TEXT, {}, "encoder-decoder"),
        ("llama", {}, {}, "Name its columns"),
        (None, TEXT, {}, "no tokenizer or loss"),
        ("llama", {**TEXT, "collate": list}, {}, "collate="),
        ("llama", TEXT, {"metrics": {"loss": max}}, "can't be named"),
        ("llama", TEXT, {"metrics": {"weights": max}}, "column of run.evals"),
        ("llama", TEXT, {"metrics": ["accuracy"]}, "dict of functions"),
        ("llama", {"text": "question"}, {}, "no column 'question'"),
        ("llama", {**PROMPTS, "max_length": 4}, {}, "no rows to use.*max_length=4"),
    ],
)
def test_what_cannot_train_is_refused_before_any_rank_starts(tiny, family, columns, options, message):
    with pytest.raises((lk.ConfigError, lk.DataError), match=message):
        prepare(lk.Data(ROWS, **columns), model=family and tiny(family), **options)


def test_tokenizer_of_another_model_is_refused(tiny):
    with pytest.raises(lk.ConfigError, match="knows only 50"):
        prepare(lk.Data(ROWS, **TEXT), model=lk.Pretrained(tiny("llama").name, vocab_size=50))


@pytest.mark.parametrize("asked", [True, False])
def test_routers_auxiliary_loss_counts_when_the_config_asks(tiny, build, asked):
    pretrained = tiny("mixtral", num_local_experts=4, output_router_logits=asked, router_aux_loss_coef=0.5)
    prepared = prepare(lk.Data(ROWS, **PROMPTS), model=pretrained)
    task, model, batch = prepared.task, build(prepared.task, pretrained), whole_batch(prepared)
    total, count = batch_loss(task.objective, model, batch, len(ROWS))
    output = model(batch["input_ids"], batch["attention_mask"], output_router_logits=True)
    words = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:])
    torch.testing.assert_close(total / count, words + 0.5 * output.aux_loss * asked)
    assert len(task.objective.answer(model, ["a", "bcd"], max_new_tokens=3)) == 2


@pytest.mark.parametrize(
    ("skip", "expected"), [(None, "<|im_start|>a"), (True, "a"), (False, "<s><|im_start|>a<|im_end|>")]
)
def test_answer_shows_the_special_tokens_that_were_trained(tiny, monkeypatch, skip, expected):
    rows = [{"q": "<|im_end|>", "a": "<|im_start|>"}]
    task = restored(prepare(lk.Data(rows, **PROMPTS), model=tiny("llama")).task, tiny("llama"))
    written = task.encoder.text.encode(["<s><|im_start|>a<|im_end|></s>"])[0]

    def generate_batch(model, inputs, answers, options):
        answers[0].tokens = written

    monkeypatch.setattr(generating, "generate_batch", generate_batch)
    assert task.objective.answer(torch.nn.Linear(1, 1), ["Hi"], skip_special_tokens=skip) == [expected]


def test_prompt_near_the_end_of_the_context_does_not_shorten_the_answers_beside_it(tiny, build):
    pretrained = tiny("gpt2", initializer_range=0.5)
    task = prepare(lk.Data(ROWS, **TEXT), model=pretrained).task
    model, prompts = build(task, pretrained), ["a", "b" * 510, "cd", "e" * 507]
    alone = [task.objective.answer(model, [prompt], max_new_tokens=9)[0] for prompt in prompts]
    assert len(alone[0]) > 5 and task.objective.answer(model, prompts, max_new_tokens=9) == alone


def test_answer_ends_at_every_stop_token_of_the_generation_config(build, tmp_path):
    pretrained = lk.Pretrained(tiny_model("llama", tmp_path, initializer_range=0.5))
    task = prepare(lk.Data(ROWS, **TEXT), model=pretrained).task
    model, tokenizer = build(task, pretrained), task.encoder.text.tokenizer
    written = model.generate(torch.tensor([task.encoder.encode_prompt("a")]), max_new_tokens=6)[
        0, 2:
    ].tolist()
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [2, {written[3]}]}}')
    expected = tokenizer.decode(written[: written.index(written[3])], skip_special_tokens=True)
    assert expected and task.objective.answer(model, ["a"], max_new_tokens=6) == [expected]
