"""Views name what a reader looks for, and claim nothing that the numbers don't hold."""

import json
import math
import re
from html import unescape

import numpy as np
import pytest
import torch
from recorded_run import Net, train
from torch import nn

import lorakit as lk
from lorakit.files import write_json
from lorakit.formats.spectra import Spectrum, spectra
from lorakit.storage.folder import RunFolder
from lorakit.views import figures, grid, page
from lorakit.views.compare import RunComparison
from lorakit.views.drawing import Boxes
from lorakit.views.drift import Drift
from lorakit.views.gradients import Gradients
from lorakit.views.timeline import Timeline
from lorakit.views.updates import Updates

DATA = lk.Data(lk.bundled("task/train.jsonl"), eval=0.005, prompt="prompt", response="response")
EXP = lk.Experiment(model=lk.bundled("tiny-decoder"), data=DATA, layout=lk.Layout(shard=2), steps=3, lr=1e-2)


@pytest.fixture(scope="module")
def sharded(ranks_of, tmp_path_factory):
    path = tmp_path_factory.mktemp("sharded")
    return ranks_of(2).run(lambda: train(path, shard=2))[0]


@pytest.fixture(scope="module")
def run(ranks_of, tmp_path_factory):
    return lk.train(EXP, tmp_path_factory.mktemp("run"), ranks=ranks_of(2), quiet=True)


def named(view):
    return re.findall(r"\(\d\) (\S+),", view.text())


def test_worst_tensors_are_those_of_the_table(sharded):
    gradients, drift = Gradients(sharded), Drift(sharded)
    cosines = gradients.data.query("step == 3").groupby("name")["cosine"].mean()
    assert named(gradients) == list(cosines.nsmallest(3).index)
    last = drift.data.query("step == 3")
    squares = last.assign(far=last["distance"] ** 2, size=(last["distance"] / last["relative"]) ** 2)
    sums = squares.groupby("name")[["far", "size"]].sum()
    assert named(drift) == list((sums["far"] / sums["size"]).nlargest(3).index)
    assert [shortcut.choices["name"] for shortcut in drift.shortcuts(step=3)] == named(drift)
    picks = [json.loads(unescape(pick))["name"] for pick in re.findall("data-pick='(.*?)'", drift.html())]
    assert picks == [*named(drift), "whole model"]
    assert "undefined" in gradients.html(step=1) and "undefined" not in gradients.html(step=3)


@pytest.mark.parametrize("layout", [{"replicate": 2}, {"shard": 2}], ids=str)
def test_timeline_zooms_to_a_block_and_exports_a_trace(two_ranks, tmp_path, layout):
    view = Timeline(two_ranks.run(lambda: train(tmp_path / "run", **layout))[0])
    assert "blocks.1 in backward" in view.html(module="blocks.1")
    events = json.loads(view.chrome_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])
    for rank in (0, 1):
        blocks = [span["name"] for span in spans if span["cat"] == "blocks" and span["pid"] == rank]
        assert blocks == [f"forward blocks.{n}" for n in (0, 1, 2)] + [
            f"backward blocks.{n}" for n in (2, 1, 0)
        ]
    assert sum(span["args"]["bytes"] for span in spans) == view.data.query("step == 3")["bytes"].sum()


def test_timeline_paints_every_rank_in_the_legends_colours_and_counts_a_crowd(tmp_path):
    work = [["forward", "", 0, 0.5, 0, ""], ["backward", "", 0.5, 0.5, 0, ""]]
    crowd = [["all-reduce", "", 0.51 + at / 100, 0.002, 8, "0-3/4"] for at in range(40)]
    folder = RunFolder(tmp_path)
    folder.log("timeline").append([{"step": 1, "ranks": [work + crowd] * 4}])
    view = Timeline(folder)
    (boxes, on_top) = (artist.boxes for artist in view.figure().findobj(Boxes))
    assert {box.colour[:7] for box in boxes + on_top} == {key.colour for key in view.key(step=1)}
    assert view.html().count(">40 all-reduces<") == 4


def test_each_rank_is_shown_with_its_own_part_of_a_tensor(ranks_of):
    layout = lk.Layout(replicate=2, shard=2)
    view = ranks_of(4).run(lambda: lk.shards(lk.parallelize(nn.Linear(4, 6), layout)))[0]
    assert re.findall(r">(rows \d to \d)<", view.html()) == ["rows 0 to 2", "rows 3 to 5"] * 2
    assert "Ranks 0 and 2 hold copies of the same part" in view.text()


def test_darkest_cell_is_the_worst_tensor_whichever_factor_it_is():
    names = [f"layers.{block}.up.lora_{factor}" for block in (0, 1) for factor in "AB"]
    scores = grid.Scores(np.array([1.0, 30, 2, 20]), "distance")
    figure = figures.blank(4.6, 2)
    grid.LayerGrid(names).panel("", scores).draw(figure)
    cells = [box for artist in figure.findobj(Boxes) for box in artist.boxes if box.tip]
    opacities = {box.tip.split()[0]: box.colour[7:] for box in cells}
    assert opacities[names[1]] > opacities[names[3]] > opacities[names[2]] >= opacities[names[0]]


def test_blocks_of_different_stacks_get_their_own_columns():
    names = [
        "down_blocks.0.attentions.1.transformer_blocks.0.attn1.to_out.0.lora_A",
        "up_blocks.0.attentions.0.transformer_blocks.0.attn1.to_out.0.lora_A",
        "time_embedding.linear_1.weight",
    ]
    kinds, blocks = zip(*grid.fold(names), strict=True)
    assert kinds == ("attn1.to_out.0.lora_A", "attn1.to_out.0.lora_A", "time_embedding.linear_1")
    assert list(grid.block_labels(blocks).values()) == [("down", "0"), ("up", "0"), ("rest", "")]


@pytest.mark.full
def test_tensor_groups_are_compared_as_wholes_on_the_same_tensors(ranks_of, tmp_path):
    experiment = EXP.replace(layout=lk.Layout(shard=2, tensor=2))
    view = lk.train(experiment, tmp_path, ranks=ranks_of(4), quiet=True).gradients()
    split = view.data.query("step == 3").dropna(subset="cosine")
    groups = (split["local_norm"] ** 2).groupby(split["rank"] // 2).sum() ** 0.5
    synced = np.linalg.norm(split.query("rank == 0")["synced_norm"])
    drawn = [line.get_ydata()[-1] for line in view.figure().axes[0].lines[1:]]
    assert drawn == pytest.approx([*groups, synced]) and synced <= groups.mean()
    assert "undefined" not in view.html() and "ranks 2 and 3" in view.html()


def test_drift_says_where_a_resume_restarted_the_true_average(two_ranks, tmp_path):
    experiment, options = EXP.replace(ema=0.9), {"ranks": two_ranks, "quiet": True}
    assert "resumed" not in lk.train(experiment, tmp_path, **options).drift().html()
    run = lk.train(experiment.replace(steps=5), tmp_path, resume=True, **options)
    assert "drops at step 4 only because the run was resumed" in run.drift().text()


def test_ranks_that_never_sync_show_no_agreement(two_ranks, tmp_path):
    view = Gradients(two_ranks.run(lambda: train(tmp_path))[0])
    assert view.data.query("step == 3")["cosine"].isna().all()
    assert "still hold different gradients" in view.text() and "noise scale" not in view.text()


def test_a_tensor_groups_terms_are_not_shown_as_disagreement(two_ranks, tmp_path):
    view = lk.train(
        EXP.replace(layout=lk.Layout(tensor=2)), tmp_path, ranks=two_ranks, quiet=True
    ).gradients()
    cosines = view.data.query("step == 3")["cosine"]
    assert cosines.isna().any() and cosines.dropna().min() == pytest.approx(1, abs=1e-4)
    assert "agree" not in view.text()


def test_step_that_is_not_finite_gets_no_advice_on_the_batch_size(two_ranks, tmp_path):
    def loop():
        model = lk.parallelize(Net("up"), lk.Layout(shard=2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with lk.record(tmp_path, model, optimizer) as log:
            for factor in (1, 1, math.nan):
                (loss := model(torch.randn(4, 6) + lk.rank()) * factor).backward()
                optimizer.step()
                optimizer.zero_grad()
                log(loss=loss)

    two_ranks.run(loop)
    view = Gradients(RunFolder(tmp_path))
    assert "noise scale" in view.text(step=2)
    assert "not finite" in view.text() and "batch" not in view.text()


def test_one_evaluation_is_no_curve_and_plain_layers_keep_their_numbers(tmp_path):
    assert "measured once, at step 1" in Drift(train(tmp_path, steps=1)).html()
    assert grid.fold(["0.lora_A", "2.lora_A"]) == [("0.lora_A", ""), ("2.lora_A", "")]


def test_saved_view_of_thirty_blocks_is_under_a_megabyte(two_ranks, tmp_path):
    def loop():
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 16}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=30, **sizes))
        lk.inject(model, lk.LoRA(rank=2))
        lk.parallelize(model, lk.Layout(shard=2))
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        with lk.record(tmp_path, model, optimizer) as log:
            for _ in range(5):
                tokens = torch.arange(8)[None] + lk.rank()
                (loss := model(input_ids=tokens, labels=tokens).loss).backward()
                optimizer.step()
                log(loss=loss)

    two_ranks.run(loop)
    view = Gradients(RunFolder(tmp_path))
    data, _ = page.static_output(*page.switches([(view, {})], max_bytes=page.NOTEBOOK_BYTES), view.picture())
    assert len(json.dumps(data)) < 1e6 and data["text/html"].count("type='radio'") == 5 + 3
    # A dashboard's tabs share that room, and the worst three come first.
    for saved in page.switches([(view, {})] * 4, max_bytes=page.NOTEBOOK_BYTES):
        assert all(f"Gradient norm of {each.choices['name']}" in saved for each in view.shortcuts(step=5))


def test_no_winner_is_named_across_held_out_sets(run, two_ranks, tmp_path):
    faster = lk.train(EXP.replace(lr=2e-2), tmp_path / "faster", ranks=two_ranks, quiet=True)
    assert "has the lowest held-out loss" in lk.compare([run, faster]).text()
    data = lk.Data(DATA.train, eval=0.004, prompt="prompt", response="response")
    other = lk.train(EXP.replace(data=data), tmp_path / "other", ranks=two_ranks, quiet=True)
    text = lk.compare([run, other]).text()
    assert "lowest" not in text and "Warning: these runs have different held-out sets" in text


def test_comparison_shows_the_steps_done_and_every_setting_that_differs(tmp_path):
    folders = [train(tmp_path / "a", steps=2), train(tmp_path / "b")]
    for number, folder in enumerate(folders):
        folder.update_info(steps=50, experiment=dict.fromkeys("cdefgh", f"{'x' * 40}{number}"))
    write_json(folders[0].path / "status.json", {"status": "stopped"})
    html = RunComparison(folders).html()
    assert "a was stopped after 2 of 50 steps" in html and "<td>stopped</td><td>2</td>" in html
    assert all(f"{name}={'x' * 40}{number}" in html for name in "cdefgh" for number in (0, 1))


def test_updates_are_those_of_the_whole_matrices(run):
    view, model = run.updates(), run.model(device="cpu")
    assert list(view.data.columns) == ["name", "norm", "relative", "effective_rank"] and len(view.data) == 21
    for row in view.data.itertuples():
        layer = model.get_submodule(row.name)
        update = (layer.lora_scale * layer.lora_B.double() @ layer.lora_A.double()).detach()
        values = torch.linalg.svdvals(update)[:8]
        shares = values / values.sum()
        assert row.norm == pytest.approx(update.norm().item(), rel=1e-5)
        assert row.relative == pytest.approx((update.norm() / layer.weight.norm()).item(), rel=1e-5)
        assert row.effective_rank == pytest.approx((-shares * shares.log()).sum().exp().item(), rel=1e-5)
        assert view.singular_values(row.name) == pytest.approx(values.numpy(), rel=1e-5)
    assert named(view) == list(view.data.nlargest(3, "relative")["name"])
    assert "image/png" in view.picture()[0] and "still zero" in run.updates("base").text()


@pytest.mark.parametrize(
    ("values", "words"), [([9, 1, 0.1, 0.1], "Rank 1 of 4 keeps"), ([1] * 4, "rank 4 of 4")]
)
def test_updates_say_whether_a_smaller_rank_would_do(values, words):
    assert words in Updates({"layer": Spectrum(values, 1.0)}).text()


def test_spectra_of_experts_embeddings_and_convolutions_have_the_merged_norms():
    model = nn.ModuleDict({"table": nn.Embedding(9, 6), "conv": nn.Conv2d(3, 5, 2), "experts": nn.Module()})
    model["experts"].up = nn.Parameter(torch.randn(3, 8, 6))
    lk.inject(model, lk.LoRA(rank=2, targets=["table", "conv"], experts=True))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            nn.init.normal_(parameter)
    found = spectra(model)
    for name, weight in [("table", "weight"), ("conv", "weight"), ("experts", "up")]:
        layer, spectrum = model[name], found[name if weight == "weight" else f"{name}.{weight}"]
        base = getattr(layer, weight)
        assert np.linalg.norm(spectrum.values) == pytest.approx(
            (layer.merged_weight(weight) - base).norm().item()
        )
        assert spectrum.base_norm == pytest.approx(base.norm().item())
