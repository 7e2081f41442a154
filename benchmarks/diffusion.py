"""A step of a FLUX-shaped model beside a plain diffusers and PEFT loop, and memory as the pictures grow."""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import contenders
import numpy as np
import torch
import torch.distributed as dist
from contenders import RANK, RANKS, ours, peer, ratios, spread
from PIL import Image

import lorakit as lk

BATCH, WORDS = 4, 64
#: The tiny pipeline's VAE makes 16 x 16 tokens of a picture of this size.
SIDE, TOKENS = 128, 16


def flux_shaped_pipeline(folder):
    """The tests' tiny FLUX pipeline, around a random denoiser with FLUX's proportions."""
    import diffusers

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny_pipelines import tiny_pipeline

    denoiser = tiny_pipeline("flux", folder) / "transformer"
    config = diffusers.FluxTransformer2DModel.load_config(denoiser)
    config |= {"num_layers": 5, "num_single_layers": 13, "num_attention_heads": 4}
    config |= {"attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    model = diffusers.FluxTransformer2DModel.from_config(config)
    model.save_pretrained(denoiser)
    print(f"The denoiser has {model.num_parameters():,} parameters.\n")
    return folder


def noise_pictures(folder, count, side, **options):
    folder.mkdir()
    for number, values in enumerate(
        np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    ):
        Image.fromarray(values).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"picture {number % 100}")
    return lk.Data(folder, image="image", caption="caption", resolution=side, **options)


def train_with_peft(folder, options, pipeline, sharded):
    """The latents and the text embeddings are in memory already, and no encoder is ever loaded."""
    import diffusers
    import peft
    from torch.distributed.fsdp import fully_shard

    model = diffusers.FluxTransformer2DModel.from_pretrained(pipeline, subfolder="transformer")
    config, device, rows = model.config, options.device, BATCH // RANKS
    linears = [path for path, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    model.requires_grad_(False).add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=linears))
    model.train().to(device)
    if sharded:
        mesh = dist.device_mesh.init_device_mesh(device, (RANKS,))
        for block in [*model.transformer_blocks, *model.single_transformer_blocks, model]:
            fully_shard(block, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = contenders.timed_optimizer(folder, trained)
    with torch.device(device):
        latents = torch.randn(rows, TOKENS**2, config.in_channels)
        fixed = {
            "encoder_hidden_states": torch.randn(rows, WORDS, config.joint_attention_dim),
            "pooled_projections": torch.randn(rows, config.pooled_projection_dim),
            "img_ids": torch.cartesian_prod(*map(torch.arange, (1, TOKENS, TOKENS))),
            "txt_ids": torch.zeros(WORDS, 3),
            "guidance": torch.ones(rows),
        }
    for _ in range(options.steps):
        noise, level = torch.randn_like(latents), torch.randn(rows, device=device).sigmoid()
        predicted = model(torch.lerp(latents, noise, level[:, None, None]), timestep=level, **fixed).sample
        torch.nn.functional.mse_loss(predicted, noise - latents).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def compare_steps(root, options):
    pipeline = flux_shaped_pipeline(root / "flux")
    data = noise_pictures(root / "pictures", BATCH * options.steps, SIDE, max_length=WORDS)
    lorakit = partial(ours, pipeline, data, options=options, batch_size=BATCH)
    peft = partial(peer, train_with_peft, options, pipeline)
    results = contenders.take_turns(
        {
            "lorakit DDP": lambda: lorakit(lk.Layout(replicate=RANKS)),
            "PEFT DDP": lambda: peft(False),
            "lorakit FSDP2": lambda: lorakit(lk.Layout(shard=RANKS)),
            "PEFT FSDP2": lambda: peft(True),
        },
        options,
    )
    table = []
    for name, rounds in results.items():
        us = results[name.replace("PEFT", "lorakit")]
        speed, memory = ("", "") if rounds is us else (ratios(rounds, us), ratios(us, rounds, "peak"))
        step = spread((each.seconds / (options.steps - 1) for each in rounds), "{:.2f}")
        table.append(
            [name, step, speed, f"{statistics.median(each.peak for each in rounds) / 1e9:.2f} GB", memory]
        )
    contenders.print_table(
        ["", "seconds a step", "lorakit's speed", "peak memory", "lorakit's memory"], table
    )


def compare_sizes(root, options):
    peaks = []
    for count in (1_000, 10_000):
        data = noise_pictures(root / str(count), count, 16)
        peaks.append(ours(lk.bundled("tiny-diffusion"), data, lk.Layout(shard=RANKS), options).peak)
    print(f"\nThe ranks' peak with 10,000 pictures is {peaks[1] / peaks[0]:.2f}x that with 1,000.")


def main():
    options = contenders.arguments(__doc__)
    with tempfile.TemporaryDirectory() as root:
        if options.only != ["pictures"]:
            compare_steps(Path(root), options)
        if not options.only or "pictures" in options.only:
            compare_sizes(Path(root), options)


if __name__ == "__main__":
    main()
