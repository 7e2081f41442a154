"""`record` around loops that lorakit did not write."""

import math
import time

import pytest
import torch
import torch.distributed as dist
from plain_loop import inputs, plain, run, sampled, step
from torch import nn
from torch.nn.utils import clip_grad_norm_

import lorakit as lk
from lorakit.recording import recorder, tensors
from lorakit.storage.folder import RunFolder


def adapted_by_peft():
    import peft

    config = peft.LoraConfig(r=3, target_modules=["0", "2"], init_lora_weights=False)
    return peft.get_peft_model(plain()[0], config)


def peft_step(path, wrapper, clip):
    from torch.distributed.fsdp import fully_shard

    model = adapted_by_peft()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model.base_model.model[0])
        fully_shard(model)
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    clips = {
        "norm": lambda: clip_grad_norm_(model.parameters(), 1e-3),
        "value": lambda: nn.utils.clip_grad_value_(model.parameters(), 1e-4),
        "none": lambda: None,
    }
    ema = lk.EMA(model, 0.5)
    with lk.record(path, model, optimizer, ema=ema) as log:
        loss = step(model, optimizer, clips[clip])
        ema.update()
        return log(loss=loss)


@pytest.mark.parametrize(
    ("wrapper", "clip"), [("ddp", "norm"), ("ddp", "value"), ("fsdp", "norm"), ("fsdp", "none")]
)
def test_peft_model_wrapped_by_hand_is_measured_before_torch_clips(two_ranks, tmp_path, wrapper, clip):
    row = two_ranks.run(peft_step, tmp_path, wrapper, clip)[1]
    model = adapted_by_peft()
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    losses = [model(inputs(rank)).square().mean() for rank in (0, 1)]
    own = [
        dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True)) for loss in losses
    ]
    synced = {name: (own[0][name] + own[1][name]) / 2 for name in weights}
    assert row["loss"] == pytest.approx(sum(losses).item() / 2)
    assert row["grad_norm"] == pytest.approx(nn.utils.get_total_norm(synced.values()).item())
    folder = RunFolder(tmp_path)
    data = lk.Run(tmp_path).gradients().data
    assert len(data) == 8
    for found in data.itertuples():
        assert found.local_norm == pytest.approx(own[found.rank][found.name].norm().item(), rel=1e-5)
        assert found.synced_norm == pytest.approx(synced[found.name].norm().item(), rel=1e-5)
    assert list(lk.Run(tmp_path).drift().products["layer"]) == ["base_model.model.0", "base_model.model.2"]
    mesh = {"replicate": 1, "shard": 1, "tensor": 1} | {"replicate" if wrapper == "ddp" else "shard": 2}
    assert folder.rows("shards")[-1]["mesh"] == mesh


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Tanh(), nn.Linear(5, 5, bias=False))
    model[2].weight = model[0].weight
    return model


def tied_step(path):
    model = lk.parallelize(tied(), lk.Layout(shard=2))
    optimizer = torch.optim.SGD(model.parameters())
    with lk.record(path, model, optimizer) as log:
        log(loss=step(model, optimizer))


def test_tied_weight_gets_the_gradient_of_each_use_once(two_ranks, tmp_path):
    two_ranks.run(tied_step, tmp_path)
    model = tied()
    own = [torch.autograd.grad(model(inputs(rank)).square().mean(), model[0].weight)[0] for rank in (0, 1)]
    found = lk.Run(tmp_path).gradients().data["local_norm"]
    assert list(found) == pytest.approx([gradient.norm().item() for gradient in own], rel=1e-5)


def record_fsdp1(path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(plain()[0], use_orig_params=True, device_id=torch.device("cpu"))
    with lk.record(path, model, torch.optim.SGD(model.parameters())):
        pass


def test_fsdp1_is_refused_rather_than_measured_wrongly(two_ranks, tmp_path):
    with pytest.raises(lk.RankError, match="FSDP1's flat shards can't be measured"):
        two_ranks.run(record_fsdp1, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def synced_by_hand(path, fault):
    model, optimizer = plain()

    def sync():
        for name, parameter in model.named_parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if not (fault == "forgotten" and name == "2.bias"):
                dist.all_reduce(parameter.grad)
                parameter.grad /= 1 if fault == "summed" else 2

    with lk.record(path, model, optimizer) as log:
        if fault == "same batch":
            model.register_forward_pre_hook(lambda *_: inputs(0))
        if fault == "late" and lk.rank() == 1:
            model.register_forward_hook(lambda *_: time.sleep(0.5))
        log(loss=step(model[:1] if fault == "skipped" and lk.rank() == 1 else model, optimizer, sync))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("forgotten", "replicas differ after the sync in 1 tensor (2.bias)"),
        ("skipped", "rank 1 had no gradient for 2 tensors (2.weight, 2.bias)"),
        ("same batch", "every data rank had the same gradient"),
        ("summed", "the synced gradient is 2 times the mean"),
    ],
)
def test_faults_in_the_sync_are_flagged_in_words(two_ranks, tmp_path, fault, words):
    two_ranks.run(synced_by_hand, tmp_path, fault)
    warnings = [line for line in lk.Run(tmp_path).gradients().text().splitlines() if "Warning" in line]
    assert len(warnings) == 1
    assert words in warnings[0]


def test_timeline_says_who_waited_for_whom(two_ranks, tmp_path):
    two_ranks.run(synced_by_hand, tmp_path, "late")
    view = lk.Run(tmp_path).timeline()
    first = view.data[view.data["kind"] == "all-reduce"].groupby("rank").head(1).set_index("rank")
    assert first["waited_for"][0] == 1
    assert first["waited"][0] == pytest.approx(first["start"][1] - first["start"][0], abs=1e-5)
    assert first["waited"][1] == 0
    assert "rank 0 waited" in view.text()


def test_last_step_of_a_loop_of_unknown_length_is_sampled_in_full(tmp_path):
    folder, every_step = run(tmp_path / "a", 7, every=5), run(tmp_path / "b", 7, every=1)
    assert sampled(folder) == sampled(folder, "timeline") == [1, 5, 7]
    assert folder.rows("gradients")[-1] == every_step.rows("gradients")[-1]


def test_samples_thin_out_as_the_run_grows(tmp_path):
    steps = sampled(run(tmp_path, 1000, steps=1000))
    assert steps[:18] == [1, 2, 3, 4, 6, 9, 13, 18, 23, 28, 33, 38, 43, 48, 53, 58, 63, 69]
    assert steps[-1] == 1000
    assert len(steps) < 50


def test_large_model_is_sampled_only_as_its_training_time_pays_for(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_SMALL_MODEL", 0)
    monkeypatch.setattr(recorder, "_SAMPLING_SHARE", 0)
    assert sampled(run(tmp_path, 12)) == [1, 12]


def test_only_some_tensors_of_a_huge_model_are_watched_and_the_view_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_WATCHED_ELEMENTS", 50)
    view = lk.Run(run(tmp_path, 1).path).gradients()
    assert list(view.data["name"]) == ["0.weight"]
    assert "1 of 4 trainable tensors are watched" in view.text()


def test_activations_are_the_tensors_saved_for_backward(tmp_path):
    memory = lk.Run(run(tmp_path, 1).path).memory().data.set_index("kind")["bytes"]
    assert memory["activations"] == 4 * (
        4 * 5 + 4 * 9
    )  # The input, and tanh's output once for both its users.


def test_users_own_saved_tensor_hooks_stay_in_force(tmp_path):
    def packed(record):
        model, optimizer = plain()
        seen = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.shape) or t, lambda t: t)
        with record(model, optimizer), hooks:
            step(model, optimizer)
        return seen

    assert packed(lambda *state: lk.record(tmp_path, *state)) == packed(lambda *_: torch.enable_grad())


def test_time_before_the_first_training_forward_is_not_the_steps(tmp_path):
    model, optimizer = plain()
    with lk.record(tmp_path, model, optimizer) as log:
        with torch.no_grad():
            model(inputs(0))
        time.sleep(0.05)
        began = time.perf_counter()
        row = log(loss=step(model, optimizer))
        assert 0 < row["seconds"] <= time.perf_counter() - began
        log.evaluation(1, "live", {"loss": torch.tensor(0.5), "examples": 3})
    assert RunFolder(tmp_path).rows("evals") == [{"step": 1, "weights": "live", "loss": 0.5, "examples": 3}]


def test_lr_is_the_one_that_the_step_used(tmp_path):
    model, optimizer = plain()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with lk.record(tmp_path, model, optimizer) as log:
        for _ in range(3):
            loss = step(model, optimizer)
            schedule.step()
            log(loss=loss)
    assert list(lk.Run(tmp_path).metrics["lr"]) == [0.1, 0.05, 0.025]


def test_overflow_that_skips_a_step_is_recorded_and_named(tmp_path):
    model, optimizer = plain()
    scaler = lk.GradScaler()
    with lk.record(tmp_path, model, optimizer) as log:
        scaler.scale(model(inputs(0)).sum() * math.inf).backward()
        assert not scaler.step(optimizer)
        assert not math.isfinite(log(loss=1.0)["grad_norm"])
    view = lk.Run(tmp_path).gradients()
    assert "not finite in 4 tensors" in view.text()
    assert "image/png" in view.picture()[0]


def test_average_of_the_product_is_right_between_rare_samples(tmp_path):
    model, _ = plain()
    lk.inject(model, lk.LoRA(rank=2, targets=["0"]))
    layer, optimizer = model[0], torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.05)
    ema, average = lk.EMA(model, 0.9), torch.zeros(9, 5)
    with lk.record(tmp_path, model, optimizer, ema=ema, every=1000) as log:
        for number in range(1, 151):
            loss, decay = step(model, optimizer), 1 - 1 / (number + 1)
            ema.update(decay)
            average.lerp_((layer.lora_B @ layer.lora_A).detach(), 1 - decay)
            log(loss=loss)
    gap = (ema.shadow["0.lora_B"] @ ema.shadow["0.lora_A"] - average).norm() / average.norm()
    assert lk.Run(tmp_path).drift().products["gap"].iloc[-1] == pytest.approx(gap.item(), rel=1e-4)
