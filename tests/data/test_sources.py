"""Folders, globs, lists, packed files and workbooks; guessed encodings; refusals in bounded memory."""

import gzip
import json
import tracemalloc
import zipfile

import pandas as pd
import pytest

import lorakit as lk

ROWS = [{"text": f"caf\u00e9 {n}", "label": "007"} for n in range(6)]


def read(source, **options):
    return lk.Data(source, text="text", label="label", **options).rows().to_dict("records")


@pytest.fixture
def parts(tmp_path):
    frame = pd.DataFrame(ROWS)
    frame[:2].to_csv(tmp_path / "part1.csv.gz", index=False)
    frame[2:4].to_excel(tmp_path / "part2.xlsx", index=False, startrow=2)
    frame[4:].to_json(tmp_path / "part10.jsonl", orient="records", lines=True)
    return [tmp_path / name for name in ("part1.csv.gz", "part2.xlsx", "part10.jsonl")]


def test_folder_glob_and_list_give_the_same_rows(parts, tmp_path, capsys):
    (tmp_path / "README.md").write_text("About.")
    assert read(tmp_path) == read(tmp_path / "part*") == read(parts) == read(list(map(str, parts))) == ROWS
    assert "aren't read: README.md" in capsys.readouterr().out


def test_held_out_file_is_not_trained_on_with_the_others(parts, tiny, tmp_path):
    for source in (tmp_path, tmp_path / "part*", parts):
        assert read(source, eval=parts[1]) == ROWS[:2] + ROWS[4:]
    counts = lk.Data(parts, eval=parts[1], text="text").preview(tiny("llama")).counts
    assert (counts["train"]["rows"], counts["eval"]["rows"]) == (4, 2)
    assert read(parts[0], eval=parts[0]) == ROWS[:2]
    with pytest.raises(lk.DataError, match=r"every file of .* is held out"):
        read(parts[0], eval=tmp_path)


def test_file_named_as_a_test_split_is_left_out_beside_a_training_split(parts, tmp_path):
    test = parts[2].rename(tmp_path / "test.jsonl")
    assert read(tmp_path) == ROWS
    train = parts[0].rename(tmp_path / "train.csv.gz")
    assert read(tmp_path) == ROWS[2:4] + ROWS[:2]
    assert read([train, test]) == ROWS[:2] + ROWS[4:]


def test_fault_names_its_own_file(parts):
    parts[2].write_text('{"text": "a", "label": 1}\n{"text": "b"}\n')
    with pytest.raises(lk.DataError, match=r"part10\.jsonl, line 2: there is no column 'label'"):
        read(parts)


@pytest.mark.parametrize("kind", ["list", "glob"])
def test_run_on_relative_files_reopens_elsewhere(kind, parts, tiny, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = [part.name for part in parts] if kind == "list" else "part*"
    run = train(lk.Experiment(tiny("llama").name, lk.Data(source, eval=0.3, text="text")))
    monkeypatch.chdir(tiny("llama").name)
    assert lk.Run(run.path).evaluate()["loss"] == run.evaluate()["loss"] == run.evals.loss[0]


def test_guessed_encoding_is_named_with_an_accented_line(tmp_path, capsys):
    content = "text,label\n" + "plain,a\n" * 100_000 + "Prosz\u0119 o zwrot,b\n"
    (tmp_path / "a.csv").write_text(content, "cp1250")
    assert read(tmp_path / "a.csv", encoding="cp1250")[-1]["text"] == "Prosz\u0119 o zwrot"
    assert not capsys.readouterr().out
    read(tmp_path / "a.csv")
    note = capsys.readouterr().out
    assert "cp1252, so line 100002 has 'Prosz\u00ea o zwrot,b'" in note and "encoding=" in note


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["5 \u20ac", "\u4f60\u597d" * 90_000, "\U0001f600" * 70_001], ids=len)
def test_unicode_needs_no_note(encoding, text, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(f"text,label\n{text},a\n", encoding)
    assert read(tmp_path / "a.csv") == [{"text": text, "label": "a"}]
    assert not capsys.readouterr().out


def torn_first_line(file):
    row = json.dumps({"text": "ab " * 300, "label": 1}) + "\n"
    file.write_text(row[5:] + row * 100_000)


def endless_line(file):
    with gzip.open(file, "wb") as stream:
        stream.writelines([b"a" * 10**6] * 300)


def endless_list(file):
    with gzip.open(file, "wb") as stream:
        stream.writelines([b"[\n", *[b" " * 10**6 + b"\n"] * 300])


def swollen_workbook(file):
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("xl/sharedStrings.xml", "w") as part,
    ):
        part.writelines([b" " * 10**6] * 300)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.jsonl", torn_first_line, "line 1"),
        ("a.csv.gz", endless_line, "limit"),
        ("a.json.gz", endless_list, "limit"),
        ("a.xlsx", swollen_workbook, "limit"),
        (
            "a.csv.gz",
            lambda file: file.write_bytes(gzip.compress(b"text,label\n" * 99)[:-12]),
            "can't unpack",
        ),
    ],
)
def test_refusal_takes_little_memory(name, write, message, tmp_path):
    write(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(lk.DataError, match=message):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()
