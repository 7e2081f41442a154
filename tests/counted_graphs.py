"""A backend for `compile=True` that needs no C++ compiler, and counts its graphs."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch

from lorakit.parallel import compile as compiling

graphs = []


def backend(graph, inputs):
    graphs.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@contextmanager
def counting():
    """Yields the graphs that the block compiles. A block that has to run eagerly is an error."""
    graphs.clear()
    with mock.patch.object(compiling, "BACKEND", backend), warnings.catch_warnings():
        warnings.filterwarnings("error", ".* can't be compiled")
        yield graphs


def count_from_now_on():
    """For the later jobs of warm ranks, until `stop_counting`."""
    graphs.clear()
    compiling.BACKEND = backend


def stop_counting():
    compiling.BACKEND = "inductor"
    return len(graphs)
