"""What goes into a checkpoint comes back equal, on any layout."""

import pytest
import torch
import toy
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import lorakit as lk

SIZES = {"width": 7, "hidden": 13}  # Nothing divides, and rank 2 on 4 ranks leaves empty shards.
LAYOUTS = {
    "one": lk.Layout(),
    "ddp": lk.Layout(replicate=2),
    "fsdp2": lk.Layout(shard=2),
    "beside": lk.Layout(shard=2, adapters="replicated"),
    "tensor": lk.Layout(tensor=2, tensor_plan=toy.PLAN),
    "four": lk.Layout(shard=4),
    "hsdp": lk.Layout(replicate=2, shard=2),
    "2d": lk.Layout(shard=2, tensor=2, tensor_plan=toy.PLAN),
}


def fresh(layout, precision=None, blank=False):
    weights = {name: value * (not blank) for name, value in toy.adapted_weights(**SIZES).items()}
    model = toy.build(layout, weights, precision=precision, **SIZES)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [] if blank else [1, 3])
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "ema": lk.EMA(model, 0.9),
        "steps": 0,
    }


def train(state, layout):
    for batch in lk.loader(toy.examples(16), layout, batch_size=8):
        total, count = toy.summed_loss(state["model"], batch)
        total.backward()
        lk.sync_gradients(state["model"], count=count)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["ema"].update()
        state["steps"] += 1


def weights(model):
    return {name: toy.whole(value) for name, value in model.state_dict().items()}


def contents(state):
    moments = [{k: toy.whole(v) for k, v in entry.items()} for entry in state["optimizer"].state.values()]
    counters = [state["steps"], state["ema"].steps, state["optimizer"].param_groups[0]["lr"]]
    return weights(state["model"]), moments, state["ema"].weights(), counters


def save_midway(layout, path, full=False, precision=None):
    state = fresh(layout, precision)
    train(state, layout)
    lk.save(path, state, full=full)
    saved = contents(state)
    train(state, layout)
    return saved, contents(state)


def resume(layout, path, precision=None):
    state = fresh(layout, precision, blank=True)
    state["model"](torch.zeros(1, 3, dtype=torch.long))  # This leaves FSDP2's root gathered.
    lk.load(path, state)
    loaded = contents(state)
    train(state, layout)
    return loaded, contents(state)


@pytest.fixture
def on(ranks_of):
    def run(name, fn, *args):
        layout = LAYOUTS[name]
        return fn(layout, *args) if name == "one" else ranks_of(layout.ranks).run(fn, layout, *args)[-1]

    return run


@pytest.mark.parametrize(
    ("source", "target", "full"),
    [
        ("one", "2d", False),
        ("2d", "one", False),
        ("four", "tensor", False),
        ("hsdp", "beside", False),
        ("ddp", "four", False),
        ("2d", "one", True),
        ("one", "2d", True),
        ("fsdp2", "fsdp2", True),
    ],
)
def test_state_is_equal_on_another_layout_and_training_goes_on(on, tmp_path, source, target, full):
    saved, later = on(source, save_midway, tmp_path / "saved", full)
    loaded, resumed = on(target, resume, tmp_path / "saved")
    toy.assert_equal(loaded, saved)
    toy.assert_matches(resumed, later)


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "bf16"])
def test_resume_on_the_same_layout_is_exact_from_a_file_per_rank(on, tmp_path, precision):
    expected = on("fsdp2", save_midway, tmp_path / "saved", False, precision)
    toy.assert_equal(on("fsdp2", resume, tmp_path / "saved", precision), expected)
    names = {file.name for file in (tmp_path / "saved").iterdir()}
    assert names == {".metadata", "__0_0.distcp", "__1_0.distcp", "lorakit.json"}


def test_consolidated_file_is_what_torch_makes_of_the_folder_and_loads_anywhere(on, tmp_path):
    saved, _ = on("2d", save_midway, tmp_path / "saved")
    lk.consolidate(tmp_path / "saved", tmp_path / "ours.pt")
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "torch.pt")
    for file in ("ours.pt", "torch.pt"):
        opened = torch.load(tmp_path / file, weights_only=True)
        toy.assert_equal((opened["model"], opened["ema"]["shadow"], opened["steps"]), (saved[0], saved[2], 2))
    toy.assert_equal(on("fsdp2", resume, tmp_path / "ours.pt")[0], saved)


def test_trainable_only_holds_just_the_adapters_and_loads_strictly(two_ranks, tmp_path):
    def save_zero_load():
        model = fresh(lk.Layout(shard=2))["model"]
        before = weights(model)
        lk.save(tmp_path / "saved", {"model": model}, trainable_only=True)
        for parameter in model.parameters():
            if parameter.requires_grad:
                nn.init.zeros_(parameter)
        lk.load(tmp_path / "saved", {"model": model})
        toy.assert_equal(weights(model), before)
        return set(toy.trainables(model))

    adapters = two_ranks.run(save_zero_load)[0]
    lk.consolidate(tmp_path / "saved", tmp_path / "file.pt")
    assert set(torch.load(tmp_path / "file.pt")["model"]) == adapters


@pytest.mark.parametrize("full", [False, True])
def test_filter_saves_only_what_it_chooses(two_ranks, tmp_path, full):
    def save():
        state = {"model": lk.parallelize(toy.seeded(), lk.Layout(shard=2))}
        lk.save(tmp_path / "saved", state, full=full, filter={"model": lambda name, _: "head" in name})

    two_ranks.run(save)
    model = toy.Toy()
    before = weights(model)
    with pytest.raises(KeyError, match=r"model\.embed\.weight"):
        lk.load(tmp_path / "saved", {"model": model})
    lk.load(tmp_path / "saved", {"model": model}, strict=False)
    toy.assert_equal(weights(model), before | {f"head.{k}": v for k, v in weights(toy.seeded().head).items()})


@pytest.mark.parametrize("full", [False, True])
def test_plain_values_come_back_as_they_were(tmp_path, full):
    values = {"a": {1: "x"}, "b": {}, "c": [], "d": (1, 2), "e": [{"f": None}, 3], "g.h": {"i": [1.5]}}
    lk.save(tmp_path / "saved", {"model": toy.Toy(), "rng": torch.ones(3), "steps": 7, **values}, full=full)
    rng = torch.zeros(3)
    state = {"rng": rng, "steps": 0, "absent": "kept"}
    with pytest.raises(lk.MissingKeyError, match="absent"):
        lk.load(tmp_path / "saved", state)
    assert state["steps"] == 0
    assert lk.load(tmp_path / "saved", state, strict=False) == values
    assert (state["steps"], state["absent"], rng.tolist()) == (7, "kept", [1, 1, 1])


def test_raw_state_dict_loads_into_a_partly_parallel_model(two_ranks, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))

    def load(source, strict=True):
        model = build()
        fully_shard(model[0])
        lk.load(source, {"model": model}, strict=strict)
        return weights(model)

    trained = build()
    trained(torch.randn(4, 3))
    raw = weights(trained)
    torch.save(raw, tmp_path / "raw.pt")
    save_file(raw, tmp_path / "raw.safetensors")
    for source in (raw, tmp_path / "raw.pt", tmp_path / "raw.safetensors"):
        toy.assert_equal(two_ranks.run(load, source), [raw, raw])
    del raw["1.running_var"]
    with pytest.raises(KeyError, match=r"1\.running_var"):
        lk.load(raw, {"model": build()})
    toy.assert_equal(two_ranks.run(load, raw, False)[1], raw | {"1.running_var": torch.ones(5)})


def test_wrappers_leave_no_trace_in_the_names(two_ranks, tmp_path):
    def through_wrappers():
        lk.save(tmp_path / "ddp", {"model": DistributedDataParallel(toy.seeded())})
        wrapped = FullyShardedDataParallel(toy.Toy(), use_orig_params=True, device_id="cpu")
        lk.load(tmp_path / "ddp", {"model": wrapped})
        lk.save(tmp_path / "fsdp1", {"model": wrapped}, full=True)
        with pytest.raises(lk.ConfigError, match="FSDP1"):
            lk.save(tmp_path / "no", {"model": wrapped, "optimizer": torch.optim.Adam(wrapped.parameters())})

    two_ranks.run(through_wrappers)
    toy.assert_equal(torch.load(tmp_path / "fsdp1")["model"], weights(toy.seeded()))


def test_optimizer_state_follows_names_or_else_the_order(tmp_path):
    model = toy.seeded()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    lk.save(tmp_path / "saved", {"model": model, "optimizer": optimizer})
    by_name, by_order = torch.optim.SGD([*model.parameters()][::-1]), torch.optim.SGD(model.parameters())
    lk.load(tmp_path / "saved", {"model": model, "optimizer": by_name})
    lk.load(tmp_path / "saved", {"optimizer": by_order})
    for parameter in model.parameters():
        toy.assert_equal(
            [by_name.state[parameter], by_order.state[parameter]], [optimizer.state[parameter]] * 2
        )
    with pytest.raises(KeyError, match="betas"):
        lk.load(tmp_path / "saved", {"optimizer": torch.optim.Adam(model.parameters())})


def test_tied_weight_needs_only_one_of_its_names():
    model = toy.seeded()
    model.head.weight = model.embed.weight
    raw = {name: value + 1 for name, value in weights(model).items() if name != "head.weight"}
    lk.load(raw, {"model": model})
    toy.assert_equal(model.head.weight.detach(), raw["embed.weight"])
