"""Make data/tiny-diffusion and data/sketches: python scripts/pretrain_tiny_diffusion.py [FOLDER]

The pipeline learns from scratch to draw filled shapes on a light ground. The sketches have the same captions,
but show glowing outlines on a dark ground, which the UNet never sees.

It is a Stable Diffusion pipeline because that class takes its picture size and prompt length from the saved
configuration. The default call of FLUX or SD3 pads each prompt to hundreds of tokens.
"""

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image, ImageDraw, ImageFilter
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast

Colour = tuple[int, ...]

COLOURS = {"red": (230, 45, 45), "green": (35, 180, 70), "blue": (45, 100, 240), "yellow": (240, 195, 20)}
SHAPES = ("circle", "square", "triangle")
SUBJECTS = [(colour, shape) for colour in COLOURS for shape in SHAPES]
CAPTIONS = [f"a {colour} {shape}" for colour, shape in SUBJECTS]
SIZE = (32, 32)
LATENT_CHANNELS = 8
TEXT_WIDTH = 32
PROMPT_LENGTH = 16
VAE_STEPS = 1800
UNET_STEPS = 1800


def shape_mask(shape: str, size: tuple[int, int], random: Random, line_width: int = 0) -> Image.Image:
    """The shape at a random place and size, filled unless it has a line width."""
    zoom = 4  # Drawing large and then shrinking smooths the edges.
    radius = random.uniform(0.24, 0.38) * min(size) * zoom
    x, y = (random.uniform(radius + zoom, (side - 1) * zoom - radius) for side in size)
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    mask = Image.new("L", (size[0] * zoom, size[1] * zoom))
    draw = ImageDraw.Draw(mask)
    style = {"outline": 255, "width": line_width * zoom} if line_width else {"fill": 255}
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), **style)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), **style)
    else:
        draw.polygon([(x, top), (right, bottom), (left, bottom)], **style)
    return mask.reduce(zoom)


def paint(picture: Image.Image, mask: Image.Image, colour: Colour, glow: float = 0) -> Image.Image:
    if glow:
        picture.paste(colour, mask=mask.filter(ImageFilter.GaussianBlur(glow)))
    picture.paste(colour, mask=mask)
    return picture


def plain_picture(colour: str, shape: str, random: Random) -> Image.Image:
    grey = random.randint(220, 245)
    ground = tuple(grey + random.randint(-6, 6) for _ in range(3))
    return paint(Image.new("RGB", SIZE, ground), shape_mask(shape, SIZE, random), COLOURS[colour])


def sketch(colour: str, shape: str, size: tuple[int, int], random: Random) -> Image.Image:
    mask = shape_mask(shape, size, random, line_width=2)
    bright = tuple(min(255, value + 45) for value in COLOURS[colour])
    return paint(Image.new("RGB", size, (12, 12, 32)), mask, bright, glow=2)


def varied_picture(random: Random) -> Image.Image:
    """Shapes in any colours and style. An adapter can't change the VAE, so the VAE has to see them all."""
    brightness = random.choice([50, 255])
    picture = Image.new("RGB", SIZE, tuple(random.randint(0, brightness) for _ in range(3)))
    for _ in range(random.choice([1, 1, 2])):
        mask = shape_mask(random.choice(SHAPES), SIZE, random, line_width=random.choice([0, 2, 2, 3]))
        colour = tuple(round(255 * random.betavariate(0.6, 0.6)) for _ in range(3))
        paint(picture, mask, colour, glow=random.choice([0, 1, 2, 3]))
    return picture


def pixels_of(pictures: list[Image.Image]) -> torch.Tensor:
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1


def write_sketches(folder: Path) -> None:
    random = Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for index, (colour, shape) in enumerate(SUBJECTS * 2):
        size = {4: (40, 24), 9: (24, 40), 14: (40, 24), 19: (24, 40)}.get(index, SIZE)
        sketch(colour, shape, size, random).save(folder / f"{index:02}.png")
        (folder / f"{index:02}.txt").write_text(f"a {colour} {shape}\n")


def orthogonalize(update: torch.Tensor) -> torch.Tensor:
    """Bring all singular values near 1, by Muon's Newton-Schulz iteration."""
    matrix = update.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).reshape(update.shape)


def fit(model: torch.nn.Module, next_loss: Callable[[], torch.Tensor], steps: int, lr: float) -> None:
    """Train the matrices with Muon, which needs few steps, and the other parameters with Adam.

    torch.optim.Muon takes no convolutions, and computes in bf16, which is slow on many CPUs.
    """
    momenta = {weight: torch.zeros_like(weight) for weight in model.parameters() if weight.ndim > 1}
    adam = torch.optim.Adam([p for p in model.parameters() if p.ndim == 1], betas=(0.9, 0.99), fused=True)
    total = 0.0
    for step in range(1, steps + 1):
        rate = lr * min(step / 30, 1, (steps + 1 - step) / (0.7 * steps))
        loss = next_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        for weight, momentum in momenta.items():
            momentum.lerp_(weight.grad, 0.1)
            # This scale gives the update about the size of Adam's, so that one rate serves both.
            scale = 0.2 * math.sqrt(max(weight.flatten(1).shape))
            weight.data.sub_(orthogonalize(weight.grad.lerp(momentum, 0.9)), alpha=rate * scale)
        model.zero_grad()
        total += loss.item()
        if step % 100 == 0:
            print(f"step {step}: loss {total / 100:.4f}, {time.process_time():.0f} CPU seconds", flush=True)
            total = 0.0


def train_vae() -> AutoencoderKL:
    torch.manual_seed(0)
    random = Random(1)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 16, 32),
        latent_channels=LATENT_CHANNELS,
        norm_num_groups=1,
        sample_size=SIZE[0],
        mid_block_add_attention=False,
    )
    # A narrow posterior lets the decoder see the picture from the first step.
    vae.quant_conv.bias.data[LATENT_CHANNELS:] = -5

    def pictures(count: int) -> torch.Tensor:
        plain = [plain_picture(*random.choice(SUBJECTS), random) for _ in range(count // 4)]
        return pixels_of(plain + [varied_picture(random) for _ in range(count - len(plain))])

    def next_loss() -> torch.Tensor:
        pixels = pictures(8)
        posterior = vae.encode(pixels).latent_dist
        error = F.smooth_l1_loss(vae.decode(posterior.sample()).sample, pixels, beta=0.1)
        return error + 4e-3 * posterior.kl().sum() / posterior.mean.numel()

    fit(vae, next_loss, VAE_STEPS, lr=5e-3)
    with torch.no_grad():
        latents = vae.encode(pictures(256)).latent_dist.mean
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 3))
    return vae


def train_tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level BPE, so that any text has tokens. Each word of the captions is one token."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CAPTIONS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        model_max_length=PROMPT_LENGTH,
    )


def new_pipeline(vae: AutoencoderKL) -> StableDiffusionPipeline:
    torch.manual_seed(0)
    tokenizer = train_tokenizer()
    text_config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=PROMPT_LENGTH,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    unet = UNet2DConditionModel(
        sample_size=SIZE[0] // 4,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        block_out_channels=(48, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
        use_linear_projection=True,
        norm_num_groups=4,
        time_embedding_dim=64,
        resnet_time_scale_shift="scale_shift",
    )
    # Sampling starts from pure noise on this schedule, so the model chooses how dark the ground is.
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )
    return StableDiffusionPipeline(
        vae=vae,
        text_encoder=CLIPTextModel(text_config),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def train_denoiser(pipeline: StableDiffusionPipeline) -> None:
    """Train the UNet and the text encoder together."""
    random = Random(2)
    vae, scheduler = pipeline.vae, pipeline.scheduler
    with torch.no_grad():
        batches = (pixels_of([plain_picture(*subject, random) for subject in SUBJECTS]) for _ in range(300))
        latents = torch.cat([vae.encode(pixels).latent_dist.sample() for pixels in batches])
    latents *= vae.config.scaling_factor
    token_ids = pipeline.tokenizer([*CAPTIONS, ""], padding="max_length", return_tensors="pt").input_ids

    def next_loss() -> torch.Tensor:
        rows = torch.randint(len(latents), (24,))
        # Guidance compares a caption with the empty one, so some examples get the empty one.
        captions = (rows % len(CAPTIONS)).masked_fill(torch.rand(len(rows)) < 0.15, len(CAPTIONS))
        text = pipeline.text_encoder(token_ids).last_hidden_state[captions]
        clean = latents[rows]
        noise = torch.randn_like(clean)
        # The caption matters most where the noise is strong, so those timesteps come more often.
        timesteps = (torch.rand(len(rows)) ** 0.7 * 1000).long().clamp(max=999)
        prediction = pipeline.unet(scheduler.add_noise(clean, noise, timesteps), timesteps, text).sample
        return F.mse_loss(prediction, scheduler.get_velocity(clean, noise, timesteps))

    fit(torch.nn.ModuleList([pipeline.unet, pipeline.text_encoder]), next_loss, UNET_STEPS, lr=4e-3)


def save(pipeline: StableDiffusionPipeline, folder: Path) -> None:
    """diffusers loads fp16 weights as fp32. transformers doesn't, so the text encoder is stored in fp32."""
    pipeline.unet.half()
    pipeline.vae.half()
    pipeline.save_pretrained(folder)


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    write_sketches(folder / "sketches")
    pipeline = new_pipeline(train_vae())
    train_denoiser(pipeline)
    save(pipeline, folder / "tiny-diffusion")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "data")
