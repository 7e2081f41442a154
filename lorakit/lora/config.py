"""LoRA's settings, and how their patterns match the names of layers."""

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields

from lorakit.checks import Settings, plain_numbers, require_choice, require_count, require_number
from lorakit.errors import ConfigError


@dataclass(frozen=True)
class LoRA(Settings):
    """Low-rank adapters: each target layer computes `W x + (alpha / rank) B A x`, and only A and B train.

    `targets` and `exclude` work as in PEFT: a list matches whole names or dotted suffixes, a string is a
    regex for the whole name, and `"all-linear"` is every linear layer except a transformers model's head.
    In a transformers model with no other linear layer, such as a ResNet, it is the ungrouped convolutions.
    `alpha` defaults to `rank`. `rank_pattern` and `alpha_pattern` give other values to the layers whose names
    end in a regex. `rslora` scales by `alpha / sqrt(rank)`, `dora` also learns each output's magnitude, and
    `also_train` names modules that are trained in full. `experts` says whether to adapt the fused experts of
    a mixture of experts, which `"all-linear"` does by default in a transformers model. Initial values depend
    only on `seed` and the layer's name.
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
    experts: bool | None = None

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
        for flag in ("rslora", "dora"):
            require_choice(flag, getattr(self, flag), (False, True))
        require_choice("experts", self.experts, (None, False, True))
        if isinstance(self.also_train, str):
            vars(self)["also_train"] = (self.also_train,)
        for name in ("targets", "exclude", "also_train"):
            vars(self)[name] = _names(name, getattr(self, name))
        if not (self.targets or self.experts):
            raise ConfigError("LoRA's targets are empty. Name some layers, or use 'all-linear'.")
        for pattern in (self.targets, self.exclude, *self.rank_pattern, *self.alpha_pattern):
            _check_regex(pattern)

    def rank_for(self, layer: str) -> int:
        return int(_lookup(self.rank_pattern, layer, self.rank))

    def scale_for(self, layer: str) -> float:
        alpha = _lookup(self.alpha_pattern, layer, self.rank if self.alpha is None else self.alpha)
        return alpha / (math.sqrt(self.rank_for(layer)) if self.rslora else self.rank_for(layer))


@dataclass(frozen=True, kw_only=True)
class AdapterPlan(LoRA):
    """LoRA settings for one particular model, with extras that only stored adapters and experiments use."""

    #: Whether `targets` lists full names, which then don't match as suffixes of other names.
    whole_names: bool = False
    #: The full names of the parameters to adapt, instead of all fused experts.
    parameters: Sequence[str] = ()
    #: The token ids whose rows train, by the name of the embedding or head.
    token_rows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: Whether those rows start from the base, beside a starting adapter that has none.
    has_new_rows: bool = False
    #: Whether tied weights stay tied when their modules are trained in full.
    keep_tied: bool = False
    #: "all-linear" matches only the layers whose names start with this prefix.
    within: str = ""

    @staticmethod
    def of(lora: LoRA) -> "AdapterPlan":
        if not isinstance(lora, LoRA):
            raise ConfigError(f"adapters are described by an lk.LoRA, not by {lora!r:.80}.")
        return AdapterPlan(**{entry.name: getattr(lora, entry.name) for entry in fields(lora)})


def suffixes(name: str) -> list[str]:
    """The name itself, and each of its suffixes that follows a dot."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def matches(name: str, selector: str | Collection[str]) -> bool:
    if isinstance(selector, str):
        return re.fullmatch(selector, name) is not None
    return any(suffix in selector for suffix in suffixes(name))


def ends_like(name: str, pattern: str) -> bool:
    return _ending(pattern).fullmatch(name) is not None


@functools.lru_cache(maxsize=16384)  # An adapter may have more patterns than `re` caches.
def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})")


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
        raise ConfigError(f"{pattern!r} isn't a valid regex ({error}). Plain names go in a list.") from None
