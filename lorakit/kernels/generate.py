"""Answers through transformers' `generate`, which serves every model and option. It is the sampler's twin."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.generation import last_logits_processor
from lorakit.kernels.head import balances_routers
from lorakit.kernels.padding import Batch
from lorakit.kernels.picking import Answer, draw, stop_tokens
from lorakit.parallel.randomness import own_random_state


def generate_batch(model: Any, inputs: Batch, answers: Sequence[Answer], options: Mapping[str, Any]) -> None:
    """Write the answers to a batch of prompts, which is padded on the left unless an encoder reads it.

    `inputs` may have more than tokens, such as pictures. The answers all have the same `room`.
    """
    options, recorder = {**options, "max_new_tokens": answers[0].room}, _LogprobRecorder()
    with ExitStack() as stack:
        if searches_beams(options):
            stack.enter_context(own_random_state(answers[0].seed))
        else:
            options["stopping_criteria"] = [*options.get("stopping_criteria", ()), recorder]
            stack.enter_context(model.register_forward_hook(recorder.note_logits))
            if options["do_sample"]:
                stack.enter_context(_own_draws(model, answers))
        if model.config.is_encoder_decoder:
            sequences, start = _decoded(model, inputs, options), 1
        else:
            if balances_routers(model):  # The routers' loss can't be computed for one new token at a time.
                options["output_router_logits"] = False
            sequences, start = model.generate(**inputs, **options), inputs["input_ids"].shape[1]
    logprobs = torch.cat(recorder.logprobs, 1).tolist() if recorder.logprobs else [[]] * len(answers)
    found = zip(
        answers, sequences[:, start:].tolist(), logprobs, _stops(sequences, start, options), strict=True
    )
    for answer, tokens, of_tokens, stops in found:
        answer.finished = any(stops)
        end = stops.index(True) + 1 if answer.finished else len(tokens)
        answer.tokens, answer.logprobs = tokens[:end], of_tokens[:end]


def searches_beams(options: Mapping[str, Any]) -> bool:
    """A beam search that samples has one seed for its batch, so each answer needs a batch of its own."""
    return options.get("num_beams", 1) != 1


def stop_string_test(options: Mapping[str, Any]) -> Any:
    """transformers' test of whether each row's last token completes a stop string, if there are any."""
    from transformers import StopStringCriteria

    strings = options.get("stop_strings")
    return StopStringCriteria(options["tokenizer"], strings) if strings else None


def _stops(sequences: Tensor, start: int, options: Mapping[str, Any]) -> list[list[bool]]:
    """Whether each new token ends its answer. What follows is padding, which looks like any other token."""
    sequences = sequences.cpu()
    stops = torch.isin(sequences[:, start:], torch.tensor(stop_tokens(options), dtype=torch.int64))
    if (has_stop_string := stop_string_test(options)) is not None:
        ends = range(start + 1, sequences.shape[1] + 1)
        stops |= torch.stack([has_stop_string(sequences[:, :end], None) for end in ends], 1)
    return stops.tolist()


@contextmanager
def _own_draws(model: nn.Module, answers: Sequence[Answer]) -> Iterator[None]:
    """Draw each token with its answer's random numbers, and leave `generate` only that one to pick."""

    def only_the_drawn(tokens: Tensor, scores: Tensor) -> Tensor:
        drawn = draw(scores.softmax(1), answers)
        # Scores that are NaN stay so, and `generate` refuses them.
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn, scores.amax(1, keepdim=True))

    with last_logits_processor(model, only_the_drawn):
        yield


def _decoded(model: Any, inputs: Batch, options: Mapping[str, Any]) -> Tensor:
    from transformers.modeling_outputs import BaseModelOutput

    # `generate` would call the encoder by itself, but a sharded model gathers its weights at the root.
    start = torch.full_like(inputs["input_ids"][:, :1], options["pad_token_id"])
    encoded = model(**inputs, decoder_input_ids=start, use_cache=False).encoder_last_hidden_state
    outputs = BaseModelOutput(last_hidden_state=encoded)
    return model.generate(encoder_outputs=outputs, attention_mask=inputs["attention_mask"], **options)


class _LogprobRecorder:
    """Keeps each new token's log-probability under the model's own logits, before any temperature.

    `generate` shows a stopping criterion each token that it has picked, so this is one that never stops.
    """

    def __init__(self) -> None:
        self.logprobs: list[Tensor] = []

    def note_logits(self, model: nn.Module, args: Any, output: Any) -> None:
        self._latest = output.logits[:, -1].float().log_softmax(-1)

    def __call__(self, tokens: Tensor, scores: Any, **_: Any) -> Tensor:
        self.logprobs.append(self._latest.gather(1, tokens[:, -1:]))
        return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
