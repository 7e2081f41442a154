"""The views as a reader meets them: in JupyterLab, in a browser."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

import lorakit as lk

pytestmark = pytest.mark.slow

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "00_quickstart.ipynb"
VIEWS = ["run.shards()", "run.gradients()", "run.drift()", "run.timeline()", "run.memory()"]
RECORD_PICTURES = """() => {
    window.seen = new Set();
    const look = () => document.querySelectorAll('.jp-OutputArea img').forEach(img => seen.add(img.src));
    new MutationObserver(look).observe(document.body, {childList: true, subtree: true});
}"""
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


@pytest.fixture(scope="module")
def quickstart(lab):
    """The quickstart, with a cell for each view that it lacks, run to its end. How many curves it showed."""
    notebook = nbformat.read(QUICKSTART, as_version=4)
    sources = [cell.source for cell in notebook.cells]
    notebook.cells += [nbformat.v4.new_code_cell(view) for view in VIEWS if view not in sources]
    nbformat.write(notebook, lab.folder / "quickstart.ipynb")
    lab.open("quickstart.ipynb")
    lab.page.evaluate(RECORD_PICTURES)
    code = [index for index, cell in enumerate(notebook.cells) if cell.cell_type == "code"]
    for cell in (notebook.cells[index] for index in code):
        lab.cell(cell.source).start().finish()
        if "lk.train(" in cell.source:
            curves = lab.page.evaluate("seen.size")
    return curves


def change_picture(cell, action, caption):
    before = cell.pictures.get_attribute("src")
    action()
    found = cell.caption(caption)
    expect(cell.pictures).not_to_have_attribute("src", before)
    return found


def test_curve_grows_in_one_picture_and_the_tabs_outlive_the_run(lab, quickstart):
    training = lab.cell("lk.train(")
    assert quickstart >= 2
    expect(training.pictures).to_have_count(1)
    expect(training.area).to_contain_text(re.compile(r"finished · step (\d+) of \1 · loss .* tokens/s"))
    expect(training.area.get_by_role("button", name="Stop")).to_be_hidden()
    change_picture(training, training.area.get_by_role("button", name="memory").click, "A rank holds")
    change_picture(training, training.area.get_by_role("button", name="loss").click, "Loss went from")


def test_slider_moves_the_view_to_another_step(lab, quickstart):
    cell = lab.cell("run.gradients()")
    assert not cell.caption().startswith("Step 1:")
    track = cell.area.locator(".noUi-target")
    change_picture(
        cell,
        lambda: cell.area.locator(".noUi-handle").drag_to(
            track, target_position={"x": 0, "y": 2}, force=True
        ),
        "^Step 1:",
    )


def test_picking_a_parameter_and_a_state_redraws_the_shards(lab, quickstart):
    cell = lab.cell("run.shards()")
    change_picture(cell, lambda: cell.area.locator("select").select_option("model.embed_tokens.weight"), "")
    change_picture(cell, cell.area.get_by_role("button", name="optimizer").click, "of optimizer state")


def test_saved_notebook_shows_every_view_without_its_kernel_and_as_html(lab, quickstart):
    cells = ["lk.train(", *VIEWS]
    live = [lab.cell(code).pictures.get_attribute("src") for code in cells]
    lab.save_and_shut_down()
    lab.open("quickstart.ipynb")
    for code, source in zip(cells, live, strict=True):
        expect(lab.cell(code).pictures).to_be_visible()
        assert lab.cell(code).pictures.get_attribute("src") == source
    lab.save_and_shut_down()
    assert lab.outside_requests == []

    export = [sys.executable, "-m", "nbconvert", "--to", "html", "quickstart.ipynb"]
    subprocess.run(export, cwd=lab.folder, check=True, capture_output=True)
    lab.page.goto((lab.folder / "quickstart.html").as_uri())
    drawn = lab.page.evaluate(
        "[...document.images].filter(img => img.naturalWidth && img.width).map(img => img.src)"
    )
    assert set(live) <= {source.replace("%0A", "") for source in drawn}


def test_run_in_the_background_updates_its_own_cell_until_stop_is_pressed(lab):
    start = "run = lk.train(exp, 'background', device='cpu', wait=False)"
    lab.open(
        "stop.ipynb",
        [ENDLESS, start, "print('another', 'cell')", "busy = lk.train(exp, 'busy', device='cpu')"],
    )
    lab.cell("import time").start().finish()
    training = lab.cell("wait=False").start().finish()
    other = lab.cell("another").start().finish()
    expect(training.area).to_contain_text(re.compile(r"running · step \d+ of 100,000 · .* left"))
    first = training.caption()
    change_picture(training, lambda: None, f"^(?!{re.escape(first)}$)")
    change_picture(training, training.area.get_by_role("button", name="drift").click, "the EMA trails")
    assert other.area.inner_text().strip() == "another cell"
    training.area.get_by_role("button", name="Stop").click()
    expect(training.area).to_contain_text("stopped")
    run = lk.Run(lab.folder / "background")
    assert run.status == "stopped"
    assert run.gradients().data["step"].max() == len(run.metrics)
    expect(training.area).to_contain_text(f"step {len(run.metrics):,} of 100,000")

    # A busy kernel hears no click, so that dashboard offers no button.
    busy = lab.cell("busy =").start()
    busy.caption("Loss")
    expect(busy.area.get_by_text("Interrupt the kernel to stop and save")).to_be_visible()
    expect(busy.area.get_by_role("button", name="Stop")).to_be_hidden()
    lab.command("notebook:interrupt-kernel")
    busy.finish()
    assert lk.Run(lab.folder / "busy").status == "stopped"
    lab.save_and_shut_down()


def test_ranks_cell_shows_the_shards_of_a_live_model_once(lab):
    on_ranks = (
        "%%ranks 2\nmodel = lk.parallelize(torch.nn.Linear(4, 5), lk.Layout(shard=2))\nlk.shards(model)"
    )
    lab.open("magic.ipynb", ["%load_ext lorakit\nimport torch, lorakit as lk", on_ranks])
    lab.cell("%load_ext").start().finish()
    cell = lab.cell("%%ranks").start().finish()
    assert cell.caption() == "Each of 2 ranks holds 40 B to 60 B of the 100 B of weights"
    change_picture(cell, lambda: cell.area.locator("select").select_option("bias"), "")
    lab.save_and_shut_down()
