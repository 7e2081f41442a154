import concurrent.futures
import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import lorakit as lk


def summed(value):
    total = torch.tensor(value * (lk.rank() + 1.0), device=lk.device())
    dist.all_reduce(total)
    return total.item()


def sleep_after_touching(file):
    try:
        Path(f"{file}-{lk.rank()}").touch()
        time.sleep(600)
    finally:
        Path(f"{file}-{lk.rank()}-unwound").touch()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_sleeping(ranks, folder):
    job = ranks.submit(sleep_after_touching, folder / "in")
    until(lambda: (folder / "in-0").exists() and (folder / "in-1").exists())
    return job


def test_values_come_back_in_rank_order_from_the_same_processes(ranks):
    assert ranks.run(lambda: (lk.rank(), lk.world_size(), lk.device().type)) == [(0, 2, "cpu"), (1, 2, "cpu")]
    assert ranks.run(summed, 2) == [6, 6]
    assert ranks.run(os.getpid) == ranks.pids
    assert (ranks.size, ranks.device) == (2, "cpu")


def test_launch_keeps_its_ranks_warm():
    assert lk.launch(os.getpid, device="cpu") == lk.launch(os.getpid, device="cpu")
    assert lk.launch(summed, 1, ranks=1, device="cpu") == [1]


@pytest.mark.gpu
def test_gpu_ranks_take_a_gpu_each_and_free_it_after_a_job():
    with lk.Ranks(2, device="cuda") as ranks:
        assert ranks.run(lambda: lk.device().index) == [0, 1]
        assert ranks.run(summed, 2) == [6, 6]
        idle = ranks.run(torch.cuda.memory_reserved)
        assert ranks.run(lambda: torch.ones(2**26, device=lk.device()))[1].device.type == "cpu"
        assert all(a <= b for a, b in zip(ranks.run(torch.cuda.memory_reserved), idle, strict=True))


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (0, {}, "number of ranks"),
        (2.0, {}, "number of ranks"),
        (2, {"device": "gpu"}, "'cpu', 'cuda'"),
        (999, {"device": "cuda"}, 'device="cpu"'),
        (2, {"stall_after": "soon"}, "stall_after"),
    ],
)
def test_bad_setting_is_refused(count, options, message):
    with pytest.raises(lk.ConfigError, match=message):
        lk.Ranks(count, **options)


def test_windows_is_sent_to_wsl(monkeypatch):
    pool = lk.Ranks
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(lk.ConfigError, match="WSL"):
        pool(2, device="cpu")


def test_result_of_a_call_is_not_a_function(ranks):
    with pytest.raises(lk.ConfigError, match="pass `fn`"):
        ranks.run(None)


def test_prints_are_labelled_whole_lines(ranks, capsys):
    def talk():
        print("one", end=" ", flush=True)
        dist.barrier()
        print("line é")
        os.write(2, b"from C\n")
        print("no newline", end="")

    ranks.run(talk)
    out, err = capsys.readouterr()
    for rank in (0, 1):
        mine = [line for line in out.splitlines() if line.startswith(f"[rank {rank}]")]
        assert mine == [f"[rank {rank}] one line é", f"[rank {rank}] no newline"]
        assert f"[rank {rank}] from C\n" in err


def test_progress_bar_redraws_its_line(ranks, capsys):
    ranks.run(lambda: lk.rank() or print("\r1%\r2%\r\n", end=""))
    assert capsys.readouterr().out == "[rank 0] 1%\r[rank 0] 2%\r\n"


def test_queued_job_says_so_and_can_be_cancelled_alone(ranks, tmp_path, capsys):
    running = start_sleeping(ranks, tmp_path)
    skipped, queued = ranks.submit(Path.touch, tmp_path / "ran"), ranks.submit(summed, 1)
    assert "waiting for 2 earlier jobs" in capsys.readouterr().err
    assert skipped.cancel()
    assert not running.wait(0.05) and not running.done()
    with pytest.raises(TimeoutError):
        running.result(0.01)
    assert running.cancel()
    assert queued.result() == [3, 3]
    assert not queued.cancel()
    assert not (tmp_path / "ran").exists()
    with pytest.raises(concurrent.futures.CancelledError):
        skipped.result()


def test_cancelled_job_unwinds_and_keeps_its_ranks(ranks, tmp_path):
    job, pids = start_sleeping(ranks, tmp_path), ranks.pids
    assert job.cancel() and job.done() and job.wait()
    assert len(list(tmp_path.glob("*-unwound"))) == 2
    assert ranks.run(os.getpid) == pids
    with pytest.raises(lk.RankError, match="cancelled"):
        job.result()


@pytest.mark.parametrize("how", ["ignores the interrupt", "is frozen"])
def test_job_that_does_not_stop_is_killed(ranks, capsys, how):
    def stubborn():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print("deaf")
        time.sleep(600)

    pids, printed = ranks.pids, []
    if how == "is frozen":
        os.kill(pids[0], signal.SIGSTOP)
        job = ranks.submit(len, bytes(10**7))  # More than the socket holds.
        time.sleep(0.3)
    else:
        job = ranks.submit(stubborn)
        until(lambda: printed.append(capsys.readouterr().out) or "".join(printed).count("deaf") == 2)
    assert job.cancel()
    assert "restarted" in capsys.readouterr().err
    assert not any(map(psutil.pid_exists, pids))
    assert ranks.run(summed, 1) == [3, 3]


def test_job_can_handle_sigterm(ranks):
    def handle():
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append("term"))
        signal.raise_signal(signal.SIGTERM)
        return seen

    assert ranks.run(handle) == [["term"], ["term"]]


def test_many_threads_get_their_own_results(ranks):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda value: ranks.run(summed, value), range(20)))
    assert results == [[3 * value] * 2 for value in range(20)]


def test_ranks_outlive_the_thread_that_started_them():
    made = []
    thread = threading.Thread(target=lambda: made.extend([pool := lk.Ranks(1, device="cpu"), pool.pids]))
    thread.start()
    thread.join()
    with made[0] as ranks:
        assert ranks.run(os.getpid) == made[1]


def test_restart_cancels_the_running_job_and_keeps_the_queue(ranks, tmp_path):
    job, old = start_sleeping(ranks, tmp_path), ranks.pids
    queued = ranks.submit(os.getpid)
    ranks.restart()
    assert job.done()
    assert queued.result() == ranks.pids
    assert not any(map(psutil.pid_exists, old))


def test_close_ends_jobs_and_processes(tmp_path):
    with lk.Ranks(2, device="cpu") as ranks:
        jobs, pids = [start_sleeping(ranks, tmp_path), ranks.submit(lk.rank)], ranks.pids
    assert all(job.done() for job in jobs)
    assert not any(map(psutil.pid_exists, pids))
    with pytest.raises(lk.ConfigError, match="closed"):
        ranks.run(lk.rank)


def test_forgotten_ranks_finish_their_job_and_end():
    ranks = lk.Ranks(1, device="cpu")
    (pid,), job = ranks.pids, ranks.submit(lambda: time.sleep(0.2) or "done")
    del ranks
    gc.collect()
    assert job.result() == ["done"]
    until(lambda: not psutil.pid_exists(pid))


def test_data_loader_with_workers_runs_inside_a_rank(ranks):
    def load():
        return sum(batch.sum().item() for batch in DataLoader(range(100), batch_size=10, num_workers=1))

    assert ranks.run(load) == [4950, 4950]


def test_launch_inside_a_job_runs_in_place(ranks):
    assert ranks.run(lambda: lk.launch(os.getpid)) == [ranks.pids] * 2


def test_ranks_listen_on_loopback_only(ranks):
    ranks.run(lambda: dist.barrier(dist.new_group([0, 1])))
    server = psutil.Process(ranks.pids[0]).parent()
    assert server.net_connections("inet") == []
    for process in map(psutil.Process, ranks.pids):
        sockets = process.net_connections("inet")
        assert sockets and {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    for process in (server, psutil.Process(ranks.pids[0])):
        assert not any("lorakit" in socket.laddr for socket in process.net_connections("unix"))


def test_rendezvous_ignores_and_keeps_the_callers_environment(monkeypatch):
    stale = {
        "RANK": "7",
        "LOCAL_RANK": "7",
        "WORLD_SIZE": "9",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
    }
    for name, value in stale.items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ)
    with lk.Ranks(2, device="cpu") as ranks:
        seen = ranks.run(lambda: (summed(1), [os.environ.get(name) for name in stale]))
    assert seen == [(3, [str(rank), str(rank), "2", None, None]) for rank in (0, 1)]
    assert dict(os.environ) == before
