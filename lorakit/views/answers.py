"""The answers that a run gave to held-out prompts while it trained."""

import textwrap
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lorakit.runs.folder import RunFolder
from lorakit.views import style, tables
from lorakit.views.controls import Control
from lorakit.views.view import View

_MOST_ROWS, _MOST_LINES, _CHARACTERS = 8, 5, 36
_TOP, _LINE, _COLUMN = 0.65, 0.18, 3.25


class Answers(View):
    """A row per prompt, with its answer and the expected one. Choose with `step=`."""

    def __init__(self, folder: RunFolder) -> None:
        self._table = tables.samples(folder)
        self.nothing = (
            "" if len(self._table) else "There are no answers yet. Experiment(samples=) asks for them."
        )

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

    def height(self, **choices: Any) -> float:
        return _TOP + sum(_height(cells) for cells in self._cells(choices["step"]))

    def draw(self, figure: Figure, **choices: Any) -> None:
        top = _TOP
        for number, cells in enumerate(self._cells(choices["step"])):
            for column, lines in enumerate(cells):
                look = {"size": 9.5, "weight": "normal" if number else "bold"}
                style.write(figure, 0.2 + column * _COLUMN, top, "\n".join(lines), **look)
            top += _height(cells)
            style.fill(figure, [(0.2, top - 0.1, 9.6, 0.012, style.GRID)])

    def _at(self, step: int) -> pd.DataFrame:
        return self._table[self._table["step"] == step].drop(columns="step")

    def _cells(self, step: int) -> list[list[list[str]]]:
        rows = self._at(step).head(_MOST_ROWS)
        return [list(map(_lines, row)) for row in [rows.columns, *rows.to_numpy()]]


def _lines(text: str) -> list[str]:
    printable = "".join(
        character if character.isprintable() else " " for character in text.replace("\n", "↵")
    )
    return textwrap.wrap(printable, _CHARACTERS, max_lines=_MOST_LINES, placeholder=" …") or [""]


def _height(cells: list[list[str]]) -> float:
    return max(map(len, cells)) * _LINE + 0.16
