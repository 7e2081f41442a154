"""Which layers tensor parallelism splits, and along which dimension of each parameter."""

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from lorakit.compat.modules import parameter_slots
from lorakit.compat.transformers_models import own_tensor_plan
from lorakit.errors import ConfigError, nearest
from lorakit.parallel.blocks import named_like
from lorakit.parallel.layer_weights import Side, adapter_factors, base_weight


class TensorStyle(NamedTuple):
    """How a tensor group divides one layer."""

    #: "outputs": each rank computes some outputs. "inputs": each computes a part of the sum.
    #: None: every rank holds the layer, but applies it to its own heads.
    splits: Side | None
    #: Whether the side that is split arrives, or must leave, whole.
    whole: bool = False
    #: The size of the tensor group.
    ranks: int = 1


STYLES = {
    "colwise": TensorStyle("outputs"),
    "colwise_gather_output": TensorStyle("outputs", whole=True),
    "colwise_rep": TensorStyle("outputs", whole=True),
    "embedding_colwise": TensorStyle("outputs", whole=True),
    "rowwise": TensorStyle("inputs"),
    "rowwise_split_input": TensorStyle("inputs", whole=True),
    "rowwise_rep": TensorStyle("inputs", whole=True),
    "embedding_rowwise": TensorStyle("inputs", whole=True),
    "replicated_with_grad_allreduce": TensorStyle(None),
}
#: Words of transformers' plans for what lorakit leaves whole on every rank.
_UNSPLIT = {
    "replicate",
    "local_params",
    "mla_kv_a_proj",
    "moe_tp_experts",
    "packed_colwise",
    "packed_rowwise",
}
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "n_kv_heads", "heads")


def split_dim(layer: nn.Module, style: TensorStyle, parameter: str) -> int | None:
    """The dimension along which a parameter is split. None: it is replicated, and its gradient summed."""
    if style.splits is None:
        return None
    if factor := adapter_factors(layer).get(parameter):
        return factor.dim if factor.side == style.splits else None
    if parameter in base_weight(layer).names:
        return base_weight(layer).split_dim(parameter, style.splits, style.ranks)
    return 0 if parameter == "bias" and style.splits == "outputs" else None


def plan_layers(model: nn.Module, plan: Mapping[str, str] | None, size: int) -> dict[nn.Module, TensorStyle]:
    """The style of each layer that `plan`, or else the model's own plan, names."""
    own = plan is None
    plan = own_tensor_plan(model) if own else plan
    if not plan:
        raise ConfigError(
            f"{type(model).__name__} has no tensor plan of its own. Use shard=, or pass a plan such as "
            'Layout(tensor_plan={"layers.*.up": "colwise", "layers.*.down": "rowwise"}).'
        )
    modules = dict(model.named_modules())
    styles = {}
    for pattern, word in plan.items():
        if own and word in _UNSPLIT:
            continue
        names = [name for name in modules if named_like(name, pattern)]
        if word not in STYLES:
            raise ConfigError(f"unknown tensor style {word!r} for {pattern!r}. Known: {', '.join(STYLES)}.")
        if not names and not own:
            raise ConfigError(
                f"no layer matches {pattern!r} of tensor_plan. Nearest: {nearest(pattern, modules)}."
            )
        for name in names:
            layer, style = modules[name], STYLES[word]
            if style.splits and not isinstance(layer, nn.Linear | nn.Embedding) and not hasattr(layer, "nf"):
                raise ConfigError(
                    f"{word!r} needs a linear or embedding layer; {name} is {type(layer).__name__}."
                )
            if own and style.splits:
                _require_plain(name, layer)
            if style == STYLES["colwise"]:
                _require_heads_divide(name, modules[name.rpartition(".")[0]], size)
            styles[layer] = style._replace(whole=True) if isinstance(layer, nn.Embedding) else style
    if own:
        _keep_whole_where_needed(model, styles)
    _follow_ties(modules, styles)
    return {layer: style._replace(ranks=size) for layer, style in styles.items()}


def split_share(model: nn.Module, styles: Mapping[nn.Module, TensorStyle]) -> float:
    """The share of the model's bytes that these styles split."""
    split = {
        parameter
        for layer, style in styles.items()
        for name, parameter in layer.named_parameters(recurse=False)
        if split_dim(layer, style, name) is not None
    }
    return sum(tensor.nbytes for tensor in split) / sum(tensor.nbytes for tensor in model.parameters())


def _keep_whole_where_needed(model: nn.Module, styles: dict[nn.Module, TensorStyle]) -> None:
    """Between its column and its row layers, a module works on this rank's heads alone. Not every one can.

    Those that can't get whole activations: the weights stay split, at the price of an all-gather a layer.
    Modules of one class go together, since they may hand keys and values to each other.
    """
    parents = [
        module
        for module in model.modules()
        if any(child in styles and not styles[child].whole for child in module.children())
    ]
    unfit = {type(parent) for parent in parents if not _works_on_a_share(parent, styles)}
    for parent in (parent for parent in parents if type(parent) in unfit):
        for child in (child for child in parent.children() if child in styles):
            if styles[child].splits:
                styles[child] = styles[child]._replace(whole=True)
            else:
                del styles[child]


def _works_on_a_share(parent: nn.Module, styles: Mapping[nn.Module, TensorStyle]) -> bool:
    """Whether the plan provides for each of its parameters, and its forward reads no count of all heads."""
    owners = [
        module for module in parent.modules() if next(module.parameters(recurse=False), None) is not None
    ]
    read = inspect.unwrap(type(parent).forward).__code__.co_names
    return all(owner in styles for owner in owners) and set(read).isdisjoint(_HEAD_COUNTS)


def _require_plain(name: str, layer: nn.Module) -> None:
    known = {*base_weight(layer).names, "bias", *adapter_factors(layer)}
    for leaf, parameter in layer.named_parameters(recurse=False):
        if leaf not in known and parameter.numel() > 1:
            raise ConfigError(
                f"the model's tensor plan splits {name}, but doesn't say how to split its {leaf}. "
                "Use shard=, or pass a tensor_plan that leaves that layer out."
            )


def _require_heads_divide(name: str, parent: nn.Module, size: int) -> None:
    holders = [parent, getattr(parent, "config", None) if hasattr(parent, "head_dim") else None]
    counts = {
        n for holder in holders for word in _HEAD_COUNTS if isinstance(n := getattr(holder, word, None), int)
    }
    if any(count % size for count in counts):
        fitting = [str(n) for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
        heads = " and ".join(map(str, sorted(counts, reverse=True)))
        raise ConfigError(
            f"tensor={size} doesn't divide the attention heads ({heads}) at {name}. "
            f"Tensor sizes that work: {', '.join(fitting)}."
        )


def _follow_ties(modules: Mapping[str, nn.Module], styles: dict[nn.Module, TensorStyle]) -> None:
    """A weight is split once, so a head and the embedding that it is tied to are split alike."""
    dims: dict[Tensor, int | None] = {
        weight: split_dim(layer, style, "weight")
        for layer, style in styles.items()
        if style.splits and (weight := parameter_slots(layer).get("weight")) is not None
    }
    for name, layer in modules.items():
        if (weight := parameter_slots(layer).get("weight")) not in dims:
            continue
        fitting = [s for s in STYLES.values() if s.whole and split_dim(layer, s, "weight") == dims[weight]]
        if split_dim(layer, styles.setdefault(layer, fitting[0]), "weight") != dims[weight]:
            raise ConfigError(f"{name} shares its weight with a layer that tensor_plan splits the other way.")
