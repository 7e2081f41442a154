"""Which of a model's weights are held in 4 bits."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lorakit.checks import require_choice
from lorakit.compat.transformers_models import kept_in_fp32
from lorakit.errors import ConfigError, nearest, some
from lorakit.lora.adapted import Adapted
from lorakit.lora.config import matches
from lorakit.lora.inject import injection
from lorakit.parallel.layer_weights import adapter_factors
from lorakit.parallel.state import is_distributed
from lorakit.weights.account import LoadAccount, LoadTerms
from lorakit.weights.bitsandbytes_files import StoredFourBit
from lorakit.weights.conversion import ConvertedTensor, arrivals
from lorakit.weights.four_bit import BLOCK, LEVELS
from lorakit.weights.four_bit_layers import FourBitLayer, own_class, pack_weight

#: With fewer values to a scale, 4 bits take more room than 16.
_SMALLEST_GROUP = 4


class Candidate(NamedTuple):
    """A dense weight of a linear layer or of fused experts."""

    path: str
    layer: Any
    name: str

    @property
    def full_name(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    def obstacle(self, block: int = BLOCK) -> str | None:
        """Why it can't be held in 4 bits."""
        weight, kind = getattr(self.layer, self.name), own_class(self.layer)
        if weight.ndim == 2 and kind is not nn.Linear and kind.__name__ != "Conv1D":
            return f"a {kind.__name__} may use its weight in a way of its own"
        width = weight.shape[0 if kind.__name__ == "Conv1D" else -1]
        if math.gcd(width, block) < _SMALLEST_GROUP or not weight.numel():
            return f"the width isn't a multiple of {_SMALLEST_GROUP}"
        return None


def quantize(model: nn.Module, kind: str = "nf4", exclude: str | Sequence[str] = ()) -> int:
    """Hold the frozen linear layers and fused experts in 4 bits, in place. Returns how many layers that is.

    The values are those of bitsandbytes' `"nf4"` or `"fp4"`, in blocks of 64. The model may be on meta, and
    its weights are then quantised as they stream in. Call this before `parallelize`, and before or after
    `inject`. It leaves out a transformers model's output head, tied weights, what trains whole, and the
    modules that `exclude` names: a list of names or dotted suffixes, or a regex for whole names.
    """
    require_choice("kind", kind, LEVELS)
    if is_distributed(model):
        raise ConfigError("this model is already parallelized. Call lk.quantize before lk.parallelize.")
    _require_each_matches(model, exclude)
    if not any(candidates(model, exclude)):
        if any(isinstance(layer, FourBitLayer) for layer in model.modules()):
            raise ConfigError("this model is in 4 bits already. Build it anew for other settings.")
        raise ConfigError(f"{type(model).__name__} has no frozen linear layer to quantise. Check `exclude`.")
    for note in dense_notes(model, exclude):
        warnings.warn(note, stacklevel=2)
    return quantize_what_fits(model, kind, exclude)


def quantize_what_fits(model: nn.Module, kind: str, exclude: str | Sequence[str] = ()) -> int:
    fitting = [each for each in candidates(model, exclude) if not each.obstacle()]
    for each in fitting:
        _pack(each, kind, BLOCK)
    return len({each.layer for each in fitting})


def dense_notes(model: nn.Module, exclude: str | Sequence[str] = ()) -> list[str]:
    """What the user should know of the layers that can't be held in 4 bits."""
    by_reason: dict[str, list[str]] = {}
    for each in candidates(model, exclude):
        if reason := each.obstacle():
            by_reason.setdefault(reason, []).append(each.full_name)
    return [f"These stay dense, because {reason}: {some(names)}." for reason, names in by_reason.items()]


def quantize_as_stored(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Hold in 4 bits what the checkpoint does. A layer that can't be gets the same values as floats."""
    by_name = {each.full_name: each for each in candidates(model)}
    for name, value, keys in list(arrivals(model, LoadAccount(model, LoadTerms()).targets, tensors, None)):
        stored = [tensors[key] for key in keys]
        if name not in by_name or not all(isinstance(each, StoredFourBit) for each in stored):
            continue
        (kind, block), *others = {(each.kind, each.block) for each in stored}
        # Stacked experts are quantised again, which changes nothing if each keeps its blocks.
        is_stacked = isinstance(value, ConvertedTensor) and value.stacks_experts
        keeps_blocks = value is stored[0] or (is_stacked and not any(s.shape.numel() % block for s in stored))
        if keeps_blocks and not others and not by_name[name].obstacle(block):
            _pack(by_name[name], kind, block)


def candidates(model: nn.Module, exclude: str | Sequence[str] = ()) -> Iterator[Candidate]:
    """The dense weights that bitsandbytes would be given by transformers, and those of fused experts."""
    uses = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    excluded = [module for path, module in model.named_modules() if exclude and matches(path, exclude)]
    left_out = {inner for module in (*excluded, *_heads(model)) for inner in module.modules()}
    kept, is_adapted = kept_in_fp32(model, torch.float16, strict=False), injection(model) is not None
    for path, layer in model.named_modules():
        if layer in left_out:
            continue
        for name, weight in list(layer.named_parameters(recurse=False)):
            is_frozen = not (is_adapted and weight.requires_grad)  # Before `inject`, nothing is frozen yet.
            if _is_matrix(layer, name, weight) and is_frozen and uses[weight] == 1 and weight not in kept:
                yield Candidate(path, layer, name)


def _is_matrix(layer: nn.Module, name: str, weight: nn.Parameter) -> bool:
    if not weight.is_floating_point() or name in adapter_factors(layer):
        return False
    if isinstance(layer, nn.Linear) or own_class(layer).__name__ == "Conv1D":
        return name == "weight"
    return weight.ndim == 3 and "expert" in own_class(layer).__name__.lower()


def _heads(model: Any) -> list[nn.Module]:
    """Those of the transformers models within: what predicts tokens, and what classifies."""
    heads = []
    for inner in (module for module in model.modules() if hasattr(module, "base_model_prefix")):
        heads += [
            inner.get_output_embeddings(),
            getattr(inner, "score", None),
            getattr(inner, "classifier", None),
        ]
    return [head for head in heads if isinstance(head, nn.Module)]


def _pack(candidate: Candidate, kind: str, block: int) -> None:
    layer = candidate.layer
    has_values = not getattr(layer, candidate.name).is_meta
    pack_weight(layer, candidate.name, kind, block)
    if has_values and isinstance(layer, Adapted):
        layer.follow_new_weight()


def _require_each_matches(model: nn.Module, exclude: Any) -> None:
    if not isinstance(exclude, str | list | tuple) or not all(isinstance(entry, str) for entry in exclude):
        raise ConfigError(f"exclude must be a list of modules' names, or a regex, not {exclude!r}.")
    names = [name for name, _ in model.named_modules()]
    entries = [exclude] if isinstance(exclude, str) and exclude else exclude
    for wanted in entries:
        if not any(matches(name, wanted if isinstance(exclude, str) else [wanted]) for name in names):
            hint = nearest(wanted, (name.rpartition(".")[2] for name in names if name))
            regex = " A string is a regex for the whole name." if isinstance(exclude, str) else ""
            raise ConfigError(f"no module matches exclude's {wanted!r}. Nearest: {hint}.{regex}")
