"""Parameter names, folded so that thirty repeated blocks read as one."""

import re
from collections.abc import Sequence
from itertools import takewhile

_BLOCK = re.compile(r"(?<![^.])\d+(?![^.])")


def fold(name: str) -> tuple[str, int | None]:
    """`layers.3.up.weight` is `("layers.*.up.weight", 3)`. A name outside the blocks has no number."""
    found = _BLOCK.search(name)
    return (_BLOCK.sub("*", name, count=1), int(found[0])) if found else (name, None)


def brief(patterns: Sequence[str]) -> list[str]:
    """Folded names without what tells none of them apart: the blocks' common start, and `.weight`."""
    parts = [pattern.removesuffix(".weight").replace(".default", "").split(".") for pattern in patterns]
    columns = zip(*(part[: part.index("*") + 1] for part in parts if "*" in part[:-1]), strict=False)
    common = len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
    return [".".join(part[common:] if "*" in part[:-1] else part) for part in parts]
