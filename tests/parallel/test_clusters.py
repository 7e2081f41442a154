"""Under torchrun: a failure ends the job, a slow rank doesn't, and all groups are equally patient."""

import os
import shutil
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
from lorakit.compat.distributed import set_timeout
from lorakit.parallel import process
lk.Ranks(2, device="cpu")
dist.barrier()
set_timeout(timedelta(seconds=3), dist.group.WORLD)
assert process.on_first_rank(lambda: time.sleep(4) or "weights") == "weights"
try:
    process.on_all_ranks(lambda: 1 / lk.rank())
except ZeroDivisionError:
    print("told", flush=True)
"""
    done = torchrun(tmp_path, program)
    assert done.returncode == 0 and done.stdout.count("told") == 2, done.stderr


@pytest.fixture
def two_machines():
    """Two network namespaces that reach only each other, as 10.0.0.1 and 10.0.0.2."""
    names = [f"lorakit-{os.getpid()}-{number}" for number in (1, 2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    commands = [f"netns add {names[1]}", f"-n {names[0]} link add wire type veth peer wire netns {names[1]}"]
    for number, name in enumerate(names, 1):
        commands.append(f"-n {name} address add 10.0.0.{number}/24 dev wire")
        commands += [f"-n {name} link set {link} up" for link in ("wire", "lo")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
@pytest.mark.full
def test_machines_connect_when_the_masters_own_name_is_loopback(two_machines, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, lorakit as lk\n"
        "print(lk.launch(lambda: (lk.rank(), os.environ['CUDA_VISIBLE_DEVICES']), device='cpu'))"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    # On Debian and Ubuntu, a machine's own name leads to 127.0.1.1.
    nodes = [
        subprocess.Popen(
            [*machine, *launcher, f"--node-rank={number}", f"--master-addr={master}", script],
            stdout=subprocess.PIPE,
            text=True,
        )
        for number, (machine, master) in enumerate(zip(two_machines, ("127.0.1.1", "10.0.0.1"), strict=True))
    ]
    try:
        assert [node.communicate(timeout=200)[0] for node in nodes] == ["[(0, ''), (1, '')]\n"] * 2
    finally:
        for node in nodes:
            node.terminate()
            node.wait()


def test_mesh_groups_have_the_worlds_timeout(two_ranks):
    def timeouts():
        groups = [dist.group.WORLD, *lk.Layout(shard=2).mesh().get_all_groups()]
        return {timeout_of(group).days for group in groups}

    assert two_ranks.run(timeouts) == [{7}, {7}]


def test_gpu_is_refused_where_there_is_none(two_ranks):
    with pytest.raises(lk.RankError, match="needs a GPU"):
        two_ranks.run(lambda: lk.init_weights(torch.nn.Linear(2, 2, device="meta"), device="cuda"))
