"""Which layers tensor parallelism splits, and along which dimension of each parameter."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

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
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "n_kv_heads", "heads")


def split_dim(layer: nn.Module, style: TensorStyle, parameter: str) -> int | None:
    """The dimension along which a parameter is split. None: it is replicated, and its gradient summed."""
    if style.splits is None:
        return None
    if factor := adapter_factors(layer).get(parameter):
        return factor.dim if factor.side == style.splits else None
    if parameter in base_weight(layer).names:
        return base_weight(layer).dim(style.splits)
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
            if style == STYLES["colwise"]:
                _require_heads_divide(name, modules[name.rpartition(".")[0]], size)
            styles[layer] = style._replace(whole=True) if isinstance(layer, nn.Embedding) else style
    _follow_ties(modules, styles)
    return styles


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
        layer.weight: split_dim(layer, style, "weight")  # type: ignore[misc]
        for layer, style in styles.items()
        if style.splits
    }
    for name, layer in modules.items():
        weight = getattr(layer, "weight", None)
        if not isinstance(weight, Tensor) or weight not in dims:
            continue
        fitting = [s for s in STYLES.values() if s.whole and split_dim(layer, s, "weight") == dims[weight]]
        if split_dim(layer, styles.setdefault(layer, fitting[0]), "weight") != dims[weight]:
            raise ConfigError(f"{name} shares its weight with a layer that tensor_plan splits the other way.")
