import functools
import json
import os
import pickle
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from prepared_data import digest, eval_examples, prepare
from tiny_models import tiny_model

import lorakit as lk
from lorakit.data.store import Store, write_store
from lorakit.engine.objective import batch_loss
from lorakit.models import tokenizer
from lorakit.tasks.encoder import Encoded
from lorakit.tasks.text.causal import LanguageModelling

ROWS = [{"text": f"row {i}"} for i in range(40)]


def texts(task, examples):
    return [
        task.encoder.text.tokenizer.decode(example["input_ids"], skip_special_tokens=True)
        for example in examples
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_rows_that_are_empty_cut_or_unlabelled_are_counted_and_named(tiny, tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("q,a\nhi,yo\n,yo\n\n,\nhi,a long answer\na long question,yo\n")
    prepared = prepare(lk.Data(file, prompt="q", response="a", max_length=8), model=tiny("llama"))
    assert prepared.counts == {
        "train": {"rows": 5, "examples": 2, "tokens": 15, "empty": 2, "cut": 1, "unlabelled": 1}
    }
    assert prepared.notes == [
        f"2 of 5 rows in {file} were left out as empty (lines 3, 5).",
        f"1 of 5 rows in {file} was cut at max_length=8 tokens (line 6).",
        f"1 of 5 rows in {file} was left out for having no labelled token within max_length=8 (line 7).",
    ]


@pytest.mark.parametrize("max_length", [None, 4096])
def test_long_text_is_cut_at_the_models_limit_and_keeps_its_end_token(tiny, build, max_length):
    rows = [{"text": "a" * 600, "label": 0}, {"text": "b", "label": 1}]
    prepared = prepare(
        lk.Data(rows, text="text", label="label", max_length=max_length), model=tiny("roberta")
    )
    batch = prepared.task.objective.collate([prepared.train[0]])
    assert batch["input_ids"].shape == (1, 512) and batch["input_ids"][0, -1] == 2
    assert batch_loss(prepared.task.objective, build(prepared.task, tiny("roberta")), batch, 1)[0].isfinite()


def test_split_is_seeded_disjoint_and_agrees_with_rows(tiny, tmp_path):
    data = lk.Data(write(tmp_path / "a.jsonl", [{}, *ROWS]), eval=0.1, text="text")
    prepared = prepare(data, model=tiny("llama"))
    train, held_out = texts(prepared.task, prepared.train), texts(prepared.task, prepared.held_out.examples)
    assert len(held_out) == 4 and sorted(train + held_out) == sorted(row["text"] for row in ROWS)
    assert train == data.rows()["text"].tolist() == lk.Data(ROWS, 0.1, text="text").rows()["text"].tolist()
    assert texts(prepared.task, eval_examples(prepared.task, data)) == held_out
    assert train != lk.Data(ROWS, 0.1, text="text", split_seed=1).rows()["text"].tolist()


def chat(question, answer):
    return [{"role": "user", "content": f"Q{question}."}, {"role": "assistant", "content": f"A{answer}"}]


@pytest.mark.parametrize(
    "columns",
    [
        {"text": "q"},
        {"text": "q", "label": "a"},
        {"prompt": "Say {q}", "response": "a"},
        {"prompt": "q", "chosen": "a", "rejected": "q"},
        {"messages": "chat"},
    ],
    ids="-".join,
)
def test_rows_that_ask_the_same_stay_on_one_side(tiny, columns):
    rows = [{"q": f"Q{n % 20}.", "a": f"A{n}", "chat": chat(n % 20, n)} for n in range(50)]
    data = lk.Data(rows, eval=0.2, **columns)
    prepared = prepare(data, model=tiny("llama"))
    train, held_out = prepared.train.rows, prepared.held_out.examples.rows
    assert len(held_out) in (9, 10) and len(train) + len(held_out) == 50
    assert not set(train % 20) & set(held_out % 20)
    assert data.rows().equals(lk.Data([rows[at] for at in train], **columns).rows())


@pytest.mark.parametrize(
    "rows",
    [
        [{"q": f"Q{n}", "a": "A"} for n in range(20)],
        [{"q": "Write a poem.", "a": f"A{n}"} for n in range(20)],
        [{"q": "Q", "a": "A"}] * 20,
    ],
    ids=["no repeats", "one prompt", "one row"],
)
def test_rows_with_no_groups_are_split_by_the_seeds_permutation(tiny, rows):
    prepared = prepare(lk.Data(rows, eval=0.25, prompt="q", response="a"), model=tiny("llama"))
    assert set(prepared.held_out.examples.rows) == set(np.random.RandomState(0).permutation(20)[:5])


@pytest.mark.parametrize(("sizes", "held_out"), [([90] + [1] * 10, 10), ([50, 30, 40], 30)])
def test_prompt_with_more_rows_than_are_held_out_trains_if_it_can(sizes, held_out):
    rows = [{"q": f"Q{n}", "a": f"A{copy}"} for n, size in enumerate(sizes) for copy in range(size)]
    assert len(lk.Data(rows, eval=0.2, prompt="q", response="a").rows()) == len(rows) - held_out


@pytest.mark.parametrize("columns", [{"response": "a"}, {"chosen": "a", "rejected": "q"}, {}], ids=str)
def test_models_files_are_not_looked_at_for_each_row(columns, tiny):
    rows = [{"q": f"Is {n} odd, for {columns}?", "a": str(n % 2)} for n in range(200)]
    model = tiny("llama")
    with mock.patch.object(tokenizer, "ModelFiles", wraps=tokenizer.ModelFiles) as looked_at:
        prepare(lk.Data(rows, eval=0.5, prompt="q", **columns), model=model)
    assert 0 < looked_at.call_count < 20


def test_rows_shows_the_rows_that_training_holds_out(tiny):
    rows = [{"q": f"Q{n // 2}", "a": f"A{n}"} for n in range(20)]
    data = lk.Data(rows, eval=0.3, prompt="q", response="a")
    held_out = prepare(data, model=tiny("llama")).held_out.examples.rows
    assert data.rows(held_out=True).to_dict("records") == [rows[index] for index in held_out]
    assert lk.Data(rows[2:], rows[:2], text="a").rows(held_out=True)["a"].tolist() == ["A0", "A1"]
    with pytest.raises(lk.ConfigError, match="no held-out rows"):
        lk.Data(rows, text="a").rows(held_out=True)


def test_unknown_optional_column_is_refused_with_the_columns_that_exist():
    data = lk.Data([{"q": "Q", "a": "A", "rules": "R"}], prompt="q", response="a", system="persona")
    with pytest.raises(lk.DataError, match=r"'persona', only 'q', 'a'.* 'rules'"):
        data.rows()
    with pytest.raises(lk.DataError, match="has no rows"):
        lk.Data([], prompt="q", response="a", system="persona").rows()


@pytest.mark.parametrize("form", [list, torch.tensor, np.array])
def test_equal_examples_of_an_own_dataset_stay_on_one_side(form):
    prepared = prepare(lk.Data(form([n % 10 for n in range(30)]), eval=0.2), model=None, loss=max)
    train, held_out = (set(map(int, side)) for side in (prepared.train, prepared.held_out.examples))
    assert (len(train), len(held_out)) == (8, 2)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("max_length", [2, 3, 16])
def test_each_token_of_a_long_text_is_a_target_once(tiny, family, max_length):
    rows = [{"text": f"Day {n}. " * (3 * n + 1)} for n in range(8)]
    whole = prepare(lk.Data(rows, text="text"), model=tiny(family))
    split = prepare(lk.Data(rows, eval=0.25, text="text", max_length=max_length), model=tiny(family))
    assert not set(split.train.rows) & set(split.held_out.examples.rows)
    assert split.longest == max_length and split.counts["train"]["cut"] == 0
    for row in set(split.train.rows):
        windows = [split.train[at] for at in np.flatnonzero(split.train.rows == row)]
        steps = [pair for w in windows for pair in zip(w["input_ids"], w["labels"][1:], strict=False)]
        assert [pair for pair in steps if pair[1] != -100] == list(pairwise(whole.train[row]["input_ids"]))


def test_eval_limit_samples_the_whole_file(tiny):
    prepared = prepare(lk.Data(ROWS, ROWS, text="text", eval_limit=10), model=tiny("llama"))
    numbers = [int(text.split()[1]) for text in texts(prepared.task, prepared.held_out.examples)]
    assert len(set(numbers)) == 10 and min(numbers) < 20 <= max(numbers)


def test_own_dataset_is_split_and_limited():
    prepared = prepare(lk.Data(range(20), eval=0.25, eval_limit=3), model=None, loss=max)
    assert (len(prepared.train), len(prepared.held_out.examples)) == (15, 3)
    assert not set(prepared.train) & set(prepared.held_out.examples)


def test_same_rows_are_tokenised_once_and_changed_rows_again(tiny, tmp_path, monkeypatch):
    encode, seen = LanguageModelling.encode, []
    monkeypatch.setattr(
        LanguageModelling, "encode", lambda task, rows: seen.extend(rows) or encode(task, rows)
    )
    file = write(tmp_path / "a.jsonl", ROWS)
    for data in (lk.Data(file, text="text"), lk.Data(file, 0.5, text="text")):
        prepare(data, model=tiny("llama"))
    assert len(seen) == len(ROWS)
    status = file.stat()
    os.utime(write(file, ROWS[::-1]), ns=(status.st_atime_ns, status.st_mtime_ns))
    prepared = prepare(lk.Data(file, text="text"), model=tiny("llama"))
    assert texts(prepared.task, prepared.train)[0] == "row 39"


def test_changed_tokenizer_is_noticed(tmp_path):
    data = lk.Data([{"q": "a", "a": "b"}], prompt="q", response="a")
    kinds = [
        prepare(
            data, model=lk.Pretrained(tiny_model("llama", tmp_path / "m", chat_template=template))
        ).task.encoder.kind
        for template in (None, "{% for m in messages %}{{ m.content }}{% endfor %}")
    ]
    assert kinds == ["instruction", "chat"]


def test_fingerprint_follows_the_examples_and_not_their_file(tiny, tmp_path):
    def fingerprint(source, family="llama", **options):
        return digest(prepare(lk.Data(source, text="text", **options), model=tiny(family)).train)

    same = fingerprint(ROWS)
    assert fingerprint(write(tmp_path / "a.jsonl", [*ROWS, {"text": ""}])) == same
    assert fingerprint(ROWS, eval=ROWS[:2], max_length=100) == same
    others = [fingerprint(ROWS[::-1]), fingerprint(ROWS, max_length=4), fingerprint(ROWS, "gpt2")]
    others += [fingerprint(ROWS, eval=0.1), fingerprint(ROWS, eval=0.1, split_seed=1)]
    assert len({same, *others}) == 6


class Augmented:
    def __init__(self, value, noise):
        self.value, self.noise = value, noise

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return {"x": torch.full((2,), self.value, dtype=torch.bfloat16) + self.noise(), "other": object()}


def test_own_fingerprint_ignores_augmentation_and_leaves_the_generators_alone():
    def fingerprint(*arguments):
        return digest(prepare(Augmented(*arguments), model=None, loss=max).train)

    for noise in (random.random, lambda: torch.rand(2), random.Random(0).random):
        assert fingerprint(1, noise) == fingerprint(1, noise)
    states = torch.get_rng_state(), random.getstate()
    assert fingerprint(1, random.random) != fingerprint(2, random.random)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


def test_neither_tokens_nor_tokenizer_travel_to_the_ranks(tiny):
    prepared = prepare(lk.Data([{"text": "a" * 400}] * 100, text="text"), model=tiny("llama"))
    assert len(prepared.train[0]["input_ids"]) == 402
    assert len(pickle.dumps(prepared)) < 3000


@pytest.mark.parametrize("kept", [0, 100, -3])
def test_damaged_cache_is_rebuilt(tiny, cache_folder, kept):
    first = digest(prepare(lk.Data(ROWS, text="text"), model=tiny("llama")).train)
    (file,) = cache_folder.iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert digest(prepare(lk.Data(ROWS, text="text"), model=tiny("llama")).train) == first


def test_failed_read_leaves_nothing_in_the_cache(tiny, cache_folder, tmp_path):
    with pytest.raises(lk.DataError, match="line 601"):
        prepare(lk.Data(write(tmp_path / "a.jsonl", [*ROWS * 15, 3]), text="text"), model=tiny("llama"))
    assert not list(cache_folder.iterdir())


def test_writers_at_once_each_find_a_whole_file(tmp_path):
    def write_and_read(_):
        write_store(tmp_path / "a", ((i, Encoded([{"x": np.array(i)}])) for i in range(3000)), dict)
        return [example["x"].item() for example in Store(tmp_path / "a")]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_and_read, range(8))) == [list(range(3000))] * 8


def test_full_cache_drops_what_was_used_longest_ago(tiny, cache_folder, monkeypatch):
    def stored(rows):
        return prepare(lk.Data(rows, text="text"), model=tiny("llama")).train.store.path

    used, unused = stored(ROWS), stored(ROWS[::-1])
    os.utime(used, (1, 1))
    os.utime(unused, (2, 2))
    monkeypatch.setenv("LORAKIT_CACHE_GB", str(2.5 * used.stat().st_size / 1e9))
    assert {stored(ROWS), stored(ROWS[1:])} == set(cache_folder.iterdir())
    assert not unused.exists()


def test_cache_that_cannot_be_written_is_named_if_chosen_and_replaced_if_not(tiny, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "file"))
    with pytest.raises(lk.ConfigError, match="Set LORAKIT_CACHE"):
        prepare(lk.Data(ROWS, text="text"), model=tiny("llama"))
    monkeypatch.delenv("LORAKIT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert len(prepare(lk.Data(ROWS, text="text"), model=tiny("llama")).train) == len(ROWS)


def test_cache_may_be_deleted_before_and_after_examples_reach_a_rank(tiny, cache_folder):
    prepared = prepare(lk.Data(ROWS, ROWS[:2], text="text"), model=tiny("llama"))
    shutil.rmtree(cache_folder)
    arrived = pickle.loads(pickle.dumps(prepared))
    shutil.rmtree(cache_folder)
    assert texts(arrived.task, arrived.held_out.examples) == ["row 0", "row 1"]


def test_rows_are_prepared_with_progress_bars_switched_off(tiny, monkeypatch):
    from tqdm import auto

    # What TQDM_DISABLE=1 does, which tqdm reads only when it is imported.
    monkeypatch.setattr(auto, "tqdm", functools.partial(auto.tqdm, disable=True))
    assert len(prepare(lk.Data(ROWS, text="text"), model=tiny("llama")).train) == len(ROWS)
