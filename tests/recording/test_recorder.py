"""How a recorded loop starts, stops, fails and resumes."""

import subprocess
import sys

import pytest
import torch
from plain_loop import plain, run, step
from torch import nn

import lorakit as lk
from lorakit.storage.folder import RunFolder


def stopped_loop(path, by):
    model, optimizer = plain()
    with lk.record(path, model, optimizer) as log:
        while not log.stop_requested:
            if log.step == 2 and by == "file" and lk.rank() == 0:
                RunFolder(path).request_stop()
            log.wants_stop = log.step == 2 and by == "rank 1" and lk.rank() == 1
            log(loss=step(model, optimizer))
    return log.step, lk.Run(path).status


@pytest.mark.parametrize("by", ["file", "rank 1"])
def test_all_ranks_hear_a_stop_in_the_same_step(two_ranks, tmp_path, by):
    assert two_ranks.run(stopped_loop, tmp_path, by) == [(3, "stopped")] * 2


def failure(path, fault):
    model, optimizer = plain()
    try:
        with lk.record(path, model, optimizer) as log:
            if fault == "unwritable" and lk.rank() == 0:
                (path / "records" / "metrics.jsonl").mkdir()
            for _ in range(2):
                log(loss=step(model, optimizer), **{"a" if fault == "names" and lk.rank() else "b": 1})
    except lk.LorakitError as error:
        return str(error)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("taken", "already holds a run"), ("unwritable", "can't write"), ("names", "must log the same names")],
)
def test_an_error_reaches_every_rank(two_ranks, tmp_path, fault, words):
    if fault == "taken":
        run(tmp_path, 1)
    assert [words in message for message in two_ranks.run(failure, tmp_path, fault)] == [True, True]


def test_overwrite_starts_again_and_resume_logs_each_step_once(tmp_path):
    run(tmp_path, 9)
    assert [row["step"] for row in run(tmp_path, 4, overwrite=True).rows("metrics")] == [1, 2, 3, 4]
    folder = run(tmp_path, 3, resume_after=2)
    for log in ("metrics", "gradients", "timeline"):
        assert [row["step"] for row in folder.rows(log)] == [1, 2, 3, 4, 5]


def test_failed_loop_reads_as_failed_and_leaves_no_hook(tmp_path):
    model, optimizer = plain()
    clip = nn.utils.clip_grad_value_
    with pytest.raises(RuntimeError, match="shapes"), lk.record(tmp_path, model, optimizer):
        model(torch.ones(2))
    assert lk.Run(tmp_path).status == "failed"
    assert nn.utils.clip_grad_value_ is clip
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not any(parameter._backward_hooks for parameter in model.parameters())
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_bad_arguments_are_named_before_a_folder_is_made(tmp_path):
    model, optimizer = plain()
    for state, options, words in [
        ((optimizer, model), {}, "an nn.Module and a torch optimizer"),
        ((model, optimizer), {"ema": 0.99}, "ema must be an lk.EMA"),
        ((model, optimizer), {"every": 0}, "every must be"),
    ]:
        with pytest.raises(lk.ConfigError, match=words), lk.record(tmp_path / "run", *state, **options):
            pass
    assert not (tmp_path / "run").exists()
    with pytest.raises(lk.ConfigError, match="can't log loss"), lk.record(tmp_path, model, optimizer) as log:
        log(loss=torch.ones(3))


@pytest.mark.slow
def test_script_under_torchrun_is_recorded_without_the_view_libraries(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import sys, torch, lorakit as lk\n"
        "model = lk.parallelize(torch.nn.Linear(2, 2), lk.Layout(replicate=2))\n"
        "with lk.record('run', model, torch.optim.SGD(model.parameters())) as log:\n"
        "    log(loss=lk.rank())\n"
        "assert not {'pandas', 'matplotlib', 'ipywidgets'} & set(sys.modules)\n"
    )
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2", "mine.py"]
    subprocess.run([sys.executable, *launcher, *options], cwd=tmp_path, check=True)
    assert RunFolder(tmp_path / "run").rows("metrics")[0]["loss"] == 0.5
