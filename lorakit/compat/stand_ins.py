"""A module to try a forward on. Nothing is replaced.

`copy.copy` of a module shares its tables of parameters and children. This stays for as long as that is so.
"""

import copy

from torch import nn


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module with the same settings, whose parameters and children can be replaced on their own."""
    made = copy.copy(module)
    made._parameters, made._modules = dict(module._parameters), dict(module._modules)
    return made
