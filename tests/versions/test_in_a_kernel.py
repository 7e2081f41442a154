"""What a hosted notebook's user does first. `make test-versions` runs it on the oldest and newest sets."""

import json
import re
from pathlib import Path

import pytest
from real_kernel import Kernel

import lorakit as lk

pytestmark = [pytest.mark.slow, pytest.mark.full]
README = Path(__file__).parents[2] / "README.md"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(cwd=tmp_path_factory.mktemp("notebook"), env={"CUDA_VISIBLE_DEVICES": ""}) as running:
        running.run("import time, torch.distributed as dist, lorakit as lk\n%load_ext lorakit")
        yield running


def test_readme_example_runs_with_its_dashboard_and_no_warning(kernel):
    example = re.search(r"^```python\n(.*?)^```", README.read_text(), flags=re.MULTILINE | re.DOTALL)[1]
    cell = kernel.run(example, timeout=500)
    assert "1998-04-10" in cell.stdout and cell.stderr == ""
    assert "application/vnd.jupyter.widget-view+json" in cell.outputs[0]
    assert kernel.value("(run.status, len(run.metrics))") == ("finished", 60)


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("10 * lk.rank()", "[rank 0] 0\n[rank 1] 10"),
        ("'\u00e9;'  # ;", "'\u00e9;'"),
        ("('\u00e9'\n) ;  # It is hidden.", ""),
    ],
)
def test_ranks_cell_shows_its_last_expression(kernel, code, shown):
    assert kernel.run(f"%%ranks 2\n{code}").text == shown


def test_ranks_error_shows_its_line(kernel):
    cell = kernel.run("%%ranks 2\nshare = 1 / lk.rank()", check=False)
    assert cell.error == "RankError"
    assert "Rank 0 raised ZeroDivisionError" in cell.traceback and "share = 1 / lk.rank()" in cell.traceback


def test_note_of_an_error_is_shown_once(kernel):
    cell = kernel.run(
        "error = lk.ConfigError('no')\nerror.add_note('Try ' + 'this.')\nraise error", check=False
    )
    assert cell.traceback.count("Try this.") == 1


def test_stall_is_reported_with_each_ranks_line(kernel):
    cell = kernel.start("%%ranks 2 --stall-after 1\nif lk.rank():\n    time.sleep(600)\ndist.barrier()")
    kernel.until_printed(cell, "time.sleep(600)")
    assert re.search(r"rank 0 waits in barrier at .*, line 4, in <module>\n +dist.barrier\(\)", cell.stderr)
    kernel.interrupt()
    assert kernel.finish(cell).error == "KeyboardInterrupt"


def test_four_bits_train_sharded_as_in_one_process(kernel):
    kernel.run(
        """
base = lk.Pretrained(lk.bundled("tiny-decoder"), quantize="nf4")
data = lk.Data(lk.bundled("task/test.jsonl"), prompt="prompt", response="response")
exp = lk.Experiment(base, data, layout=lk.Layout(shard=2), steps=8, batch_size=8, lr=1e-2)
run = lk.train(exp)
""",
        timeout=300,
    )
    assert kernel.value("lk.verify(exp).ok", timeout=300)
    # Each rank holds half of a layer's rows, in a byte for every two weights.
    held = kernel.value(
        "run.shards().data.query('name.str.contains(\"0.mlp.up_proj.weight_codes\")').bytes.tolist()"
    )
    config = json.loads((lk.bundled("tiny-decoder") / "config.json").read_text())
    assert held == [config["intermediate_size"] * config["hidden_size"] // 4] * 2
    first, *_, last = kernel.value("run.metrics.loss.tolist()")
    assert last < first
