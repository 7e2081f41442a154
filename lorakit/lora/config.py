"""What to adapt, and how."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from lorakit.checks import Settings, plain_numbers, require_choice, require_count, require_number
from lorakit.errors import ConfigError


@dataclass(frozen=True)
class LoRA(Settings):
    """Low-rank adapters: each target layer computes `W x + (alpha / rank) B A x`, and only A and B train.

    `targets` and `exclude` mean what they mean in PEFT: a list matches whole names or dotted suffixes,
    a string is a full regex, and `"all-linear"` is every linear layer but a transformers model's head.
    `alpha` defaults to `rank`. `rank_pattern` and `alpha_pattern` map a regex for the end of a name to
    other values. `rslora` scales by `alpha / sqrt(rank)`, `dora` also learns each output's magnitude,
    and `also_train` names modules that train whole. First values depend on `seed` and the layer's name.
    """

    rank: int = 8
    _: KW_ONLY
    alpha: float | None = None
    targets: str | Sequence[str] = "all-linear"
    dropout: float = 0.0
    seed: int = 0
    exclude: str | Sequence[str] = ()
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    rslora: bool = False
    dora: bool = False
    also_train: Sequence[str] = ()

    def __post_init__(self) -> None:
        plain_numbers(self)
        for name in ("rank_pattern", "alpha_pattern"):
            vars(self)[name] = dict(getattr(self, name) or {})
        for rank in (self.rank, *self.rank_pattern.values()):
            require_count("LoRA's rank", rank)
        for alpha in (self.rank if self.alpha is None else self.alpha, *self.alpha_pattern.values()):
            require_number("LoRA's alpha", alpha, 0)
        require_number("LoRA's dropout", self.dropout, 0, below=1)
        require_count("LoRA's seed", self.seed, 0)
        require_choice("rslora", self.rslora, (False, True))
        require_choice("dora", self.dora, (False, True))
        if isinstance(self.also_train, str):
            vars(self)["also_train"] = (self.also_train,)
        for name in ("targets", "exclude", "also_train"):
            vars(self)[name] = _names(name, getattr(self, name))
        if not self.targets:
            raise ConfigError("LoRA's targets are empty. Name some layers, or use 'all-linear'.")
        for pattern in (self.targets, self.exclude, *self.rank_pattern, *self.alpha_pattern):
            _check_regex(pattern)

    def rank_for(self, layer: str) -> int:
        return int(_lookup(self.rank_pattern, layer, self.rank))

    def scale_for(self, layer: str) -> float:
        alpha = _lookup(self.alpha_pattern, layer, self.rank if self.alpha is None else self.alpha)
        return alpha / (math.sqrt(self.rank_for(layer)) if self.rslora else self.rank_for(layer))


def matches(name: str, selector: str | Sequence[str]) -> bool:
    if isinstance(selector, str):
        return re.fullmatch(selector, name) is not None
    return any(name == suffix or name.endswith(f".{suffix}") for suffix in selector)


def ends_like(name: str, pattern: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", name) is not None


def _lookup(patterns: Mapping[str, float], layer: str, default: float) -> float:
    return next((value for pattern, value in patterns.items() if ends_like(layer, pattern)), default)


def _names(option: str, value: object) -> str | tuple[str, ...]:
    if isinstance(value, str):
        return value
    if value is None:
        return ()
    if not isinstance(value, list | tuple | set | frozenset) or not all(isinstance(v, str) for v in value):
        raise ConfigError(f"LoRA's {option} must be a string or a list of module names, not {value!r}.")
    return tuple(sorted(value) if isinstance(value, set | frozenset) else value)


def _check_regex(pattern: object) -> None:
    try:
        re.compile(pattern if isinstance(pattern, str) else "")
    except re.error as error:
        raise ConfigError(f"{pattern!r} is no valid regex ({error}). Plain names go in a list.") from None
