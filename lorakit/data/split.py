"""Choose the rows that `eval=0.2` holds out, so that the model has trained on none of their questions.

Each row has two keys: a digest of what the model is asked, and one of the whole row. A key of 0 is unknown,
and equals no other.
"""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from lorakit.files import known_sha256
from lorakit.tasks.chat.messages import is_answer
from lorakit.tasks.media import files_in

_ANSWERS = ("label", "score", "response", "chosen", "rejected")


def row_keys(row: Mapping[str, Any]) -> tuple[int, int]:
    """The keys of a row, from its values by role."""
    asked = {role: value for role, value in row.items() if role not in (*_ANSWERS, "image") and value}
    if files := [file for file in files_in(row) if os.path.isfile(file)]:
        # Rows about one picture stay together, whatever they ask and whichever copy of it they name.
        asked = {"files": sorted({known_sha256(file.path) for file in files})}
    elif "messages" in asked:
        asked["messages"] = _before_last_answer(row["messages"])
    elif "chosen" in row and "prompt" not in asked:  # Both answers start with the prompt.
        sides = [row["chosen"], row["rejected"]]
        is_text = all(isinstance(side, str) for side in sides)
        asked["prompt"] = os.path.commonprefix(sides) if is_text else _before_last_answer(sides[0])  # noqa: RUF071
    return _key(asked) if any(asked.values()) else 0, _key(row) if any(row.values()) else 0


def held_out_rows(keys: np.ndarray, order: np.ndarray, wanted: int) -> np.ndarray:
    """About `wanted` rows: whole groups with one key, taken in this `order` of the rows as they fit.

    If all rows ask the same, only copies of a row form a group. If all are copies, each is its own group.
    """
    known = next((each for each in keys.T if len(np.unique(each[each != 0])) > 1), 0)
    shuffled = np.where(known, known, np.arange(len(keys)))[order]
    _, first, group_of, sizes = np.unique(
        shuffled, return_index=True, return_inverse=True, return_counts=True
    )
    chosen: list[int] = []
    too_large: list[int] = []
    missing = wanted
    for group in np.argsort(first).tolist():
        if sizes[group] <= missing:
            chosen.append(group)
            missing -= sizes[group]
        elif missing:
            too_large.append(group)
        else:
            break
    if missing > wanted / 2 and len(too_large) > 1:
        chosen.append(min(too_large, key=sizes.item))
    return order[np.isin(group_of, chosen)]


def _before_last_answer(messages: Any) -> Any:
    if isinstance(messages, str):
        return ""
    return messages[: max((at for at, each in enumerate(messages) if is_answer(each)), default=None)]


def _key(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], signed=True)
