import ctypes
import json
import os
import signal
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import lorakit as lk


def assert_working(ranks):
    assert ranks.run(lambda: dist.barrier() or lk.rank()) == list(range(ranks.size))


def failure_of(ranks, function, *args):
    with pytest.raises(lk.RankError) as caught:
        ranks.submit(function, *args).result(timeout=60)
    assert_working(ranks)
    return caught.value


@pytest.mark.parametrize("culprit", [0, 2])
def test_error_of_one_rank_is_shown_while_the_others_wait(three_ranks, culprit):
    def fail():
        if lk.rank() == culprit:
            raise KeyError("lost")
        dist.barrier()

    error = failure_of(three_ranks, fail)
    assert (error.rank, type(error.cause), error.cause.args) == (culprit, KeyError, ("lost",))
    assert 'raise KeyError("lost")' in str(error)
    assert "ranks were restarted" in str(error)


def test_first_cause_wins_over_the_closed_connection_that_is_reported_earlier(ranks):
    def fail():
        try:
            if lk.rank() == 1:
                raise ValueError("the cause")
            dist.barrier()
        finally:
            if lk.rank() == 1:
                for connection in psutil.Process().net_connections("inet"):
                    if connection.status == psutil.CONN_ESTABLISHED:
                        os.dup2(os.open(os.devnull, os.O_RDWR), connection.fd)
                time.sleep(0.3)

    error = failure_of(ranks, fail)
    assert (error.rank, str(error.cause)) == (1, "the cause")
    assert "Connection" not in str(error)


def test_same_error_everywhere_is_shown_once_and_keeps_the_ranks(ranks):
    pids = ranks.pids
    error = failure_of(ranks, lambda: torch.onse(3))
    assert str(error).startswith("All 2 ranks raised AttributeError")
    assert str(error).count("Traceback") == 1
    assert ranks.pids == pids


def test_rank_that_works_on_after_another_failed_is_stopped_and_kept(ranks):
    pids = ranks.pids
    error = failure_of(ranks, lambda: 1 / 0 if lk.rank() else time.sleep(600))
    assert error.rank == 1
    assert "KeyboardInterrupt" not in str(error)
    assert ranks.pids == pids


class Particular(Exception):
    def __init__(self, step, *, why):
        super().__init__(f"step {step}: {why}")
        self.step = step


@pytest.mark.parametrize(
    "make",
    [
        lambda: lk.MissingKeyError("no 'steps'"),
        lambda: lk.DataError("no column"),
        lambda: Particular(3, why="nan"),
        lambda: FileNotFoundError(2, "No such file", "a.txt"),
        lambda: json.JSONDecodeError("bad", "{", 1),
    ],
)
def test_cause_is_the_original_exception(ranks, make):
    def fail():
        raise make()

    cause = failure_of(ranks, fail).cause
    assert (type(cause), str(cause), vars(cause)) == (type(make()), str(make()), vars(make()))


def test_exception_that_holds_something_unpicklable_keeps_its_type(ranks):
    def fail():
        raise ValueError(dist.group.WORLD)

    assert isinstance(failure_of(ranks, fail).cause, ValueError)


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was killed by SIGKILL"),
        (lambda: ctypes.string_at(0), "Rank 1 was killed by SIGSEGV"),
        (
            os.abort,
            "Rank 1 was killed by SIGABRT. One cause is a collective whose tensors have different sizes",
        ),
        (lambda: os._exit(3), "Rank 1 exited with code 3"),
        (lambda: os._exit(0), "Rank 1 exited with code 0"),
        (lambda: sys.exit(4), "SystemExit: 4"),
    ],
)
def test_death_is_named_and_not_its_echo(three_ranks, die, message):
    error = failure_of(three_ranks, lambda: die() if lk.rank() == 1 else dist.barrier())
    assert error.rank == 1
    assert message in str(error)
    assert ("out of memory" in str(error)) == ("SIGKILL" in message)
    assert "Connection" not in str(error)


def test_segfault_shows_its_line(ranks, capsys):
    failure_of(ranks, lambda: lk.rank() and ctypes.string_at(0))
    assert "test_failures.py" in capsys.readouterr().err


def test_children_of_a_dead_rank_die_with_it(ranks, tmp_path):
    def die_with_children():
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        next(batches)
        (tmp_path / str(psutil.Process().children()[0].pid)).touch()
        dist.barrier()
        os._exit(1)

    failure_of(ranks, die_with_children)
    children = [int(file.name) for file in tmp_path.iterdir()]
    assert len(children) == 2
    for pid in children:
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_rank_that_died_while_idle_is_replaced_with_a_note(ranks, capsys):
    victim = psutil.Process(ranks.pids[1])
    victim.kill()
    victim.wait(30)
    assert_working(ranks)
    assert "while idle, rank 1 was killed by SIGKILL, so the ranks were restarted" in capsys.readouterr().err
