"""A model's repeated blocks, which FSDP2 gathers one at a time and activation recomputation runs again.

This file finds the blocks, recomputes them, and makes sure that every rank's backward passes through them.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lorakit.compat.modules import buffer_slots, own_tensors
from lorakit.compat.tensors import is_view, map_tensors
from lorakit.compat.transformers_internals import is_cache
from lorakit.errors import ConfigError, nearest
from lorakit.parallel.state import wrap_forward

# diffusers' DiT calls this part of its first block from outside the block, so it must be a block itself.
_CALLED_FROM_OUTSIDE = {"CombinedTimestepLabelEmbeddings"}
_TOWER = re.compile("vision|visual|image|audio|vq_config|vqmodel")


def find_blocks(model: nn.Module, chosen: Sequence[str | type] | None = None) -> list[nn.Module]:
    """The blocks in the model's order: those `chosen`, or by default the entries of its outermost lists."""
    if chosen is None:
        found = set(_list_entries(model, in_list=not has_forward(model)))
        found |= {module for module in model.modules() if type(module).__name__ in _CALLED_FROM_OUTSIDE}
    else:
        found = {
            inner
            for selector in chosen
            for block in _select(model, selector)
            for inner in _callable_parts(block)
        }
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def owns_its_parameters(block: nn.Module) -> bool:
        inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

    # A block that shares a weight with another module is left out. The root then gathers the weight for both.
    return [m for m in model.modules() if m in found and m is not model and owns_its_parameters(m)]


def skippable_modules(model: nn.Module) -> set[nn.Module]:
    """The parts of a multimodal language model that a batch without pictures or sound may never call.

    They are all that lies outside its decoder, and any tower or cross-attention layer inside it.
    """
    found: set[nn.Module] = set()
    for owner in filter(_has_towers, model.modules()):
        decoder = owner.get_decoder()  # type: ignore[operator]
        found |= set(owner.modules()) - set(decoder.modules()) - {owner}
        for name, module in decoder.named_modules():
            if _TOWER.search(name) or type(module).__name__.endswith("CrossAttentionDecoderLayer"):
                found.update(module.modules())
    return found


def named_like(name: str, pattern: str) -> bool:
    """Whether `pattern` matches the end of a module's name. A `*` matches one part of the dotted name."""
    return re.fullmatch(r"(.*\.)?" + re.escape(pattern).replace(r"\*", r"[^.]+"), name) is not None


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def recompute(block: nn.Module, *, offload: bool = False) -> None:
    """Make the block drop its activations after forward, and compute them again in backward.

    That leaves only its inputs. With `offload`, those on a GPU wait for backward in CPU memory.
    """
    wrap_forward(block, "recompute", functools.partial(_checkpointed, block, offload))


def is_worth_offloading(block_input: Tensor) -> bool:
    """Whether an input is an activation. All blocks share a mask, so moving that frees nothing."""
    return type(block_input) is Tensor and block_input.requires_grad and 0 not in block_input.stride()


def force_backward(output: Any, dummy: Tensor, *, always: bool) -> Any:
    """Make backward pass through `output` on every rank, even on one that used no trainable parameter.

    DDP and FSDP2 start their collectives from backward hooks, so a rank whose backward skipped a hook would
    hang the others. To prevent that, float tensors are made to depend on `dummy`, a one-element tensor that
    requires a gradient and gets zero.

    Without `always`, this applies only to tensors outside the autograd graph, and to views, which lose their
    hooks if the caller changes them in place.
    """

    def forced(tensor: Tensor) -> Tensor:
        wanted = tensor.is_floating_point() and (always or not tensor.requires_grad or is_view(tensor))
        return _DependOnDummy.apply(tensor, dummy) if wanted else tensor

    return map_tensors(forced, output)


def dummy_reaching(dummy: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """A dummy whose backward runs the hooks of all `parameters` without giving them a gradient."""
    return _VisitParameters.apply(dummy, *parameters)


def _has_towers(module: nn.Module) -> bool:
    config: Any = vars(module).get("config")
    # A dual encoder such as CLIP, and an encoder-decoder, call all their parts for every batch.
    is_from_transformers = hasattr(module, "get_decoder") and hasattr(config, "sub_configs")
    if not is_from_transformers or hasattr(module, "get_text_features"):
        return False
    has_parts = config.get_text_config() is not config or any(map(_TOWER.search, config.sub_configs))
    return has_parts and not config.is_encoder_decoder


def _list_entries(module: nn.Module, *, in_list: bool) -> Iterator[nn.Module]:
    in_list = in_list or isinstance(module, nn.ModuleList | nn.Sequential)
    for name, child in module.named_children():
        if (in_list or name.isdigit()) and has_forward(child):
            yield child
        else:
            yield from _list_entries(child, in_list=in_list)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """The module itself if it has a forward, or else the entries of the container that it is."""
    return [module] if has_forward(module) else list(_list_entries(module, in_list=True))


def _select(model: nn.Module, selector: str | type) -> list[nn.Module]:
    modules = dict(model.named_modules())
    wanted = selector if isinstance(selector, str) else selector.__name__
    found = [
        module
        for name, module in modules.items()
        if named_like(name, wanted) or any(kind.__name__ == wanted for kind in type(module).__mro__)
    ]
    if not found:
        known = {type(m).__name__ for m in modules.values()} | {re.sub(r"\b\d+\b", "*", n) for n in modules}
        raise ConfigError(f"no module matches the block {wanted!r}. Nearest: {nearest(wanted, known)}.")
    return found


def _checkpointed(
    block: nn.Module, offload: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # `checkpoint` saves only positional inputs, and replays the random numbers of only their devices.
    inputs = [_without_cache(value) for value in (*args, *kwargs.values())]
    positional, keywords = len(args), list(kwargs)
    buffers = [
        (table, key, tensor.clone())
        for module in block.modules()
        for table, key, tensor in own_tensors(module)
        if module.training and table is buffer_slots(module)
    ]
    switches = {module: module.lora_on for module in block.modules() if "lora_on" in vars(module)}
    has_run = False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        with _as_in_first_pass(block, buffers, switches) if has_run else nullcontext():
            has_run = True
            return forward(*inputs[:positional], **dict(zip(keywords, inputs[positional:], strict=True)))

    with saved_tensors_hooks(_offload, lambda fetch: fetch()) if offload else nullcontext():
        # Reentrant checkpointing gives the adapters no gradient if the block's input doesn't need one.
        return checkpoint(run, *inputs, use_reentrant=False)


def _offload(tensor: Tensor) -> Callable[[], Tensor]:
    """Start copying a block's input to the CPU, and return a function that copies it back.

    Both copies use pinned memory and the compute stream, so they stay in order and the host never waits.
    torch's `save_on_cpu` moves every input, loses strides, and in older releases makes the host wait.
    """
    if not (tensor.is_cuda and is_worth_offloading(tensor)):
        return tensor.detach
    shape, stride, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    copy = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    return lambda: torch.empty_strided(shape, stride, dtype=dtype, device=device).copy_(
        copy, non_blocking=True
    )


@contextmanager
def _as_in_first_pass(
    block: Any, buffers: list[tuple[Any, str, Tensor]], switches: dict[Any, Any]
) -> Iterator[None]:
    """Run the second pass with the first pass's adapter switches, and on copies of its buffers."""
    if hasattr(block, "unshard"):  # Backward may have entered by a side branch, skipping FSDP2's hook.
        block.unshard()
    current = [(table, key, table[key]) for table, key, _ in buffers]
    current += [(vars(layer), "lora_on", layer.lora_on) for layer in switches]
    try:
        for layer, was_on in switches.items():
            layer.lora_on = was_on
        for table, key, before in buffers:
            table[key] = before.clone()
        yield
    finally:
        for table, key, tensor in current:
            table[key] = tensor


def _without_cache(value: Any) -> Any:
    # The second pass would append its keys and values to a transformers cache a second time.
    return None if is_cache(value) else value


class _DependOnDummy(torch.autograd.Function):
    """The identity function, with an extra autograd edge to the dummy."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, dummy: Tensor) -> Tensor:
        ctx.zero = torch.zeros_like(dummy)
        # `detach` avoids an autograd view, so the caller may still change the result in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return gradient, ctx.zero


class _VisitParameters(torch.autograd.Function):
    """A copy of the dummy, with autograd edges to the parameters. No gradient flows along those edges."""

    @staticmethod
    def forward(ctx: Any, dummy: Tensor, *parameters: Tensor) -> Tensor:
        return dummy.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
