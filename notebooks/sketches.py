"""For the diffusion lesson: the bundled pipeline's frozen parts, and a few of the bundled sketches."""

import copy
import functools

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

import lorakit as lk

_NAMES = ["00", "16", "08", "10"]  # One of each colour.


@functools.cache
def pipeline():
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    return diffusers.DiffusionPipeline.from_pretrained(lk.bundled("tiny-diffusion"))


def load():
    """The pictures, as (picture, colour, row, column) with values from -1 to 1, and their captions."""
    files = [lk.bundled("sketches") / f"{name}.png" for name in _NAMES]
    pixels = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    return pixels / 127.5 - 1, [file.with_suffix(".txt").read_text().strip() for file in files]


def denoiser():
    """A new copy of the pretrained denoiser."""
    return copy.deepcopy(pipeline().unet)


@torch.no_grad()
def encode(pixels):
    vae = pipeline().vae
    return vae.encode(pixels).latent_dist.mean * vae.config.scaling_factor


@torch.no_grad()
def decode(latents):
    vae = pipeline().vae
    return vae.decode(latents / vae.config.scaling_factor).sample


@torch.no_grad()
def read(captions):
    """The text encoder's vectors for each caption."""
    tokens = pipeline().tokenizer(captions, padding="max_length", return_tensors="pt").input_ids
    return pipeline().text_encoder(tokens).last_hidden_state
