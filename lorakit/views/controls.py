"""What a reader can choose in a view, and all that its widgets need to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol


@dataclass(frozen=True)
class Control:
    """A choice that `figure` takes as the keyword `name`, and that a notebook shows as a widget."""

    name: str
    options: Sequence[Any]
    default: Any
    kind: Literal["slider", "menu", "buttons"] = "menu"


class Controlled(Protocol):
    nothing: str

    def controls(self) -> list[Control]: ...

    def picture(self, **choices: Any) -> tuple[dict[str, str], dict[str, Any]]: ...
