"""What all views share: a table, a figure, a few sentences, and controls beside a picture that lasts."""

import base64
import sys
import textwrap
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from lorakit.errors import ConfigError, nearest
from lorakit.views import raster, style
from lorakit.views.controls import Control

WIDTH = 10.0  # Inches.
HEADER = 0.5  # The inches above what a view draws, for its title.
_PIXELS_PER_INCH = 92
_NOTE_LINE, _NOTE_COLUMNS = 0.2, 128
# Controls and the dashboard draw from other threads than the cell's.
_drawing = threading.RLock()


class Page(Figure):
    """A figure that pyplot doesn't know of, and that a notebook shows all the same."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return png(self), {"width": round(WIDTH * _PIXELS_PER_INCH)}


class View:
    """A measurement as a table (`data`), a matplotlib `figure()` and text. In a notebook it has controls.

    A subclass gives `table`, `title` and `draw`, and may give `controls`, `notes`, `height` and `nothing`.
    The choices of its controls reach `title`, `notes`, `height` and `draw` as keywords.
    """

    #: Set to a plain sentence when there is nothing to show.
    nothing = ""

    def table(self) -> pd.DataFrame:
        raise NotImplementedError

    def title(self, **choices: Any) -> str:
        """The figure's point, in a line."""
        raise NotImplementedError

    def draw(self, figure: Figure, **choices: Any) -> None:
        """Draw with `style.panel`, from `HEADER` inches below the top down to `height`."""
        raise NotImplementedError

    def controls(self) -> list[Control]:
        return []

    def notes(self, **choices: Any) -> list[str]:
        """Sentences under the figure. One that starts with "Warning" is set in red."""
        return []

    def height(self, **choices: Any) -> float:
        return 4.0

    @cached_property
    def data(self) -> pd.DataFrame:
        """The numbers behind the view."""
        return self.table()

    def figure(self, **choices: Any) -> Figure:
        """The view as a matplotlib figure. Keywords choose what its controls do, such as `step=1`."""
        if self.nothing:
            return page(self.nothing, [], HEADER, weight="normal")
        choices = self.choose(choices)
        with _drawing:
            figure = page(self.title(**choices), self.notes(**choices), self.height(**choices))
            self.draw(figure, **choices)
            return as_written(figure)

    def text(self, **choices: Any) -> str:
        """The title and the notes."""
        if self.nothing:
            return self.nothing
        choices = self.choose(choices)
        return "\n".join([self.title(**choices), *self.notes(**choices)])

    def choose(self, choices: Mapping[str, Any]) -> dict[str, Any]:
        controls = {control.name: control for control in self.controls()}
        for name, value in choices.items():
            if name not in controls:
                raise ConfigError(
                    f"this view has no choice {name!r}. It has: {', '.join(controls) or 'none'}."
                )
            if value not in (options := controls[name].options):
                if isinstance(value, int) and isinstance(options[0], int):
                    hint = ", ".join(map(str, sorted(options, key=lambda option: abs(option - value))[:3]))
                else:
                    hint = nearest(str(value), map(str, options))
                raise ConfigError(f"this view has no {name} {value!r}. Nearest: {hint}.")
        return {name: choices.get(name, control.default) for name, control in controls.items()}

    def picture(self, **choices: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """A notebook output's data and metadata. If the figure fails, the text is still there."""
        if self.nothing:
            return {"text/plain": self.nothing}, {}
        bundle, choices = {"text/plain": ""}, self.choose(choices)
        try:
            bundle["text/plain"] = self.text(**choices)
            bundle["image/png"] = base64.b64encode(png(self.figure(**choices))).decode()
        except Exception as error:  # The dashboard draws while it supervises a run, and must not end it.
            return {"text/plain": f"{bundle['text/plain']}\nThe figure can't be drawn: {error!r}"}, {}
        return bundle, {"image/png": {"width": round(WIDTH * _PIXELS_PER_INCH)}}

    def __repr__(self) -> str:
        if self.nothing:
            return self.nothing
        return f"{self.text()}\n{self.data.to_string(max_rows=12, max_colwidth=60, index=False)}"

    def _ipython_display_(self) -> None:
        if not in_notebook():
            print(repr(self))
            return
        from lorakit.views.widgets import show

        show(self)


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def page(title: str, notes: Sequence[str], height: float, weight: str = "bold") -> Figure:
    """An empty figure with a title, and with `notes` below `height` inches."""
    paragraphs = [textwrap.wrap(note, _NOTE_COLUMNS) for note in notes]
    lines = sum(len(paragraph) for paragraph in paragraphs)
    figure = Page(figsize=(WIDTH, height + lines * _NOTE_LINE + 0.1), facecolor=style.PAPER)
    figure.set_layout_engine("none")
    FigureCanvasAgg(figure)
    points = min(13.0, 1130 / max(len(title), 1))
    style.write(figure, 0.2, 0.14, title, size=points, weight=weight)
    for paragraph in paragraphs:
        colour = style.ALARM if paragraph and paragraph[0].startswith("Warning") else style.INK
        for line in paragraph:
            style.write(figure, 0.2, height, line, color=colour)
            height += _NOTE_LINE
    return as_written(figure)


def as_written(figure: Figure) -> Figure:
    """Names come from users, and a dollar sign in one is no formula."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)
    return figure


def png(figure: Figure) -> bytes:
    with _drawing:
        return raster.png(figure)
