"""The answers that a run gave to held-out prompts while it trained."""

from typing import Any

import pandas as pd

from lorakit.runs.folder import RunFolder
from lorakit.views import style, tables
from lorakit.views.parts import Control, Panel, Table
from lorakit.views.view import View

_MOST_ROWS, _MOST_CHARACTERS = 8, 240


class Answers(View):
    """A row per prompt, with its answer and the expected one. Choose with `step=`."""

    def __init__(self, folder: RunFolder) -> None:
        self._table = tables.samples(folder)
        self.nothing = "" if len(self._table) else "There are no answers yet. They come with each evaluation."

    def table(self) -> pd.DataFrame:
        return self._table

    def controls(self) -> list[Control]:
        steps = self._table["step"].unique().tolist()
        return [Control("step", steps, steps[-1], "slider")]

    def title(self, **choices: Any) -> str:
        rows = self._at(choices["step"])
        same = (rows["answer"].str.strip() == rows["expected"].str.strip()).sum()
        return f"At step {choices['step']}, {same} of {style.counted(len(rows), 'answer')} matched exactly"

    def notes(self, **choices: Any) -> list[str]:
        return ["`run.samples` has all of them, in full."]

    def panels(self, **choices: Any) -> list[Panel | Table]:
        rows = self._at(choices["step"]).head(_MOST_ROWS)
        return [Table("", [list(map(excerpt, row)) for row in [rows.columns, *rows.to_numpy()]])]

    def _at(self, step: int) -> pd.DataFrame:
        return self._table[self._table["step"] == step].drop(columns="step")


def excerpt(text: str) -> str:
    """The start of a text, on one line."""
    line = "".join(character if character.isprintable() else " " for character in text.replace("\n", "↵"))
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}…"
