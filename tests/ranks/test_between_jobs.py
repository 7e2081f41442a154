import importlib
import os
import random
import signal
import sys
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import lorakit as lk


def test_torch_settings_and_hooks_do_not_leak(ranks):
    def settings():
        layer = torch.nn.Linear(2, 2)
        output = layer(torch.ones(2))
        torch.optim.SGD(layer.parameters()).step()
        return (
            *(output.dtype, output.device, output.requires_grad, torch.get_num_threads()),
            *(torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()),
            *(torch.is_anomaly_enabled(), torch.backends.mkldnn.enabled, signal.getsignal(signal.SIGTERM)),
            *(os.getcwd(), os.environ.get("LEAKED"), sys.stdout is None),
        )

    def meddle():
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_grad_enabled(False)
        torch.set_num_threads(7)
        torch.set_autocast_enabled("cpu", True)
        torch.use_deterministic_algorithms(True)
        torch.set_float32_matmul_precision("medium")
        torch.set_anomaly_enabled(True)
        torch.backends.mkldnn.enabled = False
        torch.nn.modules.module.register_module_forward_hook(lambda *_: 1 / 0)
        register_optimizer_step_pre_hook(lambda *_: 1 / 0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.chdir("/")
        os.environ["LEAKED"], sys.stdout = "yes", None

    before, pids = ranks.run(settings), ranks.pids
    ranks.run(meddle)
    assert ranks.run(settings) == before
    assert ranks.pids == pids


def test_seed_does_not_leak_and_ranks_draw_apart(ranks):
    def draw_then_seed():
        drawn = torch.rand((), dtype=torch.float64).item(), random.random(), np.random.rand()
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return drawn

    ranks.restart()
    draws = [draw for _ in range(3) for draw in ranks.run(draw_then_seed)]
    assert len({number for draw in draws for number in draw}) == 18


def test_keep_state_keeps_settings():
    with lk.Ranks(1, device="cpu", keep_state=True) as ranks:
        ranks.run(torch.set_default_dtype, torch.float64)
        assert ranks.run(torch.get_default_dtype) == [torch.float64]


def test_ranks_share_the_cores(ranks, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    assert ranks.run(torch.get_num_threads) == [max(1, cores // 2)] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert ranks.run(torch.get_num_threads) == [3, 3]


def test_memory_of_a_job_is_handed_back(ranks):
    def resident():
        return psutil.Process().memory_info().rss

    def hoard():
        cycle = [torch.ones(50_000_000)]
        cycle.append(cycle)
        return resident()

    idle, full, after = (ranks.run(function)[0] for function in (resident, hoard, resident))
    assert full - idle > 190e6
    assert after - idle < 20e6


@pytest.mark.skipif(sys.platform != "linux", reason="tunes glibc")
def test_freed_buffers_are_reused_without_page_faults(ranks):
    def faults():
        import resource

        counts = []
        for _ in range(20):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            bytearray(b"x") * 40_000_000
            counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        return sum(counts[5:])

    assert max(ranks.run(faults)) < 15


def group_mark():
    """How many jobs have seen this default group."""
    from lorakit import errors

    seen = vars(errors).setdefault("groups_seen", [])
    seen.append(dist.group.WORLD)
    dist.barrier()
    return seen.count(dist.group.WORLD)


def test_default_group_and_layout_meshes_are_kept(ranks):
    def use_mesh():
        mesh = lk.Layout(shard=2).mesh()
        dist.barrier(mesh.get_group("shard"))
        return id(mesh), group_mark()

    ranks.restart()
    (mesh, first), (again, second) = ranks.run(use_mesh)[0], ranks.run(use_mesh)[0]
    assert (again, first, second) == (mesh, 1, 2)


@pytest.mark.parametrize("spoil", [dist.destroy_process_group, lambda: dist.barrier(dist.new_group([0, 1]))])
def test_group_that_a_job_spoiled_is_replaced_in_the_same_processes(ranks, spoil):
    ranks.run(group_mark)
    pids = ranks.pids
    ranks.run(spoil)
    assert ranks.run(lambda: (group_mark(), dist.get_pg_count(), os.getpid())) == [
        (1, 1, pid) for pid in pids
    ]


def test_own_mesh_works_again_after_its_groups_were_dropped(ranks):
    def doubled(spare_groups):
        for _ in range(spare_groups):  # So that the same mesh gets other group names.
            dist.new_group([0, 1])
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))["b"]
        return (distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]) * 2).full_tensor().tolist()

    for spare_groups in (3, 0, 1):
        assert ranks.run(doubled, spare_groups) == [[0, 2, 4, 6]] * 2


def test_job_sees_the_callers_current_environment_and_directory(ranks, monkeypatch, tmp_path):
    def look():
        return os.environ.get("LORAKIT_TEST"), os.getcwd()

    pids = ranks.pids
    monkeypatch.setenv("LORAKIT_TEST", "set")
    monkeypatch.chdir(tmp_path)
    assert ranks.run(look) == [("set", str(tmp_path))] * 2
    monkeypatch.undo()
    assert ranks.run(look) == [(None, os.getcwd())] * 2
    assert ranks.pids == pids


def test_other_visible_gpus_mean_new_ranks(monkeypatch, capsys):
    with lk.Ranks(1, device="cpu") as ranks:
        old = ranks.run(os.getpid)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
        assert ranks.run(os.getenv, "CUDA_VISIBLE_DEVICES") == ["5"]
        assert ranks.pids != old
    assert "CUDA_VISIBLE_DEVICES changed, so the ranks were restarted" in capsys.readouterr().err


def test_edit_to_a_module_that_another_imports_takes_effect(ranks, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outer_module.py").write_text("from inner_module import ANSWER")
    for answer in (1, 2, 3):  # Of one size and within one second, so bytecode files can't tell them apart.
        (tmp_path / "inner_module.py").write_text(f"ANSWER = {answer}")
        assert ranks.run(lambda: importlib.import_module("outer_module").ANSWER) == [answer] * 2


def test_module_of_the_same_name_in_a_new_directory_takes_effect(ranks, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend("")
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "local_module.py").write_text(f"NAME = {name!r}")
        monkeypatch.chdir(tmp_path / name)
        assert ranks.run(lambda: importlib.import_module("local_module").NAME) == [name] * 2


def test_module_edited_while_a_job_runs_takes_effect_in_the_next(ranks, monkeypatch, tmp_path):
    def read_then_edit():
        answer = importlib.import_module("edited_module").ANSWER
        dist.barrier()
        time.sleep(0.05)  # File times are coarser than the clock.
        if lk.rank() == 0:
            (tmp_path / "edited_module.py").write_text(f"ANSWER = {answer + 1}")
        dist.barrier()
        return answer

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_module.py").write_text("ANSWER = 1")
    assert [ranks.run(read_then_edit) for _ in range(2)] == [[1, 1], [2, 2]]
