"""What a view is made of: panels and tables to look at, and controls to choose with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from matplotlib.figure import FigureBase

PANEL_WIDTH = 4.6  # Inches: 442 pixels, which fit a notebook in half of a laptop's window.


class Key(NamedTuple):
    """An entry of a legend. `marker` is matplotlib's or "box", and `line` is a line style."""

    label: str
    colour: str
    marker: str = "box"
    line: str = ""


@dataclass(frozen=True)
class Panel:
    """One drawing, `height` inches tall, below a heading. `alt` says in words what it shows.

    A page sets two panels side by side if it has room, and stretches them to its width while text keeps its
    size. A `wide` panel has a row to itself, and the first `gutter` inches don't stretch. With nothing to
    `draw`, `alt` is shown in its place.
    """

    heading: str
    alt: str
    draw: Callable[[FigureBase], None] | None = None
    height: float = 1.45
    _: KW_ONLY
    key: Sequence[Key] = ()
    wide: bool = False
    gutter: float = 0.0


@dataclass(frozen=True)
class Table:
    """Rows of text, the first of which has the headings. Later rows may have a mark, or be in bold."""

    heading: str
    rows: Sequence[Sequence[str]]
    marks: Mapping[int, Key] = field(default_factory=dict)
    bold: int | None = None


@dataclass(frozen=True)
class Frame:
    """All that a view shows for one set of choices. A note that starts with "Warning" is set in red."""

    title: str
    key: Sequence[Key]
    parts: Sequence[Panel | Table]
    notes: Sequence[str]


@dataclass(frozen=True)
class Control:
    """A choice that `figure` takes as the keyword `name`, and that a notebook shows as a widget."""

    name: str
    options: Sequence[Any]
    default: Any
    kind: Literal["slider", "menu", "buttons"] = "menu"


class Shortcut(NamedTuple):
    """Choices that are one click away."""

    label: str
    choices: Mapping[str, Any]


class Drawable(Protocol):
    """What showing a `View` takes. A view shows itself through that code, which therefore can't import it."""

    nothing: str

    def controls(self) -> list[Control]: ...
    def choose(self, choices: Mapping[str, Any]) -> dict[str, Any]: ...
    def shortcuts(self, **choices: Any) -> list[Shortcut]: ...
    def text(self, **choices: Any) -> str: ...
    def html(self, **choices: Any) -> str: ...
    def picture(self, **choices: Any) -> tuple[dict[str, str], dict[str, Any]]: ...
