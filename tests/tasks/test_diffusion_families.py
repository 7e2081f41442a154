"""Each family's conventions, with its stock diffusers pipeline as the oracle."""

import inspect
import shutil
from functools import partial

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from tiny_pipelines import PIPELINES

import lorakit as lk
from lorakit.data.prepare import prepare
from lorakit.engine.batches import load_batch
from lorakit.tasks.diffusion import families
from lorakit.tasks.diffusion.families import Flux

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
CAPTION = "a red disc on blue"


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    rows, columns = np.mgrid[:32, :32]
    disc = ((rows - 12) ** 2 + (columns - 20) ** 2 < 81)[..., None]
    file = tmp_path_factory.mktemp("picture") / "disc.png"
    Image.fromarray(np.where(disc, (250, 40, 10), (0, 60, 220)).astype(np.uint8)).save(file)
    return file


def stock(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, getattr(pipeline, "transformer", None) or pipeline.unet


def draw(pipeline, **options):
    """One unguided picture, from seeded noise."""
    known = inspect.signature(pipeline.__call__).parameters
    unguided = {"ZImagePipeline": 0.0, "QwenImagePipeline": None}.get(type(pipeline).__name__, 1.0)
    options = {"prompt": CAPTION, "guidance_scale": unguided, "true_cfg_scale": 1.0, **options}
    options |= {"height": 32, "width": 32, "num_frames": 1, "output_type": "np"}
    taken = {name: value for name, value in options.items() if name in known}
    return pipeline(**taken, generator=torch.Generator().manual_seed(0))[0].squeeze()


def one_picture(name, picture, copies=1, **options):
    if name == "ddpm":
        return lk.Data([{"image": picture}] * copies, image="image", resolution=Image.open(picture).width)
    rows = [{"image": picture, "caption": CAPTION}] * copies
    return lk.Data(rows, image="image", caption="caption", resolution=32, **options)


def training_batch(name, folder, picture):
    experiment = lk.Experiment(folder, one_picture(name, picture))
    prepared = prepare(experiment, experiment.data)
    prepared.precompute(experiment, lambda: None)
    return prepared.task.objective, load_batch(prepared.task.objective, prepared.train, [0])


def calls_of(denoiser, action):
    """The arguments by name, and the output, of each call."""
    calls, signature = [], inspect.signature(denoiser.forward)

    def note(module, args, kwargs, output):
        calls.append((signature.bind(*args, **kwargs).arguments, output[0]))

    with denoiser.register_forward_hook(note, with_kwargs=True), torch.no_grad():
        action()
    return calls


@pytest.mark.parametrize("name", PIPELINES)
def test_training_calls_the_denoiser_as_the_pipeline_does(name, tiny_pipelines, picture):
    pipeline, denoiser = stock(tiny_pipelines(name))
    objective, batch = training_batch(name, tiny_pipelines(name), picture)
    takes_levels = isinstance(pipeline.scheduler, diffusers.FlowMatchEulerDiscreteScheduler)
    start = {"sigmas": [0.6, 0.3]} if takes_levels else {}
    theirs, their_output = calls_of(denoiser, partial(draw, pipeline, num_inference_steps=2, **start))[0]

    # The pipeline began with pure noise. This batch comes to that same input at its first timestep.
    timestep = float(pipeline.scheduler.timesteps[0])
    if name in ("sd", "sd-v", "sdxl", "ddpm"):
        level, spread = (timestep + 0.5) / 1000, (1 - pipeline.scheduler.alphas_cumprod[int(timestep)]) ** 0.5
    else:
        level = spread = timestep / 1000
    noise = torch.randn(batch["noise"].shape, generator=torch.Generator().manual_seed(0))
    batch |= {"latents": torch.zeros_like(noise), "noise": noise / spread, "quantiles": [level]}
    objective._timesteps = "uniform"
    ((ours, our_output),) = calls_of(denoiser, partial(objective.loss, denoiser, batch))

    for argument in ours.keys() - {"img_shapes"}:
        mine, expected = ours[argument], theirs[argument]
        if argument == "timestep":
            expected = expected.expand(1)
        torch.testing.assert_close(mine, expected, check_dtype=False, atol=1e-5, rtol=1e-5, msg=argument)
    torch.testing.assert_close(our_output, their_output, atol=1e-4, rtol=1e-4)


def through_the_vae(pipeline, picture):
    """The nearest that a pipeline with a random VAE can come to the picture."""
    pixels = torch.from_numpy(np.array(Image.open(picture))).permute(2, 0, 1)[None] / 127.5 - 1
    if vae := getattr(pipeline, "vae", None):
        with torch.no_grad():
            pixels = vae.decode(vae.encode(pixels[:, :, None] if "z_dim" in vae.config else pixels)[0].mean)[
                0
            ]
    return (pixels.squeeze().permute(1, 2, 0) / 2 + 0.5).clamp(0, 1).numpy()


def error_after_overfitting(name, folder, picture, out):
    """The stock pipeline's squared distance from the picture with the adapter, as a share of that without."""
    pipeline, denoiser = stock(folder)
    if name == "ddpm":  # Its few convolutions can't tell where in a larger picture they are.
        Image.open(picture).resize((8, 8)).save(picture := out / "small.png")
        denoiser.register_to_config(sample_size=8)
    length = 16 if "max_sequence_length" in inspect.signature(pipeline.__call__).parameters else None
    layers = [
        path
        for path, layer in denoiser.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
    ]
    experiment = lk.Experiment(
        folder,
        one_picture(name, picture, copies=8, max_length=length),
        lora=lk.LoRA(32, targets=layers),
        layout=lk.Layout(replicate=1),
        steps=700 if name in ("sdxl", "ddpm") else 400,
        lr=8e-3,
        schedule="cosine",
        batch_size=8,
    )
    lk.train(experiment, out / "run", device="cpu", quiet=True).export(out / "adapter")
    target, options = (
        through_the_vae(pipeline, picture),
        {"num_inference_steps": 10, "max_sequence_length": length},
    )
    before = draw(pipeline, **options)
    if name == "ddpm":
        pipeline.unet = peft.PeftModel.from_pretrained(denoiser, out / "adapter").merge_and_unload()
    else:
        pipeline.load_lora_weights(out / "adapter")
    return np.square(draw(pipeline, **options) - target).mean() / np.square(before - target).mean()


@pytest.mark.full
@pytest.mark.parametrize("name", PIPELINES)
def test_the_stock_pipeline_draws_the_picture_that_an_adapter_overfitted(
    name, tiny_pipelines, picture, tmp_path
):
    assert error_after_overfitting(name, tiny_pipelines(name), picture, tmp_path) < 0.1


class WrongSign(Flux):
    def denoise(self, *args):
        return -super().denoise(*args)


class WrongScale(Flux):
    def normalise(self, vae, latents):
        return latents - vae.config.shift_factor


@pytest.mark.full
@pytest.mark.parametrize("family", [WrongSign, WrongScale])
def test_a_wrong_convention_draws_another_picture(family, tiny_pipelines, picture, tmp_path, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", [family])
    folder = shutil.copytree(tiny_pipelines("flux"), tmp_path / "flux")  # The copy has no cached latents.
    assert error_after_overfitting("flux", folder, picture, tmp_path) > 0.2
