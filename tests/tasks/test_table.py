"""A new task is a class and an entry in the table."""

import torch

import lorakit as lk
from lorakit.tasks import table
from lorakit.tasks.text.causal import LanguageModelling


class Backwards(LanguageModelling):
    kind = "backwards"
    takes = (("response",),)

    def encode(self, rows):
        return super().encode([{"text": row["response"][::-1]} for row in rows])


def test_a_task_in_the_table_previews_trains_and_reopens(tiny, train, monkeypatch):
    monkeypatch.setattr(table, "TASKS", [*table.TASKS, Backwards])
    texts = ["one two", "three four", "five"]
    new = lk.Data([{"x": text} for text in texts], response="x")
    known = lk.Data([{"x": text[::-1]} for text in texts], text="x")
    assert new.preview(tiny("llama")).examples == known.preview(tiny("llama")).examples
    run, expected = (
        train(lk.Experiment(tiny("llama"), data, steps=2), str(id(data))) for data in (new, known)
    )
    torch.testing.assert_close(run.adapter(), expected.adapter(), rtol=0, atol=0)
    assert lk.Run(run.path).evaluate(new) == expected.evaluate(known)
