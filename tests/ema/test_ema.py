from pathlib import Path

import pytest
import torch
import toy
from safetensors.torch import load_file
from tiny_models import tiny_model
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel

import lorakit as lk
from lorakit.compat.tensors import local_tensor

TOKENS = torch.arange(10).view(2, 5)


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, **{"use_orig_params": True, "device_id": "cpu"} | options)


WRAPPINGS = {
    "plain": lambda model: model,
    "torch's DDP": DistributedDataParallel,
    "DDP": lambda model: lk.parallelize(model, lk.Layout(replicate=2)),
    "FSDP2": lambda model: lk.parallelize(model, lk.Layout(shard=2)),
    "tensor": lambda model: lk.parallelize(model, lk.Layout(tensor=2, tensor_plan=toy.PLAN)),
    "FSDP1": fsdp1,
    "FSDP1, staying gathered": lambda model: fsdp1(model, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
}


def adapted():
    model = toy.seeded(hidden=13)
    lk.inject(model, lk.LoRA(rank=1, targets=["up", "down"]))  # Rank 1 leaves lora_A's second shard empty.
    return model


@torch.no_grad()
def shift(model, by):
    for parameter in model.parameters():
        if parameter.requires_grad:
            local_tensor(parameter).add_(by)


def averaged(model, **options):
    ema = lk.EMA(model, 0.9, **options)
    for by in (0.3, -0.1, 0.7):
        shift(model, by)
        ema.update()
    return ema


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_average_and_its_output_equal_those_of_the_whole_model(two_ranks, wrapping):
    def outputs(wrap, expected):
        twin = adapted()
        twin.load_state_dict(expected, strict=False)
        twin, model = wrap(twin), wrap(adapted())
        ema = averaged(model)
        toy.assert_equal(ema.weights(), expected)
        with torch.no_grad():
            live = model(TOKENS)  # This leaves FSDP's root gathered.
            with ema.apply():
                toy.assert_equal(model(TOKENS), twin(TOKENS))
            toy.assert_equal(model(TOKENS), live)
            assert not torch.allclose(live, twin(TOKENS))

    two_ranks.run(outputs, WRAPPINGS[wrapping], averaged(adapted()).weights())


@pytest.mark.parametrize("wrapping", ["FSDP2", "tensor", "FSDP1"])
def test_state_moves_between_layouts(two_ranks, tmp_path, wrapping):
    def move(whole_state):
        ema = lk.EMA(WRAPPINGS[wrapping](adapted()), 0.9)
        ema.load_state_dict(whole_state)
        other = lk.EMA(WRAPPINGS["FSDP2"](adapted()), 0.9)
        other.load_state_dict(ema.state_dict())
        other.save(tmp_path)

    source, target = averaged(adapted()), lk.EMA(adapted(), 0.9)
    two_ranks.run(move, source.state_dict())
    assert target.load(tmp_path) is True and target.steps == 3
    toy.assert_equal(target.weights(), source.weights())
    toy.assert_equal(load_file(tmp_path / "ema.safetensors"), source.weights())


def test_shadow_is_the_local_shard_in_fp32_and_an_update_sends_nothing(two_ranks):
    def update():
        model = lk.parallelize(adapted().bfloat16(), lk.Layout(shard=2))
        ema = lk.EMA(model, 0.9999)
        before = ema.shadow["layers.0.up.lora_B"].clone()
        shift(model, 1.0)
        with torch.profiler.profile() as profile:
            ema.update()
        shapes = {name: (tuple(part.shape), part.dtype, type(part)) for name, part in ema.shadow.items()}
        return shapes, ema.shadow["layers.0.up.lora_B"] - before, {event.name for event in profile.events()}

    for (shapes, moved, operations), rows in zip(two_ranks.run(update), (1, 0), strict=True):
        assert shapes["layers.0.up.lora_A"] == ((rows, 8), torch.float32, torch.Tensor)
        torch.testing.assert_close(moved, torch.full_like(moved, 1e-4), rtol=1e-6, atol=0)
        assert "aten::lerp_" in operations and not any("c10d" in name for name in operations)


def test_decay_of_one_half_moves_the_shadow_half_way():
    model = adapted()
    ema = lk.EMA(model, 0.99)
    shift(model, 2.0)
    ema.update(decay=0.5)
    assert ema.shadow["layers.0.up.lora_B"].eq(1).all() and ema.decay == 0.99


def test_warmup_caps_the_early_decays():
    model = adapted()
    ema = lk.EMA(model, 0.3, warmup=True)
    shift(model, 1.0)
    for _ in range(4):
        ema.update()
    assert ema.shadow["layers.0.up.lora_B"][0].item() == pytest.approx(1 - 2 / 11 * 3 / 12 * 0.3 * 0.3)


def test_apply_is_undone_even_by_an_exception():
    model = adapted()
    ema = averaged(model)
    model.head.eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(lk.ConfigError, match="after the apply block"), ema.apply():
        assert not any(module.training for module in model.modules())
        toy.assert_equal(model.state_dict(), before | ema.weights())
        ema.update()
    toy.assert_equal(model.state_dict(), before)
    assert model.training and not model.head.training


def test_store_copy_to_restore():
    model = adapted()
    ema = averaged(model)
    live = toy.trainables(model)
    ema.store()
    ema.copy_to()
    toy.assert_equal(toy.trainables(model), ema.weights())
    ema.restore()
    toy.assert_equal(toy.trainables(model), live)
    with pytest.raises(lk.ConfigError, match=r"store\(\) before restore"):
        ema.restore()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloaded_shadow_is_on_the_cpu_and_equal(device):
    offloaded = averaged(adapted().to(device), offload=True)
    assert all(part.is_cpu for part in offloaded.shadow.values())
    toy.assert_equal(offloaded.weights(), averaged(adapted().to(device)).weights())


def test_scope_all_averages_floats_and_copies_the_rest():
    model = nn.BatchNorm1d(2).requires_grad_(False)
    model.level = nn.Parameter(torch.tensor([1]), requires_grad=False)
    ema = lk.EMA(model, 0.5, scope="all")
    model(torch.tensor([[10.0, 10.0], [30.0, 30.0]]))
    model.bias += 2
    model.level += 4
    model.running_var = torch.full((2,), 7.0)  # A buffer may be replaced rather than changed.
    ema.update()
    toy.assert_equal(ema.weights(), model.state_dict() | {"bias": torch.ones(2)})
    assert ema.steps == 1


def test_saved_transformers_model_opens_with_from_pretrained(two_ranks, tmp_path):
    from transformers import AutoModelForCausalLM

    def save(source):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        ema = averaged(lk.parallelize(model, lk.Layout(shard=2)), scope="all")
        ema.save(tmp_path / "ema")
        return ema.weights()

    weights = two_ranks.run(save, tiny_model("llama", tmp_path / "source"))[0]
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "ema")
    toy.assert_equal({name: p.detach() for name, p in opened.named_parameters()}, weights)
    assert opened.dtype == torch.float32


def test_saved_diffusers_model_opens_with_from_pretrained(tmp_path):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "norm_num_groups": 2}
    ema = averaged(UNet2DModel(block_out_channels=[8], layers_per_block=1, **blocks), scope="all")
    ema.save(tmp_path)
    toy.assert_equal(dict(UNet2DModel.from_pretrained(tmp_path).state_dict()), ema.weights())


def test_load_from_a_folder_with_no_average_returns_false(tmp_path):
    ema = lk.EMA(adapted(), 0.9)
    assert ema.load(tmp_path) is False and ema.load(tmp_path / "absent") is False


def test_state_that_does_not_fit_changes_nothing():
    ema, state = lk.EMA(adapted(), 0.9), averaged(adapted()).state_dict()
    before = ema.weights()
    state["shadow"]["layers.1.down.lora_B"] = torch.zeros(8, 2)
    with pytest.raises(lk.CheckpointError, match=r"layers.1.down.lora_B has shape \(8, 2\)"):
        ema.load_state_dict(state)
    del state["shadow"]["layers.1.down.lora_B"]
    with pytest.raises(KeyError, match=r"layers.1.down.lora_B"):
        ema.load_state_dict(state)
    toy.assert_equal(ema.weights(), before)


@pytest.mark.parametrize("change", [WRAPPINGS["FSDP2"], fsdp1], ids=["FSDP2", "FSDP1"])
def test_layout_that_changed_is_an_error(two_ranks, change):
    def update_too_late():
        model = adapted()
        ema = lk.EMA(model, 0.9)
        change(model)
        with pytest.raises(lk.ConfigError, match="layout changed"):
            ema.update()

    two_ranks.run(update_too_late)


def test_adapters_injected_after_the_ema_are_an_error():
    model = toy.seeded()
    ema = lk.EMA(model, 0.9)
    lk.inject(model, lk.LoRA(targets=["up"]))
    with pytest.raises(lk.ConfigError, match="after inject"):
        ema.update()


def test_models_and_settings_that_cannot_be_averaged_are_refused():
    with pytest.raises(lk.ConfigError, match="no parameters to average"):
        lk.EMA(toy.seeded().requires_grad_(False), 0.9)
    with pytest.raises(lk.ConfigError, match="still on meta"):
        lk.EMA(nn.Linear(2, 2, device="meta"), 0.9)
    with pytest.raises(lk.ConfigError, match="decay"):
        lk.EMA(adapted(), 1.5)


def test_stored_average_of_format_1_opens():
    ema = lk.EMA(nn.Linear(2, 1), 0.5)
    assert ema.load(Path(__file__).parents[1] / "fixtures/ema-format-1") and ema.steps == 1
    toy.assert_equal(ema.weights(), {"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
