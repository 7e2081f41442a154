"""The parts of `from_pretrained` that streaming needs. Nothing is replaced.

`from_pretrained` loads a whole model into one process, and doesn't export the rules that it goes by. These
stay until it can hand over one converted tensor at a time.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn


class Route(NamedTuple):
    """Where a checkpoint's tensor goes."""

    #: The model's name for it. Of several that a converter makes, the first.
    name: str
    #: The pattern by which a converter takes it, or None if it is only renamed.
    pattern: str | None = None


class ConversionRules:
    """How transformers renames, fuses and splits a checkpoint's tensors for one model.

    `targets` has a tensor of the right shape for each of the model's names. Some rules remember the keys that
    they have seen, so one object serves one pass over a checkpoint, in `natural_order`.
    """

    def __init__(self, model: nn.Module, targets: Mapping[str, Tensor]) -> None:
        self._targets = targets
        self._prefix = getattr(model, "base_model_prefix", None)
        self._config = getattr(model, "config", None)
        self._diffusers_renaming = getattr(model, "_fix_state_dict_keys_on_load", None)
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if self._prefix is None:
            return
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        with _classes_before_sharding(model):
            for rule in get_model_conversion_mapping(model):  # type: ignore[arg-type]
                (self._converters if isinstance(rule, WeightConverter) else self._renamings).append(rule)

    def route(self, key: str) -> Route:
        if self._diffusers_renaming and key not in self._targets:
            (key,) = self._diffusers_renaming({key: None})
        if self._prefix is None:
            return Route(key)
        from transformers.core_model_loading import rename_source_key

        targets: Any = self._targets
        route = Route(*rename_source_key(key, self._renamings, self._converters, self._prefix, targets))
        return Route(key) if route.name not in targets and key in targets else route

    def outputs(self, route: Route) -> list[str]:
        """All the names that this route's converter makes together."""
        patterns = self._converter(route).target_patterns
        return [route.name.replace(patterns[0], pattern) for pattern in patterns]

    def inputs(self, route: Route) -> list[str]:
        return self._converter(route).source_patterns

    def stacks_experts(self, route: Route) -> bool:
        """Whether entry n of the result comes from tensor n of each pattern, and from no other."""
        from transformers.core_model_loading import Concatenate, MergeModulelist

        first, *rest = self._converter(route).operations
        stacks = type(first) is MergeModulelist and first.dim == 0
        return stacks and all(type(later) is Concatenate and later.dim > 0 for later in rest)

    def convert(self, route: Route, tensors: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
        """The model's tensors by name, from the checkpoint's by the pattern that took them."""
        converter = copy.deepcopy(self._converter(route))
        converter.collected_tensors.update({pattern: list(group) for pattern, group in tensors.items()})
        # A converter asks the model only for shapes and dtypes.
        model = SimpleNamespace(get_parameter=self._targets.__getitem__, config=self._config)
        made = converter.convert(route.name, model=model, config=self._config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def _converter(self, route: Route) -> Any:
        return [rule for rule in self._converters if route.pattern in rule.source_patterns][-1]


def natural_order(key: str) -> list[tuple[int, int, str]]:
    """A sort key by which expert 2 comes before expert 10."""
    return [(0, int(part), "") if part.isdecimal() else (1, 0, part) for part in key.split(".")]


def is_known_spare(model: nn.Module, name: str) -> bool:
    """Whether the model's library expects to find this tensor in a checkpoint, and drops it."""
    once_stored = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in (*patterns, *once_stored))


def is_known_absent(model: nn.Module, name: str) -> bool:
    """Whether the model's library expects a checkpoint to lack this tensor, and computes it."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def forget_tie(model: nn.Module, name: str) -> None:
    """Keep `tie_weights` and `save_pretrained` from tying this parameter again."""
    getattr(model, "all_tied_weights_keys", {}).pop(name, None)


@contextmanager
def _classes_before_sharding(model: nn.Module) -> Iterator[None]:
    """`fully_shard` gives a module a class of its own, which transformers takes for custom code."""
    sharded = {m: type(m) for m in model.modules() if type(m).__bases__[0].__name__ == "FSDPModule"}
    for module, kind in sharded.items():
        module.__class__ = kind.__bases__[-1]
    try:
        yield
    finally:
        for module, kind in sharded.items():
            module.__class__ = kind
