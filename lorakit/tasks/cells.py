"""One cell's value as text, a label or a score. A `DataError` from here lacks only the place."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from lorakit.errors import DataError

MAX_CELL_CHARACTERS = 1_000_000
_MAX_SCORE = 1e18  # its square fits in fp32

Label = str | int


class Decimal(float):
    """A number from JSON that remembers its spelling, so that 1.50 stays 1.50 as text."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


class ClassName(str):
    """A label from a `ClassLabel` column: its name, its number there, and all the column's names."""

    number: int
    names: Sequence[str]


def class_names(names: Sequence[str]) -> dict[int, ClassName]:
    labels = {number: ClassName(name) for number, name in enumerate(names)}
    for number, label in labels.items():
        label.number, label.names = number, names
    return labels


def as_text(value: Any) -> str:
    """Text as it is, a number as it was written, and a missing value as no text."""
    if not isinstance(value, str):
        value = as_python(value)
        if isinstance(value, Mapping | list | tuple | bytes):
            raise DataError(f"it holds a {type(value).__name__}, not text. Name a column of text.")
        if value is None:
            return ""
        return json.dumps(value) if isinstance(value, bool) else str(value)
    check_size(len(value))
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"it holds half a character, {value[error.start]!r}. Remove it.") from None
        # macOS stores an accent apart from its letter, which would make other tokens and another label.
        return unicodedata.normalize("NFC", value)
    return value


def as_labels(value: Any) -> Label | list[Label]:
    """One label, or a list of them."""
    value = as_python(value)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [label for label in map(_as_label, value) if label != ""]
    return _as_label(value)


def _as_label(value: Any) -> Label:
    """A whole number or a truth value as it is, anything else as text."""
    value = as_python(value)
    if isinstance(value, float) and value.is_integer():  # pandas' integers, once one is missing
        return int(value)
    if isinstance(value, Mapping | list | tuple):
        raise DataError(f"a label is a {type(value).__name__}. Give one label, or a flat list of labels.")
    return value if isinstance(value, int | ClassName) else as_text(value).strip()


def as_score(value: Any) -> float | str:
    """A number, or no text if it is missing."""
    text = as_text(value).strip().replace("\u2212", "-")
    if not text:
        return ""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise DataError(
            f"the comma in {text!r} may mark decimals or thousands. Write it with a point or none."
        )
    try:
        score = float(text.replace(",", "."))
    except ValueError:
        raise DataError(f"{text!r:.40} isn't a number. Correct it, or use label= for classes.") from None
    if not abs(score) < _MAX_SCORE:
        raise DataError(f"{text!r:.40} can't be learnt as a score. Correct it, or leave the cell empty.")
    return score


def as_python(value: Any) -> Any:
    """NumPy's values as Python's, and NaN as None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value


def check_size(characters: int) -> None:
    if characters > MAX_CELL_CHARACTERS:
        raise DataError(
            f"it holds {characters:,} characters, and the limit is {MAX_CELL_CHARACTERS:,}. "
            "Split it into several rows."
        )
