import time
from pathlib import Path

import pytest

from lorakit.compat.versions import release

pytestmark = pytest.mark.slow


def test_function_of_a_cell_runs_backward_and_can_be_redefined(kernel):
    source = """
def gradient():
    x = torch.ones(300, 300, requires_grad=True)
    ({} * x).sum().backward()
    print("done")
    return x.grad[0, 0].item()
values = lk.launch(gradient)"""
    for factor in (2, 3):
        cell = kernel.run(source.format(factor))
        assert sorted(cell.stdout.splitlines()) == ["[rank 0] done", "[rank 1] done"]
        assert kernel.value("values") == [factor] * 2


def test_class_of_a_cell_can_be_redefined_and_comes_back_as_itself(kernel):
    for number in (1, 2):
        kernel.run(f"scale = 10\nclass Thing:\n    def size(self): return {number} * scale")
        assert kernel.value("lk.launch(lambda: Thing().size())") == [number * 10] * 2
    kernel.run("thing = lk.launch(Thing)[0]\nscale = 100")
    assert kernel.value("(type(thing) is Thing, thing.size())") == (True, 200)


def test_traceback_shows_the_lines_of_the_cells(kernel):
    kernel.run("def divide(by):\n    return 12 / by")
    cell = kernel.run("lk.launch(lambda: divide(lk.rank()))", check=False)
    assert cell.error == "RankError"
    assert "Rank 0 raised ZeroDivisionError" in cell.traceback
    assert ", line 2, in divide\n    return 12 / by" in cell.traceback
    assert ("Cell In[" in cell.traceback) == (release("ipython") >= (8,))


def test_widget_that_a_function_drags_along_is_named(kernel):
    kernel.run("import ipywidgets\nslider = ipywidgets.IntSlider()\ndef read(): return slider.value")
    cell = kernel.run("lk.launch(read)", check=False)
    assert cell.error == "ConfigError"
    assert "`slider` (used by read), of type IntSlider" in cell.traceback


def test_edited_module_and_new_directory_take_effect(kernel):
    kernel.run("os.makedirs('elsewhere'); os.chdir('elsewhere')")
    module = Path(kernel.value("os.getcwd()"), "my_code.py")
    for answer in (1, 2):
        module.write_text(f"def answer(): return {answer}")
        kernel.run("import importlib; importlib.invalidate_caches(); import my_code")
        assert kernel.value("lk.launch(my_code.answer)") == [answer] * 2
        assert kernel.run("%%ranks 2\nmy_code.answer()").text == str(answer)
    kernel.run("os.chdir('..')")


@pytest.mark.parametrize("stuck", ["time.sleep(600)", "dist.barrier() if lk.rank() else time.sleep(600)"])
def test_interrupt_gives_the_cell_back(kernel, stuck):
    cell = kernel.start(f"lk.launch(lambda: print('started') or ({stuck}))")
    kernel.until(lambda: cell.stdout.count("started") == 2, cell=cell)
    kernel.interrupt()
    assert kernel.finish(cell, timeout=30).error == "KeyboardInterrupt"
    assert ("restarted" in cell.stderr) == ("barrier" in stuck)
    assert kernel.value("lk.launch(lambda: dist.barrier() or lk.rank())") == [0, 1]


def test_submitted_job_survives_interrupts_and_prints_in_its_own_cell(kernel, tmp_path):
    go = tmp_path / "go"
    submitting = kernel.run(f"""
def patient():
    while not os.path.exists({str(go)!r}):
        time.sleep(0.02)
    print("late words")
    return lk.rank()
ranks = lk.Ranks(2)
ranks.run(lk.rank)
job = ranks.submit(patient)""")
    for waiting in ("time.sleep(600)", "job.result()", "ranks.run(lk.rank)"):
        cell = kernel.start(f"print('waiting', flush=True); {waiting}")
        kernel.until_printed(cell, "ranks are busy" if "run" in waiting else "waiting")
        time.sleep(0.1)
        kernel.interrupt()
        assert kernel.finish(cell, timeout=30).error == "KeyboardInterrupt"
    unrelated = kernel.run(f"open({str(go)!r}, 'w').close()\nwhile not job.done(): time.sleep(0.02)")
    assert kernel.value("job.result()") == [0, 1]
    kernel.until(lambda: submitting.stdout.count("late words") == 2, timeout=30)
    assert unrelated.text == ""
    kernel.run("ranks.close()")


def test_hundred_thousand_lines_arrive_in_order_and_in_few_messages(kernel):
    cell = kernel.run("def chatter():\n    for n in range(50_000): print(n)\nlk.launch(chatter);")
    lines = cell.stdout.splitlines()
    for rank in (0, 1):
        label = f"[rank {rank}]"
        assert [line for line in lines if line.startswith(label)] == [f"{label} {n}" for n in range(50_000)]
    assert len(cell.messages) < 500


@pytest.mark.full
def test_gigabyte_result_comes_back_while_the_kernel_runs_other_cells(kernel):
    kernel.run("big = lk.Ranks(2)\njob = big.submit(lambda: torch.full((2**28,), lk.rank() + 1.0))")
    answered = 0
    while not kernel.value("job.done()", timeout=30):
        answered += 1
        time.sleep(0.1)
    assert answered > 3
    found = kernel.value("[(t.nbytes, t.min().item(), t.max().item()) for t in job.result()]")
    assert found == [(2**30, 1, 1), (2**30, 2, 2)]
    kernel.run("big.close(); del job")
