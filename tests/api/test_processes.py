"""Training from a real kernel, from the command line and under torchrun."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import toy
from real_kernel import Kernel
from tiers import only_in_full
from toy_experiment import toy_experiment, wait_until

import lorakit as lk
from lorakit.api.cli import main

pytestmark = pytest.mark.slow


def steps_done(path):
    return len(lk.Run(path).metrics) if (path / "run.json").exists() else 0


def last_checkpoint(path):
    return int(max((path / "checkpoints").glob("step-*")).name[5:])


@pytest.fixture(scope="module")
def kernel():
    with Kernel(env={"PYTHONPATH": str(Path(__file__).parents[1])}) as running:
        running.run(
            "import time, lorakit as lk, toy\n"
            "from toy_experiment import *\n"
            "endless = toy_experiment(loss=slow_loss, steps=100_000)"
        )
        yield running


def test_interrupt_finishes_the_step_and_saves(kernel, tmp_path):
    cell = kernel.start(f"run = lk.train(endless, {str(tmp_path)!r}, device='cpu')")
    wait_until(lambda: steps_done(tmp_path) >= 2)
    kernel.interrupt()
    assert kernel.finish(cell).error is None
    assert "Stopping after this step" in cell.stdout
    assert kernel.value("run.status") == "stopped"
    assert last_checkpoint(tmp_path) == steps_done(tmp_path)


def test_second_interrupt_stops_at_once(kernel, tmp_path):
    kernel.run(
        "def stuck(model, batch):\n"
        "    time.sleep(600 * (len(batch[0]) < 4))\n"
        "    return toy.summed_loss(model, batch)"
    )
    cell = kernel.start(f"lk.train(endless.replace(loss=stuck), {str(tmp_path)!r}, device='cpu')")
    wait_until(lambda: steps_done(tmp_path) == 2)
    kernel.interrupt()
    kernel.until_printed(cell, "Interrupt again")
    kernel.interrupt()
    assert kernel.finish(cell, timeout=30).error == "KeyboardInterrupt"
    assert lk.Run(tmp_path).status == "stopped"
    assert kernel.value("lk.launch(lk.rank, device='cpu')") == [0, 1]


def test_interrupt_leaves_a_background_run_alone_and_a_dead_kernel_fails_it(kernel, tmp_path):
    kernel.run(f"run = lk.train(endless, {str(tmp_path)!r}, device='cpu', wait=False)")
    cell = kernel.start("print('waiting', flush=True); run.wait()")
    kernel.until_printed(cell, "waiting")
    kernel.interrupt()
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    before = steps_done(tmp_path)
    wait_until(lambda: steps_done(tmp_path) > before + 5)
    assert lk.Run(tmp_path).status == "running"
    kernel.manager.signal_kernel(signal.SIGKILL)
    assert lk.Run(tmp_path).wait(60).status == "failed"


@pytest.fixture
def toml(tmp_path):
    """An experiment whose functions live in a module beside its file."""
    (tmp_path / "mine.py").write_text(
        "import time, torch\n"
        "from torch import nn\n"
        "def model(): return nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))\n"
        "def loss(model, batch):\n"
        "    time.sleep(0.02)\n"
        "    x = batch['x'].float()[:, None]\n"
        "    return (model(x) - x.sin()).square().mean()\n"
    )
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"x": x / 7}) + "\n" for x in range(21)))
    file = tmp_path / "exp.toml"
    file.write_text(
        'model = "mine:model"\nloss = "mine:loss"\nsteps = 6\nlr = 0.1\noptimizer = "sgd"\nema = 0.5\n'
        '[data]\ntrain = "rows.jsonl"\n[lora]\nrank = 2\n[layout]\nshard = 2\n'
    )
    yield file
    sys.modules.pop("mine", None)


def test_two_torchrun_agents_give_the_notebooks_result(toml, tmp_path):
    experiment = lk.Experiment.load(toml)
    expected = lk.train(experiment, tmp_path / "notebook", device="cpu")
    experiment.save(tmp_path / "moved.toml")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    job = ["-m", "lorakit", "train", "moved.toml", "--out", "cluster", "--device", "cpu"]
    agents = [subprocess.Popen([*torchrun, f"--node-rank={node}", *job], cwd=tmp_path) for node in (0, 1)]
    try:
        wait_until(lambda: steps_done(tmp_path / "cluster") or agents[0].poll() is not None)
        run = lk.Run(tmp_path / "cluster").wait(120)
        assert [agent.wait(60) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert run.status == "finished"
    toy.assert_matches(run.adapter("ema"), expected.adapter("ema"))
    toy.assert_matches(run.metrics.loss.tolist(), expected.metrics.loss.tolist())


@pytest.mark.parametrize("under_torchrun", [False, *only_in_full(True)])
def test_sigterm_saves_and_the_command_resumes(under_torchrun, toml, tmp_path):
    toml.write_text(toml.read_text().replace("steps = 6", "steps = 100000"))
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m"]
    out = tmp_path / "run"
    arguments = ["train", str(toml), "--out", str(out), "--device", "cpu", "--resume"]
    with subprocess.Popen(
        [sys.executable, "-m", *torchrun * under_torchrun, "lorakit", *arguments]
    ) as process:
        try:
            wait_until(lambda: steps_done(out) >= 2 or process.poll() is not None)
        finally:
            process.terminate()
    done = steps_done(out)
    assert (lk.Run(out).status, last_checkpoint(out)) == ("stopped", done)
    toml.write_text(toml.read_text().replace("100000", str(done + 2)))
    assert main(arguments) == 0
    assert lk.Run(out).metrics.step.tolist() == list(range(1, done + 3))


def test_report_export_and_consolidate_commands(train, tmp_path, capsys):
    run = train(toy_experiment(ema=0.5))
    assert main(["report", str(run.path)]) == 0
    assert "<svg role='img'" in (run.path / "report.html").read_text()
    assert main(["export", str(run.path), str(tmp_path / "ema"), "--weights", "ema"]) == 0
    model = toy.seeded()
    lk.load_adapter(model, tmp_path / "ema")
    toy.assert_equal(toy.trainables(model), run.adapter("ema"))
    lk.save(tmp_path / "sharded", {"steps": 3})
    assert main(["consolidate", str(tmp_path / "sharded"), str(tmp_path / "whole.pt")]) == 0
    assert lk.load(tmp_path / "whole.pt", {}) == {"steps": 3}
    assert main(["report", str(tmp_path)]) == 1
    assert "holds no lorakit run" in capsys.readouterr().err


def test_lab_copies_the_course_and_keeps_edits(tmp_path):
    (tmp_path / "00_quickstart.ipynb").write_text("edited")
    assert main(["lab", str(tmp_path), "--copy-only"]) == 0
    assert (tmp_path / "00_quickstart.ipynb").read_text() == "edited"
    assert list((tmp_path / "recipes").glob("*.ipynb"))


def test_demo_learns_the_task(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    before, after = (float(results[f"held-out exact match {moment}"][:-1]) for moment in ("before", "after"))
    assert before < 10 and after > 90
    assert (tmp_path / "adapter/adapter_model.safetensors").exists() and (tmp_path / "report.html").exists()


@pytest.mark.full
def test_lab_without_a_browser_prints_a_link_to_the_start_page(tmp_path):
    places = {f"JUPYTER_{kind.upper()}_DIR": str(tmp_path / kind) for kind in ("config", "data", "runtime")}
    flags = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "lorakit", "lab", tmp_path / "course", *flags]
    with subprocess.Popen(command, env=os.environ | places, stderr=subprocess.PIPE, text=True) as server:
        try:
            link = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+", line)))
        finally:
            server.terminate()
            server.communicate()
    assert "/lab/tree/start_here.ipynb?token=" in link


def test_lab_opens_the_start_page_and_passes_flags_on(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(os, "execv", lambda _, command: started.extend(command))
    assert main(["lab", "--port", "8899", str(tmp_path), "--no-browser", "--ServerApp.base_url=/x"]) == 0
    assert started[3] == str(tmp_path / "start_here.ipynb") and (tmp_path / "start_here.ipynb").exists()
    assert started[-3:] == ["--port=8899", "--no-browser", "--ServerApp.base_url=/x"]
