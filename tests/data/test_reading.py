import csv
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lorakit as lk
from lorakit.compat.versions import release
from lorakit.data import text_file, text_rows
from lorakit.tasks import columns

ROWS = [
    {"text": 'He said "no", twice; café\u2019s €5', "label": "NA"},
    {"text": "two\nlines", "label": "null"},
    {"text": "007", "label": "007"},
]
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), max_examples=200
)


@pytest.fixture
def read(tmp_path):
    def rows_of(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        columns = (
            {} if options.keys() & {"text", "messages", "prompt"} else {"text": "text", "label": "label"}
        )
        return lk.Data(tmp_path / name, **columns, **options).rows().to_dict("records")

    return rows_of


def as_table(rows, header=("text", "label"), **dialect):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return stream.getvalue()


pieces = st.sampled_from(
    [*"ab ,;|\t\n\"'\\#{}[]", "NA", "null", "007", "1.50", "é x", "€ x", "text", "sep=;"]
)
texts = st.lists(pieces, min_size=1, max_size=6).map("".join).filter(str.strip)
tables = st.lists(
    st.tuples(texts, texts).map(lambda row: {"question": row[0], "the answer": row[1]}),
    min_size=1,
    max_size=5,
)
savings = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
        "end": st.sampled_from(["\n", "\r\n", "\r"]),
        "header": st.sampled_from([("question", "the answer"), (" Question ", "THE_ANSWER")]),
        "case": st.sampled_from([str.lower, str.upper]),
        "tail": st.sampled_from(["", "\n", "\n\n \n"]),
    }
)


def saved(text, saving):
    return (text.removesuffix("\n") + saving["tail"]).replace("\n", saving["end"]).encode(saving["encoding"])


@seeded
@given(
    rows=tables,
    saving=savings,
    delimiter=st.sampled_from(",;\t|"),
    above=st.sampled_from(["", "\n", "sep={}\n", "Export, May\n\n", "Question{}\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_table_saved_in_any_ordinary_way_gives_its_rows(read, rows, saving, delimiter, above, quoting):
    text = above.format(delimiter) + as_table(rows, saving["header"], delimiter=delimiter, quoting=quoting)
    try:
        found = read(saving["case"]("a.csv"), saved(text, saving), prompt="question", response="the answer")
    except lk.DataError as error:  # the one ambiguous case: every line of a quoted cell looks like a row
        assert delimiter == "\t" and "quoted=True" in str(error)
        found = read("a.csv", saved(text, saving), prompt="question", response="the answer", quoted=True)
    assert found == rows


@seeded
@given(
    rows=tables,
    saving=savings,
    name=st.sampled_from(["a.json", "a.jsonl"]),
    shape=st.sampled_from(["lines", "list", "wrapped", "one after another"]),
    indent=st.sampled_from([None, 2]),
)
def test_json_saved_in_any_ordinary_way_gives_its_rows(read, rows, saving, name, shape, indent):
    named = [dict(zip(saving["header"], row.values(), strict=True)) for row in rows]
    values = {"list": [named], "wrapped": [{"version": 1, "data": named}]}.get(shape, named)
    indent = None if shape == "lines" else indent
    text = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in values)
    assert read(saving["case"](name), saved(text, saving), prompt="question", response="the answer") == rows


@seeded
@given(content=st.binary(max_size=30) | texts.map(str.encode), name=st.sampled_from(["a.csv", "a.json"]))
def test_any_bytes_give_rows_or_an_error_that_names_the_file(read, content, name):
    start = b"text\tlabel\n" if name == "a.csv" else b'{"text": "a", "label": "b"}\n'
    try:
        assert all(row.keys() == {"text", "label"} for row in read(name, start + content))
    except lk.DataError as error:
        assert name in str(error)


def test_every_kind_of_source_gives_the_same_rows(tmp_path):
    frame = pd.DataFrame(ROWS).rename(columns={"text": "Text "}).assign(unused=[[1], [2], [3]])
    frame.to_json(tmp_path / "columns.json")
    frame.to_csv(tmp_path / "indexed.csv")
    frame.to_csv(tmp_path / "excel.txt", sep="\t", encoding="utf-16", index=False)
    for source in (ROWS, frame, *tmp_path.glob("*.*")):
        assert lk.Data(source, text="text", label="label").rows().to_dict("records") == ROWS
    assert list(lk.Data(tmp_path / "excel.txt", text="text").rows()["text"]) == [row["text"] for row in ROWS]


def test_parquet_and_datasets_give_the_same_rows(tmp_path):
    datasets = pytest.importorskip("datasets")
    pd.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", datasets.Dataset.from_list(ROWS).with_format("numpy")):
        assert lk.Data(source, text="TEXT", label="label").rows()["TEXT"].tolist() == [
            r["text"] for r in ROWS
        ]


def test_text_file_has_a_row_for_each_line(read):
    assert read("a.txt", 'one, "two"\r\n\r\nthree', text="body") == [
        {"body": 'one, "two"'},
        {"body": "three"},
    ]


def test_single_column_keeps_its_commas(read):
    assert read("a.csv", 'text\na, b\n"c, d"\ne', text="text") == [{"text": t} for t in ("a, b", "c, d", "e")]


@pytest.mark.parametrize("title", ["", "My export\n"])
def test_with_no_column_named_all_are_read(tmp_path, title):
    (tmp_path / "a.csv").write_text(title + "a;b\n1, 2, 3;4\n")
    assert lk.Data(tmp_path / "a.csv").rows().to_dict("records") == [{"a": "1, 2, 3", "b": "4"}]


def test_json_numbers_keep_their_spelling_as_text(read):
    assert read("a.jsonl", '{"text": 1.50, "label": 3}') == [{"text": "1.50", "label": 3}]


def test_missing_values_in_a_frame_are_empty_and_leave_labels_whole():
    frame = pd.DataFrame({"text": ["a", None], "label": [np.nan, 2]})
    rows = lk.Data(frame, text="text", label="label").rows().to_dict("records")
    assert rows == [{"text": "a", "label": ""}, {"text": "", "label": 2}]


def test_tsv_that_never_quotes_keeps_its_quotes(read):
    assert read("a.tsv", 'text\tlabel\n"Hi" he said\ta\n') == [{"text": '"Hi" he said', "label": "a"}]


def test_tsv_that_reads_both_ways_asks_which(read):
    content = 'text\tlabel\n"open\ta\nclose"\tb\n'
    with pytest.raises(lk.DataError, match=r"a\.tsv, line 2.*quoted=False"):
        read("a.tsv", content)
    assert len(read("a.tsv", content, quoted=False)) == 2
    assert len(read("a.tsv", content, quoted=True)) == 1


@pytest.mark.parametrize("english_rows", [0, 3000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Proszę o zwrot pieniędzy. Przesyłka była uszkodzona i nie działa już nic, coś pękło."),
        ("cp1251", "привет"),
        ("cp1252", "à la carte"),
        ("cp1252", "Déjà reçu, mais la boîte était abîmée."),
        ("cp1253", "Το δέμα δεν έφτασε ακόμη."),  # noqa: RUF001
        ("cp932", "荷物がまだ届いていません。"),
        ("cp949", "택배가 아직 도착하지 않았습니다."),
        ("cp950", "包裹還沒有送到。請盡快處理。"),
        ("gbk", "包裹还没有送到。请尽快处理。"),
    ],
    ids=lambda value: value[:6],
)
def test_file_in_a_windows_code_page_gives_its_text(read, encoding, text, english_rows, capsys):
    if encoding == "cp1250" and release("chardet") < (7, 8):
        pytest.skip("this chardet knows no Central European code page")
    content = "text,label\n" + "Where is my parcel?,a\n" * english_rows + f'"{text}",b\n'
    assert read("a.csv", content.encode(encoding))[-1]["text"] == text
    assert re.search(f"isn't Unicode.*line {english_rows + 2} has .*encoding=", capsys.readouterr().out)


def test_both_spellings_of_a_chat_and_a_csv_cell_agree(read):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    other = [{"from": "human", "value": "Hi"}, {"From": "GPT", "value": [{"type": "text", "text": "Hello"}]}]
    assert read("a.jsonl", json.dumps({"m": other}), messages="m") == [{"m": chat}]
    assert read("a.csv", as_table([{"m": json.dumps(chat)}], ["m"]), messages="m") == [{"m": chat}]


GOOD = '{"text": "a", "label": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",c\nd,e,f\n', "line 4: the header has 2 columns and this row has 3"),
        ("a.csv", "text,label\na,b\nc\n", "line 3: the header has 2 columns and this row has 1"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', "line 3: a quote"),
        ("a.csv", "Title\ntxt,label\na,b\n", "line 2: there is no column 'text', only 'txt', 'label'"),
        ("a.csv", "text,text,label\na,b,c\n", "line 1: .* could each be"),
        ("a.csv", "text,label\né,a\n".encode() + b"\x81,b\n", "line 3: it isn't valid UTF-8"),
        ("a.csv", "text,label\ndéjà reçu,a\n".encode() + b"\xe9,b\n", "line 3: it isn't valid UTF-8"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "", "no header"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.xlsx", "", "workbook"),
        ("a.ods", "", "format"),
        ("a.parquet", "text", "Parquet|pyarrow"),
        ("a.jsonl", GOOD * 2 + '{"text": "a', "line 3: it isn't JSON"),
        ("a.jsonl", GOOD + '\n{"text": "a"}', "line 3: there is no column 'label'"),
        ("a.jsonl", GOOD + '{"text": ["a"], "label": 1}', "line 2, column 'text': it holds a list"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d", "label": 1}', "line 2, column 'text': it holds half"),
        ("a.jsonl", "[1]\n[2]\n", "line 1: a row is a list"),
        ("a.json", f"[\n{GOOD},\n3]", "line 4: a row is a"),
        ("a.json", f"[\n{GOOD},{GOOD}", "line 3: .* cut short"),
        ("a.json", f'{{"rows": [\n{GOOD},{{"text": "a"}}]}}', "line 3: there is no column 'label'"),
    ],
)
def test_broken_file_is_named_with_its_line_and_cause(read, name, content, message):
    with pytest.raises(lk.DataError, match=f"{name}.*({message})|({message}).*{name}"):
        read(name, content)


def test_missing_file_is_named_with_the_nearest(tmp_path):
    (tmp_path / "train.csv").touch()
    with pytest.raises(lk.DataError, match=r"no file .*trian\.csv\. Nearest: train\.csv"):
        lk.Data(tmp_path / "trian.csv", text="text").rows()


def test_limits_hold_at_their_edge(read):
    def nested(levels):
        return '{"text": "a", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert read("a.json", nested(text_rows.MAX_NESTING), text="text") == [{"text": "a"}]
    for levels in (text_rows.MAX_NESTING + 1, 100_000):
        with pytest.raises(lk.DataError, match="line 1: it is nested over the limit of 32"):
            read("a.json", nested(levels), text="text")
    assert len(read("a.csv", "text\n" + "a" * columns.MAX_CELL_CHARACTERS, text="text")) == 1
    with pytest.raises(lk.DataError, match=r"line 2.*limit is 1,000,000"):
        read("a.csv", "text\n" + "a" * (columns.MAX_CELL_CHARACTERS + 1), text="text")
    with pytest.raises(lk.DataError, match="line 2: it is over the limit"):
        read("a.csv", "text\n" + "a" * (text_file.MAX_LINE_CHARACTERS + 1), text="text")
    with pytest.raises(lk.DataError, match="row 0, column 'm': it holds 501 messages"):
        lk.Data([{"m": [{"role": "user", "content": "a"}] * 501}], messages="m").rows()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response": "a"}, "no task takes response="),
        ({"text": "a", "messages": "b"}, "no task takes"),
        ({"text": 3}, "column's name"),
        ({"text": '{"a": {b}}'}, "double any other brace"),
        ({"text": "{a"}, "template"),
        ({"eval": 1.0}, "fraction"),
        ({"eval": 100}, "fraction"),
        ({"eval": {"test": []}}, "one split"),
        ({"eval": iter([])}, "with a length"),
        ({"max_length": 1}, "max_length"),
        ({"eval_limit": 0}, "eval_limit"),
        ({"encoding": "utf-9"}, "no encoding"),
        ({"delimiter": ";;"}, "one character"),
        ({"respones": "a"}, "Data has no setting 'respones'. Nearest: response"),
        ({"collate": "pad"}, "function"),
    ],
)
def test_bad_setting_is_refused_at_once(options, message):
    with pytest.raises(lk.ConfigError, match=message):
        lk.Data("a.csv", **options)


def test_data_compares_and_prints_without_its_rows(tmp_path):
    data = lk.Data(pd.DataFrame(ROWS), 0.1, text="text")
    assert (
        data
        == lk.Data(pd.DataFrame(ROWS), 0.1, text="text")
        != lk.Data(pd.DataFrame(ROWS[:1]), 0.1, text="text")
    )
    assert lk.Data(tmp_path / "a.csv") == lk.Data(str(tmp_path / "a.csv"))
    assert repr(data) == "Data(<DataFrame of 3 rows>, eval=0.1, text='text')"
