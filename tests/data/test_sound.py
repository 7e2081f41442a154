"""Sound as data: files and cells, however they were saved."""

import sys

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from tiny_media_models import tones, write_sound

import lorakit as lk
from lorakit.tasks import media

TEXT = "a b"


def heard(source):
    rows = lk.Data(source, audio="audio", text="text").rows()
    return [media.read_sound(file, 16_000, 16_000) for file in rows["audio"]]


@pytest.mark.parametrize(
    ("name", "codec", "rate", "channels", "error"),
    [
        ("a.wav", "pcm_s16le", 16_000, 1, 1e-4),
        ("a.WAV", "pcm_s24le", 44_100, 2, 0.01),
        ("a.wav", "pcm_f32le", 96_000, 6, 0.01),
        ("a.wav", "pcm_s32le", 48_000, 8, 0.01),
        ("a.wav", "pcm_u8", 11_025, 1, 0.01),
        ("a.wav", "pcm_mulaw", 8_000, 1, 0.02),
        ("a.flac", None, 22_050, 2, 0.01),
        ("a.mp3", None, 44_100, 2, 0.03),
        ("a.opus", None, 48_000, 1, 0.05),
    ],
)
def test_a_file_comes_at_the_models_rate_as_the_mean_of_its_channels(
    name, codec, rate, channels, error, tmp_path
):
    gains = np.linspace(0.5, 1.5, channels, dtype=np.float32) if channels > 1 else np.ones(1, np.float32)
    write_sound(tmp_path / name, np.outer(gains, tones(TEXT, rate)), rate, codec)
    (tmp_path / f"._{name}").write_bytes(b"\0\5")
    (tmp_path / "metadata.csv").write_text(f"file_name,text\n{name},{TEXT}\n")
    (found,), expected = heard(tmp_path), tones(TEXT)
    padding = 160 if name.endswith(".opus") else 1  # The encoder adds a few milliseconds at the end.
    assert -1 <= len(found) - len(expected) <= padding
    assert np.abs(found[: len(expected) - 1] - expected[:-1]).mean() < error


def test_cells_and_tables_of_every_kind_give_the_same_samples(tmp_path):
    samples = tones(TEXT)
    file = write_sound(tmp_path / "a.wav", samples)
    fast = {"array": tones(TEXT, 48_000), "sampling_rate": 48_000}
    cells = [file, str(file), file.read_bytes(), fast, samples, samples.tolist(), torch.from_numpy(samples)]
    cells += [(samples * 2**15).astype(np.int16), np.stack([samples] * 2), np.stack([samples] * 2, 1)]
    stored = datasets.Dataset.from_dict({"audio": [{"bytes": file.read_bytes(), "path": "gone.wav"}]})
    stored = stored.add_column("text", [TEXT]).cast_column("audio", datasets.Audio(sampling_rate=8000))
    stored.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.tsv").write_text(f"audio\ttext\na.wav\t{TEXT}\n")
    frame = pd.DataFrame({"audio": [samples, fast], "text": TEXT})
    rows = [{"audio": cell, "text": TEXT} for cell in cells]
    sources = (rows, frame, stored, tmp_path / "rows.parquet", tmp_path / "rows.tsv")
    found = [clip for source in sources for clip in heard(source)]
    assert len(found) == len(cells) + 5
    assert max(np.abs(clip - samples).mean() for clip in found) < 1e-3


def test_a_title_in_a_code_page_doesnt_matter(tmp_path):
    file = write_sound(tmp_path / "a.wav", tones(TEXT))
    file.write_bytes(file.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert len(heard([{"audio": file, "text": TEXT}])[0]) == len(tones(TEXT))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("https://example.com/a.wav", "is a URL"),
        ("gone.wav", r"can't read .*gone\.wav"),
        (b"no sound", "can't read"),
        ({"array": [0.1, 0.2]}, "sampling_rate is None"),
        (np.array([900.0, -4000.0]), "floats from -1 to 1"),
        (np.array([0.1, np.nan]), "floats from -1 to 1"),
        (np.zeros((20, 400)), "one clip's samples"),
    ],
)
def test_a_cell_that_is_no_sound_is_refused(cell, message):
    with pytest.raises(lk.DataError, match=message):
        heard([{"audio": cell, "text": TEXT}])


def test_a_missing_decoder_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(lk.DataError, match=r"lorakit\[audio\]"):
        heard([{"audio": tones(TEXT), "text": TEXT}])
