import operator
import random
import time

import psutil
import pytest

pytestmark = pytest.mark.slow

SETUP = """
import gc, signal
def work(fault, culprit, step):
    model = torch.nn.Linear(500, 500)
    if fault == "interrupt":
        print("started")
    for now in range(10**9 if fault == "interrupt" else 3):
        if (lk.rank(), now) == (culprit, step):
            if fault == "raise": raise ValueError("on purpose")
            if fault == "kill": os.kill(os.getpid(), signal.SIGKILL)
            if fault == "exit": os._exit(1)
            if fault == "return": return
        if fault == "typo": modle
        if fault == "group": dist.new_group([0, 1])
        model(torch.ones(500)).sum().backward()
        dist.all_reduce(model.weight.grad)
    return model.weight.grad[0, 0].item()
def attempt(*fault):
    try:
        return soaked.run(work, *fault)
    except lk.RankError as error:
        return error.rank
soaked = lk.Ranks(2)
"""
FAULTS = ["none", "none", "none", "group", "typo", "raise", "kill", "exit", "return", "interrupt"]
GRADIENT = 14.0  # Three rounds of adding 1 and summing over two ranks: 2, 6, 14.


def check(kernel, fault, culprit, step):
    call = f"attempt({fault!r}, {culprit}, {step})"
    if fault == "interrupt":
        cell = kernel.start(call)
        kernel.until_printed(cell, "started", timeout=60)
        kernel.interrupt()
        assert kernel.finish(cell, timeout=60).error == "KeyboardInterrupt"
    else:
        expected = {"none": [GRADIENT] * 2, "group": [GRADIENT] * 2, "typo": 0}.get(fault, culprit)
        assert kernel.value(call, timeout=60) == expected, call


def footprint(kernel):
    """Memory, threads and descriptors of the kernel, the fork server and the ranks."""
    for _ in range(2):
        check(kernel, "none", 0, 0)
    ranks = [psutil.Process(pid) for pid in kernel.value("(gc.collect(), soaked.pids)[1]")]
    processes = [psutil.Process(kernel.pid), ranks[0].parent(), *ranks]
    return [(each.memory_info().rss, each.num_threads(), each.num_fds()) for each in processes]


def grew(before, after):
    return any(
        later_memory - memory >= 20e6 or any(map(operator.gt, later_handles, handles))
        for (memory, *handles), (later_memory, *later_handles) in zip(before, after, strict=True)
    )


def assert_flat(kernel, before):
    # ipykernel has a socket for each thread that has printed, and closes those of ended ones every 10 s.
    deadline = time.monotonic() + 25
    while grew(before, after := footprint(kernel)):
        assert time.monotonic() < deadline, (before, after)
        time.sleep(1)


@pytest.mark.parametrize("jobs", [20, pytest.param(200, marks=[pytest.mark.full, pytest.mark.timeout(900)])])
def test_random_faults_are_blamed_rightly_and_leak_nothing(kernel, jobs):
    choose = random.Random(jobs)
    kernel.run(SETUP)
    check(kernel, "interrupt", 0, 0)  # IPython loads a lot for its first traceback.
    before = footprint(kernel)
    for fault in choose.sample(FAULTS * (jobs // len(FAULTS)), jobs):
        check(kernel, fault, choose.randrange(2), choose.randrange(3))
    assert_flat(kernel, before)
    kernel.run("soaked.close()")


def test_ranks_that_are_never_restarted_leak_nothing(kernel):
    kernel.run(SETUP)
    before, pids = footprint(kernel), kernel.value("soaked.pids")
    kernel.run("for fault in ['none', 'group', 'typo'] * 30: attempt(fault, 0, 0)")
    assert_flat(kernel, before)
    assert kernel.value("soaked.pids") == pids
    kernel.run("soaked.close()")
