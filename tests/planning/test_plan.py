"""What a plan accepts, what it says, and how near its estimates are."""

from types import SimpleNamespace

import pytest
import torch
import toy
from tiny_models import FAMILIES, tiny_model

import lorakit as lk
from lorakit.views.figures import png

LORA = lk.LoRA(rank=2, targets=["up", "down"])
TOKENS = torch.zeros(1, 6, dtype=torch.long)


def first_rank(view):
    return view.data.query("rank == 0").groupby("kind")["bytes"].sum()


def toy_plan(layout, **options):
    return lk.plan(toy.Toy, LORA, layout, **{"example": TOKENS} | options)


@pytest.mark.slow
def test_70b_llama_on_512_gpus():
    import transformers

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes)
    layout = lk.Layout(replicate="auto", shard=8, recompute=True)
    plan = lk.plan(config, lk.LoRA(rank=16), layout, ranks=512, micro_batch_size=1)

    block = 2 * 8192 * 8192 + 2 * 1024 * 8192 + 3 * 8192 * 28672 + 2 * 8192
    adapters = 80 * 16 * (2 * (8192 + 8192) + 2 * (8192 + 1024) + 3 * (8192 + 28672))
    held = first_rank(plan)
    assert held["base"] == (80 * block + 2 * 128256 * 8192 + 8192) * 2 // 8
    assert held["adapters"] == held["gradients"] == held["optimizer"] / 2 == adapters * 4 // 8
    assert plan.data["rank"].nunique() == 512 and plan.fits and plan.text().startswith("Prediction")
    layouts = plan.layouts.set_index(["shard", "tensor"])
    assert set(plan.layouts["tensor"]) == {1, 2, 4, 8} and layouts["memory"][8, 1] == plan.peak
    assert not layouts["fits"][1, 1] and layouts["fits"][512, 1]
    assert layouts["between_machines"][8, 1] < 1e9 < layouts["between_machines"][16, 1]
    assert png(plan.figure()).startswith(b"\x89PNG")


@pytest.mark.slow
def test_folder_pretrained_and_config_give_the_same_plan():
    import transformers

    folder = lk.bundled("tiny-decoder")
    models = [folder, str(folder), lk.Pretrained(folder), transformers.AutoConfig.from_pretrained(folder)]
    plans = [lk.plan(model, lk.LoRA(), lk.Layout(shard=8), length=16) for model in models]
    assert all(plan.data.equals(plans[0].data) for plan in plans)
    assert set(plans[0].layouts["tensor"]) == {1, 2, 4}  # It has 4 heads.
    with pytest.raises(lk.ConfigError, match="Tensor sizes that work: 1, 2, 4"):
        lk.plan(folder, lk.LoRA(), lk.Layout(tensor=8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        (lk.Layout(shard=2), "fp32"),
        (lk.Layout(shard=2, recompute=True), "fp32"),
        (lk.Layout(tensor=2), "bf16"),
        (lk.Layout(replicate=2), "bf16-mixed"),
    ],
    ids=str,
)
def test_activations_are_within_a_quarter_of_those_measured(two_ranks, tmp_path, layout, precision):
    folder, settings = lk.bundled("tiny-decoder"), {"batch_size": 4, "precision": precision}
    rows = [{"q": n, "a": "Eva on April the tenth, 1998. " * 9} for n in range(4)]
    data = lk.Data(rows, prompt="q", response="a", max_length=48)
    exp = lk.Experiment(folder, data, layout=layout, steps=1, **settings)
    measured = first_rank(lk.train(exp, tmp_path / "run", device="cpu").memory())
    predicted = first_rank(lk.plan(folder, exp.lora, layout, length=48, **settings))
    state = ["base", "adapters", "gradients", "optimizer", "ema"]
    assert predicted[state].to_dict() == measured[state].to_dict()
    assert predicted["activations"] == pytest.approx(measured["activations"], rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_traced_and_has_its_real_size(family, tmp_path):
    import transformers

    folder = tiny_model(family, tmp_path)
    real = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    held = first_rank(lk.plan(folder, lk.LoRA(), lk.Layout(), length=16, precision="fp32"))
    assert held["base"] == sum(parameter.nbytes for parameter in real.from_pretrained(folder).parameters())
    assert held["activations"] > 0


def test_forward_that_needs_values_is_planned_with_a_warning():
    class Routed(toy.Toy):
        main_input_name, config = "input_ids", SimpleNamespace(is_encoder_decoder=False)

        def forward(self, input_ids):
            return super().forward(input_ids[input_ids > 0])

    plan = lk.plan(Routed, LORA, lk.Layout(shard=2))
    assert "Warning: activations are left out" in plan.text() and "without values" in plan.text()
    assert first_rank(plan)["base"] == first_rank(toy_plan(lk.Layout(shard=2)))["base"]


def test_fits_leaves_a_tenth_of_the_gpu_free():
    peak = toy_plan(lk.Layout(shard=2)).peak
    assert toy_plan(lk.Layout(shard=2), gpu=peak / 0.89e9).fits
    tight = toy_plan(lk.Layout(shard=2), gpu=peak / 0.91e9)
    assert not tight.fits and "doesn't fit" in tight.text()
    assert "No layout fits" in toy_plan(lk.Layout(shard=2), gpu=1e-7).text()


def test_offloaded_state_is_on_the_host():
    on_gpu, offloaded = (toy_plan(lk.Layout(shard=2, cpu_offload=flag)) for flag in (False, True))
    host = offloaded.data.query("rank == 0 and place == 'host'")
    assert set(host["kind"]) == {"base", "adapters", "gradients", "optimizer"}
    assert offloaded.peak == on_gpu.peak - host["bytes"].sum()


def test_sent_is_what_a_ring_puts_on_the_wire():
    traffic = toy_plan(lk.Layout(replicate=2, shard=4), per_machine=4).traffic
    rows = traffic.query("purpose != 'bookkeeping'").set_index("kind")
    assert (rows["sent"] / rows["bytes"]).to_dict() == {
        "all-gather": 0.75,
        "reduce-scatter": 0.75,
        "all-reduce": 1,
    }
    assert rows["between_machines"].tolist() == [False, False, True]


def test_auto_tensor_takes_one_machine():
    layout = lk.Layout(shard="auto", tensor="auto", tensor_plan=toy.PLAN)
    assert toy_plan(layout, ranks=12, per_machine=4).layout.sizes(12) == (1, 3, 4)


def test_with_no_example_activations_are_left_out_and_it_says_so():
    plan, traced = toy_plan(lk.Layout(shard=2), example=None), toy_plan(lk.Layout(shard=2))
    assert first_rank(plan)["activations"] == 0 < first_rank(traced)["activations"]
    assert plan.traffic.equals(traced.traffic) and "Pass example=" in plan.text()


@pytest.mark.parametrize("layout", [lk.Layout(), lk.Layout(shard=720)], ids=str)
def test_draws_one_rank_and_many_divisors(layout):
    plan = toy_plan(layout)
    assert "image/png" in plan.picture()[0] and "Rank 0: base" in repr(plan)


def test_leaves_random_numbers_and_existing_models_alone():
    model, state = toy.Toy(), torch.get_rng_state()
    toy_plan(lk.Layout())
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(lk.ConfigError, match="existed before"):
        lk.plan(lambda: model, LORA, lk.Layout())
    assert all(parameter.requires_grad and not parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": toy.Toy()}, "Pass a function"),
        ({"model": 70e9}, "a name, a transformers config or a function"),
        ({"model": dict}, "must return an nn.Module"),
        ({"lora": lk.Layout()}, "an lk.LoRA or None"),
        ({"layout": lk.Layout(shard="auto")}, "ranks="),
        ({"layout": lk.Layout(tensor=2)}, "no tensor plan"),
        ({"ranks": 3}, "must multiply to 3"),
        ({"gpu": "H1000"}, "H100"),
        ({"gpu": 80e9}, "in GB"),
        ({"batch_size": 1}, "can't feed 2 data ranks"),
        ({"optimizer": "lion"}, "adamw"),
        ({"example": (TOKENS, TOKENS)}, "can't run example="),
    ],
)
def test_mistake_is_named(changes, message):
    with pytest.raises(lk.ConfigError, match=message):
        lk.plan(**{"model": toy.Toy, "lora": LORA, "layout": lk.Layout(shard=2)} | changes)


def test_four_bits_change_neither_the_count_of_parameters_nor_the_compute():
    import transformers

    folder, rates = lk.bundled("tiny-decoder"), {"tflops": 1, "bandwidth": 1}
    count = transformers.AutoModelForCausalLM.from_pretrained(folder).num_parameters()
    dense, packed = (
        lk.plan(lk.Pretrained(folder, quantize=kind), lk.LoRA(), lk.Layout(shard=2), **rates)
        for kind in (None, "nf4")
    )
    assert f"{count:,} parameters" in dense.text() and f"{count:,} parameters" in packed.text()
    assert packed.seconds["compute"] == dense.seconds["compute"]
