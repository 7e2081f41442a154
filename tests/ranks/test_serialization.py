import importlib.util
import sys
import threading
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import zeros

import lorakit as lk


def test_variable_that_cannot_be_sent_is_named(ranks, tmp_path):
    with (tmp_path / "log").open("w") as log:

        def write():
            log.write("x")

        with pytest.raises(lk.ConfigError, match=r"`log` \(used by .*write\), of type TextIOWrapper"):
            ranks.run(lambda: write())


def test_part_of_an_argument_that_cannot_be_sent_is_named(ranks):
    model = torch.nn.Linear(1, 1)
    model.guard = threading.Lock()
    with pytest.raises(lk.ConfigError, match=r"Argument 2\['models'\]\[0\].guard, of type lock"):
        ranks.run(print, 1, {"models": [model]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (n for n in range(3)), "generator"),
        (lambda: dist.group.WORLD, "ProcessGroup"),
        (lambda: zeros(4, device_mesh=dist.init_device_mesh("cpu", (2,))), "DTensor.*full_tensor"),
    ],
)
def test_part_of_a_result_that_cannot_be_returned_is_named(ranks, make, message):
    pids = ranks.pids
    with pytest.raises(lk.RankError, match=rf"The result\['bad'\], of type {message}") as caught:
        ranks.run(lambda: {"good": 1, "bad": make()})
    assert isinstance(caught.value.cause, lk.ConfigError)
    assert ranks.pids == pids


def test_result_that_cannot_be_unpickled_is_an_error(ranks):
    class Trap:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(lk.RankError, match=r"result of rank 0 can't be unpickled.*not a number"):
        ranks.run(Trap)


def test_huge_variable_is_warned_about_but_a_huge_argument_is_not(ranks):
    table = bytes(110 * 2**20)
    with pytest.warns(UserWarning, match=r"`table` \(used by .*\) is 110 MB"):
        ranks.run(lambda: len(table))
    with warnings.catch_warnings(action="error"):
        assert ranks.run(len, table) == [len(table)] * 2


def test_returned_tensors_outlive_their_ranks_and_hold_no_descriptors():
    with lk.Ranks(1, device="cpu") as ranks:
        ranks.run(lk.rank)
        descriptors = psutil.Process().num_fds()
        (tensors,) = ranks.run(lambda: [torch.full((3,), n) for n in range(2000)])
        assert psutil.Process().num_fds() <= descriptors
    assert torch.equal(torch.stack(tensors)[:, 0], torch.arange(2000))


def test_result_larger_than_any_buffer_comes_back(ranks):
    for rank, value in enumerate(ranks.run(lambda: torch.arange(5_000_000) + lk.rank())):
        assert torch.equal(value, torch.arange(5_000_000) + rank)


def test_function_of_a_module_that_is_not_on_the_path_travels_by_value(ranks, tmp_path, monkeypatch):
    (tmp_path / "loose.py").write_text("def one(): return 1\ndef two(): return one() + 1")
    spec = importlib.util.spec_from_file_location("loose", tmp_path / "loose.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "loose", module)
    spec.loader.exec_module(module)
    assert ranks.run(module.two) == [2, 2]
