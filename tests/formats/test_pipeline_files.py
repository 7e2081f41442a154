"""A pipeline's adapters in other tools' files. diffusers' loaders and converters are the oracle."""

import copy
import json
import re

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file
from tiny_pipelines import PIPELINES, tiny_pipeline

import lorakit as lk
from lorakit.api.cli import main
from lorakit.formats.kohya import single_file
from lorakit.formats.peft_format import adapter_format

pytestmark = pytest.mark.filterwarnings("ignore")

UNEVEN = lk.LoRA(4, alpha=6, rslora=True, rank_pattern={"to_q": 2}, alpha_pattern={"to_v": 1})
QUICK = ("sdxl", "flux")
FAMILIES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
    for name in PIPELINES
    if name not in ("ddpm", "sd-v", "flux2-klein")
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    return lambda name: root / name if (root / name).exists() else tiny_pipeline(name, root / name)


def opened(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder)


def denoiser(pipeline):
    return pipeline.unet if "unet" in pipeline.components else pipeline.transformer


def adapted(pipeline, lora):
    lk.inject(model := copy.deepcopy(denoiser(pipeline)), lora)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def merged(model):
    lk.merge(model := copy.deepcopy(model))
    return model.state_dict()


def fused(pipeline, adapter):
    """The denoiser's weights once diffusers has loaded and merged the adapter."""
    (pipeline := copy.deepcopy(pipeline)).load_lora_weights(adapter)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    return denoiser(pipeline).state_dict()


def loaded(pipeline, adapter):
    lk.load_adapter(model := copy.deepcopy(denoiser(pipeline)), adapter)
    return merged(model)


def written(model, format, folder):
    file = folder / f"{format}.safetensors"
    save_file(single_file(model, adapter_format(model), model.state_dict(), format), file)
    return file


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "lora", [lk.LoRA(), UNEVEN, lk.LoRA(2, alpha=5, dora=True)], ids=["default", "uneven", "dora"]
)
def test_folder_has_the_right_scale_with_and_without_its_metadata(
    family, lora, folder_of, tmp_path, monkeypatch
):
    monkeypatch.setattr("diffusers.loaders.lora_base.HF_HUB_OFFLINE", True)
    pipeline = opened(folder_of(family))
    lk.save_adapter(model := adapted(pipeline, lora), tmp_path)
    file, expected = tmp_path / "pytorch_lora_weights.safetensors", merged(model)
    assert_same(fused(pipeline, tmp_path), expected)
    assert_same(fused(pipeline, load_file(file)), expected)
    assert_same(loaded(pipeline, tmp_path), expected)
    assert_same(loaded(pipeline, file), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", ["kohya", "comfyui"])
def test_single_file_comes_back_with_every_layer(family, format, folder_of, tmp_path):
    pipeline = opened(folder_of(family))
    for lora in (UNEVEN, lk.LoRA(2, targets=["to_k"])):
        model = adapted(pipeline, lora)
        lk.load_adapter(back := copy.deepcopy(denoiser(pipeline)), written(model, format, tmp_path))
        assert_same(merged(back), merged(model))
        assert [p.shape for p in back.parameters()] == [p.shape for p in model.parameters()]


#: Where diffusers reads only some of a format's layers, a regex for those.
READ_BY_DIFFUSERS = {
    ("flux", "kohya"): r"transformer_blocks.*(to_[qkv]|to_out.0|_proj|add_out|net.0.proj|net.2|linear)"
    r"|single.*(proj_out|linear)",
    ("flux2", "kohya"): r".*blocks.*(to_[qkv]|to_out.0|_proj|add_out|linear_in|linear_out)|single.*to_out",
    ("wan", "kohya"): r"blocks.*(to_[qkv]|to_out.0|net.0.proj|net.2)",
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", ["kohya", "comfyui"])
def test_diffusers_reads_the_single_file(family, format, folder_of, tmp_path):
    if (family, format) == ("sd3", "kohya"):
        pytest.skip("diffusers has no converter for it; the original checkpoint's names are tested instead")
    pipeline = opened(folder_of(family))
    targets = READ_BY_DIFFUSERS.get((family, format), "all-linear")
    exclude = ["norm_out.linear"] if family == "flux2" else []  # diffusers doesn't swap its shift and scale.
    model = adapted(pipeline, lk.LoRA(4, alpha=6, targets=targets, exclude=exclude, rank_pattern={"to_q": 2}))
    assert_same(fused(pipeline, written(model, format, tmp_path)), merged(model))


class Checkpoint(dict):
    """Updates for a converter of whole checkpoints, found by kohya's names. What has no update is zero."""

    def __init__(self, file, blocks):
        super().__init__(dict.fromkeys(blocks))  # The converters count blocks by the keys.
        self.file = file

    def pop(self, key):
        name = "lora_unet_" + key.removesuffix(".weight").replace(".", "_")
        if f"{name}.alpha" not in self.file:
            return torch.zeros(42)
        down, up = (self.file[f"{name}.lora_{side}.weight"] for side in ("down", "up"))
        return self.file[f"{name}.alpha"] / len(down) * up @ down


@pytest.mark.parametrize("family", ["sd3", "flux"])
def test_kohya_names_and_row_order_are_the_original_checkpoints(family, folder_of, tmp_path, monkeypatch):
    pipeline = opened(folder_of(family))
    model = adapted(pipeline, UNEVEN)
    blocks = ("joint_blocks.1.x", "double_blocks.0.x", "single_blocks.0.x", "guidance_in")
    updates = Checkpoint(load_file(written(model, "kohya", tmp_path)), blocks)
    # The converters assume the published models' widths.
    monkeypatch.setattr(single_file_utils, "get_caption_projection_dim", lambda _: 64)
    monkeypatch.setattr(
        torch, "split", lambda x, sizes, dim: x.split_with_sizes([len(x) * n // sum(sizes) for n in sizes])
    )
    converted = getattr(single_file_utils, f"convert_{family}_transformer_checkpoint_to_diffusers")(updates)
    assert_is_the_update(converted, denoiser(pipeline).state_dict(), merged(model))


def assert_is_the_update(found, before, after):
    update = {
        name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])
    }
    assert update
    assert_same({name: found[name] for name in update}, update)


def test_comfyui_names_and_row_order_are_flux2s_original_checkpoints(folder_of, tmp_path):
    pipeline = opened(folder_of("flux2"))
    file = load_file(written(model := adapted(pipeline, UNEVEN), "comfyui", tmp_path))
    updates = {
        key.removeprefix("diffusion_model.").replace(".lora_A", ""): file[key.replace("lora_A", "lora_B")]
        @ down
        for key, down in file.items()
        if "lora_A" in key
    }
    converted = single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers(updates)
    assert_is_the_update(converted, denoiser(pipeline).state_dict(), merged(model))


def test_z_image_file_with_its_original_names_loads(folder_of, tmp_path):
    pipeline, file, updates = opened(folder_of("z-image")), {}, {}
    sizes = {"layers.1.attention.qkv": 192, "noise_refiner.0.attention.out": 64, "final_layer.linear": 16}
    for name, outputs in sizes.items():
        down, up = torch.randn(2, 64), torch.randn(outputs, 2)
        file |= {f"diffusion_model.{name}.lora_A.weight": down, f"diffusion_model.{name}.lora_B.weight": up}
        updates[f"{name}.weight"] = up @ down
    save_file(file, tmp_path / "style.safetensors")
    converted, after = (
        single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers(updates),
        loaded(pipeline, tmp_path / "style.safetensors"),
    )
    assert len(converted) == 5
    assert_is_the_update(converted, denoiser(pipeline).state_dict(), after)


def test_convolutions_have_their_original_names(folder_of, tmp_path):
    pipeline = opened(folder_of("sdxl"))
    model = adapted(pipeline, lk.LoRA(2, alpha=3, targets=r".*conv(|1|2|_in|_out|_shortcut)"))
    file = written(model, "kohya", tmp_path)
    assert "lora_unet_input_blocks_2_0_op.alpha" in load_file(file)
    assert_same(loaded(pipeline, file), expected := merged(model))
    # diffusers finds an upsampler only behind attention, where SDXL has its own. This UNet's has none.
    assert "lora_unet_output_blocks_1_1_conv.alpha" in load_file(file)
    upsampler = "up_blocks.0.upsamplers.0.conv.weight"
    assert_same(fused(pipeline, file), expected | {upsampler: pipeline.unet.state_dict()[upsampler]})


def test_fused_projection_with_one_shared_factor_is_split(folder_of, tmp_path):
    pipeline = opened(folder_of("flux"))
    down, up, key = torch.randn(2, 64), torch.randn(192, 2), "lora_unet_double_blocks_0_img_attn_qkv"
    tensors = {
        f"{key}.lora_down.weight": down,
        f"{key}.lora_up.weight": up,
        f"{key}.alpha": torch.tensor(0.5),
    }
    save_file(tensors, file := tmp_path / "style.safetensors")
    assert_same(loaded(pipeline, file), fused(pipeline, file))
    with pytest.raises(lk.CheckpointError, match="double_blocks_0_img_attn_qkv, which this Wan"):
        loaded(opened(folder_of("wan")), file)

    save_file(tensors | {f"{key}.dora_scale": torch.ones(192)}, file)
    with pytest.raises(lk.CheckpointError, match=r"no place for .*dora_scale"):
        loaded(pipeline, file)
    save_file(tensors | {"lora_te1_text_model_fc1.lora_down.weight": down.clone()}, file)
    with pytest.warns(UserWarning, match="also adapts lora_te1, which isn't loaded"):
        loaded(pipeline, file)


def test_file_whose_scale_is_only_in_its_metadata_keeps_that_scale(folder_of, tmp_path):
    pipeline = opened(folder_of("flux"))
    form = adapter_format(model := adapted(pipeline, UNEVEN))
    keys = {name: key.replace("base_model.model", "transformer") for name, key in form.keys.items()}
    settings = json.dumps({f"transformer.{option}": value for option, value in form.config.items()})
    tensors = {key: model.state_dict()[name] for name, key in keys.items()}
    save_file(tensors, file := tmp_path / "earlier.safetensors", {"lora_adapter_metadata": settings})
    assert_same(loaded(pipeline, file), merged(model))
    assert_same(fused(pipeline, file), merged(model))


def trained(base, out, **settings):
    captions = {} if base.name == "ddpm" else {"caption": "caption"}
    data = lk.Data(lk.bundled("sketches"), image="image", resolution=32, **captions)
    experiment = lk.Experiment(
        str(base), data, **{"steps": 1, "batch_size": 2, "lr": 0.01, "warmup": 0} | settings
    )
    return lk.train(experiment, out, device="cpu")


def run_card(folder, base):
    """The pipeline that the model card's code makes."""
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace(f'"path/to/{base.name}"', repr(str(base))).replace("path/to/this/folder", str(folder))
    exec(code, names := {})
    return names["pipeline"]


def test_run_exports_in_every_format_and_another_starts_from_the_file(folder_of, tmp_path, capsys):
    base = folder_of("sdxl")
    run, pipeline = trained(base, tmp_path / "run", lora=lk.LoRA(2, alpha=8)), opened(base)
    expected = merged(run.model())
    assert not torch.equal(
        expected[name := "time_embedding.linear_1.weight"], pipeline.unet.state_dict()[name]
    )

    assert run_card(run.export(tmp_path / "adapter"), base).unet.active_adapters()
    assert_same(fused(pipeline, tmp_path / "adapter"), expected)
    whole = run_card(run.export(tmp_path / "whole", merge=True), base)
    assert_same(whole.unet.state_dict(), expected)
    assert_same(whole.text_encoder_2.state_dict(), pipeline.text_encoder_2.state_dict())
    main(["export", str(run.path), str(tmp_path / "one"), "--format", "comfyui"])
    assert_same(fused(pipeline, tmp_path / "one/comfyui.safetensors"), expected)

    file = run.export(tmp_path / "style.safetensors", format="kohya")
    save_file(
        load_file(file) | {"lora_te2_fc1.lora_down.weight": torch.ones(2, 2)}, tmp_path / "both.safetensors"
    )
    later = trained(base, tmp_path / "later", adapter=str(tmp_path / "both.safetensors"), lr=1e-12)
    assert "also adapts lora_te2" in capsys.readouterr().out
    assert_same(merged(lk.Run(later.path).model()), expected)

    # Warm ranks must not serve the model that they built from the file's earlier contents.
    run.export(tmp_path / "both.safetensors", "base", format="kohya")
    again = trained(base, tmp_path / "again", adapter=str(tmp_path / "both.safetensors"), lr=1e-12)
    assert_same(merged(again.model()), pipeline.unet.state_dict())

    with pytest.raises(lk.ConfigError, match="holds the base model"):
        run.export(base, merge=True)
    with pytest.raises(lk.ConfigError, match="weights that aren't an adapter"):
        run.export(base / "unet/diffusion_pytorch_model.safetensors", format="kohya")
    with pytest.raises(lk.ConfigError, match="for an adapter, not a whole model"):
        run.export(file, format="kohya", merge=True)


def test_what_diffusers_cannot_load_is_refused_before_anything_is_written(folder_of, tmp_path):
    run = trained(folder_of("sdxl"), tmp_path / "run", lora=lk.LoRA(2, also_train=["conv_out"]))
    for format in ("peft", "kohya"):
        with pytest.raises(lk.ConfigError, match=r"conv_out.*merge=True"):
            run.export(tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_unconditional_pipeline_takes_its_adapter_through_peft(folder_of, tmp_path):
    base = folder_of("ddpm")
    run = trained(base, tmp_path / "run", lora=lk.LoRA(2, alpha=8, also_train=["conv_out"]))
    for merge in (False, True):
        pipeline = run_card(run.export(tmp_path / str(merge), merge=merge), base)
        assert_same(pipeline.unet.state_dict(), merged(run.model()))
    with pytest.raises(lk.ConfigError, match="this model is a UNet2DModel"):
        run.export(tmp_path / "out", format="kohya")
