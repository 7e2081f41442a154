"""Fixtures for the tests of ranks and of the cell magic."""

import pytest
from real_kernel import Kernel

import lorakit as lk


@pytest.fixture(scope="module")
def ranks():
    """Ranks that a test may kill without costing other tests their warm ones."""
    with lk.Ranks(2, device="cpu") as pool:
        yield pool


@pytest.fixture(scope="module")
def three_ranks():
    with lk.Ranks(3, device="cpu") as pool:
        yield pool


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """A kernel that has run a backward pass, after which forking it would hang."""
    with Kernel(cwd=tmp_path_factory.mktemp("notebook"), env={"CUDA_VISIBLE_DEVICES": ""}) as running:
        running.run(
            "import os, time, torch, torch.distributed as dist, lorakit as lk\n"
            "torch.ones(300, 300, requires_grad=True).square().sum().backward()\n"
            "%load_ext lorakit"
        )
        yield running
