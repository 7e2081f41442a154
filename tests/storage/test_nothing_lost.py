"""Full disks, failed starts, kills and odd file systems leave the user's things as they were."""

import ctypes
import errno
import fcntl
import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
import toy
from toy_experiment import slow_loss, stateful_experiment, toy_experiment, wait_until

import lorakit as lk
from lorakit import files


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@contextmanager
def files_limited_to(size):
    """Past this size a write in this process fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [100, 10_000])
def test_resume_with_no_room_for_the_logs_changes_nothing(room, train):
    run = train(toy_experiment())
    before = contents(run.path)
    with pytest.raises(lk.CheckpointError, match="can't write"), files_limited_to(room):
        train(toy_experiment(steps=6), resume=True)
    assert contents(run.path) == before


def test_overwrite_keeps_what_the_user_put_into_the_run(train):
    run = train(stateful_experiment())
    own = [
        run.path / name for name in ("checkpoints/best/a", "snapshots/a.png", "records/mine.jsonl", "notes")
    ]
    for file in own:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    assert len(train(toy_experiment(), overwrite=True).metrics) == 5
    assert [file.read_text() for file in own] == ["mine"] * 4
    assert sorted(path.name for path in run.path.glob("[cs]*s/*")) == ["a.png", "best", "step-00000005"]


def test_file_inside_a_checkpoint_is_deleted_by_neither_overwrite_nor_keep(train):
    file = train(toy_experiment(keep=1)).path / "checkpoints/step-00000005/notes.txt"
    file.write_text("mine")
    with pytest.raises(lk.ConfigError, match=r"would delete .*notes\.txt"):
        train(toy_experiment(), overwrite=True)
    train(toy_experiment(keep=1, steps=6), resume=True)
    assert file.read_text() == "mine"


@pytest.mark.parametrize("how", ["overwrite", "resume"])
@pytest.mark.parametrize("fault", [lambda total: total * torch.nan, lambda total: total + (0 * total).sqrt()])
def test_nan_at_the_first_step_leaves_the_earlier_run(fault, how, train):
    def loss(model, batch):
        total, count = toy.summed_loss(model, batch)
        return fault(total), count

    run = train(stateful_experiment())
    before = contents(run.path)
    with pytest.raises(lk.LorakitError, match=r"turned (NaN|infinite)"):
        train(stateful_experiment(loss=loss, steps=13), **{how: True})
    assert contents(run.path) == before


def test_run_is_back_after_its_successor_was_killed_before_a_step(train):
    run = train(stateful_experiment())
    before = contents(run.path)
    program = (
        "import os, sys; from lorakit.storage.writer import RunFolder, RunWriter\n"
        "with RunWriter(RunFolder(sys.argv[1]), overwrite=True) as writer:\n"
        "    writer.begin({}); writer.folder.log('shards').append([{'step': 0}]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, run.path]).returncode == -signal.SIGKILL
    assert contents(run.path) != before
    assert lk.Run(run.path).status == "finished" and contents(run.path) == before


def test_run_whose_folder_is_gone_says_so(train):
    ended = train(toy_experiment(), "ended", wait=False).wait()
    going = train(toy_experiment(loss=slow_loss, steps=500), wait=False)
    wait_until(lambda: len(going.metrics))
    going.path.rename(going.path.with_name("moved"))
    shutil.rmtree(ended.path)
    for use in (going.wait, lambda: ended.status, lambda: ended.metrics, ended.gradients, ended.evaluate):
        with pytest.raises(lk.CheckpointError, match="is gone"):
            use()
    assert "folder is gone" in repr(ended)


def test_file_system_with_no_locks_sync_or_modes_works(tmp_path, two_ranks):
    def job():
        def refuse(*_, **__):
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in ((fcntl, "flock"), (os, "fsync"), (os, "chmod")):
                patch.setattr(owner, name, refuse)
            lk.train(toy_experiment(), tmp_path)
            run = lk.train(toy_experiment(steps=6), tmp_path, resume=True)
            return run.status, len(run.metrics)

    assert two_ranks.run(job) == [("finished", 6)] * 2


def test_only_a_full_disk_is_told_to_free_space(train, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(lk.CheckpointError, match="Pick a place") as caught:
        train(toy_experiment(), "file/run")
    assert "space" not in str(caught.value).rpartition("/run")[2]
    with pytest.raises(lk.CheckpointError, match="Free some space"), files.writing(tmp_path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_progress_bar_can_be_switched_off(train, monkeypatch, capsys):
    import tqdm

    # TQDM_DISABLE sets this default, when tqdm is imported.
    monkeypatch.setattr(tqdm, "tqdm", functools.partial(tqdm.tqdm, disable=True))
    assert train(toy_experiment()).status == "finished" and "step" not in capsys.readouterr().err


def test_runs_checkpoint_is_no_file_for_load(train):
    run = train(toy_experiment())
    with pytest.raises(lk.CheckpointError, match=r"written by lk\.train.*load_adapter"):
        lk.load(run.path / "checkpoints/step-00000005", {"model": toy.Toy()})


def test_unchanged_checkpoint_is_hashed_once_and_a_changed_one_again(train, monkeypatch):
    run, hashed, sha256 = train(toy_experiment()), [], files.sha256
    monkeypatch.setattr(files, "_CLOCK_TICK_SECONDS", 0)
    monkeypatch.setattr(files, "sha256", lambda file: hashed.append(file) or sha256(file))
    run.adapter(), run.adapter()
    assert len(hashed) == len(set(hashed)) > 0
    file = run.path / "checkpoints/step-00000005/state.json"
    file.write_bytes(file.read_bytes().replace(b'"step": 5', b'"step": 4'))
    with pytest.raises(lk.CheckpointError, match=r"state\.json"):
        run.adapter()


@pytest.mark.parametrize(
    "absurd",
    [
        lambda: lk.Ranks(50_000, device="cpu"),
        lambda: toy_experiment(seed=2**70),
        lambda: lk.launch(int, ranks=10**6),
    ],
)
def test_absurd_size_is_refused(absurd):
    with pytest.raises(lk.ConfigError):
        absurd()


@pytest.mark.parametrize("calls", [5, pytest.param(50, marks=pytest.mark.full)])
@pytest.mark.parametrize("layout", [lk.Layout(replicate=2), lk.Layout(shard=2)], ids=repr)
def test_train_calls_leave_the_ranks_memory_flat(layout, calls, train, two_ranks):
    def resident_after(count):
        for _ in range(count):
            train(experiment, overwrite=True)
        if calls < 50:  # The freed memory that ranks keep for reuse can jump once, by the size of a model.
            two_ranks.run(lambda: getattr(ctypes.CDLL(None), "malloc_trim", int)(0))
        return max(two_ranks.run(lambda: psutil.Process().memory_info().rss))

    experiment = toy_experiment(
        model=lambda: toy.Toy(width=1000, hidden=2000), weights=None, layout=layout, steps=1
    )
    warm = resident_after(2)
    assert resident_after(calls) - warm < 32e6  # Less than one model.
