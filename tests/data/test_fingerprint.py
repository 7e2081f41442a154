import dataclasses
import random

import numpy as np
import pytest
import torch
from prepared_data import digest, eval_examples, prepare
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import lorakit as lk
from lorakit.storage import digests, migrations

SAMPLED = "b3f4fa0fbeace32506a088f31155cbc5fb8ce3c0bb0c5b1cc66f262386358ee3"


def own(data):
    return prepare(data, model=None, loss=max)


def gaps(examples):
    return digests.data_digest(examples, seed=0).gaps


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
    assert digest(first.train) == digest(again.train) != digest(other.train)
    assert gaps(first.train) == []


def test_sampled_fingerprint_of_a_stored_run_is_recognised():
    rows = torch.arange(200.0).view(100, 2)
    info = {"experiment": {"seed": 0}, "data": {"fingerprint": SAMPLED}}
    assert migrations.training_digest(info, rows, "today") == "today"
    assert migrations.training_digest(info, -rows, "today") == SAMPLED


def test_what_a_fingerprint_does_not_cover_is_said(monkeypatch):
    monkeypatch.setattr(digests, "LAZY_BYTES", 200_000)
    assert "more than 50 of 100 examples" in gaps(Lazy(torch.zeros(100, 1000)))[0]
    assert "type object" in gaps([object()])[0]

    class Noisy(Lazy):
        def __getitem__(self, index):
            return self.rows[index].random()

    assert "but its length" in gaps(Noisy([random.Random(0)]))[0]


def test_held_out_rows_have_a_fingerprint_of_their_own():
    rows = np.arange(100)
    data = lk.Data(rows, eval=0.1)
    before = own(data)
    train, held_out = digest(before.train), digest(before.held_out.examples)
    assert digest(eval_examples(before.task, data)) == held_out
    rows[before.held_out.examples[0]] = -1
    after = own(data)
    assert digest(after.train) == train and digest(after.held_out.examples) != held_out


def test_held_out_tokens_have_one_fingerprint_wherever_they_are_read(tiny):
    rows = [{"text": f"row {number}"} for number in range(41)]
    prepared = prepare(lk.Data(rows[:40], 0.2, text="text"), model=tiny("llama"))
    held_out = [rows[index] for index in prepared.held_out.examples.rows]
    found = [
        digest(eval_examples(prepared.task, data)) for data in (held_out, lk.Data(rows, 0.2, text="text"))
    ]
    assert found[0] == digest(prepared.held_out.examples) != found[1]
