import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from real_kernel import Kernel

pytestmark = pytest.mark.slow

BUSY = """
import os, time, torch, lorakit as lk
def busy():
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    print("busy", next(batches))
    time.sleep(600)
ranks = lk.Ranks(2, device="cpu")
job = ranks.submit(busy)
"""


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Short, or the ranks' folder wouldn't be made in it."""
    return tmp_path_factory.mktemp("t")


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def assert_nothing_left(processes, folder):
    def left():
        return [*alive(processes), *folder.glob("lorakit*"), *folder.glob("pymp*")]

    deadline = time.monotonic() + 5
    while left() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert left() == []


def script(tmp_path, source, *launcher):
    (tmp_path / "script.py").write_text(source)
    command = [sys.executable, *launcher, "script.py"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("ending", ["shutdown", "restart", "kill -9", "kill -9 of a kernel that forked"])
def test_nothing_outlives_a_kernel(tmp_path, ending):
    with Kernel(env={"TMPDIR": str(tmp_path)}) as kernel:
        cell = kernel.start(BUSY)
        kernel.until(lambda: cell.stdout.count("busy") == 2, cell=cell)
        processes = psutil.Process(kernel.pid).children(recursive=True)
        assert len(processes) == 5 and list(tmp_path.glob("lorakit*"))
        if "forked" in ending:  # The fork holds copies of all the kernel's descriptors.
            kernel.run("fork = os.fork()\nif fork == 0: time.sleep(30); os._exit(0)")
            fork = psutil.Process(kernel.value("fork"))
        if ending == "shutdown":
            kernel.manager.shutdown_kernel()
        elif ending == "restart":
            kernel.manager.restart_kernel()
        else:
            os.kill(kernel.pid, signal.SIGKILL)
        assert_nothing_left(processes, tmp_path)
        if "forked" in ending:
            fork.kill()


def test_data_loader_workers_run_under_a_tmpdir_too_long_for_a_socket(tmp_path):
    (deep := tmp_path / ("x" * 110)).mkdir()
    source = """
import multiprocessing.util, torch, lorakit as lk
def load():
    batches = torch.utils.data.DataLoader(range(5), num_workers=1, timeout=60)
    return sum(batches).item(), multiprocessing.util.get_temp_dir()
print(*lk.launch(load)[0], sep="\\n")"""
    total, folder = script(deep, source)
    assert total == "10" and not os.path.exists(folder)


def test_nothing_outlives_a_caller_killed_while_its_ranks_start(tmp_path):
    source = "import time, lorakit as lk\nranks = lk.Ranks(2, device='cpu')\ntime.sleep(600)"
    caller = psutil.Popen([sys.executable, "-c", source], env=os.environ | {"TMPDIR": str(tmp_path)})
    while not (processes := caller.children()):
        assert caller.poll() is None
        time.sleep(0.05)
    caller.kill()
    caller.wait()
    assert_nothing_left(processes, tmp_path)


def test_two_kernels_run_ranks_at_once_and_shutdown_frees_one(kernel, tmp_path):
    meet = """
def meet():
    open(f"{folder}/{os.getpid()}.here", "w").close()
    while sum(name.endswith(".here") for name in os.listdir(folder)) < 4:
        time.sleep(0.02)
    torch.distributed.barrier()
    return lk.rank()
print(lk.launch(meet, device="cpu"))"""
    code = f"import os, time, torch, lorakit as lk\nfolder = {str(tmp_path)!r}{meet}"
    with Kernel(env={"TMPDIR": str(tmp_path)}) as other:
        cells = [(each, each.start(code)) for each in (kernel, other)]
        assert [each.finish(cell).text for each, cell in cells] == ["[0, 1]\n"] * 2
        other.run("%load_ext lorakit")
        other.run("%%ranks 1 --device cpu\npass")
        processes = psutil.Process(other.pid).children(recursive=True)
        other.run("lk.shutdown()")
        assert len(processes) == 4 and alive(processes) == []
        assert not list(tmp_path.glob("lorakit*"))
    assert kernel.value("lk.launch(lk.rank)") == [0, 1]


def test_unguarded_script_runs_once_outlives_its_fork_server_and_exits_with_a_job_running(tmp_path):
    lines = script(
        tmp_path,
        """
import os, time, psutil, lorakit as lk
print("top level")
def double(x):
    return 2 * x + lk.rank()
print(lk.launch(double, 10))
try:
    lk.launch(lambda: (lk.rank() or os.kill(os.getppid(), 9), time.sleep(600)))
except lk.RankError as error:
    print("was lost" in str(error))
print(lk.launch(double, 20))
ranks = lk.Ranks(2)
ranks.run(lk.rank)
job = ranks.submit(time.sleep, 600)
print(*(child.pid for child in psutil.Process().children(recursive=True)))
""",
    )
    assert lines[:-1] == ["top level", "[20, 21]", "True", "[40, 41]"]
    assert [psutil.pid_exists(int(pid)) for pid in lines[-1].split()] == [False] * 5
    assert_nothing_left([], tmp_path)


def test_same_calls_run_in_place_under_torchrun(tmp_path):
    lines = script(
        tmp_path,
        """
import os, psutil, torch, torch.distributed as dist, lorakit as lk
def total():
    dist.all_reduce(value := torch.tensor(lk.rank() + 1))
    return value.item(), lk.rank()
with lk.Ranks(2) as ranks:
    found = [lk.launch(total), ranks.submit(total).result(), ranks.pids[lk.rank()] == os.getpid()]
    try:
        ranks.run(lambda: 1 / 0)
    except lk.RankError as error:
        found += [error.rank == lk.rank(), type(error.cause).__name__, psutil.Process().children()]
os.write(1, f"{found}\\n".encode())
""",
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    )
    values = [(3, 0), (3, 1)]
    assert lines == [str([values, values, True, True, "ZeroDivisionError", []])] * 2


def test_later_ranks_start_with_the_libraries_that_a_job_imported(tmp_path):
    lines = script(
        tmp_path,
        """
import os, sys, psutil, lorakit as lk
def has_transformers():
    return "transformers" in sys.modules
def hub_home():
    import transformers
    from huggingface_hub import constants
    lk.Run  # It imports pandas, which can start a thread.
    return constants.HF_HOME
with lk.Ranks(1) as ranks:
    print(ranks.run(has_transformers))
    ranks.run(hub_home)
    ranks.restart()
    print(ranks.run(has_transformers), psutil.Process(ranks.pids[0]).parent().num_threads())
    os.environ["HF_HOME"] = os.getcwd()
    print(ranks.run(hub_home) == [os.getcwd()])
""",
    )
    assert lines == ["[False]", "[True] 1", "True"]
