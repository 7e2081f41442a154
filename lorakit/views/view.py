"""What all views share: a table, a few sentences, and panels that follow the reader's choices."""

import base64
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lorakit.errors import ConfigError, nearest
from lorakit.views import markup, page
from lorakit.views.page import png
from lorakit.views.parts import Control, Frame, Key, Panel, Shortcut, Table

_FRAMES_KEPT = 16


class View:
    """A measurement as a table (`data`), a matplotlib `figure()` and text. In a notebook it has controls.

    A subclass gives `table`, `title` and `panels`, and may give `controls`, `key`, `notes`, `shortcuts` and
    `nothing`. The choices of its controls reach those methods as keywords.
    """

    #: Set to a plain sentence when there is nothing to show.
    nothing = ""
    # `%%ranks` sends it to the notebook's kernel, where its controls work.
    shown_by_kernel = True

    def table(self) -> pd.DataFrame:
        raise NotImplementedError

    def title(self, **choices: Any) -> str:
        """The figure's point, in a line."""
        raise NotImplementedError

    def panels(self, **choices: Any) -> list[Panel | Table]:
        raise NotImplementedError

    def controls(self) -> list[Control]:
        return []

    def key(self, **choices: Any) -> list[Key]:
        """The legend that the panels share."""
        return []

    def notes(self, **choices: Any) -> list[str]:
        """Sentences under the figure. One that starts with "Warning" is set in red."""
        return []

    def shortcuts(self, **choices: Any) -> list[Shortcut]:
        """Where to look next, such as the worst tensors."""
        return []

    @cached_property
    def data(self) -> pd.DataFrame:
        """The numbers behind the view."""
        return self.table()

    def figure(self, **choices: Any) -> Figure:
        """The view as a matplotlib figure. Keywords choose what its controls do, such as `step=1`."""
        frame = self._frame(choices)
        with page.drawing:
            return page.figure_of(frame)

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
        """As text and PNG: a notebook output's data and metadata. If the figure fails, the text is there."""
        if self.nothing:
            return {"text/plain": self.nothing}, {}
        bundle, choices = {"text/plain": ""}, self.choose(choices)
        try:
            bundle["text/plain"] = self.text(**choices)
            bundle["image/png"] = base64.b64encode(png(self.figure(**choices))).decode()
        except Exception as error:  # A dashboard draws while a run trains, and must not end it.
            return {"text/plain": f"{bundle['text/plain']}\nThe figure can't be drawn: {error!r}"}, {}
        return bundle, {"image/png": {"width": page.PIXELS_WIDE}}

    def html(self, **choices: Any) -> str:
        """What a widget, a saved notebook and a report show. If the figure fails, the text is there."""
        if self.nothing:
            return markup.paragraphs([self.nothing])
        choices = self.choose(choices)
        which = tuple(choices.values())
        if (drawn := self._drawn.get(which)) is None:
            try:
                drawn = markup.html_of(self._frame(choices))
            except Exception as error:
                text = self.picture(**choices)[0]["text/plain"].partition("\nThe figure can't")[0]
                return markup.paragraphs([*text.splitlines(), f"The figure can't be drawn: {error!r}"])
            self._drawn = dict([*self._drawn.items(), (which, drawn)][-_FRAMES_KEPT:])
        return drawn

    @cached_property
    def _drawn(self) -> dict[tuple[Any, ...], str]:
        return {}

    def _frame(self, choices: Mapping[str, Any]) -> Frame:
        if self.nothing:
            return Frame(self.nothing, [], [], [])
        made = self.choose(choices)
        return Frame(self.title(**made), self.key(**made), self.panels(**made), self.notes(**made))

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
