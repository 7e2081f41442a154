"""What the views say and draw, for good runs and for empty, torn and oddly named ones."""

import base64
import io
import os
import pickle
import re
import shutil
import time
import warnings
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from PIL import Image
from recorded_run import train
from torch import nn

import lorakit as lk
from lorakit.files import write_json
from lorakit.storage.folder import RunFolder
from lorakit.storage.writer import RunWriter
from lorakit.views import run_views, style, tables
from lorakit.views.compare import RunComparison
from lorakit.views.curves import Curves
from lorakit.views.dashboard import Dashboard
from lorakit.views.drift import Drift, Widths
from lorakit.views.figures import png
from lorakit.views.gradients import Gradients
from lorakit.views.memory import Memory
from lorakit.views.progress import Progress, attending
from lorakit.views.run_views import write_report

ODD = r"<img src=x>$\nope{$"
COLUMNS = {
    "shards": "name rank trainable placements shape local_shape bytes",
    "replay": "step event kind module rank holds bytes",
    "gradients": "step name rank local_norm synced_norm cosine",
    "drift": "step name rank distance relative",
    "timeline": "step rank kind module start seconds bytes",
    "memory": "rank kind bytes",
}


@pytest.fixture(scope="module", params=[{}, {"shard": 4}, {"replicate": 2, "shard": 2}], ids=str)
def folder(request, ranks_of, tmp_path_factory):
    path, layout = tmp_path_factory.mktemp("run"), request.param
    name = "a_layer_with_a_name_as_long_as_those_of_real_models"
    return ranks_of(4).run(lambda: train(path, name=name, **layout))[0] if layout else train(path, name=name)


def labels(figure):
    """Each text that is really drawn, with its box."""
    png(figure)
    hidden = set()
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = (tick for tick in axis.majorTicks if not (axes.axison and low <= tick.get_loc() <= high))
            hidden |= {tick.label1 for tick in ticks} | {tick.label1 for tick in axis.minorTicks}
            hidden |= {tick.label1 for tick in axis.majorTicks[len(axis.get_majorticklocs()) :]}
    texts = (text for text in figure.findobj(Text) if text.get_visible() and text.get_text().strip())
    return [(text.get_text(), text.get_window_extent()) for text in texts if text not in hidden]


def assert_legible(figure):
    found = labels(figure)
    for index, (text, box) in enumerate(found):
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), f"{text!r} is cut off"
        for other, other_box in found[:index]:
            assert not box.padded(-1).overlaps(other_box.padded(-1)), f"{text!r} overlaps {other!r}"


@pytest.mark.parametrize("name", COLUMNS)
def test_no_label_is_cut_off_or_overlaps_another(folder, name):
    view = run_views.VIEWS[name](folder)
    assert_legible(view.figure())
    for control in view.controls():
        assert_legible(view.figure(**{control.name: control.options[len(control.options) // 2]}))
    assert repr(view).startswith(view.text())


def pixels(view, **choices):
    file = io.BytesIO(base64.b64decode(view.picture(**choices)[0]["image/png"]))
    return np.array(Image.open(file).convert("RGB"))


def test_tensor_is_painted_in_the_colours_and_proportions_of_its_shards(ranks_of):
    def uneven():
        return lk.shards(lk.parallelize(nn.Linear(8, 5), lk.Layout(shard=4)))

    view = pickle.loads(pickle.dumps(ranks_of(4).run(uneven)[0]))
    assert list(view.data.query("name == 'weight'")["local_shape"]) == [(2, 8), (2, 8), (1, 8), (0, 8)]
    assert "Rank 3 holds none of this tensor" in view.text()
    mesh = pixels(view)[:, 600:] / 255
    areas = np.array([(abs(mesh - to_rgb(style.rank_colour(r))).max(2) < 0.04).sum() for r in range(4)])
    assert areas / areas.sum() == pytest.approx([0.4, 0.4, 0.2, 0], abs=0.02)


def test_quick_picture_looks_like_matplotlibs_own(tmp_path):
    view, file = run_views.shards(train(tmp_path)), io.BytesIO()
    view.figure().savefig(file, dpi=130)

    def blurred(image):
        return np.array(image.convert("L").crop((0, 0, 1248, 560)).reduce(8), float)

    assert np.abs(blurred(Image.open(file)) - blurred(Image.fromarray(pixels(view)))).mean() < 1


@pytest.mark.parametrize("name", COLUMNS)
def test_run_with_nothing_logged_gets_a_sentence_and_an_empty_table(tmp_path, name):
    view = run_views.VIEWS[name](RunFolder(tmp_path))
    assert "yet" in repr(view) and "\n" not in repr(view)
    assert view.data.empty and set(COLUMNS[name].split()) <= set(view.data)
    assert [text for text, _ in labels(view.figure())] == [repr(view)]


def test_run_without_an_ema_says_how_to_get_one(tmp_path):
    assert repr(Drift(train(tmp_path, decay=None))).startswith("This run has no EMA")


def test_torn_last_lines_are_left_out(tmp_path):
    folder = train(tmp_path)
    for file in folder.records.iterdir():
        file.write_bytes(file.read_bytes()[:-20])
    assert list(tables.metrics(folder)["step"]) == list(tables.evals(folder)["step"]) == [1, 2]
    for make in run_views.VIEWS.values():
        assert "image/png" in make(folder).picture()[0]
    assert Gradients(folder).text().startswith("Step 2:")


def test_views_follow_a_resume_on_another_number_of_ranks(tmp_path, two_ranks):
    folder, later = train(tmp_path / "a", steps=2), two_ranks.run(lambda: train(tmp_path / "b", shard=2))[0]
    for file in later.records.iterdir():
        folder.log(file.stem).append([row | {"step": row["step"] + 2} for row in later.rows(file.stem)])
    assert list(Gradients(folder).data.groupby("step")["rank"].nunique()) == [1, 1, 2, 2, 2]
    for make in run_views.VIEWS.values():
        assert "image/png" in make(folder).picture()[0]


def test_unknown_choice_is_refused_with_the_nearest(tmp_path):
    view = Gradients(train(tmp_path))
    for choices, words in [
        ({"step": 9}, "no step 9. Nearest: 3, 2, 1"),
        ({"name": "blocks.1.up.lora_a"}, "Nearest: blocks.1.up.lora_"),
        ({"rank": 0}, "It has: step, name"),
    ]:
        with pytest.raises(lk.ConfigError, match=words):
            view.figure(**choices)


def test_view_whose_figure_fails_is_still_text(tmp_path):
    view = Memory(train(tmp_path))
    view.panels = lambda: 1 / 0
    assert view.title() in view.html() and "ZeroDivisionError" in view.html()
    assert view.picture() == (
        {"text/plain": f"{view.text()}\nThe figure can't be drawn: ZeroDivisionError('division by zero')"},
        {},
    )


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_figures_and_in_a_report_that_needs_nothing_else(tmp_path):
    folder = train(tmp_path / ODD, name=ODD)
    folder.update_info(experiment={"metadata": {ODD: ODD}}, notes=[ODD], results={"exact match": 0.975})
    write_json(folder.path / "status.json", {"status": "failed", "reason": ODD})
    assert f"blocks.0.{ODD}.lora_A" in " ".join(text for text, _ in labels(run_views.shards(folder).figure()))
    assert ODD in [text for text, _ in labels(RunComparison([folder]).figure())]
    page = Page(write_report(folder, tmp_path / "new" / "report.html"))
    assert page.text.count(ODD) > 6  # Title, heading, reason, note, a setting's name and value, and the tips.
    assert "exact match0.975" in page.text
    assert [value for _, attrs in page.tags for key, value in attrs.items() if key in ("src", "href")] == []
    assert not {"script", "img"} & dict(page.tags).keys()


def test_report_of_a_run_with_no_steps_says_so(tmp_path):
    assert tables.NO_STEPS in Page(write_report(train(tmp_path, steps=0), tmp_path / "report.html")).text


def test_long_curve_is_thinned_to_means_and_survives_nan():
    metrics = tables.metrics_table(
        [{"step": n, "loss": n, "grad_norm": np.nan, "tokens": None, "seconds": 1} for n in range(1, 4001)]
    )
    with warnings.catch_warnings(action="error"):
        figure = Curves(metrics, pd.DataFrame(columns=["step", "weights", "loss"])).figure()
    assert list(figure.axes[0].lines[0].get_ydata()) == [5.5 + 10 * n for n in range(400)]
    assert_legible(figure)


def test_loss_axis_ends_at_the_last_step_and_samples_are_evenly_spaced(tmp_path):
    folder = train(tmp_path, steps=9)
    folder.update_info(steps=10_000)
    assert run_views.loss(folder).figure().axes[0].get_xlim()[1] < 10
    drift, steps = Drift(folder).figure().axes[0], folder.log("drift").steps()
    assert [label.get_text() for label in drift.get_xticklabels()] == list(map(str, steps))
    assert list(drift.lines[-1].get_xdata()) == list(range(len(steps)))


def test_hundreds_are_written_without_an_exponent():
    assert [style.number(320.4, 2), style.number(99.7, 2), style.number(999.7)] == ["320", "100", "1,000"]


def test_comparison_has_what_differed_and_what_came_of_it(tmp_path):
    folders = [
        train(tmp_path / "short", steps=2),
        train(tmp_path / "long", steps=4),
        train(tmp_path / "bad", steps=0),
    ]
    for folder, rank in zip(folders, (4, 16, 64), strict=True):
        folder.update_info(experiment={"lr": 0.1, "lora": {"rank": rank, "targets": ["up"]}})
    write_json(folders[2].path / "status.json", {"status": "failed", "reason": "the loss turned NaN"})
    view = RunComparison([*folders, RunFolder(tmp_path / "absent")])
    data = view.data.set_index("run")
    assert list(data.columns[:2]) == ["lora.rank", "status"]
    assert list(data["status"]) == ["finished", "finished", "failed", "failed"]
    assert list(data["eval_loss"].dropna()) == [0.5, 0.25]
    seconds = sum(row["seconds"] for row in folders[1].rows("metrics")[1:])
    assert data["tokens_per_second"]["long"] == pytest.approx(3 * 24 / seconds)
    assert data["peak_bytes"]["long"] == Memory(folders[1]).data["bytes"].max()
    assert "lora.rank=16 has the lowest held-out loss, 0.25" in view.text()
    assert "bad failed: the loss turned NaN" in view.text()
    assert_legible(view.figure())
    assert repr(RunComparison([])) == "There are no runs to compare."
    assert "image/png" in RunComparison(folders[2:]).picture()[0]


def test_widths_name_the_best_or_say_that_none_helps():
    data = pd.DataFrame({"sigma_rel": [0.05, 0.1, 0.2], "loss": [0.52, 0.5, float("nan")]})
    assert "lk.PostHoc(0.1)" in Widths(data, 0.6).text()
    assert Widths(data, 0.4).text().startswith("No average beats the live weights")
    assert_legible(Widths(data, 0.6).figure())


def test_speed_of_an_own_task_is_in_examples(tmp_path, capsys):
    folder = train(tmp_path)
    folder.update_info(task={"kind": "own"})
    Dashboard(folder).close()
    assert "examples/s" in capsys.readouterr().err
    assert "examples/s" in [text.get_text() for text in RunComparison([folder]).figure().findobj(Text)]
    curves = Curves(tables.metrics(folder), tables.evals(folder), unit=tables.unit(folder))
    assert "Examples per second" in [text.get_text() for text in curves.figure().findobj(Text)]


def test_terminal_gets_a_progress_bar(tmp_path, capsys):
    folder = train(tmp_path)
    folder.update_info(steps=4)
    Dashboard(folder).close()
    last = capsys.readouterr().err.strip().split("\r")[-1]
    assert "75%" in last and "step 3/4" in last and "tokens/s" in last
    assert f"loss {folder.rows('metrics')[-1]['loss']:.4g}" in last


def test_status_line_claims_only_what_is_so(tmp_path):
    folder, row = RunFolder(tmp_path), {"loss": 2, "grad_norm": 1, "lr": 1, "tokens": None, "seconds": 2}

    def line(**options):
        return " · ".join(Progress.read(folder, folder.log("metrics")).words(**options))

    with RunWriter(folder) as writer:
        writer.begin({"steps": 30})
        folder.log("metrics").append(row | {"step": step} for step in range(1, 21))
        assert line(is_live=True) == "running · step 20 of 30 · loss 2 · 0.5 steps/s · 20 s left"
        assert re.fullmatch(r"snapshot of [^·]+ · step 20 of 30 · loss 2 · 0.5 steps/s", line())
        report = Page(write_report(folder, tmp_path / "report.html")).text
        assert "snapshot of" in report and "running" not in report
        with attending(folder, "idles"):
            assert line(is_live=True).startswith("idle")
            with attending(folder, "trains", until=22):
                assert line(is_live=True).endswith("4 s left")
            with attending(folder, "trains"):  # It generates, say.
                assert line(is_live=True).endswith("steps/s")
        os.utime(folder.log("metrics").file, (time.time() - 600,) * 2)
        assert line(is_live=True) == "running · step 20 of 30 · loss 2 · no step for 10 min"
    assert line().startswith("ended early · step 20 of 30 ·")
    folder.update_info(steps=16)
    assert line().startswith("finished · step 20, past the 16 planned ·")


def test_tail_reads_whole_lines_once_and_notices_a_rewind(tmp_path):
    folder = RunFolder(tmp_path)
    tail = folder.log("metrics")
    assert tail.rows() == []
    folder.log("metrics").append([{"step": 1}, {"step": 2}])
    with open(folder.records / "metrics.jsonl", "a") as file:
        file.write('{"step": 3')
    assert tail.rows() == tail.rows() == [{"step": 1}, {"step": 2}]
    tail.file.write_text('{"step": 1}\n')
    folder.log("metrics").append([{"step": 2, "again": True}])
    assert tail.rows() == [{"step": 1}, {"step": 2, "again": True}]
    shutil.rmtree(folder.records)
    assert len(tail.rows()) == 2
