"""Picks each answer's next token from the model's logits, with random numbers of that answer's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakit.kernels.padding import pad
from lorakit.parallel.process import to_device

#: What transformers uses when it samples and is given no `top_k`.
_DEFAULT_TOP_K = 50
#: A CPU takes long to sort a whole vocabulary, so `top_p` first looks among this many tokens.
_LIKELY_TOKENS = 1024


@dataclass(eq=False)
class Answer:
    """One answer to a prompt, as far as it has been written."""

    prompt: list[int]
    #: The most tokens that it may have.
    room: int
    seed: int = 0
    #: They include the stop token or the stop string, if the answer `finished`.
    tokens: list[int] = field(default_factory=list)
    #: Each token's log-probability under the model's own logits, before any temperature.
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    @property
    def is_over(self) -> bool:
        return self.finished or len(self.tokens) == self.room

    @cached_property
    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)


def pick(logits: Tensor, answers: Sequence[Answer], options: Mapping[str, Any]) -> Tensor:
    """A column of tokens for these fp32 logits. The `options` mean what they do in transformers."""
    scores = logits
    if (penalty := options.get("repetition_penalty", 1)) != 1:
        seen = to_device(pad([each.prompt + each.tokens for each in answers], -1), logits.device)
        seen = seen.where(seen >= 0, seen[:, :1])
        own = scores.gather(1, seen)
        scores = scores.scatter(1, seen, torch.where(own < 0, own * penalty, own / penalty))
    too_short = [
        row for row, each in enumerate(answers) if len(each.tokens) < options.get("min_new_tokens", 0)
    ]
    if too_short and (stops := [token for token in stop_tokens(options) if token < scores.shape[1]]):
        rows, columns = (to_device(np.array(each), logits.device) for each in (too_short, stops))
        scores = scores.index_put((rows[:, None], columns), scores.new_full((), -math.inf))
    if not options["do_sample"]:
        return scores.argmax(1, keepdim=True)
    return draw(_weights(scores, options), answers)


def draw(weights: Tensor, answers: Sequence[Answer]) -> Tensor:
    """A column of tokens, each drawn in proportion to its row's `weights`.

    The winner is the largest weight once each is divided by exponential noise. Unlike a search in cumulative
    sums, that is seldom changed by rounding, which differs with the layout and the batch. A block of the
    vocabulary is drawn first and then a token in it, so a row needs only a few hundred random numbers.
    """
    width = 1 << (weights.shape[1].bit_length() // 2)
    if extra := -weights.shape[1] % width:
        weights = functional.pad(weights, (0, extra))
    blocks = weights.view(len(weights), -1, width)
    sizes = [blocks.shape[1], width]
    noise = np.stack([each.generator.standard_exponential(sum(sizes)) for each in answers])
    for_blocks, for_tokens = to_device(noise.astype(np.float32), weights.device).split(sizes, 1)
    block = (blocks.sum(2) / for_blocks).argmax(1, keepdim=True)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, width))[:, 0]
    return block * width + (inside / for_tokens).argmax(1, keepdim=True)


def stop_tokens(options: Mapping[str, Any]) -> list[int]:
    return [] if options["eos_token_id"] is None else np.ravel(options["eos_token_id"]).tolist()


def _weights(scores: Tensor, options: Mapping[str, Any]) -> Tensor:
    """The probabilities at this temperature, with zeros where `top_k`, `top_p` and `min_p` cut them."""
    temperature, top_p, size = options.get("temperature", 1), options.get("top_p", 1), scores.shape[1]
    weights = (scores if temperature == 1 else scores / temperature).softmax(1)
    least = weights.amax(1, keepdim=True) * options["min_p"] if options.get("min_p") else None
    if top_k := min(options.get("top_k", _DEFAULT_TOP_K), size):
        largest = weights.topk(top_k).values
        mass = top_p * largest.sum(1, keepdim=True)
    elif top_p < 1:
        largest, mass = weights.topk(min(_LIKELY_TOKENS, size) if weights.is_cpu else size).values, top_p
        if largest.shape[1] < size and largest.sum(1).min() < top_p:
            largest = weights.sort(descending=True).values
    else:
        return weights if least is None else weights.where(weights >= least, 0)
    if top_p < 1:  # Keep the fewest tokens that reach the mass.
        largest = largest.gather(1, (largest.cumsum(1)[:, :-1] < mass).sum(1, keepdim=True))
    least = largest[:, -1:] if least is None else least.maximum(largest[:, -1:])
    return weights.where(weights >= least, 0)
