"""Finding the layers and parameters of a model that the LoRA settings select."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from lorakit.errors import ConfigError, nearest, some
from lorakit.lora.config import AdapterPlan, ends_like, matches, suffixes
from lorakit.lora.experts import fused_experts
from lorakit.lora.layers import AdaptedConv1D, AdaptedConvolution, AdaptedLinear, kind_of
from lorakit.lora.weight_use import uses_weight_plainly
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.model_tensors import bare_path, paths_by_bare_name

#: These models' fused kernels read `out_proj.weight` without calling the layer, so PEFT doesn't adapt it.
_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
#: A rank up to this is accepted even if it exceeds the width of every target.
_LARGEST_UNCHECKED_RANK = 4096


class Targets:
    """The paths of the modules to train in full (`whole`), and of the `layers` and `parameters` to adapt."""

    def __init__(self, model: nn.Module, lora: AdapterPlan) -> None:
        self._model, self._lora = model, lora
        self._modules = dict(model.named_modules())
        # Names work with or without the parts that wrappers add.
        self._paths = {path: path for path in self._modules} | paths_by_bare_name(model)
        self.whole = self._named("also_train entry", lora.also_train, self._paths)
        adaptable = [path for path, module in self._modules.items() if kind_of(module)]
        self._is_all_linear = isinstance(lora.targets, str) and lora.targets.lower() == "all-linear"
        if self._is_all_linear:
            layers = self._all_linear(adaptable)
        else:
            layers = self._named("target", lora.targets, adaptable)
            exact = {self._paths.get(name) for name in lora.targets}
            if lora.whole_names and exact <= set(layers):
                layers = [path for path in layers if path in exact]
        self.layers = self._kept(layers)
        self.parameters = self._kept(lora.parameters or self._experts())
        if self.parameters and lora.dora:
            raise ConfigError(
                f"as in PEFT, DoRA can't adapt fused experts such as {self.parameters[0]}. "
                "Leave out dora=True, or adapt only the other layers with LoRA(experts=False)."
            )
        if not (self.layers or self.parameters):
            raise ConfigError(
                f"no layer is left to adapt for targets={lora.targets!r}. Check `exclude` and `also_train`; "
                f"the layers that can take an adapter are: {some(adaptable) or 'none'}."
            )
        for path in self.layers:
            _require_adaptable(path, self._modules[path], self._parent(path))
        self._require_patterns_match()
        self._require_sane_ranks()

    def _named(self, what: str, selector: str | Collection[str], hints: Iterable[str]) -> list[str]:
        if isinstance(selector, str):
            unmatched = [] if any(matches(name, selector) for name in self._paths) else [selector]
        else:
            known = {suffix for name in self._paths for suffix in suffixes(name)}
            unmatched, selector = [name for name in selector if name not in known], frozenset(selector)
        if unmatched:
            message = f"no layer matches {what} {unmatched[0]!r}. Nearest: {_hint(unmatched[0], hints)}."
            if isinstance(selector, str):
                message += " A string is a regex for the whole name; plain names go in a list."
            raise ConfigError(message)
        chosen = {path for name, path in self._paths.items() if matches(name, selector)}
        return [path for path in self._modules if path in chosen]

    def _all_linear(self, adaptable: list[str]) -> list[str]:
        model: Any = self._model
        linear = [p for p in adaptable if kind_of(self._modules[p]) in (AdaptedLinear, AdaptedConv1D)]
        if not hasattr(model, "base_model_prefix"):
            return linear
        # The user didn't pick a transformers model's layers by hand, so skip those that can't be adapted.
        head = model.get_output_embeddings()
        if head is None:
            head = getattr(model, "score", getattr(model, "classifier", None))
        heads = [head, *(self._modules[path] for path in self.whole)]
        in_heads = {inner for each in heads if each is not None for inner in each.modules()}
        if in_heads.issuperset(self._modules[path] for path in linear):  # as in a ResNet
            convolutions = (path for path in adaptable if kind_of(self._modules[path]) is AdaptedConvolution)
            linear = [path for path in convolutions if self._modules[path].groups == 1]
        is_mamba = model.config.model_type in _MAMBAS
        examples = {type(self._modules[path]): self._modules[path] for path in linear}
        plain = {kind for kind, layer in examples.items() if uses_weight_plainly(layer)}
        return [
            path
            for path in linear
            if self._modules[path] is not head
            and type(self._modules[path]) in plain
            and path.startswith(self._lora.within)
            and not isinstance(self._parent(path), nn.MultiheadAttention)
            and not (is_mamba and path.endswith(".out_proj"))
        ]

    def _experts(self) -> list[str]:
        if self._lora.experts is None and self._is_all_linear and hasattr(self._model, "base_model_prefix"):
            return [name for name in fused_experts(self._model) if name.startswith(self._lora.within)]
        if not self._lora.experts:
            return []
        if names := fused_experts(self._model):
            return names
        raise ConfigError(
            "LoRA(experts=True) is for fused experts, where one tensor holds all of a layer's experts, and "
            "this model has none. Leave it out: experts that are linear layers are ordinary targets."
        )

    def _kept(self, names: Iterable[str]) -> list[str]:
        """The names that are neither excluded nor inside a module that is trained in full."""
        exclude, inside_whole = self._lora.exclude, tuple(f"{path}." for path in self.whole)

        def is_excluded(name: str) -> bool:
            owner = name if name in self._modules else name.rpartition(".")[0]
            return any(matches(spelling, exclude) for spelling in {name, bare_path(name), bare_path(owner)})

        return [n for n in names if not (exclude and is_excluded(n)) and not f"{n}.".startswith(inside_whole)]

    def _parent(self, path: str) -> nn.Module:
        return self._modules[path.rpartition(".")[0]]

    def _require_patterns_match(self) -> None:
        names = [bare_path(name) for name in (*self.layers, *self.parameters)]
        if unmatched := unmatched_patterns([*self._lora.rank_pattern, *self._lora.alpha_pattern], names):
            raise ConfigError(
                f"no target matches the pattern {unmatched[0]!r}. Nearest: {_hint(unmatched[0], names)}."
            )

    def _require_sane_ranks(self) -> None:
        rank = max(self._lora.rank_for(bare_path(name)) for name in (*self.layers, *self.parameters))
        if rank <= _LARGEST_UNCHECKED_RANK:
            return
        weights = [base_weight(self._modules[path]) for path in self.layers]
        weights += [base_weight(self._parent(name), name.rpartition(".")[2]) for name in self.parameters]
        if rank > (widest := max(max(weight.shape) for weight in weights)):
            raise ConfigError(
                f"LoRA's rank of {rank:,} is more than any target's width, which is at most {widest:,}, so "
                "the adapters would be larger than the model. Usual ranks are 4 to 256."
            )


def unmatched_patterns(patterns: Iterable[str], names: Collection[str]) -> list[str]:
    # Some adapters have a pattern for every layer, and matching each against every name would take minutes.
    spelled_out = {suffix for name in names for suffix in (*suffixes(name), f"^{name}")}
    return [p for p in patterns if p not in spelled_out and not any(ends_like(name, p) for name in names)]


def _hint(wanted: str, names: Iterable[str]) -> str:
    parts = wanted.count(".") + 1
    return nearest(wanted, (".".join(bare_path(name).split(".")[-parts:]) for name in names if name))


def _require_adaptable(name: str, module: nn.Module, parent: nn.Module) -> None:
    if kind_of(module) is None:
        reason = f"it is a {type(module).__name__}, not a linear, embedding or convolution layer"
    elif isinstance(parent, nn.MultiheadAttention):
        reason = "nn.MultiheadAttention reads its weight without calling it, so an adapter would do nothing"
    elif getattr(module, "groups", 1) != 1:
        reason = "it is a grouped convolution"
    else:
        return
    raise ConfigError(f"can't adapt {name!r}: {reason}. Narrow `targets`, or add it to `exclude`.")
