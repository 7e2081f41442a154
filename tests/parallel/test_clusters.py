"""Under torchrun: a failure ends the job, a slow rank doesn't, and all groups are equally patient."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import lorakit as lk
from lorakit.compat.distributed import timeout_of


def torchrun(tmp_path, program):
    (script := tmp_path / "script.py").write_text(program)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_one_ranks_error_ends_the_job_with_a_collective_in_flight(tmp_path):
    program = """
import time, torch, torch.distributed as dist, lorakit as lk
lk.Ranks(2, device="cpu")
if lk.rank() == 1:
    dist.all_reduce(torch.ones(1), async_op=True)  # As NCCL's calls do, it returns before it has finished.
    raise ValueError("a bad batch")
time.sleep(3600)
"""
    done = torchrun(tmp_path, program)
    assert done.returncode == 1 and "ValueError: a bad batch" in done.stderr


@pytest.mark.slow
def test_ranks_wait_for_a_download_that_outlasts_the_timeout(tmp_path):
    program = """
import time, torch.distributed as dist, lorakit as lk
from datetime import timedelta
from lorakit.parallel import process
lk.Ranks(2, device="cpu")
dist.barrier()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
assert process.on_first_rank(lambda: time.sleep(4) or "weights") == "weights"
try:
    process.on_all_ranks(lambda: 1 / lk.rank())
except ZeroDivisionError:
    print("told", flush=True)
"""
    done = torchrun(tmp_path, program)
    assert done.returncode == 0 and done.stdout.count("told") == 2, done.stderr


def test_mesh_groups_have_the_worlds_timeout(two_ranks):
    def timeouts():
        groups = [dist.group.WORLD, *lk.Layout(shard=2).mesh().get_all_groups()]
        return {timeout_of(group).days for group in groups}

    assert two_ranks.run(timeouts) == [{7}, {7}]


def test_gpu_is_refused_where_there_is_none(two_ranks):
    with pytest.raises(lk.RankError, match="needs a GPU"):
        two_ranks.run(lambda: lk.init_weights(torch.nn.Linear(2, 2, device="meta"), device="cuda"))
