"""A model's layers and tensors by name, where `torch.compile` and other wrappers add parts to those names."""

from collections import defaultdict

from torch import Tensor, nn

from lorakit.compat.modules import own_tensors
from lorakit.parallel.model_tensors import bare_name


def bare_path(path: str) -> str:
    """A module's name as it would be with no wrappers, which is what users and files call it."""
    return bare_name(f"{path}.").removesuffix(".")


def paths_by_bare_name(model: nn.Module) -> dict[str, str]:
    """A wrapper's name leads to the module in it, and each name of a shared module to its first path."""
    first: dict[nn.Module, str] = {}
    modules = model.named_modules(remove_duplicate=False)
    return {bare_path(path): first.setdefault(module, path) for path, module in modules}


def tensors_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Like `state_dict`, whose names some wrappers change, but with the names of `named_parameters`."""
    return {
        f"{path}.{key}".lstrip("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for _, key, tensor in own_tensors(module)
    }


def parameter_owners(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """Where each parameter is registered. It is tied if that is more than one place."""
    owners: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[parameter].append((module, key))
    return owners
