import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import lorakit as lk
from lorakit.data import fingerprint
from lorakit.data.fingerprint import examples_fingerprint
from lorakit.data.prepare import eval_examples, prepare


def own(data):
    return prepare(data, model=None, loss=max)


@dataclasses.dataclass
class Point:
    x: list


class Lazy:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index]}


def arrow(rows):
    import datasets

    return datasets.Dataset.from_list([{"x": {"in": row}, "y": None, "z": "a"} for row in rows.tolist()])


@pytest.mark.parametrize(
    "kind",
    [
        lambda rows: rows,
        lambda rows: rows.bfloat16(),
        lambda rows: rows.numpy(),
        lambda rows: rows.tolist(),
        lambda rows: [Point(row) for row in rows.tolist()],
        lambda rows: TensorDataset(torch.zeros(len(rows)), rows),
        lambda rows: Subset(rows, range(1, 900)),
        lambda rows: ConcatDataset([rows[:20], list(rows[20:])]),
        Lazy,
        arrow,
    ],
)
def test_one_changed_value_in_any_row_changes_the_fingerprint(kind):
    rows = torch.arange(2000.0).view(1000, 2)
    changed = rows.clone()
    changed[37, 1] *= -1
    first, again, other = (own(kind(values)) for values in (rows, rows.clone(), changed))
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert first.sampled_fingerprint == other.sampled_fingerprint
    assert first.notes == []


def test_sampled_fingerprint_is_the_one_that_was_released():
    assert own(torch.arange(200.0).view(100, 2)).sampled_fingerprint[:16] == "b3f4fa0fbeace325"


def test_what_a_fingerprint_does_not_cover_is_said(monkeypatch):
    monkeypatch.setattr(fingerprint, "LAZY_BYTES", 200_000)
    assert "more than 50 of 100 examples" in own(Lazy(torch.zeros(100, 1000))).notes[0]
    assert "type object" in own([object()]).notes[0]

    class Noisy(Lazy):
        def __getitem__(self, index):
            return self.rows[index].random()

    assert "but its length" in own(Noisy([random.Random(0)])).notes[0]


def test_held_out_rows_have_a_fingerprint_of_their_own():
    rows = np.arange(100)
    data = lk.Data(rows, eval=0.1)
    before = own(data)
    assert examples_fingerprint(eval_examples(before.task, data), 0).digest == before.eval_fingerprint
    rows[before.eval[0]] = -1
    after = own(data)
    assert after.fingerprint == before.fingerprint and after.eval_fingerprint != before.eval_fingerprint


def test_held_out_tokens_have_one_fingerprint_wherever_they_are_read(tiny):
    rows = [{"text": f"row {number}"} for number in range(41)]
    prepared = prepare(lk.Data(rows[:40], 0.2, text="text"), model=tiny("llama"))
    held_out = [rows[index] for index in prepared.eval.rows]
    found = [
        examples_fingerprint(eval_examples(prepared.task, data), 0).digest
        for data in (held_out, lk.Data(rows, 0.2, text="text"))
    ]
    assert found[0] == prepared.eval_fingerprint != found[1]
