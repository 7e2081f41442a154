"""A model's repeated blocks: the units that FSDP2 gathers and that recomputation runs again."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lorakit.compat.transformers_models import is_cache
from lorakit.errors import ConfigError, nearest

# diffusers' DiT calls this part of its first block from outside it, so it has to gather by itself.
_CALLED_FROM_OUTSIDE = {"CombinedTimestepLabelEmbeddings"}


def named_like(name: str, pattern: str) -> bool:
    """Whether `pattern`, in which * is one part of a path, matches the end of a module's name."""
    return re.fullmatch(r"(.*\.)?" + re.escape(pattern).replace(r"\*", r"[^.]+"), name) is not None


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def find_blocks(model: nn.Module, chosen: Sequence[str | type] | None = None) -> list[nn.Module]:
    """The blocks in the model's order: those chosen, or else the entries of its outermost lists."""
    if chosen is None:
        found = set(_listed(model, in_list=not has_forward(model)))
        found |= {module for module in model.modules() if type(module).__name__ in _CALLED_FROM_OUTSIDE}
    else:
        found = {
            inner for selector in chosen for block in _select(model, selector) for inner in _callable(block)
        }
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def owns_its_parameters(block: nn.Module) -> bool:
        inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

    # A weight that is tied across blocks stays with the root, which both users can reach.
    return [m for m in model.modules() if m in found and m is not model and owns_its_parameters(m)]


def _listed(module: nn.Module, *, in_list: bool) -> Iterator[nn.Module]:
    in_list = in_list or isinstance(module, nn.ModuleList | nn.Sequential)
    for name, child in module.named_children():
        if (in_list or name.isdigit()) and has_forward(child):
            yield child
        else:
            yield from _listed(child, in_list=in_list)


def _callable(module: nn.Module) -> list[nn.Module]:
    return [module] if has_forward(module) else list(_listed(module, in_list=True))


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


def recompute(block: nn.Module) -> None:
    block.forward = functools.partial(_checkpointed, block.forward)  # type: ignore[method-assign]


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    args = tuple(map(_without_cache, args))
    kwargs = {name: _without_cache(value) for name, value in kwargs.items()}
    # The reentrant form gives adapters no gradient when the block's input needs none.
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _without_cache(value: Any) -> Any:
    # A second pass would append its keys and values to a transformers cache again.
    return None if is_cache(value) else value
