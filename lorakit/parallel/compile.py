"""`compile=True`: each block's training forward and backward become one graph, which equal blocks share.

The graph holds only the block's own arithmetic and the collectives of tensor parallelism. FSDP2,
recomputation and the hooks that swap parameters or measure a step all run around it, so none of them causes
another compilation. Forwards without gradients, such as evaluation and generation, aren't compiled.
"""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.compiler import compile_errors, let_sizes_vary, saving_little
from lorakit.compat.modules import hooks_of, keeping_hooks
from lorakit.compat.tensors import tensors_in
from lorakit.compat.transformers_internals import is_cache
from lorakit.errors import first_line
from lorakit.parallel.precision import ForwardParameters
from lorakit.parallel.state import is_wrapped, own_forward, wrap_forward

BACKEND: str | Callable[..., Any] = "inductor"
#: The files whose hooks change activations, and so belong in the graph. lorakit's other hooks run around it.
_COMPUTING_HOOKS = ("lorakit.parallel.precision", "lorakit.parallel.tensor")
_graph_numbers = itertools.count()


def compile_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """The "compile" stage of the build. A block is compiled at its first forward with gradients."""
    graphs: dict[Any, _Graph] = {}
    for block in blocks or [model]:
        kind = (type(block), *((name, each.shape) for name, each in block.named_parameters()))
        wrap_forward(block, "compile", partial(graphs.setdefault(kind, _Graph()).forward, block))
    if "use_cache" in (names := list(inspect.signature(model.forward).parameters)):
        wrap_forward(model, "no cache", partial(_without_default_cache, names.index("use_cache")))


def is_compiled(model: nn.Module) -> bool:
    return any(is_wrapped(module, "compile") for module in model.modules())


def modules_inside_graphs(model: nn.Module) -> set[nn.Module]:
    """The modules whose hooks run before and after their whole block, and not at their own call."""
    compiled = [module for module in model.modules() if is_wrapped(module, "compile")]
    return {inner for block in compiled for child in block.children() for inner in child.modules()}


@functools.singledispatch
def graph_argument(value: Any, block: nn.Module) -> Any:
    """What a graph gets for this argument of its block. Register a type that the compiler can't trace."""
    return value


class _Graph:
    """The compiled forward of the blocks that have one class and the same parameters' shapes."""

    def __init__(self) -> None:
        self._compiled: Callable[..., Any] | None = None
        self._has_run = False
        self._refused: set[nn.Module] = set()

    def __reduce__(self) -> Any:
        return _Graph, ()  # A copy of the model compiles for itself.

    def forward(self, block: nn.Module, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A cache is indexed by the block's number, and grows with each call.
        has_cache = any(map(is_cache, (*args, *kwargs.values())))
        # A block that has run compiled stays so when another is refused, since it may yet be recomputed.
        is_refused = block in self._refused or (self._refused and not self._has_run)
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or has_cache or is_refused:
            return plain(*args, **kwargs)
        hooked = [module for module in block.modules() if module is not block and hooks_of(module)]
        # A graph wouldn't notice a hook that is added later, and would miss some of its side effects.
        if not all(_origin(hook).startswith("lorakit.") for module in hooked for hook in hooks_of(module)):
            _warn_of_eager(block, "a module inside it has hooks that lorakit didn't add")
            return plain(*args, **kwargs)
        try:
            output = self._run(block, hooked, *_graph_inputs(block, args, kwargs))
        except compile_errors() as error:
            self._refused.add(block)
            _warn_of_eager(block, first_line(error))
        else:
            self._has_run = True
            return output
        return plain(*args, **kwargs)

    def _run(self, block: nn.Module, hooked: list[nn.Module], args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            # torch keeps a limited number of graphs for each code object, so each kind of block gets its own.
            code = _call.__code__.replace(co_name=f"{type(block).__name__}_{next(_graph_numbers)}")
            self._compiled = torch.compile(FunctionType(code, globals()), backend=BACKEND, fullgraph=True)
        output = None
        with ExitStack() as around:
            for module in hooked:
                before, after = around.enter_context(keeping_hooks(module, _belongs_in_graph))
                for hook in before:
                    hook(module, ())
                for hook in reversed(after):
                    around.callback(lambda call: call(output), partial(hook, module, ()))
            # The compiler does the job of the fast paths inside the block.
            for module in block.modules():
                if "forward" in vars(module):
                    around.enter_context(own_forward(module))
            with saving_little():
                output = self._compiled(block, args, kwargs)
        return output


def _call(block: nn.Module, args: Any, kwargs: Any) -> Any:
    return block.forward(*args, **kwargs)


def _graph_inputs(block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    trains = any(parameter.requires_grad for parameter in block.parameters())

    def prepared(value: Any, is_activation: bool) -> Any:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if trains and is_activation and is_float and not value.requires_grad:
            # Otherwise the first block, whose input comes from frozen layers, would need a graph of its own.
            value = value.detach().requires_grad_().clone()
        for tensor in tensors_in(value):
            let_sizes_vary(tensor)
        return graph_argument(value, block)

    return (
        tuple(prepared(value, position == 0) for position, value in enumerate(args)),
        {name: prepared(value, name.endswith("hidden_states")) for name, value in kwargs.items()},
    )


def _belongs_in_graph(hook: Any) -> bool:
    swaps_parameters = isinstance(getattr(hook, "__self__", None), ForwardParameters)
    return _origin(hook) in _COMPUTING_HOOKS and not swaps_parameters


def _origin(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _warn_of_eager(block: nn.Module, reason: str) -> None:
    name = type(block).__name__.removeprefix("FSDP")
    warnings.warn(f"{name} can't be compiled as one graph, so it runs eagerly: {reason}.", stacklevel=2)


def _without_default_cache(position: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A transformers model fills a cache even in training, unless it is told not to."""
    is_chosen = len(args) > position or kwargs.get("use_cache") is not None
    if torch.is_grad_enabled() and not is_chosen and not any(map(is_cache, (*args, *kwargs.values()))):
        kwargs["use_cache"] = False
    return forward(*args, **kwargs)
