"""Regression and multi-label classification, with transformers' own losses and PEFT as the oracles."""

import json

import datasets
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import toy
import transformers
from prepared_data import eval_examples, prepare, restored

import lorakit as lk

TEXTS = ["a" * (1 + n) for n in range(7)]
SCORES = [0.0, 1.25, -2.5, 3.1, 4.0, 0.4, 5.0]
TAGS = [["x"], ["x", "z"], [], ["y"], ["y", "z"], ["z"], ["x", "y", "z"]]
ROWS = [
    {"text": text, "score": score, "tags": tags}
    for text, score, tags in zip(TEXTS, SCORES, TAGS, strict=True)
]


def trained_and_in_peft(train, base, tmp_path, labels, **column):
    data = lk.Data(ROWS, eval=ROWS, text="text", **column)
    run = lk.Run(
        train(lk.Experiment(base, data, layout=lk.Layout(shard=2), steps=6, batch_size=4, lr=0.02)).path
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels.shape[1])
    model = peft.PeftModel.from_pretrained(model, run.export(tmp_path / "adapter")).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    with torch.no_grad():
        outputs = [
            model(**tokenizer(text, return_tensors="pt"), labels=row[None])
            for text, row in zip(TEXTS, labels, strict=True)
        ]
    return run, np.mean([each.loss for each in outputs]).item(), torch.cat([each.logits for each in outputs])


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_scores(family, tiny, train, tmp_path):
    run, loss, logits = trained_and_in_peft(
        train, tiny(family).name, tmp_path, torch.tensor(SCORES)[:, None], score="score"
    )
    toy.assert_matches(run.predict(TEXTS), logits[:, 0].tolist(), 1e-5)
    expected = {"loss": loss, "pearson": np.corrcoef(logits[:, 0], SCORES)[0, 1].item(), "examples": 7}
    toy.assert_matches(run.evaluate(ROWS), expected, 1e-3)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_lists_of_labels(family, tiny, train, tmp_path):
    flags = torch.tensor([[float(label in tags) for label in "xyz"] for tags in TAGS])
    run, loss, logits = trained_and_in_peft(train, tiny(family).name, tmp_path, flags, label="tags")
    chosen = (logits > 0).float()
    assert run.predict(TEXTS) == [
        [label for label, on in zip("xyz", row, strict=True) if on] for row in chosen
    ]
    expected = {
        "accuracy": (chosen == flags).all(1).float().mean(),
        "f1": 2 * (chosen * flags).sum() / (chosen + flags).sum(),
    }
    toy.assert_matches(
        run.evaluate(ROWS), {"loss": loss, "examples": 7} | {k: v.item() for k, v in expected.items()}, 1e-5
    )


def labelled(cells):
    return lk.Data([{"t": f"Row {n}", "l": cell} for n, cell in enumerate(cells)], text="t", label="l")


def targets(examples):
    return [example["labels"].tolist() for example in examples]


@pytest.mark.parametrize("write", [list, str, json.dumps, np.array, lambda cell: str(np.array(cell))])
@pytest.mark.parametrize("form", ["names", int, float, bool])
def test_names_and_flags_in_any_spelling_give_the_same_targets(form, write, tiny):
    cells = TAGS if form == "names" else [[form(label in tags) for label in "xyz"] for tags in TAGS]
    data = labelled(map(write, cells))
    prepared = prepare(data, model=tiny("bert"))
    expected = [["xyz".index(label) for label in tags] for tags in TAGS]
    assert prepared.task.objective.head.names == (list("xyz") if form == "names" else [0, 1, 2])
    assert prepared.task.encoder.multi_label and targets(prepared.train) == expected
    assert targets(eval_examples(restored(prepared.task, tiny("bert")), data)) == expected


def test_lists_that_pandas_wrote_keep_their_commas_and_quotes(tiny, tmp_path):
    pd.DataFrame({"t": ["a", "b"], "l": [["it's", "a, b"], []]}).to_csv(tmp_path / "a.csv")
    prepared = prepare(lk.Data(tmp_path / "a.csv", text="t", label="l"), model=tiny("bert"))
    assert prepared.task.encoder.labels == ["a, b", "it's"] and targets(prepared.train) == [[0, 1], []]


@pytest.mark.parametrize(
    ("cells", "labels", "expected"),
    [
        (["Not spam", "not_spam", "not_spam", "spam."], ["not_spam", "spam."], [[0], [0], [0], [1]]),
        (["ok", "\uff4f\uff4b", "Ok.", "no"], ["no", "ok"], [[1], [1], [1], [0]]),
        (["1", "1.0", "2"], ["1", "2"], [[0], [0], [1]]),
        (["A", "A-", "a"], ["A", "A-", "a"], [[0], [1], [2]]),
        (["[ham]", "[spam]"], ["[ham]", "[spam]"], [[0], [1]]),
        (["1.5", "2"] * 2, ["1.5", "2"], [[0], [1]] * 2),
        ([[0], [0, 1], [1]], [0, 1], [[0], [0, 1], [1]]),
        ([[0, 1], [1, 0]], [0, 1], [[1], [0]]),
    ],
)
def test_labels_are_read_as_they_were_meant(cells, labels, expected, tiny):
    prepared = prepare(labelled(cells), model=tiny("bert"))
    assert (prepared.task.encoder.labels, targets(prepared.train)) == (labels, expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (SCORES, "score='l'"),
        ([[0.2, 0.8]] * 9, "score='l'"),
        ([[1, 0, 0], [0, 1]], "lists of 2 to 3 flags"),
        (["[a, b]", "[a]"], "one label or a list"),
        (["[0 0 ... 0 1]"], "one label or a list"),
    ],
)
def test_labels_that_are_ambiguous_are_refused(cells, message, tiny):
    with pytest.raises(lk.DataError, match=message):
        prepare(labelled(cells), model=tiny("bert"))


def test_bad_score_is_named_with_its_place():
    with pytest.raises(lk.DataError, match="row 0, column 'text': 'a' isn't a number"):
        lk.Data(ROWS, text="score", score="text").rows()


def test_class_label_keeps_its_names_and_their_order(tiny, train, tmp_path):
    rows = datasets.Dataset.from_dict({"text": TEXTS[:4], "label": [0, 1, 1, 0]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["worse", "better", "unseen"]))
    rows.to_parquet(tmp_path / "a.parquet")
    for number, source in enumerate((rows, tmp_path / "a.parquet")):
        run = train(
            lk.Experiment(tiny("bert").name, lk.Data(source, text="text", label="label")), str(number)
        )
        assert run.model().config.id2label == {0: "worse", 1: "better", 2: "unseen"}
        assert run.evaluate([{"text": "a", "label": 1}]) == run.evaluate([{"text": "a", "label": "better"}])
