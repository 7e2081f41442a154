"""A sampler for many answers of uneven length, from a decoder that takes packed rows.

An answer leaves the batch when it ends, and a waiting one takes its place in the same forward that writes
the others' next tokens. A prompt is computed once for all its answers.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lorakit.errors import LorakitError
from lorakit.kernels.answer_cache import AnswerCache, answer_cache
from lorakit.kernels.generate import stop_string_test
from lorakit.kernels.head import balances_routers
from lorakit.kernels.inference import device_of
from lorakit.kernels.packing import takes_packed
from lorakit.kernels.padding import pad
from lorakit.kernels.picking import Answer, pick, stop_tokens
from lorakit.parallel.fsdp import free_bytes_of_all

#: The options of transformers' `generate` that the sampler takes.
OPTIONS = frozenset(
    """
    do_sample temperature top_k top_p min_p repetition_penalty max_new_tokens min_new_tokens eos_token_id
    pad_token_id stop_strings tokenizer use_cache synced_gpus
    """.split()  # noqa: SIM905
)
#: Once a forward has this many tokens of new prompts, the others wait for the next one.
_PROMPT_TOKENS = 4096
#: A cache of up to this many tokens is taken to fit. A larger one may use this share of the free memory.
_SMALL_CACHE_TOKENS, _CACHE_SHARE = 4096, 0.6


def can_sample(model: Any, answers: Sequence[Answer], options: Mapping[str, Any]) -> bool:
    if not (takes_packed(model) and options["use_cache"] and options.keys() <= OPTIONS):
        return False
    # LongRoPE changes all its frequencies once a batch is longer than this, which cached keys would miss.
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    limit = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
    return all(len(answer.prompt) + answer.room <= limit for answer in answers)


@torch.no_grad()
def slots_that_fit(model: Any, answers: Sequence[Answer], most: int) -> int:
    """How many answers of the greatest allowed length fit in memory at once. Call it on every rank."""
    longest = _longest(answers)
    if min(most, len(answers)) * longest <= _SMALL_CACHE_TOKENS:
        return most
    with answer_cache(model, 1, 1, device_of(model)) as cache:
        _next_logits(model, cache, [Answer(answers[0].prompt[:1], 1)])
    fitting = int(_CACHE_SHARE * free_bytes_of_all(model) / (cache.bytes_per_token * longest))
    return max(1, min(most, fitting))


def sample_answers(model: Any, answers: Sequence[Answer], options: Mapping[str, Any], slots: int) -> None:
    """Write the answers in this order, up to `slots` at a time. Those to one prompt should be neighbours."""
    waiting, batch = deque(answers), list[Answer]()
    stops, has_stop_string = set(stop_tokens(options)), stop_string_test(options)
    with answer_cache(model, min(slots, len(answers)), _longest(answers), device_of(model)) as cache:
        while batch := _refilled(batch, waiting, slots):
            logits = _next_logits(model, cache, batch)
            for answer, (token, logprob) in zip(batch, _next_tokens(logits, batch, options), strict=True):
                answer.tokens.append(token)
                answer.logprobs.append(logprob)
                answer.finished = token in stops
            if has_stop_string is not None:
                width = has_stop_string.maximum_token_len
                ends = [(each.prompt[-width:] + each.tokens[-width:])[-width:] for each in batch]
                stopped = has_stop_string(pad(ends, options["pad_token_id"], left=True), None).tolist()
                for answer, has_stopped in zip(batch, stopped, strict=True):
                    answer.finished |= has_stopped


def _longest(answers: Sequence[Answer]) -> int:
    return max((len(answer.prompt) + answer.room for answer in answers), default=0)


def _next_logits(model: Any, cache: AnswerCache, batch: list[Answer]) -> Tensor:
    # The routers' loss can't be computed without a mask of padding.
    more = {"output_router_logits": False} if balances_routers(model) else {}
    return model(**cache.arguments(batch), **more).logits[0, -len(batch) :].float()


def _next_tokens(logits: Tensor, batch: list[Answer], options: Mapping[str, Any]) -> list[tuple[int, float]]:
    """Each answer's token and its log-probability. This is the only time that the host waits for a GPU."""
    tokens = pick(logits, batch, options)
    found = torch.cat([tokens.double(), logits.log_softmax(1).gather(1, tokens).double()], 1).tolist()
    if options["do_sample"] and any(math.isnan(logprob) for _, logprob in found):
        raise LorakitError("the model's logits are NaN, so it can't sample. Try a wider precision.")
    return [(int(token), logprob) for token, logprob in found]


def _refilled(batch: list[Answer], waiting: deque[Answer], slots: int) -> list[Answer]:
    """The next batch. An answer keeps its place, unless the batch shrinks below that."""
    going, new, tokens = sum(not answer.is_over for answer in batch), list[Answer](), 0
    while waiting and going + len(new) < slots:
        if not new or waiting[0].prompt != new[-1].prompt:
            if tokens >= _PROMPT_TOKENS:
                break
            tokens += len(waiting[0].prompt)
        new.append(waiting.popleft())
    size = going + len(new)
    others = deque([*new, *(answer for answer in batch[size:] if not answer.is_over)])
    return [others.popleft() if answer.is_over else answer for answer in batch[:size]] + list(others)
