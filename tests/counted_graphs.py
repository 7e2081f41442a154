"""A backend for `compile=True` that needs no C++ compiler, and counts its graphs."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from lorakit.parallel import compile as compiling

graphs, _open = [], ExitStack()


def backend(graph, inputs):
    graphs.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def faulty_backend(graph, inputs):
    """Computes GELU where the block has SiLU."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.silu):
        node.target, node.args, node.kwargs = torch.nn.functional.gelu, node.args[:1], {}
    graph.recompile()
    return backend(graph, inputs)


@contextmanager
def counting():
    count_from_now_on()
    try:
        yield graphs
    finally:
        stop_counting()


def _refuse(block, reason):
    raise AssertionError(f"{type(block).__name__} ran eagerly: {reason}")


def count_from_now_on(compiler=backend):
    """Until `stop_counting`, also in the later jobs of warm ranks. A block that runs eagerly is an error."""
    _open.enter_context(mock.patch.object(compiling, "BACKEND", compiler))
    _open.enter_context(mock.patch.object(compiling, "_warn_of_eager", _refuse))
    graphs.clear()


def stop_counting():
    _open.close()
    return len(graphs)
