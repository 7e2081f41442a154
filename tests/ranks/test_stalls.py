import builtins
import contextlib
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import lorakit as lk


def reduces_alone():
    if lk.rank() == 0:
        dist.all_reduce(torch.ones(1))


def receives_alone():
    if lk.rank() == 0:
        dist.recv(torch.ones(1), 1)


def awaits_a_message_alone():
    if lk.rank() == 0:
        dist.irecv(torch.ones(1), 1).wait()


def makes_a_group_alone():
    if lk.rank() == 0:
        dist.new_group([0, 1])


def ddp_with_an_extra_batch():
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(4 - lk.rank()):
        model(torch.ones(2)).sum().backward()


def fsdp_with_an_extra_batch():
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()))
    for _ in range(2 - lk.rank()):
        model(torch.ones(2)).sum().backward()


@pytest.mark.parametrize(
    ("function", "call", "line"),
    [
        (reduces_alone, "all_reduce", "dist.all_reduce(torch.ones(1))"),
        (ddp_with_an_extra_batch, "all_reduce", ".backward()"),
        (fsdp_with_an_extra_batch, "all_gather", "model(torch.ones(2))"),
        (receives_alone, "recv", "dist.recv("),
        (awaits_a_message_alone, "recv or send", ".wait()"),
        (makes_a_group_alone, "new_group", "dist.new_group("),
    ],
)
def test_rank_left_waiting_is_named_with_its_call_and_line(ranks, function, call, line):
    with pytest.raises(lk.RankError, match="Rank 1 returned and left rank 0 waiting") as caught:
        ranks.submit(function).result(timeout=60)
    assert re.search(
        rf"rank 0 waits in {call}\w* at .*test_stalls.py.*{function.__name__}", str(caught.value)
    )
    assert line in str(caught.value)
    assert ranks.run(lambda: dist.barrier()) == [None, None]


def test_abandoned_rank_is_found_on_a_new_group_with_an_old_name(ranks):
    ranks.run(lambda: [dist.barrier() for _ in range(5)] and dist.destroy_process_group())
    with pytest.raises(lk.RankError, match="left rank 0 waiting"):
        ranks.submit(reduces_alone).result(timeout=60)


@pytest.mark.parametrize("stray", ["behind a matched call", "of another kind", "send"])
def test_stray_call_never_reaches_the_next_job(stray, ranks):
    def leave_one():
        ones = torch.ones(2**22)
        if stray == "behind a matched call":
            time.sleep(0.3 * lk.rank())
            dist.all_reduce(ones, async_op=True)
        if stray == "send" and lk.rank() == 0:
            builtins.kept = dist.isend(torch.ones(1), dst=1)
        elif lk.rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True)
        elif stray == "of another kind":
            dist.broadcast(torch.ones(1), src=0, async_op=True)

    def next_job():
        total, message = torch.tensor([100.0]), torch.tensor([7.0 * (1 - lk.rank())])
        dist.all_reduce(total)
        dist.recv(message, src=0) if lk.rank() else dist.send(message, dst=1)
        return total.item(), message.item()

    with contextlib.suppress(lk.RankError):  # gloo may abort on calls that don't match.
        ranks.run(leave_one)
    assert ranks.submit(next_job).result(30) == [(200, 7)] * 2


def test_unanswered_collective_does_not_spoil_the_next_job(ranks, capsys):
    ranks.run(lambda: lk.rank() or bool(dist.all_reduce(torch.full((1,), 100.0), async_op=True)))
    assert "left a collective unanswered" in capsys.readouterr().err
    assert ranks.run(lambda: dist.all_reduce(one := torch.ones(1)) or one.item()) == [2, 2]


def test_mismatched_collectives_fail_after_the_time_set():
    with lk.Ranks(2, device="cpu", stall_after=0.5) as ranks, pytest.raises(lk.RankError) as caught:
        ranks.submit(lambda: dist.broadcast(torch.ones(1), 0) if lk.rank() else dist.barrier()).result(
            timeout=60
        )
    assert re.search(
        r"for 0.5 s.*rank 0 waits in barrier.*rank 1 waits in broadcast", str(caught.value), re.S
    )


def test_where_shows_a_stall_on_demand(ranks):
    def stuck():
        dist.barrier() if lk.rank() else time.sleep(600)

    assert ranks.where() == "ranks 0, 1 are idle"
    job, deadline = ranks.submit(stuck), time.monotonic() + 60
    while not re.search(r"rank 0 is running at .*in stuck\n.*\nrank 1 waits in barrier", ranks.where()):
        assert time.monotonic() < deadline, ranks.where()
    assert job.cancel()


def test_slow_honest_work_is_shown_but_never_killed(three_ranks, monkeypatch, capsys):
    def work():
        pair = dist.new_group([1, 2])
        if lk.rank() == 0:
            dist.send(torch.ones(1), 1)
            return "early"
        if lk.rank() == 1:
            dist.recv(torch.ones(1), 0)
            time.sleep(7.5)  # Longer than any patience with a rank whose peer has returned.
        dist.barrier(pair)
        return "late"

    monkeypatch.setenv("LORAKIT_STALL_AFTER", "1")
    pids = three_ranks.pids
    assert three_ranks.run(work) == ["early", "late", "late"]
    shown = capsys.readouterr().err
    assert shown.count("rank 2 waited for 1 s") == 1
    assert re.search(
        r"rank 0 has returned\nrank 1 is running.*time.sleep.*rank 2 waits in barrier", shown, re.S
    )
    assert three_ranks.pids == pids


def test_slow_unpickling_inside_a_collective_is_not_a_hang(ranks):
    class Slow:
        def __reduce__(self):
            return time.sleep, (7.5,)

    def share():
        dist.broadcast_object_list([Slow()], src=0)
        return lk.rank()

    assert ranks.run(share) == [0, 1]
