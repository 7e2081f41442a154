"""Tensor parallelism: which layers are split, and the collectives around them.

A split layer stores DTensors, and computes on their local parts between two collectives. The backward of each
collective is another one of them, so a backward can itself be differentiated.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from lorakit.compat.modules import parameter_slots
from lorakit.compat.tensors import version_of
from lorakit.compat.transformers_internals import own_tensor_plan
from lorakit.errors import ConfigError, nearest
from lorakit.parallel import shards
from lorakit.parallel.blocks import has_forward, named_like
from lorakit.parallel.layer_weights import Side, adapter_factors, base_weight
from lorakit.parallel.precision import ForwardParameters, forward_parameters
from lorakit.parallel.randomness import random_state, set_random_state
from lorakit.parallel.state import wrap_forward


class TensorStyle(NamedTuple):
    """How a tensor group divides one layer."""

    #: "outputs": each rank computes some of the outputs. "inputs": each computes one term of a sum. None:
    #: every rank holds the whole layer, and applies it to its own attention heads.
    splits: Side | None
    #: Whether the split side's activations are whole outside the layer.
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
#: The styles in transformers' plans whose layers lorakit keeps whole on every rank.
_UNSPLIT = {
    "replicate",
    "local_params",
    "mla_kv_a_proj",
    "moe_tp_experts",
    "packed_colwise",
    "packed_rowwise",
}
# transformers 5.0 has these for experts.
_UNSPLIT |= {"ep_router", "gather", "grouped_gemm"}
_UNSPLIT |= {"local", "local_colwise", "local_packed_rowwise", "local_rowwise"}
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "n_kv_heads", "heads")


def plan_layers(model: nn.Module, plan: Mapping[str, str] | None, size: int) -> dict[nn.Module, TensorStyle]:
    """The style of each layer that `plan` names. By default the model's own plan is used."""
    uses_own_plan = plan is None
    plan = own_tensor_plan(model) if uses_own_plan else plan
    if not plan:
        raise ConfigError(
            f"{type(model).__name__} has no tensor plan of its own. Use shard=, or pass a plan such as "
            'Layout(tensor_plan={"layers.*.up": "colwise", "layers.*.down": "rowwise"}).'
        )
    modules = dict(model.named_modules())
    styles = {}
    for pattern, style_name in plan.items():
        if uses_own_plan and style_name in _UNSPLIT:
            continue
        names = [name for name in modules if named_like(name, pattern)]
        if style_name not in STYLES:
            raise ConfigError(
                f"unknown tensor style {style_name!r} for {pattern!r}. Known: {', '.join(STYLES)}."
            )
        if not names and not uses_own_plan:
            raise ConfigError(
                f"no layer matches {pattern!r} of tensor_plan. Nearest: {nearest(pattern, modules)}."
            )
        for name in names:
            layer, style = modules[name], STYLES[style_name]
            if style.splits and not isinstance(layer, nn.Linear | nn.Embedding) and not hasattr(layer, "nf"):
                raise ConfigError(
                    f"{style_name!r} needs a linear or embedding layer; {name} is {type(layer).__name__}."
                )
            if uses_own_plan and style.splits:
                _require_known_parameters(name, layer)
            if style == STYLES["colwise"]:
                _require_heads_divide(name, modules[name.rpartition(".")[0]], size)
            styles[layer] = style._replace(whole=True) if isinstance(layer, nn.Embedding) else style
    if uses_own_plan:
        _keep_whole_where_needed(model, styles)
    _split_tied_layers_alike(modules, styles)
    return {layer: style._replace(ranks=size) for layer, style in styles.items()}


def split_layers(
    model: nn.Module, blocks: Sequence[nn.Module], styles: Mapping[nn.Module, TensorStyle], mesh: DeviceMesh
) -> dict[Tensor, int | None]:
    """Put collectives around the layers in `styles`. Returns the dimension to split each parameter along."""
    dims: dict[Tensor, int | None] = {}
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    shared = {parent: SharedInput(parent) for parent in {parents.get(layer, layer) for layer in styles}}
    for layer, style in styles.items():
        SplitLayer(layer, style, mesh, shared[parents.get(layer, layer)])
        dims |= {p: split_dim(layer, style, name) for name, p in layer.named_parameters(recurse=False)}
    _forward_on_local_tensors(model, blocks, styles)
    return dims


def split_dim(layer: nn.Module, style: TensorStyle, parameter: str) -> int | None:
    """The dimension along which a parameter is split. If None, it is replicated and its gradient summed."""
    if style.splits is None:
        return None
    if factor := adapter_factors(layer).get(parameter):
        return factor.dim if factor.side == style.splits else None
    if parameter in base_weight(layer).names:
        return base_weight(layer).split_dim(parameter, style.splits, style.ranks)
    return 0 if parameter == "bias" and style.splits == "outputs" else None


def split_share(model: nn.Module, styles: Mapping[nn.Module, TensorStyle]) -> float:
    """The fraction of the model's bytes that these styles split."""
    split = {
        parameter
        for layer, style in styles.items()
        for name, parameter in layer.named_parameters(recurse=False)
        if split_dim(layer, style, name) is not None
    }
    return sum(tensor.nbytes for tensor in split) / sum(tensor.nbytes for tensor in model.parameters())


class SplitLayer:
    """Hooks that put the collectives around one split layer. Create it before the parameters are split.

    A column layer splits its outputs: the input is copied to the group, and each rank computes some columns.
    A row layer splits its inputs: each rank computes one term of the output, and the terms are all-reduced. A
    parameter that isn't split is copied to the group as well, so its gradient is summed over the ranks.
    """

    def __init__(self, layer: Any, style: TensorStyle, mesh: DeviceMesh, shared: "SharedInput") -> None:
        self.style, self.group, self._shared = style, mesh.get_group(), shared
        for name, _ in layer.named_parameters(recurse=False):
            if split_dim(layer, style, name) is None:
                forward_parameters(layer).transforms[name] = self._copy_to_group
        if style.splits is None:
            return
        self.width = base_weight(layer).shape[base_weight(layer).dim(style.splits)]
        self.columns = shards.chunk(slice(0, self.width), mesh.size(), mesh.get_local_rank())
        self.is_embedding = isinstance(layer, nn.Embedding)
        self._on_other_ranks: Tensor | None = None
        if style.splits == "inputs":
            self._split_inputs(layer)
        elif hasattr(layer, "nf"):  # GPT-2's Conv1D takes its output width from `nf`.
            layer.nf = self.columns.stop - self.columns.start
        if style.splits == "outputs" and adapter_factors(layer):
            layer.split_outputs(self.columns)
        layer.register_forward_pre_hook(self._before)
        layer.register_forward_hook(self._after)

    def _split_inputs(self, layer: Any) -> None:
        base_weight(layer).keep_inputs(self.columns)
        # Only the first rank adds the bias, so that the sum contains it once.
        forward_parameters(layer).transforms["bias"] = lambda bias: (
            self._copy_to_group(bias) * (self.group.rank() == 0)
        )
        if adapter_factors(layer):
            layer.split_inputs(self.columns, self.width, partial(_all_reduced, group=self.group))
        if self.is_embedding and layer.padding_idx is not None:
            here = self.columns.start <= layer.padding_idx < self.columns.stop
            layer.padding_idx = layer.padding_idx - self.columns.start if here else None

    def _copy_to_group(self, tensor: Tensor) -> Tensor:
        return CopyToTensorGroup.apply(tensor, self.group) if tensor.requires_grad else tensor

    def _before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x = args[0]
        if self.style.splits == "outputs":
            x = self._shared.copy_to_group(x, self.group)
        elif self.is_embedding:
            self._on_other_ranks = (x < self.columns.start) | (x >= self.columns.stop)
            x = (x - self.columns.start).masked_fill(self._on_other_ranks, 0)
        elif self.style.whole:
            x = self._shared.copy_to_group(x, self.group)[..., self.columns]
        elif layer.training and self.width % self.group.size() and not torch.compiler.is_compiling():
            # A compiled graph draws seeds for its dropout, and as many on every rank.
            _broadcast_random_state(self.group, x.device)
        return (x, *args[1:])

    def _after(self, layer: nn.Module, args: Any, result: Any) -> Any:
        output, *rest = result if isinstance(result, tuple) else (result,)
        if self.style.splits == "inputs":
            if self._on_other_ranks is not None:
                output = output.masked_fill(self._on_other_ranks[..., None], 0)
            output = ReduceFromTensorGroup.apply(output, self.group)
            rest = [
                ReduceFromTensorGroup.apply(bias, self.group) if isinstance(bias, Tensor) else bias
                for bias in rest
            ]
        elif self.style.whole:
            output = GatherFromTensorGroup.apply(output, self.group, self.columns, self.width)
        return (output, *rest) if isinstance(result, tuple) else output


class SharedInput:
    """Lets a module's column layers, such as q, k and v, share one `CopyToTensorGroup` of their input.

    Autograd then adds up their input gradients first, and all-reduces only the sum. The copy is kept only
    during the module's forward.
    """

    def __init__(self, parent: nn.Module) -> None:
        #: Each input, with its version and whether autocast was on, and its copy.
        self._copies: list[tuple[Tensor, tuple[int, bool], Tensor]] | None = None
        parent.register_forward_pre_hook(self._begin)
        parent.register_forward_hook(self._end, always_call=True)

    def copy_to_group(self, x: Tensor, group: Any) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        is_autocast = torch.is_autocast_enabled(x.device.type)
        # In a graph, the copy is a view that follows any change to the input.
        state = (0 if torch.compiler.is_compiling() else version_of(x), is_autocast)
        for source, its_state, copy in self._copies or ():
            if source is x and its_state == state:
                return copy
        # Cast before the copy. Autocast would cast after it, and the gradient would be sent in fp32.
        cast = x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast else x
        copy = CopyToTensorGroup.apply(cast, group)
        if self._copies is not None:
            self._copies.append((x, state, copy))
        return copy

    def _begin(self, *_: Any) -> None:
        self._copies = []

    def _end(self, *_: Any) -> None:
        self._copies = None


class CopyToTensorGroup(torch.autograd.Function):
    """Identity in forward, all-reduce in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ReduceFromTensorGroup.apply(gradient, ctx.group), None


class ReduceFromTensorGroup(torch.autograd.Function):
    """All-reduce in forward, identity in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_reduced(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return CopyToTensorGroup.apply(gradient, ctx.group), None


class GatherFromTensorGroup(torch.autograd.Function):
    """All-gather along the last dimension in forward, this rank's columns in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, columns: slice, width: int) -> Tensor:
        ctx.group, ctx.columns = group, columns
        padded = functional.pad(tensor, (0, math.ceil(width / group.size()) - tensor.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in range(group.size())]
        dist.all_gather(parts, padded, group=group)
        return torch.cat(parts, dim=-1)[..., :width].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return CopyToTensorGroup.apply(gradient, ctx.group)[..., ctx.columns], None, None, None


def _keep_whole_where_needed(model: nn.Module, styles: dict[nn.Module, TensorStyle]) -> None:
    """Give whole activations to the modules that can't work on only this rank's attention heads.

    Between its column and row layers, a module normally sees only its rank's heads. With whole activations
    its weights stay split, but each layer needs an all-gather. All modules of a class are treated alike,
    since they may pass keys and values to each other.
    """
    parents = [
        module
        for module in model.modules()
        if any(child in styles and not styles[child].whole for child in module.children())
    ]
    unfit = {type(parent) for parent in parents if not _works_on_some_heads(parent, styles)}
    for parent in (parent for parent in parents if type(parent) in unfit):
        for child in (child for child in parent.children() if child in styles):
            if styles[child].splits:
                styles[child] = styles[child]._replace(whole=True)
            else:
                del styles[child]


def _works_on_some_heads(parent: nn.Module, styles: Mapping[nn.Module, TensorStyle]) -> bool:
    """Whether the plan covers all of the module's parameters, and its forward reads no total head count."""
    owners = [
        module for module in parent.modules() if next(module.parameters(recurse=False), None) is not None
    ]
    read = inspect.unwrap(type(parent).forward).__code__.co_names
    return all(owner in styles for owner in owners) and set(read).isdisjoint(_HEAD_COUNTS)


def _require_known_parameters(name: str, layer: nn.Module) -> None:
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
        n for holder in holders for key in _HEAD_COUNTS if isinstance(n := getattr(holder, key, None), int)
    }
    if any(count % size for count in counts):
        fitting = [str(n) for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
        heads = " and ".join(map(str, sorted(counts, reverse=True)))
        raise ConfigError(
            f"tensor={size} doesn't divide the attention heads ({heads}) at {name}. "
            f"Tensor sizes that work: {', '.join(fitting)}."
        )


def _split_tied_layers_alike(modules: Mapping[str, nn.Module], styles: dict[nn.Module, TensorStyle]) -> None:
    """A tied weight can be split only one way, so a head and its tied embedding get matching styles."""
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


def _all_reduced(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _broadcast_random_state(group: Any, device: torch.device) -> None:
    # Dropout on parts of unequal size advances the ranks' generators unequally, but later masks must match.
    # The state is on the CPU, so sending it with gloo avoids two waits for the GPU.
    state = random_state().to("cpu" if "cpu:" in dist.get_backend_config(group) else device)
    dist.broadcast(state, group=group, group_src=0)
    set_random_state(state)


def _forward_on_local_tensors(
    model: nn.Module, blocks: Sequence[nn.Module], styles: Mapping[nn.Module, TensorStyle]
) -> None:
    """Give the layers that aren't split plain tensors for the whole forward of their block.

    Every parameter is a DTensor, and a layer swaps in the local tensor only when it is called. That is too
    late for a block that reads a parameter directly, as in `conv1d(x, self.conv.weight)`.
    """
    taken = set(styles)
    for unit in [*reversed(blocks), model]:
        whole = [m for m in unit.modules() if m not in taken and list(m.parameters(recurse=False))]
        taken.update(unit.modules())
        if whole and has_forward(unit):
            # This can't be a hook, because recomputation doesn't run a block's hooks again.
            wrap_forward(unit, "tensor parallel", partial(_on_local_tensors, whole))


def _on_local_tensors(
    layers: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    parameters = ForwardParameters()
    with ExitStack() as swapped:
        for layer in layers:
            parameters.swap_in(layer, ())
            swapped.callback(parameters.swap_out, layer, (), None)
        return forward(*args, **kwargs)
