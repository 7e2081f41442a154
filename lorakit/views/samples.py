"""A run's samples by step: a table of answers, or the pictures and clips that a pipeline drew."""

import io
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image, ImageSequence

from lorakit.storage.folder import RunFolder
from lorakit.views import drawing, style, tables
from lorakit.views.drawing import Control, Panel, Table, Thumbnail
from lorakit.views.view import View

MAX_SHOWN = 8  # The prompts of a run, or the runs of a comparison.
_LABELS = {"live": "live weights", "ema": "EMA"}
#: The thumbnails of one step share this many bytes, so that a saved notebook has room for a few steps.
_STEP_BYTES = 160_000
_SIDES, _MAX_FRAMES = (256, 192, 128, 96, 64, 32), 12


class Samples(View):
    """What each prompt gave at one step. Choose with `step=`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._run_id = folder, tables.info(folder).get("id")
        self._table = tables.samples(folder)
        self.has_pictures = "file" in self._table
        self.empty_message = (
            ""
            if len(self._table)
            else "There are no samples yet. They come every eval_every steps and at the end."
        )

    def table(self) -> pd.DataFrame:
        return self._table

    def controls(self) -> list[Control]:
        steps = self._table["step"].unique().tolist()
        return [Control("step", steps, steps[-1], "slider")]

    def title(self, **choices: Any) -> str:
        step, rows = choices["step"], self._at(choices["step"])
        if "expected" not in rows:
            return f"Samples at step {step:,}"
        same = (rows["answer"].str.strip() == rows["expected"].str.strip()).sum()
        return f"At step {step:,}, {same} of {style.counted(len(rows), 'answer')} matched exactly"

    def notes(self, **choices: Any) -> list[str]:
        return ["Every sample is listed in run.samples, at its full size."]

    def panels(self, **choices: Any) -> list[Panel | Table]:
        rows = self._at(choices["step"])
        if not self.has_pictures:
            cells = [rows.columns, *rows.head(MAX_SHOWN).to_numpy()]
            return [Table("", [list(map(style.excerpt, row)) for row in cells])]
        # A prompt may be listed twice, for two seeds, so its place in the list identifies it.
        groups = [each for _, each in rows.groupby(rows.groupby("weights").cumcount())][:MAX_SHOWN]
        return [self.pictures(each["prompt"].iloc[0], each, len(groups)) for each in groups]

    def latest(self, prompt: str, until: int) -> pd.DataFrame:
        """Return a prompt's last rows up to the step `until`: one for the live weights, one for the EMA."""
        rows = self._table[(self._table["prompt"] == prompt) & (self._table["step"] <= until)]
        return rows[rows["step"] == rows["step"].max()].drop_duplicates("weights")

    def pictures(self, heading: str, rows: pd.DataFrame, panels: int) -> Panel:
        """Return a panel with these rows' pictures side by side. It shares the bytes with other `panels`."""
        max_bytes = _STEP_BYTES // panels // len(_LABELS)
        shown = {_LABELS[row["weights"]]: self._read(row["file"], max_bytes) for _, row in rows.iterrows()}
        return drawing.picture_panel(style.excerpt(heading), shown)

    def _at(self, step: int) -> pd.DataFrame:
        rows = self._table[self._table["step"] == step].drop(columns="step")
        return rows.drop(columns="expected") if "expected" in rows and not any(rows["expected"]) else rows

    def _read(self, file: str, max_bytes: int) -> Thumbnail | None:
        """A run folder may come from someone else, so only a picture inside it is read."""
        if tables.info(self._folder).get("id") != self._run_id:  # Another run has replaced the files.
            return None
        try:
            path = (self._folder.path / file).resolve()
            if path.is_relative_to(self._folder.path.resolve()) and path.is_file():
                return _thumbnail(path, path.stat().st_mtime_ns, max_bytes)
        except (OSError, ValueError, Image.DecompressionBombError):
            pass
        return None


@lru_cache(maxsize=512)
def _thumbnail(path: Path, modified: int, max_bytes: int) -> Thumbnail:
    """Scale a picture or a clip down until it fits. `modified` makes the cache miss a file that changed."""
    with Image.open(path, formats=("PNG", "WEBP")) as source:
        stride = -(-getattr(source, "n_frames", 1) // _MAX_FRAMES)
        frames = [each.convert("RGB") for each in islice(ImageSequence.Iterator(source), 0, None, stride)]
        milliseconds = stride * round(source.info.get("duration", 0))
        is_tiny = 2 * max(source.size) <= drawing.PICTURE_PIXELS
    for side in _SIDES:
        for frame in frames:
            frame.thumbnail((side, side))
        # Enlarging would show the marks of lossy compression.
        webp = _encoded(frames, milliseconds, lossless=is_tiny and len(frames) == 1)
        if len(webp) <= max_bytes:
            break
    return Thumbnail(webp, *frames[0].size, is_tiny)


def _encoded(frames: Sequence[Image.Image], milliseconds: int, *, lossless: bool) -> bytes:
    first, *later = frames
    with io.BytesIO() as file:
        first.save(file, "WEBP", save_all=True, append_images=later, duration=milliseconds, lossless=lossless)
        return file.getvalue()
