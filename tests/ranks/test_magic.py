import pytest

pytestmark = pytest.mark.slow


def on_ranks(kernel, code, **options):
    return kernel.run(f"%%ranks 2\n{code}", **options)


def test_sharded_model_lasts_from_cell_to_cell(kernel):
    on_ranks(
        kernel,
        "from torch.distributed.fsdp import fully_shard\n"
        "net = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()))",
    )
    on_ranks(kernel, "net(torch.ones(4)).sum().backward()\nrows = len(net[0].weight.grad.to_local())")
    assert kernel.value("lk.fetch('rows')") == [2, 1]


def test_different_values_stand_side_by_side_and_equal_ones_show_once(kernel):
    (different,) = on_ranks(kernel, "f'<{lk.rank()}>'").outputs
    assert different["text/plain"] == "[rank 0] '<0>'\n[rank 1] '<1>'"
    assert all(part in different["text/html"] for part in ("display:flex", "rank 1", "&lt;1&gt;"))
    assert on_ranks(kernel, "6 * 7").outputs == [{"text/plain": "42"}]
    assert on_ranks(kernel, "6 * 7;").outputs == on_ranks(kernel, "None").outputs == []
    assert on_ranks(kernel, "7 if lk.rank() else None").text == "[rank 1]\n\n7"


@pytest.mark.parametrize(
    ("method", "value", "kind"),
    [
        ("_repr_html_", "'<b>x</b>'", "text/html"),
        ("_repr_png_", "b'\\x89PNG\\r\\n\\x1a\\n'", "image/png"),
        ("_repr_mimebundle_", "{'text/markdown': '*x*'}", "text/markdown"),
    ],
)
def test_rich_output_comes_through(kernel, method, value, kind):
    cell = on_ranks(kernel, f"class Rich:\n    def {method}(self, **_): return {value}\nRich()")
    assert [kind in bundle for bundle in cell.outputs] == [True]


def test_figures_come_through(kernel):
    drawn = on_ranks(kernel, "import matplotlib.pyplot as plt\nplt.plot([0, lk.rank()]);")
    assert len({bundle["image/png"] for bundle in drawn.outputs}) == 2
    (same,) = on_ranks(kernel, "figure, axes = plt.subplots()\nfigure").outputs
    assert "image/png" in same
    (both,) = on_ranks(kernel, "axes.set_title(lk.rank())\nfigure").outputs
    assert both["text/html"].count("data:image/png;base64,") == 2


def test_value_can_ask_to_be_shown_by_the_kernel(kernel):
    kernel.run(
        "class Live:\n    shown_by_kernel = True\n"
        "    def __init__(self): self.rank = lk.rank()\n"
        "    def __repr__(self): return f'of rank {self.rank} in {os.getpid()}'"
    )
    assert on_ranks(kernel, "Live()").text == f"of rank 0 in {kernel.value('os.getpid()')}"


def test_kernel_name_is_sent_once_and_again_when_it_changed(kernel):
    kernel.run("layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False); layer.weight.fill_(1)")
    on_ranks(kernel, "layer.weight += 10")
    assert on_ranks(kernel, "layer.weight.item()").text == "11.0"
    kernel.run("layer.weight += 1")
    assert on_ranks(kernel, "layer.weight.item()").text == "2.0"


def test_function_of_an_earlier_cell_sees_the_kernels_new_value(kernel):
    kernel.run("rate = 1")
    on_ranks(kernel, "def twice(): return 2 * rate")
    kernel.run("rate = 4")
    assert on_ranks(kernel, "twice()").text == "8"


def test_names_sent_together_keep_what_they_share(kernel):
    kernel.run("small = torch.nn.Linear(1, 1); sgd = torch.optim.SGD(small.parameters())")
    assert on_ranks(kernel, "sgd.param_groups[0]['params'][0] is small.weight").text == "True"


def test_ranks_own_name_hides_the_kernels_until_that_is_rebound(kernel):
    kernel.run("import threading\nmine = threading.Lock()")
    refused = on_ranks(kernel, "mine", check=False)
    assert refused.error == "ConfigError" and "`mine`, of type lock" in refused.traceback
    assert on_ranks(kernel, "mine = 5\nmine").text == "5"
    kernel.run("mine = lk.fetch('mine')")
    assert on_ranks(kernel, "mine").text == "5"
    kernel.run("mine = 6")
    assert on_ranks(kernel, "mine").text == "6"


def test_typo_is_shown_once_with_its_line_and_keeps_the_namespace(kernel):
    cell = on_ranks(kernel, "kept = lk.rank()\ndisplay('so far')\nkpet + 1", check=False)
    assert cell.error == "RankError"
    assert cell.traceback.count("line 4, in <module>\n    kpet + 1") == 1
    assert cell.outputs == [{"text/plain": "'so far'"}]
    assert on_ranks(kernel, "kept = (", check=False).error == "SyntaxError"
    assert kernel.value("lk.fetch('kept')") == [0, 1]


def test_interrupt_keeps_the_namespace(kernel):
    cell = kernel.start("%%ranks 2\nbefore = 1\nprint('started')\ntime.sleep(600)")
    kernel.until(lambda: cell.stdout.count("started") == 2, cell=cell)
    kernel.interrupt()
    assert kernel.finish(cell, timeout=30).error == "KeyboardInterrupt"
    assert kernel.value("lk.fetch('before')") == [1, 1]


@pytest.mark.parametrize("when", ["in a cell", "while idle"])
def test_lost_namespace_is_announced_and_its_names_say_why(kernel, when):
    kernel.run("constant, total = 3, len('" + when + "')")
    on_ranks(kernel, "total += constant\npid = os.getpid()")
    if when == "in a cell":
        announced = on_ranks(kernel, "os._exit(1)", check=False)
    else:
        kernel.run("import psutil; victim = psutil.Process(lk.fetch('pid')[0]); victim.kill(); victim.wait()")
        announced = on_ranks(kernel, "pass")
    assert "restarted, and their variables are gone" in announced.text
    assert on_ranks(kernel, "constant").text == "3"
    for cell in (on_ranks(kernel, "total", check=False), kernel.run("lk.fetch('total')", check=False)):
        assert "The ranks had `total`, but they were restarted" in cell.traceback
    assert on_ranks(kernel, "total = 0\ntotal").text == "0"


def test_launch_has_workers_of_its_own(kernel):
    on_ranks(kernel, "torch.manual_seed(1)\nif lk.rank(): pid_of_one = os.getpid()")
    kernel.run("lk.launch(os._exit, 1)", check=False)
    assert on_ranks(kernel, "torch.initial_seed()").text == "1"
    assert kernel.value("lk.fetch('pid_of_one')")[0] is None
    assert "No rank has `unheard_of`" in kernel.run("lk.fetch('unheard_of')", check=False).traceback


def test_options(kernel):
    assert kernel.run("%%ranks 1 --device cpu --stall-after 5\nlk.world_size()").text == "1"
    assert "--device auto|cpu|cuda" in kernel.run("%%ranks two\npass", check=False).traceback
    assert 'device="cpu"' in kernel.run("%%ranks 2 --device cuda\npass", check=False).traceback


def test_cell_that_remakes_a_lost_name_from_the_kernels_can_be_run_again(kernel):
    kernel.run("width = 8")
    on_ranks(kernel, "width //= 2")
    on_ranks(kernel, "os._exit(1)", check=False)
    assert "Run this cell once more" in on_ranks(kernel, "width //= 2\nwidth", check=False).traceback
    assert on_ranks(kernel, "width //= 2\nwidth").text == "4"


def test_name_that_never_arrived_is_sent_again(kernel):
    kernel.run("class Trap:\n    def __reduce__(self): return int, ('x',)\ntrap, innocent = Trap(), 1")
    assert on_ranks(kernel, "trap, innocent", check=False).error == "RankError"
    assert on_ranks(kernel, "innocent").text == "1"


def test_latest_assignment_wins_wherever_it_was_made(kernel):
    kernel.run("import datetime\nlr = 1")
    on_ranks(kernel, "lr")
    kernel.run("lr = 2")
    on_ranks(kernel, "from datetime import datetime\nlr = 5")
    assert kernel.value("lk.fetch('lr')") == [5, 5]
    assert on_ranks(kernel, "lr, datetime.max.year").text == "(5, 9999)"


def test_module_that_the_ranks_imported_follows_its_file(kernel):
    kernel.run("from pathlib import Path\nPath('their_code.py').write_text('ANSWER = 1')")
    on_ranks(kernel, "import their_code")
    kernel.run("Path('their_code.py').write_text('ANSWER = 2')")
    assert on_ranks(kernel, "their_code.ANSWER").text == "2"
