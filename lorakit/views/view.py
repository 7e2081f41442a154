"""The base class of all views: a table, a few sentences, and panels that follow the reader's choices."""

import base64
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lorakit.errors import ConfigError, nearest
from lorakit.views import figures, markup
from lorakit.views.drawing import Control, Frame, Key, Panel, Shortcut, Table

_CACHED_FRAMES = 16


class View:
    """A measurement as a table (`data`), a matplotlib `figure()` and text. In a notebook it has controls.

    A subclass defines `table`, `title` and `panels`, and may define `controls`, `key`, `notes` and
    `shortcuts`. The values of its controls are passed to those methods as keywords.
    """

    #: If this is set, the view has no data, and shows this sentence instead.
    empty_message = ""
    # `%%ranks` sends the view to the notebook's kernel, where its controls work.
    shown_by_kernel = True

    def table(self) -> pd.DataFrame:
        raise NotImplementedError

    def title(self, **choices: Any) -> str:
        """Return one line that states the figure's point."""
        raise NotImplementedError

    def panels(self, **choices: Any) -> list[Panel | Table]:
        raise NotImplementedError

    def controls(self) -> list[Control]:
        return []

    def key(self, **choices: Any) -> list[Key]:
        """Return the legend that the panels share."""
        return []

    def notes(self, **choices: Any) -> list[str]:
        """Return the sentences under the figure. Those that start with "Warning" are shown in red."""
        return []

    def shortcuts(self, **choices: Any) -> list[Shortcut]:
        """Return buttons that lead to what is worth a look, such as the worst tensors."""
        return []

    def draw_html(self, **choices: Any) -> str:
        """Return one frame as HTML. A view with a "player" control returns a `page.player` instead."""
        return markup.html_of(self._frame(choices))

    @cached_property
    def data(self) -> pd.DataFrame:
        """The numbers behind the view."""
        return self.table()

    def figure(self, **choices: Any) -> Figure:
        """Return the view as a matplotlib figure. Each control is a keyword, such as `step=1`."""
        frame = self._frame(choices)
        with figures.lock:
            return figures.figure_of(frame)

    def text(self, **choices: Any) -> str:
        """Return the title and the notes."""
        if self.empty_message:
            return self.empty_message
        choices = self.choose(choices)
        return "\n".join([self.title(**choices), *self.notes(**choices)])

    def choose(self, choices: Mapping[str, Any]) -> dict[str, Any]:
        """Check `choices`, and add the defaults of the other controls."""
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
        """Return a notebook output's data and metadata: the text, and a PNG if the figure can be drawn."""
        if self.empty_message:
            return {"text/plain": self.empty_message}, {}
        choices = self.choose(choices)
        try:
            image = base64.b64encode(figures.png(self.figure(**choices))).decode()
        except Exception as error:  # A dashboard draws while a run trains, and must not end the run.
            return {"text/plain": self._failure_text(choices, error)}, {}
        metadata = {"image/png": {"width": figures.PIXELS_WIDE}}
        return {"text/plain": self.text(**choices), "image/png": image}, metadata

    def html(self, **choices: Any) -> str:
        """Return the HTML for a widget, a saved notebook or a report. If drawing fails, return the text."""
        if self.empty_message:
            return markup.paragraphs([self.empty_message])
        choices = self.choose(choices)
        cache_key = tuple(choices.values())
        if (drawn := self._html_cache.get(cache_key)) is None:
            try:
                drawn = self.draw_html(**choices)
            except Exception as error:
                return markup.paragraphs(self._failure_text(choices, error).splitlines())
            self._html_cache = dict([*self._html_cache.items(), (cache_key, drawn)][-_CACHED_FRAMES:])
        return drawn

    @cached_property
    def _html_cache(self) -> dict[tuple[Any, ...], str]:
        return {}

    def _failure_text(self, choices: Mapping[str, Any], error: Exception) -> str:
        text = ""
        with suppress(Exception):  # The title or the notes may be what failed.
            text = self.text(**choices)
        return f"{text}\nThe figure can't be drawn: {error!r}"

    def _frame(self, choices: Mapping[str, Any]) -> Frame:
        if self.empty_message:
            return Frame(self.empty_message, [], [], [])
        chosen = self.choose(choices)
        return Frame(self.title(**chosen), self.key(**chosen), self.panels(**chosen), self.notes(**chosen))

    def __repr__(self) -> str:
        if self.empty_message:
            return self.empty_message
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
