"""The views as a reader meets them: in JupyterLab and Notebook 7, in a browser."""

import json
import re
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

import lorakit as lk
from lorakit.views import page

pytestmark = pytest.mark.slow

TRAIN = """
import lorakit as lk

data = lk.Data(lk.bundled("task/train.jsonl"), eval=0.005, prompt="prompt", response="response")
exp = lk.Experiment(
    model=lk.bundled("tiny-decoder"), data=data, layout=lk.Layout(shard=2), steps=8, ema=0.9, samples=2
)
run = lk.train(exp, "first", device="cpu")
"""
VIEWS = ["run.shards()", "run.gradients()", "run.drift()", "run.timeline()", "run.memory()", "run.updates()"]
TABS = {
    "shards": "Each of 2 ranks holds",
    "gradients": "own gradients agree",
    "drift": "the EMA trails",
    "timeline": " took ",
    "memory": "A rank holds",
    "loss": "The loss ",
}
ENDLESS = """
import time, torch, lorakit as lk

def loss(model, batch):
    time.sleep(0.05)
    return model(batch).square().mean()

exp = lk.Experiment(
    model=lambda: torch.nn.Sequential(torch.nn.Linear(4, 4)), data=list(torch.randn(16, 4)), loss=loss,
    layout=lk.Layout(shard=2), steps=100_000, ema=0.9,
)
"""
OTHER_CELL = "import os, time\nwhile not os.path.exists('go on'):\n    time.sleep(0.1)\nos.remove('go on')"
SNAPSHOT = re.compile(r"^snapshot of \d+ \w+ \d{4}, [\d:]+ \S+ · step [\d,]+ of 100,000 · loss ")
SMALLEST_TEXT = """area => Math.min(...[...area.querySelectorAll('.lk text, .lk-note, .lk-key')]
    .filter(text => text.checkVisibility())
    .map(text => parseFloat(getComputedStyle(text).fontSize) * (text.getScreenCTM?.().d || 1)))"""


@pytest.fixture(scope="module")
def trained(lab):
    lab.open("views.ipynb", [TRAIN, *VIEWS, "run.report('report.html')", OTHER_CELL])
    for code in ("lk.train(", *VIEWS, "run.report("):
        lab.cell(code).start().finish()


def slide_to_start(cell):
    track = cell.area.locator(":is(.noUi-target, .ui-slider):visible")
    handle = track.locator(".noUi-handle, .ui-slider-handle")
    handle.drag_to(track, target_position={"x": 0, "y": 2}, force=True)


def visit_tabs(cell):
    for tab, title in TABS.items():
        cell.tab(tab)
        expect(cell.title).to_contain_text(title)


def test_dashboard_outlives_its_run_and_fits_a_laptop(lab, trained):
    training = lab.cell("lk.train(")
    expect(training.status).to_contain_text(re.compile(r"finished · step 8 of 8 · loss .* tokens/s.*first"))
    expect(training.stop).to_be_hidden()
    expect(training.static).to_be_hidden()
    room = lab.page.locator(".jp-Notebook").bounding_box()["height"]
    heights = {}
    for tab, title in (TABS | {"samples": "of 2 answers"}).items():
        training.tab(tab)
        expect(training.title).to_contain_text(title)
        heights[tab] = training.live.bounding_box()["height"]
    assert max(heights.values()) <= room, heights
    labels = training.live.locator(".lk-tabs label")
    assert (
        labels.evaluate_all("all => all.map(label => label.scrollWidth - label.clientWidth)")
        == [0] * labels.count()
    )


def test_worst_tensor_is_a_click_away_and_cells_have_tips(lab, trained):
    cell = lab.cell("run.gradients()")
    worst = cell.live.locator("tr[data-pick]:visible td:nth-child(2)").first
    name = worst.inner_text()
    worst.click()
    expect(cell.live.locator("select")).to_have_value(name)
    box = cell.live.locator(".lk-tips path:visible", has_text="layers.0.mlp.up_proj.lora_B")
    expect(box).to_contain_text("cosine")
    box.click(position={"x": 2, "y": 2})
    expect(cell.live.locator("select")).to_have_value("model.layers.0.mlp.up_proj.lora_B")
    expect(cell.live).to_contain_text("norm of model.layers.0.mlp.up_proj.lora_B", use_inner_text=True)


def test_busy_kernel_swaps_the_slider_for_saved_steps_and_then_catches_up(lab, trained):
    training = lab.cell("lk.train(")
    training.tab("drift")
    controls = training.live.locator(".lk-controls:visible")
    expect(controls).to_contain_text("step8")
    other = lab.cell("go on").start()
    lab.until(f"{lab.kernel}.status == 'busy'")
    training.tab("drift")
    training.title.click()
    expect(controls).to_have_count(0)
    training.button("step 1").check()
    expect(training.title).to_contain_text("Step 1:")
    (lab.folder / "go on").touch()
    other.finish()
    expect(controls).to_contain_text("step1")
    expect(training.title).to_contain_text("Step 1:")


def test_views_follow_the_theme(lab, trained):
    label = lab.cell("run.drift()").live.locator("text", has_text="up_proj").first
    for theme, colour in (("Dark", r"rgba?\(255, 255, 255"), ("Light", r"rgba?\(0, 0, 0")):
        lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(label).to_have_css("fill", re.compile(colour))
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)


def test_panels_reflow_in_half_a_window_and_stay_readable(lab, trained):
    lab.page.set_viewport_size({"width": 683, "height": 768})
    try:
        for code in VIEWS:
            area = lab.cell(code).area
            lab.until("document.querySelector('.jp-Notebook').clientWidth < 683")
            pictures = area.locator("svg[role=img]:visible").all()
            assert pictures and all(len(picture.get_attribute("aria-label")) > 30 for picture in pictures)
            assert max(box["x"] + box["width"] for box in (each.bounding_box() for each in pictures)) < 683
            assert area.evaluate(SMALLEST_TEXT) >= 11
    finally:
        lab.page.set_viewport_size({"width": 1366, "height": 768})


@pytest.mark.full
def test_controls_move_the_picture_after_a_reload(lab, trained):
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    lab.open("views.ipynb")
    cell = lab.cell("run.drift()")
    expect(cell.live.locator(".lk-title:visible")).to_contain_text("Step 8:")
    slide_to_start(cell)
    expect(cell.title).to_contain_text("Step 1:")
    cell = lab.cell("run.shards()")
    cell.live.get_by_role("button", name="optimizer").click()
    expect(cell.title).to_contain_text("of optimizer state")


def test_reopened_notebook_has_tabs_and_steps_with_no_kernel(lab, trained):
    lab.save_and_shut_down()
    lab.open("views.ipynb")
    training, drift = lab.cell("lk.train("), lab.cell("run.drift()")
    expect(training.status).to_contain_text("finished · step 8 of 8")
    visit_tabs(training)
    training.tab("gradients")
    for row in (2, 0, 3):  # The last row leads back to the whole model.
        name = training.area.locator("tr[data-pick]:visible td:nth-child(2)").nth(row)
        name.click()
        heading = re.compile(f"norm of (the )?{name.inner_text()}")
        expect(training.area).to_contain_text(heading, use_inner_text=True)
    for step in (8, 1):
        drift.button(f"step {step}").check()
        expect(drift.title).to_contain_text(f"Step {step}:")
    assert "model not found" not in lab.page.locator(".jp-Notebook").inner_text()
    expect(lab.page.locator(".jp-OutputArea img:visible")).to_have_count(0)
    lab.save_and_shut_down()
    assert lab.outside_requests == []


@pytest.mark.full
def test_untrusted_notebook_has_one_picture_for_each_view(lab, trained):
    notebook = nbformat.read(lab.folder / "views.ipynb", as_version=4)
    notebook.metadata["from"] = "someone else"  # Its signature no longer fits.
    nbformat.write(notebook, lab.folder / "untrusted.ipynb")
    assert max(len(json.dumps(cell.outputs)) for cell in notebook.cells) < 1e6
    lab.open("untrusted.ipynb")
    for code in ("lk.train(", *VIEWS):
        cell = lab.cell(code)
        expect(cell.area.locator("img:visible")).to_have_count(1)
        assert len(cell.area.locator("img").get_attribute("alt")) > 20
        assert len(cell.area.inner_text()) < 300
    lab.save_and_shut_down()


@pytest.mark.full
def test_html_export_and_report_switch_steps_and_lead_to_the_worst(lab, trained):
    export = [sys.executable, "-m", "nbconvert", "--to", "html", "views.ipynb"]
    subprocess.run(export, cwd=lab.folder, check=True, capture_output=True)
    for file in ("views.html", "report.html"):
        lab.page.goto((lab.folder / file).as_uri())
        lab.page.locator(".lk-tabs").get_by_label("gradients", exact=True).check()
        gradients = lab.page.locator(".lk-frames:visible", has_text="own gradients agree").first
        gradients.get_by_label("step 1", exact=True).check()
        expect(gradients.locator(".lk-title:visible")).to_contain_text("Step 1:")
        gradients.get_by_label("step 8", exact=True).check()
        gradients.locator("tr[data-pick]:visible").first.click()
        assert "norm of the whole model" not in gradients.inner_text()


def test_player_steps_and_plays_and_keeps_its_place_when_it_is_drawn_again(lab):
    def drawn(word):
        frames = "".join(f"<p {page.during(at)}>{word} {at}</p>" for at in range(4))
        return page.player(f"{frames}<p {page.during(1, 2)}>middle</p>", 4, seconds=0.05)

    lab.page.goto("about:blank")
    lab.page.set_content(f"{page.HEAD}<div class='lk lk-view'>{drawn('old')}</div>")
    shown = lab.page.locator("p:visible")
    expect(shown).to_have_text(["old 0"])
    lab.page.get_by_label("Next").click()
    expect(shown).to_have_text(["old 1", "middle"])
    lab.page.locator(".lk-view").evaluate("(view, html) => view.innerHTML = html", drawn("new"))
    expect(shown).to_have_text(["new 1", "middle"])
    lab.page.get_by_role("button", name="Play").click()
    expect(shown).to_have_text(["new 3"])
    expect(lab.page.locator(".lk-transport")).to_contain_text(re.compile(r"Play.*4 / 4"))
    lab.page.get_by_label("Position").press("ArrowLeft")
    expect(shown).to_have_text(["new 2", "middle"])


def start_endless(lab, app, name, cells):
    """Start the first of `cells`, and wait until its dashboard has every tab."""
    lab.open(f"{name}.ipynb", [ENDLESS, *cells], app)
    lab.cell("import time").start().finish()
    cell = lab.cell(cells[0]).start()
    expect(cell.status).to_contain_text(re.compile(r"running · step [\d,]+ of 100,000 · .* left"))
    visit_tabs(cell)
    return cell


def until_snapshot_has_every_tab(cell):
    for title in TABS.values():
        expect(cell.static).to_contain_text(title)


def assert_snapshot(cell, name):
    expect(cell.status).to_have_text(SNAPSHOT)
    expect(cell.status).to_contain_text(re.compile(rf"lk.Run\('/.*/{name}'\).dashboard\(\).*stop\(\)"))
    expect(cell.stop).to_be_hidden()
    visit_tabs(cell)
    assert not re.search("running|left|widget", cell.area.inner_text())


@pytest.mark.parametrize("app", ["lab", pytest.param("notebook", marks=pytest.mark.full)])
def test_plain_run_stops_at_a_double_click_and_is_a_snapshot_after_a_reload(lab, app):
    name = f"plain-{app}"
    train = f"run = lk.train(exp, '{name}', device='cpu', resume=True)"
    first = start_endless(lab, app, name, [f"{train}  # Begin.", f"{train}  # Go on."])
    expect(first.title).not_to_have_text(first.title.inner_text())
    expect(first.live.locator(".lk-controls:visible")).to_have_count(0)
    lab.trust()
    first.stop.dblclick()
    first.finish()
    expect(first.status).to_contain_text("stopped")
    run = lk.Run(lab.folder / name)
    assert run.status == "stopped" and run.checkpoints[-1] == len(run.metrics)

    until_snapshot_has_every_tab(resumed := lab.cell("Go on").start())
    lab.save_and_reload()
    assert_snapshot(resumed, name)
    lab.command("notebook:interrupt-kernel")
    expect(resumed.status).to_contain_text("stopped")  # The free kernel brings the widget back.
    visit_tabs(resumed)
    lab.save_and_shut_down()
    lab.open(f"{name}.ipynb", app=app)
    assert_snapshot(resumed, name)
    expect(first.status).to_contain_text("stopped")
    lab.save_and_shut_down()


@pytest.mark.full
@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_background_run_goes_on_after_a_reload_and_is_a_snapshot_without_its_kernel(lab, app):
    name = f"background-{app}"
    cell = start_endless(lab, app, name, [f"run = lk.train(exp, '{name}', device='cpu', wait=False)"])
    until_snapshot_has_every_tab(cell)
    lab.save_and_reload()
    expect(cell.status).to_contain_text("running")
    visit_tabs(cell)
    expect(cell.title).not_to_have_text(cell.title.inner_text())
    expect(cell.stop).to_be_visible()
    lab.save_and_shut_down()
    assert_snapshot(cell, name)
    expect(cell.live.locator(".lk-controls:visible")).to_have_count(0)
    lab.open(f"{name}.ipynb", app=app)
    assert_snapshot(cell, name)
    lab.save_and_shut_down()


@pytest.mark.full
def test_trainer_goes_past_its_plan_rewinds_and_closes_early(lab):
    begin = "trainer = lk.Trainer(exp.replace(steps=4), 'steered', device='cpu')"
    cells = [
        begin,
        "trainer.train(2)\ntrainer.save()\ntrainer.train(4)",
        "trainer.rewind(2)",
        "trainer.close()",
    ]
    lab.open("trainer.ipynb", [ENDLESS, *cells])
    for code in ("import time", *cells[:2]):
        lab.cell(code).start().finish()
    cell = lab.cell(begin)
    expect(cell.status).to_contain_text("idle · step 6, past the 4 planned")
    cell.tab("drift")
    expect(cell.title).to_contain_text("Step 6:")
    lab.cell("rewind").start().finish()
    expect(cell.status).to_contain_text("idle · step 2 of 4")
    expect(cell.live).not_to_contain_text("Step 6", timeout=2000)
    expect(cell.title).to_contain_text("Step 2:")
    expect(cell.static).not_to_contain_text("Step 6")
    lab.cell("close()").start().finish()
    expect(cell.status).to_contain_text("ended early · step 2 of 4")
    lab.save_and_shut_down()


@pytest.mark.full
def test_background_run_stops_from_a_second_dashboard_and_during_a_wait(lab):
    start = "run = lk.train(exp, 'background', device='cpu', wait=False)"
    again = "run = lk.train(exp, 'background', device='cpu', wait=False, resume=True)"
    anew = "lk.train(exp.replace(steps=1), 'background', device='cpu', overwrite=True)"
    lab.open("stop.ipynb", [ENDLESS, start, "lk.Run('background').dashboard()", again, "run.wait()", anew])
    lab.cell("import time").start().finish()
    training, second = lab.cell(start).start().finish(), lab.cell(".dashboard()").start().finish()
    expect(second.status).to_contain_text(re.compile(r"running · step \d+ of 100,000 · .* left"))
    second.stop.click()
    for cell in (training, second):
        expect(cell.status).to_contain_text("stopped")
    run = lk.Run(lab.folder / "background")
    steps = len(run.metrics)
    assert run.status == "stopped" and run.gradients().data["step"].max() == steps

    resumed = lab.cell("resume=True").start().finish()
    assert "has not finished a step" not in resumed.live.inner_text()
    expect(resumed.status).not_to_contain_text(f"step {steps} of")
    lab.cell("run.wait()").start()
    expect(resumed.stop).to_have_attribute("data-commandlinker-command", "notebook:interrupt-kernel")
    resumed.stop.click()
    lab.page.get_by_role("button", name="Run Once").click()  # JupyterLab asks, as a cell is yet to be run.
    expect(resumed.status).to_contain_text("stopped")
    assert run.status == "stopped"

    lab.cell("overwrite=True").start().finish()
    training.tab("drift")
    expect(training.title).to_contain_text(f"Step {steps}:")
    lab.save_and_shut_down()


@pytest.mark.full
def test_ranks_cell_draws_views_and_says_where_an_interrupt_found_each_rank(lab):
    last = "%%ranks 2\nmodel = lk.parallelize(torch.nn.Linear(4, 5), lk.Layout(shard=2))\nlk.shards(model)"
    shown = "%%ranks 2\ndisplay(lk.shards(model))\npass"
    hung = "%%ranks 2\nprint('begun')\nif lk.rank():\n    time.sleep(999)\nelse:\n    time.sleep(888)"
    wrong = "def build():\n    return lk.LoRA(rank=0)\nbuild()"
    lab.open(
        "magic.ipynb", ["%load_ext lorakit\nimport time, torch, lorakit as lk", last, shown, hung, wrong]
    )
    lab.cell("%load_ext").start().finish()
    for code in ("lk.parallelize", "display("):
        cell = lab.cell(code).start().finish()
        expect(cell.title).to_have_text("Each of 2 ranks holds 40 B to 60 B of the 100 B of weights")
    cell.area.locator("select").select_option("bias")
    expect(cell.live.locator("text:visible", has_text="5, float32")).to_be_visible()

    cell = lab.cell("begun").start()
    for rank in (0, 1):
        expect(cell.area).to_contain_text(f"[rank {rank}] begun")
    lab.command("notebook:interrupt-kernel")
    expect(cell.area).to_contain_text(
        re.compile(r"rank 0.*sleep\(888\).*rank 1.*sleep\(999\).*Interrupt", re.I | re.S)
    )
    error = lab.cell("build()").start()
    expect(error.area).to_contain_text(re.compile(r"in build.*ConfigError: ", re.S))
    assert ".py" not in error.area.inner_text() + cell.area.inner_text()
    lab.save_and_shut_down()
