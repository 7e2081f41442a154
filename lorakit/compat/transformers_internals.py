"""Private parts of transformers and diffusers.

A model's tensor plan, initialiser, attention function and list of fp32 weights are documented for model
authors, but have private names and no public accessor.

Streaming also needs the rules by which `from_pretrained` renames and converts a checkpoint's tensors.
transformers doesn't export them, and `from_pretrained` itself loads a whole model into one process.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorakit.compat.versions import release


def own_tensor_plan(model: nn.Module) -> Mapping[str, str] | None:
    return getattr(model, "_tp_plan", None)


def kept_in_fp32(model: nn.Module, dtype: torch.dtype, *, strict: bool = True) -> set[Tensor]:
    """The parameters that `from_pretrained` leaves in fp32 when it is asked for `dtype`.

    transformers has a list for fp16, and a `strict` list that also applies to bf16. diffusers has one list.
    """
    kept: set[Tensor] = set()
    if dtype.itemsize >= 4:
        return kept
    for module in model.modules():
        words = list(getattr(module, "_keep_in_fp32_modules", None) or ())
        if not hasattr(module, "base_model_prefix"):
            patterns = [rf"(^|\.){re.escape(word)}(\.|$)" for word in words]
        else:
            words = words if dtype == torch.float16 else []
            if strict:
                words += getattr(module, "_keep_in_fp32_modules_strict", None) or ()
            patterns = [word.replace("*", ".*") for word in words]
        if patterns:
            named = module.named_parameters(remove_duplicate=False)
            kept.update(tensor for name, tensor in named if re.search("|".join(patterns), name))
    return kept


def auto_class_builds(auto_class: str, config: Any) -> bool:
    """Whether transformers, or the model's own code, has a class for this config under that auto class."""
    import transformers

    own_classes = getattr(config, "auto_map", None) or ()
    table = getattr(getattr(transformers, auto_class), "_model_mapping", None)
    return table is None or type(config) in table or auto_class in own_classes


def built_by(auto_class: str, config: Any) -> Any:
    """The class of transformers that this auto class picks for the config, or None."""
    import transformers
    from transformers.models.auto.auto_factory import _get_model_class

    table = getattr(transformers, auto_class)._model_mapping
    return _get_model_class(config, table) if type(config) in table else None


def takes_code_revision(auto_class: str, config: Any) -> bool:
    """Whether `from_config` is yet to load the model's own code. If not, the model gets that option."""
    if auto_class not in (getattr(config, "auto_map", None) or ()):
        return False
    known = built_by(auto_class, config)
    return known is None or known.__module__.startswith("transformers.")


def from_config_in_fp32(kind: Any, config: Any) -> nn.Module:
    """What an auto class's `from_config` does once it has picked `kind`."""
    return kind._from_config(config, dtype=torch.float32)


def mended(model: Any) -> nn.Module:
    """Make a model that transformers 5.0 has just built behave as it does in later versions."""
    if release("transformers") >= (5, 27):
        return model
    if torch.get_default_device().type == "meta":
        model.tie_weights()  # It ties nothing on that device.
    for module in model.modules():
        if type(module).__name__ == "Gemma3Model":
            module.register_forward_pre_hook(_with_token_types, with_kwargs=True)
    return model


def _with_token_types(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Gemma 3 refuses to train without being told which tokens are pictures, even on text alone."""
    if module.training and kwargs.get("token_type_ids") is None and kwargs.get("input_ids") is not None:
        kwargs = kwargs | {"token_type_ids": torch.zeros_like(kwargs["input_ids"])}
    return args, kwargs


def families_that_cannot_pack() -> set[str]:
    """Those whose packed rows give the padded answer in transformers 5.27, but aren't known to before it."""
    wrong_in_5_0 = {"codegen", "ctrl", "diffllama", "fuyu", "gpt2", "gpt_bigcode", "gptj"}
    untried_in_5_0 = {"exaone4", "jetmoe", "phi", "phi4_multimodal"}
    return wrong_in_5_0 | untried_in_5_0 if release("transformers") < (5, 27) else set()


def attention_name(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    config._attn_implementation = name


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars and warnings. Its public switch would change the hub's bars too."""
    from transformers.utils import logging

    verbosity, shows_bars = logging.get_verbosity(), logging._tqdm_active
    logging._tqdm_active = False
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging._tqdm_active = shows_bars


def is_cache(value: object) -> bool:
    """Whether `value` is a transformers key-value cache. This avoids importing transformers."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def own_initialisers(module: nn.Module) -> list[Callable[[], object]]:
    """The methods that initialise a module's parameters, including private ones such as attention's."""
    reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
    return [method for method in (reset, _init_weights(module, arguments=0)) if method is not None]


def member_initialiser(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """The method with which a transformers model initialises one of its submodules."""
    return _init_weights(module, arguments=1)


def _init_weights(module: nn.Module, arguments: int) -> Any:
    method = getattr(module, "_init_weights", None)
    return method if callable(method) and len(inspect.signature(method).parameters) == arguments else None


class Route(NamedTuple):
    """Where a checkpoint's tensor goes in the model."""

    #: Its name in the model. If a converter makes several tensors from it, the first one's name.
    name: str
    #: The converter's pattern that matched it, or None if it is only renamed.
    pattern: str | None = None


class ConversionRules:
    """How transformers renames, fuses and splits a checkpoint's tensors for one model.

    `targets` has a tensor of the right shape for each of the model's names. Some rules remember the keys that
    they have seen, so use each object for only one pass over a checkpoint, in `natural_order`.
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
        """The names of all the tensors that this route's converter produces."""
        patterns = self._converter(route).target_patterns
        return [route.name.replace(patterns[0], pattern) for pattern in patterns]

    def inputs(self, route: Route) -> list[str]:
        return self._converter(route).source_patterns

    def stacks_experts(self, route: Route) -> bool:
        """Whether entry n of the result depends only on tensor n of each pattern."""
        from transformers.core_model_loading import Concatenate, MergeModulelist

        first, *rest = self._converter(route).operations
        stacks = type(first) is MergeModulelist and first.dim == 0
        return stacks and all(type(later) is Concatenate and later.dim > 0 for later in rest)

    def convert(self, route: Route, tensors: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
        """Convert the checkpoint's tensors, grouped by pattern, into the model's tensors by name."""
        converter = copy.deepcopy(self._converter(route))
        converter.collected_tensors.update({pattern: list(group) for pattern, group in tensors.items()})
        # A converter asks the model only for shapes and dtypes.
        model = SimpleNamespace(get_parameter=self._targets.__getitem__, config=self._config)
        made = converter.convert(route.name, model=model, config=self._config)
        if isinstance(made, tuple):  # transformers 5.0 returns a log of errors too.
            made = made[0]
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def _converter(self, route: Route) -> Any:
        return [rule for rule in self._converters if route.pattern in rule.source_patterns][-1]


def natural_order(key: str) -> list[tuple[int, int, str]]:
    """A sort key by which expert 2 comes before expert 10."""
    return [(0, int(part), "") if part.isdecimal() else (1, 0, part) for part in key.split(".")]


def is_expected_extra(model: nn.Module, name: str) -> bool:
    """Whether the model's library expects to find this tensor in a checkpoint, and drops it."""
    once_stored = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in (*patterns, *once_stored))


def is_expected_missing(model: nn.Module, name: str) -> bool:
    """Whether the model's library expects a checkpoint to lack this tensor, and computes it."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def forget_tie(model: nn.Module, name: str) -> None:
    """Keep `tie_weights` and `save_pretrained` from tying this parameter again."""
    getattr(model, "all_tied_weights_keys", {}).pop(name, None)


@contextmanager
def _classes_before_sharding(model: nn.Module) -> Iterator[None]:
    """Undo `fully_shard`'s change of class for the block, since transformers takes it for custom code."""
    sharded = {m: type(m) for m in model.modules() if type(m).__bases__[0].__name__ == "FSDPModule"}
    for module, kind in sharded.items():
        module.__class__ = kind.__bases__[-1]
    try:
        yield
    finally:
        for module, kind in sharded.items():
            module.__class__ = kind
