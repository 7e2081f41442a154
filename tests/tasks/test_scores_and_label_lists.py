"""Regression and multi-label classification, with transformers' own losses and PEFT as the oracles."""

import datasets
import numpy as np
import peft
import pytest
import torch
import toy
import transformers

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


def test_scores_as_labels_get_a_note_and_a_bad_score_its_place(tiny):
    assert "score='score'" in lk.Data(ROWS, text="text", label="score").preview(tiny("bert").name).notes[0]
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
