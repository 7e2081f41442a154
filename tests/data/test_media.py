"""Pictures as data: folders, tables and cells, however the files were saved."""

import base64
import io
import json
import os
import re
import unicodedata

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import lorakit as lk
from lorakit.errors import ConfigError, DataError
from lorakit.tasks import media

PIPELINE = lk.bundled("tiny-diffusion")


def upright():
    """Wider than tall, and light only in its top left quarter."""
    values = np.full((40, 80), 30, np.uint8)
    values[:20, :40] = 220
    return Image.fromarray(values).convert("RGB")


def captioned(source, **options):
    return lk.Data(source, **{"image": "image", "caption": "caption"} | options)


def crops(data):
    found = re.findall(r'base64,([^"]+)', data.preview(PIPELINE, rows=20)._repr_html_())
    return [np.array(Image.open(io.BytesIO(base64.b64decode(each))), float) for each in found]


def rotated_by_exif(file):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright().rotate(90, expand=True).save(file, exif=exif)


SAVED = {
    "phone.JPG": rotated_by_exif,
    "phone.png": rotated_by_exif,
    "phone.webp": rotated_by_exif,
    "phone.tiff": rotated_by_exif,
    "grey.png": lambda file: upright().convert("L").save(file),
    "palette.gif": lambda file: upright().quantize().save(file),
    "opaque.png": lambda file: upright().convert("RGBA").save(file),
    "print.jpg": lambda file: upright().convert("CMYK").save(file),
    "deep.png": lambda file: Image.fromarray(np.array(upright(), np.uint16)[..., 0] * 257).save(file),
    "misnamed.jpg": lambda file: upright().save(file, "PNG"),
}


@pytest.fixture(scope="module")
def expected():
    (crop,) = crops(captioned([{"image": upright(), "caption": "a"}]))
    assert crop.shape == (24, 48, 3) and crop[:10, :20].min() > 200 and crop[14:].max() < 50
    return crop


@pytest.mark.parametrize("name", SAVED)
def test_a_photo_comes_upright_and_in_rgb(name, expected, tmp_path):
    SAVED[name](tmp_path / name)
    for litter in (".DS_Store", f"._{name}", "Thumbs.db"):
        (tmp_path / litter).write_bytes(b"\0\5")
    (crop,) = crops(captioned(tmp_path, default_caption="a"))
    assert np.abs(crop - expected).mean() < 3


def test_transparency_becomes_white():
    (crop,) = crops(captioned([{"image": Image.new("RGBA", (32, 32), (9, 200, 9, 0)), "caption": "a"}]))
    assert crop.min() > 250


def test_cells_and_tables_of_every_kind_give_the_same_picture(expected, tmp_path):
    (tmp_path / "in").mkdir()
    upright().save(file := tmp_path / "in/a.png")
    (tmp_path / "rows.csv").write_text("image,caption\nin\\a.png,a\n")
    dataset = datasets.Dataset.from_dict({"image": [upright()], "caption": ["a"]})
    dataset.to_parquet(tmp_path / "rows.parquet")
    cells = [file, str(file), np.array(upright()), np.array(upright()).transpose(2, 0, 1) / 255]
    frame = pd.DataFrame({"image": [upright()], "caption": ["a"]})
    rows = [{"image": cell, "caption": "a"} for cell in cells]
    for source in (rows, frame, dataset, tmp_path / "rows.csv", tmp_path / "rows.parquet"):
        found = crops(captioned(source))
        np.testing.assert_array_equal(found, [expected] * (4 if source is rows else 1))


def test_a_folder_has_captions_labels_and_metadata(tmp_path):
    (tmp_path / "foxes").mkdir()
    for name in ("a.1.png", "b.png", unicodedata.normalize("NFD", "café.png")):
        upright().save(tmp_path / "foxes" / name)
    (tmp_path / "foxes/a.1.txt").write_text("naïve\r\nart\r\n", encoding="utf-16")
    (tmp_path / "foxes/b.png.TXT").write_text("\ufeffbold")
    rows = [{"File_Name": "foxes/café.png", "Caption": "from the table"}]
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = captioned(tmp_path, caption="{label}: {caption}")
    shown = repr(data.preview(PIPELINE))
    assert re.findall(r"\] (foxes: .*)", shown) == [
        "foxes: naïve art",
        "foxes: bold",
        "foxes: from the table",
    ]


def test_the_default_caption_keeps_a_templates_trigger_word(tmp_path):
    upright().save(tmp_path / "a.png")
    data = captioned(tmp_path, caption="sks style, {caption}", default_caption="a photo")
    assert "] sks style, a photo" in repr(data.preview(PIPELINE))


def test_a_table_about_something_else_beside_the_folder_is_ignored(tmp_path):
    (tmp_path / "pictures").mkdir()
    upright().save(tmp_path / "pictures/a.png")
    (tmp_path / "metadata.csv").write_text("author,year\nEva,1998\n")
    [file] = captioned(tmp_path / "pictures").rows()["image"]
    assert os.path.isfile(str(file))


def test_a_fault_in_the_table_beside_the_folder_is_named(tmp_path):
    (tmp_path / "pictures").mkdir()
    upright().save(tmp_path / "pictures/a.png")
    (tmp_path / "metadata.csv").write_text("file_name,caption\npictures/a.png,a\npictures/a.png,b\n")
    with pytest.raises(DataError, match=r"line 3: .*has a row already"):
        captioned(tmp_path / "pictures", default_caption="a").rows()


def test_an_edited_caption_or_picture_is_read_again(tmp_path):
    upright().save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("first")
    assert "first" in repr(captioned(tmp_path).preview(PIPELINE))
    (tmp_path / "a.txt").write_text("<b>second")
    upright().rotate(90, expand=True).save(tmp_path / "a.png")
    assert "24 x 48] &lt;b&gt;second" in captioned(tmp_path).preview(PIPELINE)._repr_html_()


def test_copies_of_a_picture_stay_on_one_side_of_the_split(tmp_path):
    for number in range(20):
        Image.new("RGB", (8, 8), (number // 2, 0, 0)).save(tmp_path / f"{number}.png")
        (tmp_path / f"{number}.txt").write_text(f"{number // 2} {number}")
    trained = [caption.split()[0] for caption in captioned(tmp_path, eval=0.3).rows()["caption"]]
    assert len(trained) == 14 and len(set(trained)) == 7


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"a\.png has no caption.*default_caption="),
        ({"a.txt": "a", "b.jpg": "not a picture", "b.txt": "b"}, r"can't read .*b\.jpg"),
        ({"metadata.csv": "file_name,caption\na.png,a\ngone.png,b\n"}, r"line 3: .*gone\.png doesn't exist"),
        ({"metadata.csv": "file_name,caption\na.png,a\na.png,b\n"}, r"line 3: .*has a row already"),
        ({"metadata.csv": "name,caption\na.png,a\n"}, "file_name"),
    ],
)
def test_a_fault_in_a_folder_is_named(files, message, tmp_path):
    upright().save(tmp_path / "a.png")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(DataError, match=message):
        captioned(tmp_path).preview(PIPELINE)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("https://example.com/a.png", "is a URL"),
        ("gone.png", r"can't read .*gone\.png"),
        (np.full((8, 8, 3), 9.0), "floats from 0 to 1"),
    ],
)
def test_a_cell_that_is_no_picture_is_refused(cell, message):
    with pytest.raises(DataError, match=message):
        captioned([{"image": cell, "caption": "a"}]).preview(PIPELINE)


def test_a_picture_past_the_limit_is_refused_by_its_header(tmp_path):
    Image.new("1", (10_000, media.MAX_PIXELS // 10_000 + 1)).save(tmp_path / "huge.png")
    with pytest.raises(DataError, match=r"huge\.png has 10,000 x 8,001 pixels"):
        captioned(tmp_path, default_caption="a").preview(PIPELINE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resolution": 30}, "multiple of 8"),
        ({"caption": None}, "needs captions"),
        ({"frames": 5}, "frames is for video="),
        ({"max_length": 8}, "Leave max_length out"),
        ({"image": None, "video": "image"}, "makes pictures, not video"),
        ({"image": None, "caption": None, "text": "caption", "resolution": 32}, "resolution is for image="),
    ],
)
def test_an_option_that_doesnt_suit_the_pipeline_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        captioned([{"image": upright(), "caption": "a"}], **options).preview(PIPELINE)
