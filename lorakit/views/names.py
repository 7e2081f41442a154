"""Parameter names, folded so that thirty repeated blocks read as one."""

import re
from collections.abc import Sequence
from itertools import takewhile

_BLOCK = re.compile(r"(?<![^.])\d+(?![^.])")
_PARAMETER = re.compile(r"(\.(weight|bias|default|lora_\w+))*")
_MOST_PLAIN_LAYERS = 8


def fold(names: Sequence[str]) -> list[tuple[str, int | None]]:
    """`layers.3.up.weight` is `("layers.*.up.weight", 3)`. A name outside the blocks has no number.

    The entries of a short `nn.Sequential` of plain layers are no repeated blocks, and keep their names.
    """
    found = [_BLOCK.search(name) for name in names]
    plain = {m: m.string[: m.end()] for m in found if m and _PARAMETER.fullmatch(m.string, m.end())}
    kept = plain if len(set(plain.values())) <= _MOST_PLAIN_LAYERS else {}
    return [
        (_BLOCK.sub("*", name, count=1), int(match[0])) if match and match not in kept else (name, None)
        for name, match in zip(names, found, strict=True)
    ]


def brief(patterns: Sequence[str]) -> list[str]:
    """Folded names without what tells none of them apart: the blocks' common start, and `.weight`."""
    parts = [pattern.replace(".default", "").split(".") for pattern in patterns]
    columns = zip(*(part[: part.index("*") + 1] for part in parts if "*" in part[:-1]), strict=False)
    common = len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
    labels = [".".join(part[common:] if "*" in part[:-1] else part) for part in parts]
    return [
        label if re.fullmatch(r"[\d*]+\.weight", label) else label.removesuffix(".weight") for label in labels
    ]


def from_block(name: str) -> str:
    """A name from its block's number on, which is enough to tell it from the others."""
    found = _BLOCK.search(name)
    return name[found.start() :] if found else name
