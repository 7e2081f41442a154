"""Parameter names, folded so that thirty repeated blocks read as one."""

import re
from collections.abc import Sequence
from itertools import takewhile

_BLOCK = re.compile(r"(?<![^.])\d+(?![^.])")


def fold(name: str) -> tuple[str, int | None]:
    """`layers.3.up.weight` is `("layers.*.up.weight", 3)`. A name outside the blocks has no number."""
    found = _BLOCK.search(name)
    return (_BLOCK.sub("*", name, count=1), int(found[0])) if found else (name, None)


def layer_of(name: str) -> str:
    """The layer that a parameter belongs to; both factors of an adapter belong to the adapted layer."""
    return re.sub(r"\.?lora_.*", "", name) if "lora_" in name else name.rpartition(".")[0]


def brief(names: Sequence[str]) -> list[str]:
    """The names without what tells none of them apart: a common start, and `.weight` at the end."""
    parts = [name.removesuffix(".weight").replace(".default", "").split(".") for name in names]
    columns = zip(*(part[:-1] for part in parts), strict=False)
    common = len(list(takewhile(lambda words: len(words) > 1 and len(set(words)) == 1, columns)))
    return [".".join(part[common:]) for part in parts]
