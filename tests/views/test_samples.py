"""Samples in the dashboard, the report and comparisons, and every view of a real text and diffusion run."""

import base64
import io
import re
from html import escape

import numpy as np
import pytest
from PIL import Image
from recorded_run import train

import lorakit as lk
from lorakit.storage.folder import RunFolder
from lorakit.views import page, run_views
from lorakit.views.compare import RunComparison
from lorakit.views.samples import Samples

ODD = "<script>a 'red' $circle{$"


def embedded(html):
    found = re.findall(r"src='data:image/webp;base64,([^']*)'", html)
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in found]


def colours(html):
    return [each.convert("RGB").getpixel((0, 0)) for each in embedded(html)]


def drawn(path, steps, prompts, picture, suffix="png"):
    """A run whose samples are `picture(step, number, weights)`, which gives a list of frames."""
    folder = train(path, steps=1)
    folder.update_info(experiment={"samples": prompts})
    (path / "samples").mkdir()
    for step in steps:
        for weights in ("live", "ema"):
            for number, prompt in enumerate(prompts):
                file, (first, *later) = (
                    f"samples/{step}-{weights}-{number}.{suffix}",
                    picture(step, number, weights),
                )
                first.save(
                    path / file,
                    **({"save_all": True, "append_images": later, "duration": 50} if later else {}),
                )
                folder.log("samples").append(
                    [{"step": step, "prompt": prompt, "weights": weights, "file": file}]
                )
    return folder


def flat(step, number, weights):
    return [Image.new("RGB", (32, 32), (step, number, weights == "ema"))]


@pytest.fixture(scope="module", params=["text", "diffusion"])
def run(request, tmp_path_factory):
    if request.param == "text":  # It has no held-out data.
        model, options = "tiny-decoder", {"max_new_tokens": 3}
        data = lk.Data(lk.bundled("task/test.jsonl"), prompt="prompt", response="response")
    else:
        model, options = "tiny-diffusion", {"num_inference_steps": 2}
        data = lk.Data(lk.bundled("sketches"), eval=0.1, image="image", caption="caption")
    experiment = lk.Experiment(
        lk.bundled(model),
        data,
        lora=lk.LoRA(rank=2),
        layout=lk.Layout(shard=2),
        steps=2,
        batch_size=2,
        lr=1e-2,
        ema=0.5,
        ema_snapshots=2,
        eval_every=1,
        samples=[ODD],
        sample_options=options,
    )
    return lk.train(experiment, tmp_path_factory.mktemp(request.param), device="cpu")


@pytest.mark.slow
def test_every_view_of_a_run_is_drawn(run):
    folder = RunFolder(run.path)
    views = [make(folder) for make in run_views.views_of(folder).values()]
    views += [lk.compare([run]), run.updates(), *([run.ema_widths([0.1, 0.2])] if len(run.evals) else [])]
    for view in views:
        assert not view.empty_message and "can't be drawn" not in view.html().replace("&#x27;", "'")
        assert "lk-panel" in view.html() and "image/png" in view.picture()[0]


@pytest.mark.slow
def test_report_has_each_steps_samples_and_their_prompt_as_text(run, tmp_path):
    report = run.report(tmp_path / "report.html").read_text()
    assert escape(ODD) in report and "<script" not in report and "Samples at step 1" in report
    if "file" in run.samples:
        files = [Image.open(run.path / file) for file in run.samples.file]
        assert [each.convert("RGB").tobytes() for each in embedded(report)] == [
            each.tobytes() for each in files
        ]
        assert (
            len(files) == 4
            and "img-src data:" in report
            and "width:192px;image-rendering:pixelated" in report
        )
    else:
        assert "<th>prompt</th><th>answer</th></tr>" in report and "matched" not in report


def test_live_picture_is_beside_the_emas_also_for_a_repeated_prompt(tmp_path):
    view = Samples(drawn(tmp_path, [10, 20], ["a", "a"], flat))
    assert colours(view.html(step=10)) == [(10, 0, 0), (10, 0, 1), (10, 1, 0), (10, 1, 1)]


def test_comparison_shows_each_runs_last_pictures_up_to_the_step(tmp_path):
    folders = [drawn(tmp_path / "x", [10, 30], ["a", "b"], flat), drawn(tmp_path / "y", [20], ["b"], flat)]
    view = RunComparison([*folders, train(tmp_path / "no samples", steps=1)])
    assert colours(view.html()) == [(30, 0, 0), (30, 0, 1)]
    html = view.html(step=20, prompt="b")
    assert colours(html) == [(10, 1, 0), (10, 1, 1), (20, 0, 0), (20, 0, 1)] and "x, step 10" in html


@pytest.mark.parametrize(("side", "frames"), [(1024, 1), (160, 24)], ids=["pictures", "clips"])
def test_long_run_of_large_samples_stays_small_and_is_encoded_once(tmp_path, monkeypatch, side, frames):
    noise = np.random.default_rng(0).integers(0, 256, (frames, 128, 128, 3), np.uint8)
    sample = [Image.fromarray(each).resize((side, side), Image.Resampling.NEAREST) for each in noise]
    folder = drawn(tmp_path, [1], ["a"], lambda *_: sample, "webp" if frames > 1 else "png")
    rows = folder.rows("samples")
    folder.log("samples").append([row | {"step": step} for step in range(2, 200) for row in rows * 20])
    html = Samples(folder).html()
    assert len(embedded(html)) == 16 and len(html) < 230_000
    assert {(max(each.size) <= 256, each.n_frames) for each in embedded(html)} == {(True, min(frames, 12))}
    monkeypatch.setattr(Image, "open", None)
    assert Samples(folder).html() == html
    (saved,) = page.switches([(Samples(folder), {"step": 199})], max_bytes=page.NOTEBOOK_BYTES, max_frames=5)
    assert html in saved and len(saved) < page.NOTEBOOK_BYTES


def test_file_that_is_missing_broken_or_outside_the_run_is_not_shown(tmp_path):
    folder, outside = drawn(tmp_path / "run", [1], ["a"], flat), tmp_path / "private.png"
    Image.new("RGB", (8, 8)).save(outside)
    (folder.path / "link.png").symlink_to(outside)
    files = [
        "samples/1-live-0.png",
        "gone.png",
        "../private.png",
        str(outside),
        "link.png",
        "status.json",
        "",
    ]
    folder.log("samples").append([{"step": 2, "prompt": "a", "weights": "live", "file": f} for f in files])
    view = Samples(folder)
    assert colours(view.html()) == [(1, 0, 0)] and view.html().count("no such picture") == 6
    assert "image/png" in view.picture()[0]
    folder.update_info(id="another run")
    assert colours(view.html(step=1)) == []
