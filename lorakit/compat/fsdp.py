"""Private parts of FSDP2 and FSDP1.

Gradients depend on these functions, so `check_fsdp2` runs before sharding. Each fills a gap in FSDP2's API:

- `adopt_shards`: FSDP2 notices new storage only after `load_state_dict` or `to_empty`, which both need all of
  the model's values at once.
- `reduce_gradients_now`: FSDP2 reduces gradients only during a backward.
- `gather_as` patches a parameter's `init_dtype_attrs`, because a `MixedPrecisionPolicy` applies to a whole
  unit, including its norms and adapters.
- `reduce_unused_as_zeros` patches `post_backward` if torch lacks `set_reduce_scatter_unused_params`. It also
  does so after `gather_as`, where that call's zeros would have the wrong dtype.
- `sharding_integers` patches how torch 2.10 and 2.11 make a shard, which fails for 4-bit codes.

`FSDPUnit` only measures. FSDP2 has no hook for gathering or freeing, and doesn't say what it holds.

FSDP1 has no public way to locate a parameter's shard. The functions for it serve models that users wrapped
themselves, and can go when torch drops FSDP1.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.versions import release, require_compatible


def is_fsdp_module(module: nn.Module) -> bool:
    # Checking by name avoids FSDP2's slow import in a process that doesn't use it.
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def fsdp_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_fsdp_module(module)]


def check_fsdp2() -> None:
    try:
        from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    except ImportError:
        require_compatible(False, "sharding")
    needed = [
        (torch.distributed.fsdp.FSDPModule, "_get_fsdp_state"),
        (FSDPParam, "reset_sharded_param"),
        (FSDPParam, "init_dtype_attrs"),
        (FSDPParamGroup, "post_backward"),
        (FSDPParamGroup, "finalize_backward"),
    ]
    require_compatible(all(hasattr(owner, name) for owner, name in needed), "sharding")


@contextmanager
def sharding_integers() -> Iterator[None]:
    """Let `fully_shard` take integer parameters inside the block.

    Before torch 2.12 it makes each shard trainable, which integers can't be, and only then copies the
    original's `requires_grad`.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    if release("torch") < (2, 12):
        frozen = functools.partial(nn.Parameter, requires_grad=False)
        vars(_fsdp_param)["nn"] = SimpleNamespace(**vars(nn) | {"Parameter": frozen})
    try:
        yield
    finally:
        vars(_fsdp_param)["nn"] = nn


def adopt_shards(module: nn.Module) -> None:
    """Tell FSDP2 that a module's shards have new storage."""
    for group in _fsdp2_groups(module):
        for parameter in group.fsdp_params:
            parameter.reset_sharded_param()


def gather_as(module: nn.Module, dtypes: Mapping[Tensor, torch.dtype]) -> None:
    """Have FSDP2 cast these shards before it gathers them. Call it before the first forward."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def init_dtype_attrs(original: Callable[[Any], None], dtype: torch.dtype, units_policy: Any) -> None:
        original(MixedPrecisionPolicy(param_dtype=dtype))

    for group in _fsdp2_groups(module):
        for parameter in group.fsdp_params:
            if dtype := dtypes.get(parameter.sharded_param):
                original = parameter.init_dtype_attrs
                parameter.init_dtype_attrs = functools.partial(init_dtype_attrs, original, dtype)


def reduce_unused_as_zeros(module: Any, *, gathers_cast: bool = False) -> None:
    """Reduce missing gradients as zeros. Otherwise ranks that skip different adapters would mix them up."""
    if hasattr(module, "set_reduce_scatter_unused_params") and not gathers_cast:
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return

    def post_backward(group: Any, original: Callable[[], None], *unused: Any) -> None:
        if group.reduce_grads:
            for parameter in group.fsdp_params:
                gathered = getattr(parameter, "_unsharded_param", None)
                if gathered is not None and gathered.requires_grad and gathered.grad is None:
                    gathered.grad = torch.zeros_like(gathered, dtype=parameter.sharded_param.dtype)
        original()

    for group in _fsdp2_groups(module):
        group.post_backward = functools.partial(post_backward, group, group.post_backward)


def reduce_gradients_now(module: nn.Module) -> None:
    """Reduce the gradients that FSDP2 accumulated while its sync was off."""
    for group in _fsdp2_groups(module):
        group.post_backward()
        group.finalize_backward()
        group._training_state = type(group._training_state).IDLE
        gathered = (getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params)
        require_compatible(
            all(tensor is None or tensor.grad is None for tensor in gathered), "no_sync under FSDP2"
        )


#: Called with a function that it must call once.
Around = Callable[[Callable[[], None]], None]


@dataclass(frozen=True)
class FSDPUnit:
    """Parameters that FSDP2 gathers together."""

    group: Any

    def gathered(self) -> list[Tensor]:
        """The whole copies of the parameters. While they are freed, their storage has no bytes."""
        return [tensor for parameter in self.group.fsdp_params for tensor in parameter.all_gather_outputs]

    def gathered_bytes(self) -> int:
        """The bytes of those copies, or of the all-gather's output until it is copied into them."""
        result = self.group._all_gather_result
        waiting = result.all_gather_output.nbytes if result else 0
        return waiting + sum(tensor.untyped_storage().nbytes() for tensor in self.gathered())

    def unreduced_gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self.group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            gradients += [
                getattr(parameter, "unsharded_accumulated_grad", None),
                getattr(gathered, "grad", None),
            ]
        return [gradient for gradient in gradients if gradient is not None]

    @contextmanager
    def intercepted(self, gather: Around, free: Around, reduce: Around) -> Iterator[None]:
        """Pass FSDP2's work on this unit through these functions. `reduce` includes backward's `free`."""

        def call(around: Around, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            around(functools.partial(method, *args, **kwargs))

        arounds = {"unshard": gather, "wait_for_unshard": gather, "reshard": free, "post_backward": reduce}
        own = vars(self.group)
        patched = {name: own[name] for name in arounds if name in own}
        own |= {
            name: functools.partial(call, each, getattr(self.group, name)) for name, each in arounds.items()
        }
        try:
            yield
        finally:
            for name in arounds:
                own.pop(name, None)
            own |= patched


def fsdp_units(model: nn.Module) -> dict[nn.Module, list[FSDPUnit]]:
    return {module: list(map(FSDPUnit, _fsdp2_groups(module))) for module in fsdp_modules(model)}


def check_units() -> None:
    """Raise unless `FSDPUnit` fits FSDP2, if this process uses it."""
    if "torch.distributed.fsdp" in sys.modules:
        from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

        known = {name for kind in (FSDPParam, FSDPParamGroup) for name in kind.__init__.__code__.co_names}
        known |= {name for kind in (FSDPParam, FSDPParamGroup) for name in vars(kind)}
        needed = {"all_gather_outputs", "_all_gather_result", "unshard", "wait_for_unshard", "reshard"}
        require_compatible(needed <= known, "seeing what FSDP2 holds")


def reshard_fsdp1(model: nn.Module) -> None:
    for handle in _fsdp1_handles(model):
        if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
            handle.reshard(True)
            handle.post_reshard()


def fsdp1_pieces(model: nn.Module) -> dict[int, tuple[torch.Size, int, Any]]:
    """For each parameter that FSDP1 shards, by id: its shape, the offset of this rank's part, its group."""
    pieces = {}
    for handle in _fsdp1_handles(model):
        flat = handle.flat_param
        if handle.uses_sharded_strategy and flat._params is not None:
            for parameter, shape, info in zip(
                flat._params, flat._shapes, flat._shard_param_infos, strict=True
            ):
                pieces[id(parameter)] = (shape, info.intra_param_start_idx or 0, handle.process_group)
    return pieces


def hides_parameters(names: Iterable[str]) -> bool:
    """Whether these names belong to a model that FSDP1 wrapped without `use_orig_params=True`."""
    return any(name.endswith("_flat_param") for name in names)


def _fsdp2_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return groups if groups is not None else [group for group in [state._fsdp_param_group] if group]


def _fsdp1_handles(model: nn.Module) -> list[Any]:
    wrappers = (vars(module) for module in model.modules() if "_fsdp_wrapped_module" in module._modules)
    return [state["_handle"] for state in wrappers if state.get("_handle") is not None]
