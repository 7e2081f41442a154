"""Each view's numbers against the same numbers worked out in one plain process."""

import copy
from contextlib import nullcontext

import pytest
import torch
from measured_model import LAYOUTS, batch, build, trainable
from torch import nn

import lorakit as lk
from lorakit.storage.folder import RunFolder
from lorakit.views import run_views

STEPS, DECAY, LR, MAX_NORM = 3, 0.6, 0.3, 0.05


def train(path, options):
    layout = lk.Layout(**options)
    model = lk.parallelize(build(), layout)
    optimizer = torch.optim.SGD(trainable(model).values(), lr=LR, momentum=0.5)
    ema, scaler, rows = lk.EMA(model, DECAY), lk.GradScaler(init_scale=8), []
    with lk.record(path, model, optimizer, ema=ema) if path else nullcontext(dict) as log:
        for step in range(1, STEPS + 1):
            x, total = batch(step, layout.data_rank()), 0
            for index, half in enumerate(x.chunk(2)):
                with lk.no_sync(model) if index == 0 else nullcontext():
                    loss = model(half)
                    scaler.scale(loss).backward()
                total += loss.detach()
            lk.sync_gradients(model, count=len(x))
            scaler.unscale_(optimizer)
            lk.clip_gradients(model, max_norm=MAX_NORM)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            ema.update()
            rows.append(log(loss=total, count=len(x), tokens=x.numel(), which=layout.data_rank()))
            with torch.no_grad():
                model(x)
    model.reshard() if hasattr(model, "reshard") else None
    parts = {n: (p.to_local() if hasattr(p, "to_local") else p).detach() for n, p in model.named_parameters()}
    return {"rows": rows, "parts": parts, "random": torch.get_rng_state()}


def by_hand(data_size):
    """Per step: the loss, own and mean gradients, the weights, their EMA, and that of B @ A."""
    model = build()
    weights = trainable(model)
    optimizer = torch.optim.SGD(weights.values(), lr=LR, momentum=0.5)
    layers = [name.removesuffix(".lora_A") for name in weights if name.endswith("lora_A")]

    def products():
        return {at: (weights[f"{at}.lora_B"] @ weights[f"{at}.lora_A"]).detach() for at in layers}

    ema, average, steps = {n: p.detach().clone() for n, p in weights.items()}, products(), {}
    for step in range(1, STEPS + 1):
        batches = [batch(step, rank) for rank in range(data_size)]
        losses = [model(x) * data_size / sum(map(len, batches)) for x in batches]
        own = [
            dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
            for loss in losses
        ]
        synced = {name: sum(each[name] for each in own) / data_size for name in weights}
        for name, parameter in weights.items():
            parameter.grad = synced[name].clone()
        norm = nn.utils.clip_grad_norm_(weights.values(), MAX_NORM)
        optimizer.step()
        ema = {name: DECAY * ema[name] + (1 - DECAY) * p.detach() for name, p in weights.items()}
        average = {at: DECAY * average[at] + (1 - DECAY) * now for at, now in products().items()}
        steps[step] = {
            "loss": sum(losses).item() / data_size,
            "norm": norm.item(),
            "own": own,
            "synced": synced,
        }
        steps[step] |= {"live": copy.deepcopy(model.state_dict()), "ema": ema, "average": average}
    return steps


class Case:
    def __init__(self, path, options, ranks_of):
        self.options, self.folder = options, RunFolder(path)
        self.tensor = options.get("tensor", 1)
        self.data_size = options.get("replicate", 1) * options.get("shard", 1)
        self.ranks = ranks_of(self.data_size * self.tensor)
        self.results = self.ranks.run(train, path, options)
        self.expected = by_hand(self.data_size)
        self.run = lk.Run(path)
        self.shards = self.run.shards().data.set_index(["name", "rank"])

    def region(self, name, rank):
        row = self.shards.loc[name, rank]
        return tuple(slice(at, at + size) for at, size in zip(row["start"], row["local_shape"], strict=True))


@pytest.fixture(scope="module", params=LAYOUTS)
def case(request, ranks_of, tmp_path_factory):
    return Case(tmp_path_factory.mktemp("run"), LAYOUTS[request.param], ranks_of)


def close(value):
    return pytest.approx(float(value), rel=1e-4, abs=1e-6)


def test_metrics_are_the_global_batchs_on_every_rank(case):
    rows = case.results[0]["rows"]
    assert all(result["rows"] == rows for result in case.results)
    assert case.folder.rows("metrics") == rows
    for row, (step, expected) in zip(rows, case.expected.items(), strict=True):
        assert (row["step"], row["lr"], row["which"]) == (step, LR, (case.data_size - 1) / 2)
        assert row["loss"] == close(expected["loss"])
        assert row["grad_norm"] == close(expected["norm"])
        assert row["grad_norm"] > MAX_NORM
        assert row["tokens"] == sum(batch(step, rank).numel() for rank in range(case.data_size))
    assert case.folder.status() == ("finished", "")


def test_recording_changes_no_weight_and_draws_no_random_number(case):
    for recorded, plain in zip(case.results, case.ranks.run(train, None, case.options), strict=True):
        assert torch.equal(recorded["random"], plain["random"])
        assert all(torch.equal(part, plain["parts"][name]) for name, part in recorded["parts"].items())


def test_shards_name_the_rows_and_columns_that_each_rank_really_holds(case):
    whole = case.expected[STEPS]["live"]
    assert len(case.shards) == len(whole) * len(case.results)
    for (name, rank), row in case.shards.iterrows():
        part = case.results[rank]["parts"][name]
        assert (row["shape"], row["local_shape"]) == (tuple(whole[name].shape), tuple(part.shape))
        torch.testing.assert_close(whole[name][case.region(name, rank)], part, rtol=1e-5, atol=1e-6)
        assert (row["bytes"], row["trainable"]) == (part.nbytes, "lora_" in name)
        state = part.nbytes * row["trainable"]
        assert (row["gradient_bytes"], row["optimizer_bytes"], row["ema_bytes"]) == (state, state, state)
        assert ("Shard" in row["placements"]) == (part.shape != whole[name].shape)


def test_gradients_are_each_ranks_own_before_the_sync(case):
    view = case.run.gradients()
    assert len(view.data) == STEPS * 8 * len(case.results)
    for row in view.data.itertuples():
        expected = case.expected[row.step]
        own, synced = expected["own"][row.rank // case.tensor][row.name], expected["synced"][row.name]
        assert row.synced_norm == close(synced.norm())
        if case.tensor > 1:
            if not row.name.endswith(("up.lora_B", "down.lora_A")):
                continue  # Each rank has only a term of a replicated factor's gradient.
            dim = row.name.endswith("lora_A")
            own, synced = (whole.chunk(2, int(dim))[row.rank % 2] for whole in (own, synced))
        assert row.local_norm == close(own.norm())
        assert row.cosine == close(torch.cosine_similarity(own.flatten(), synced.flatten(), 0))
    assert "Warning" not in view.text()


def test_values_are_entries_of_the_real_gradients(case):
    name, expected = "blocks.1.up.lora_B", case.expected[2]
    values = case.run.gradients().values(2, name)
    assert list(values["synced"]) == [close(value) for value in expected["synced"][name].flatten()[::8][:16]]
    for rank in range(len(case.results)):
        known = values[f"rank {rank}"].dropna()
        own = expected["own"][rank // case.tensor][name].flatten()[::8]
        assert len(known) >= 16 // case.tensor - 1
        assert list(known) == [close(own[index]) for index in known.index]


def test_noise_scale_is_mccandlishs_estimate(case):
    found, ranks = case.run.gradients().noise_scale(), case.data_size
    if ranks == 1:
        assert found != found
        return
    counted = ("up.lora_B", "down.lora_A") if case.tensor > 1 else ("lora_A", "lora_B")

    def squared(gradients):
        return sum(g.square().sum() for name, g in gradients.items() if name.endswith(counted))

    small = sum(sum(map(squared, step["own"])) / ranks for step in case.expected.values())
    big = sum(squared(step["synced"]) for step in case.expected.values())
    b_small, b_big = 1 / ranks, 1
    signal = (b_big * big - b_small * small) / (b_big - b_small)
    assert found == close((small - big) / (1 / b_small - 1 / b_big) / signal)


def test_drift_is_the_distance_to_an_ema_kept_by_hand(case):
    data = case.run.drift().data
    assert len(data) == STEPS * 8 * len(case.results)
    for row in data.itertuples():
        live, ema = (
            case.expected[row.step][key][row.name][case.region(row.name, row.rank)] for key in ("live", "ema")
        )
        assert row.distance == close((live - ema).norm())
        assert row.relative == close((live - ema).norm() / live.norm() if live.numel() else 0)


def test_gap_compares_the_averaged_factors_with_the_averaged_product(case):
    products = case.run.drift().products
    assert len(products) == STEPS * 4
    for row in products.itertuples():
        expected = case.expected[row.step]
        grid = (slice(None, None, 2), ...) if row.layer.endswith("up") else (..., slice(None, None, 2))
        average = expected["average"][row.layer][grid]
        for found, weights in ((row.gap, expected["ema"]), (row.live_gap, expected["live"])):
            product = (weights[f"{row.layer}.lora_B"] @ weights[f"{row.layer}.lora_A"])[grid]
            assert found == close((product - average).norm() / average.norm())


def test_memory_adds_up_the_real_tensors(case):
    memory = case.run.memory().data.set_index(["rank", "kind"])["bytes"]
    for rank, result in enumerate(case.results):
        adapters = sum(part.nbytes for name, part in result["parts"].items() if "lora_" in name)
        assert memory[rank, "base"] == sum(part.nbytes for part in result["parts"].values()) - adapters
        assert {memory[rank, kind] for kind in ("adapters", "gradients", "optimizer", "ema")} == {adapters}
        assert memory[rank, "peak"] > memory[rank].drop("peak").sum()


def test_timeline_has_each_training_phase_once_and_in_order(case):
    data = case.run.timeline().data
    assert set(data["step"]) == {1, 2, 3}
    for _, spans in data.groupby(["step", "rank"]):
        phases = spans[spans["kind"].isin(["forward", "backward", "optimizer"])]
        assert list(phases["kind"]) == ["forward", "backward", "forward", "backward", "optimizer"]
        ends = (phases["start"] + phases["seconds"]).to_numpy()
        assert (phases["seconds"] > 0).all()
        assert (ends[:-1] <= phases["start"].to_numpy()[1:] + 2e-6).all()


def test_every_view_draws(case):
    for make in run_views.VIEWS.values():
        assert "image/png" in make(case.folder).picture()[0]
