"""What the replay says and draws. tests/recording/test_holdings.py checks its bytes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from recorded_run import train

import lorakit as lk
from lorakit.storage.folder import RunFolder
from lorakit.views import page
from lorakit.views.replay.events import MeasuredEvents
from lorakit.views.replay.scene import COLUMN, PAINTS, Scene
from lorakit.views.replay.view import Replay

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = FIXTURES / "replay-format-1"


def filled(scene, event, row, paint, lane):
    """By rank, where the bar of this paint begins and ends, as shares of its lane."""
    left, width = scene.lanes[lane]
    shown = (bars for bars in scene.bars if bars.first < event <= bars.last + 1)
    extents = [each for bars in shown if (bars.row, bars.paint) == (row, paint) for each in bars.extents]
    return [tuple(round((x % COLUMN - left) / width, 3) for x in each[::2]) for each in extents]


def test_stored_replay_opens_whole():
    """The fixture is two steps of `recorded_run.train(path, replicate=2, shard=2)`, with 3 blocks."""
    view = lk.Run(STORED).replay()
    assert set(view.data["step"]) == {1, 2} and set(view.data["rank"]) == {0, 1, 2, 3}
    # A block has 42 frozen numbers and 24 in its adapter, of 4 bytes each.
    assert view.events().query("module == 'blocks.2'").sentence.tolist() == [
        "All-gather: each rank fetches the other shards of block 2, to make a copy of 264 B.",
        "Forward: each rank computes block 2, and keeps 128 B of activations for backward.",
        "Free: each rank drops its 264 B copy of block 2, and keeps its own 132 B.",
        "All-gather: each rank fetches the other shards of block 2 again, to make a copy of 264 B.",
        "Backward: each rank goes back through block 2, releases 128 B of activations "
        "and makes 96 B of gradients.",
        "Free: each rank drops its 264 B copy of block 2, and keeps its own 132 B.",
        "Reduce-scatter: the ranks of each shard group average 96 B of gradients for block 2, "
        "and each keeps only its share of 48 B.",
        "All-reduce: the ranks that hold the same shard average their 48 B of gradients for block 2.",
    ]
    assert "creates its 288 B of state" in view.events(step=1).query("kind == 'optimizer'").sentence.item()


def test_shards_fill_and_empty_and_gradients_shrink_to_their_shard():
    scene = Scene(MeasuredEvents(RunFolder(STORED).log("replay").last()))
    events = lk.Run(STORED).replay().events().query("module == 'blocks.2'").event
    gather, _, free, _, backward, _, scatter, reduce = events
    halves, wholes = [(0, 0.5), (0.5, 1)] * 2, [(0, 1)] * 4
    assert filled(scene, 1, 2, "weights", "weights") == halves
    gathered = [filled(scene, at, 2, "gathered", "weights") for at in (gather - 1, gather, free)]
    assert gathered == [[], wholes, []]
    own = [
        filled(scene, at, 2, "unaveraged", "gradients") for at in (backward - 1, backward, scatter, reduce)
    ]
    assert own == [[], wholes, halves, []]
    assert filled(scene, reduce, 2, "gradients", "gradients") == halves
    # The all-gather stays inside each pair of ranks, and the all-reduce joins the pairs.
    assert [len(scene.focus(at - 1).arrows) for at in (gather, free, reduce)] == [2, 0, 3]


def test_run_of_an_earlier_release_says_that_it_has_no_replay():
    view = lk.Run(FIXTURES / "run-format-1" / "run").replay()
    assert repr(view).startswith("This run has no replay. It was recorded by an earlier release")
    assert view.data.empty and "earlier release" in view.html()
    with pytest.raises(lk.ConfigError, match="earlier release"):
        view.events()


def test_activations_that_could_not_be_counted_are_not_said_to_be_nothing(tmp_path):
    with torch.autograd.graph.save_on_cpu():
        view = Replay(train(tmp_path, steps=1))
    assert view.text(event=2).splitlines()[1] == "Forward: the rank computes block 0."
    assert "Activations weren't counted" in view.text()


def test_event_outside_the_step_is_refused_with_its_range():
    view = lk.Run(STORED).replay()
    with pytest.raises(lk.ConfigError, match=f"no event 0. Give a number from 1 to {len(view.events())}"):
        view.figure(event=0)


def test_rank_with_an_empty_shard_still_gathers_the_whole_block():
    row = RunFolder(STORED).log("replay").last()
    start = row["ranks"][1][0]
    start[2] = [change for change in start[2] if change[0] != 1]
    scene = Scene(MeasuredEvents(row))
    assert len(filled(scene, 2, 0, "weights", "weights")) == 3
    assert len(filled(scene, 2, 0, "gathered", "weights")) == 4


@pytest.mark.full
def test_eighty_blocks_on_eight_ranks_fit_a_notebook(ranks_of, tmp_path):
    folder = ranks_of(8).run(lambda: train(tmp_path, steps=1, blocks=80, shard=8))[0]
    html = Replay(folder).html()
    assert html.count("All-gather:") == 160 and len(json.dumps(html)) < page.NOTEBOOK_BYTES * 0.7


@pytest.mark.slow
def test_report_steps_and_plays_with_no_kernel(lab, tmp_path):
    from playwright.sync_api import expect

    run = lk.Run(shutil.copytree(STORED, tmp_path / "run"))
    sentences = run.replay().events().sentence.tolist()
    lab.page.set_viewport_size({"width": 380, "height": 800})
    lab.page.goto(run.report(tmp_path / "report.html").as_uri())
    lab.page.get_by_label("replay", exact=True).check()
    player = lab.page.locator("lk-player:visible")
    said = player.locator(".lk-said > :visible")
    expect(said).to_have_text(sentences[0])
    first_copy = player.locator(f"g[stroke='{PAINTS['gathered'].colour}'] > [data-during='1 2']")
    expect(first_copy).to_have_css("stroke-dasharray", "0px, 200px")
    player.get_by_label("Next").click()
    expect(first_copy).to_have_css("stroke-dasharray", "60px, 200px")
    expect(said).to_have_text(sentences[1])
    player.get_by_label("Position").fill(str(len(sentences) - 3))
    player.get_by_text("Play").click()
    expect(said).to_have_text(sentences[-1])
    assert player.evaluate("player => player.scrollWidth <= player.clientWidth")
