"""Errors for calls in the wrong order, which torch would let pass or report obscurely."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lorakit.compat.modules import drop_forward_pre_hook
from lorakit.errors import ConfigError, some

_optimizer_hook: RemovableHandle | None = None


def refuse_meta_forward(module: nn.Module) -> None:
    drop_forward_pre_hook(module, _check_not_meta)
    if any(parameter.is_meta for parameter in module.parameters()):
        module.register_forward_pre_hook(_check_not_meta, prepend=True)


def allow_forward(model: nn.Module) -> None:
    for module in model.modules():
        drop_forward_pre_hook(module, _check_not_meta)


def _check_not_meta(module: nn.Module, args: Any) -> None:
    if any(isinstance(value, Tensor) and value.is_meta for value in args):
        return  # Meta input asks for shapes only.
    if empty := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
        raise ConfigError(
            f"{type(module).__name__} is still on meta, with no values for {some(empty)}. "
            "Call lk.load_weights(model, source) or lk.init_weights(model) first."
        )
    drop_forward_pre_hook(module, _check_not_meta)


def mark(parameters: Iterable[Tensor], role: Literal["replaced", "frozen"]) -> None:
    """Note what became of these parameters, so that an optimizer made too early is caught at its step."""
    global _optimizer_hook
    for parameter in parameters:
        vars(parameter)["_lorakit_role"] = role
    # Warm ranks clear global hooks between jobs, so the last one may be gone.
    if _optimizer_hook is not None:
        _optimizer_hook.remove()
    _optimizer_hook = register_optimizer_step_pre_hook(_check_not_stale)


def unmark(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        vars(parameter).pop("_lorakit_role", None)


def _check_not_stale(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    roles = [vars(parameter).get("_lorakit_role") for parameter in parameters]
    if "replaced" in roles:
        cause = "lk.parallelize has replaced"
    elif set(roles) == {"frozen"} and not all(parameter.requires_grad for parameter in parameters):
        cause = "lk.inject has frozen, and none of the adapters"
    else:
        return
    raise ConfigError(
        f"this optimizer holds stale parameters that {cause}, so its steps would train nothing. "
        "Make the optimizer after lk.inject and lk.parallelize."
    )
