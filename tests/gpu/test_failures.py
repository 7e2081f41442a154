"""CUDA's failures reach the caller. Stand-ins play its calls that hang or keep failing."""

import time

import pytest
import torch
import torch.distributed as dist

import lorakit as lk

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(180)]
ASSERTED = "CUDA error: device-side assert triggered"


@pytest.fixture(scope="module")
def ranks():
    with lk.Ranks(2, device="cuda") as pool:
        yield pool


def leave_a_collective_unanswered():
    """As under NCCL, the call returns at once, and whatever waits for the GPU then waits forever."""
    if lk.rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=True)
        torch.cuda.empty_cache = torch.cuda.synchronize = lambda: time.sleep(3600)


def fail_on_the_gpu():
    """After a device-side assert, each call of CUDA raises, and so does NCCL's flight recorder."""

    def fail(*_):
        raise RuntimeError(ASSERTED)

    if lk.rank() == 1:
        torch.cuda.empty_cache = torch.cuda.synchronize = torch.cuda.seed = fail
        torch._C._distributed_c10d._dump_nccl_trace = fail


def test_error_behind_an_unanswered_collective_is_shown(ranks):
    def job():
        leave_a_collective_unanswered()
        return 1 / lk.rank()

    with pytest.raises(lk.RankError, match=r"(?s)Rank 0 raised ZeroDivisionError.*were restarted"):
        ranks.run(job)
    assert ranks.run(lk.rank) == [0, 1]


def test_job_that_returns_with_an_unanswered_collective_gets_a_note(ranks, capsys):
    assert ranks.run(leave_a_collective_unanswered) == [None, None]
    assert "left a collective unanswered, so the ranks were restarted" in capsys.readouterr().err
    assert ranks.run(lk.rank) == [0, 1]


def test_device_side_assert_keeps_the_users_traceback(ranks):
    def read_the_loss():
        fail_on_the_gpu()
        torch.cuda.synchronize()  # The user's line.

    with pytest.raises(lk.RankError) as caught:
        ranks.run(read_the_loss)
    assert caught.value.rank == 1 and str(caught.value.cause) == ASSERTED
    assert "# The user's line." in str(caught.value) and "exited" not in str(caught.value)
    assert ranks.run(lk.rank) == [0, 1]


def test_assert_that_shows_after_the_job_is_that_jobs_error(ranks):
    with pytest.raises(lk.RankError, match=f"(?s)Rank 1 raised.*{ASSERTED}.*CUDA_LAUNCH_BLOCKING.*restarted"):
        ranks.run(fail_on_the_gpu)
    assert ranks.run(lk.rank) == [0, 1]


def test_job_ends_only_when_its_gpu_is_free(ranks, tmp_path):
    def free_slowly():
        def once():
            torch.cuda.empty_cache = stock
            time.sleep(0.3)
            (tmp_path / str(lk.rank())).touch()

        stock, torch.cuda.empty_cache = torch.cuda.empty_cache, once

    pids = ranks.pids
    ranks.run(free_slowly)
    assert {file.name for file in tmp_path.iterdir()} == {"0", "1"} and ranks.pids == pids


def test_cpu_ranks_never_start_cuda():
    def step(values):
        weight = torch.nn.Parameter(values)
        weight.sum().backward()
        torch.optim.AdamW([weight]).step()
        return weight.device.type, torch.cuda.is_available(), torch.cuda.is_initialized()

    with lk.Ranks(1, device="cpu") as on_cpu:
        assert on_cpu.run(step, torch.ones(2, device="cuda")) == [("cpu", False, False)]
