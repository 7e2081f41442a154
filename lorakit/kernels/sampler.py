"""New tokens for a batch of prompts, through transformers' `generate`."""

from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.transformers_internals import cache_keyword
from lorakit.kernels.head import balances_routers
from lorakit.kernels.inference import to_model
from lorakit.kernels.packing import takes_packed
from lorakit.kernels.padding import IGNORE, padded_inputs


def continuations(model: Any, prompts: list[list[int]], options: dict[str, Any]) -> list[list[int]]:
    """Each prompt's new tokens, from a decoder or an encoder-decoder. `IGNORE` follows a stop string."""
    pad_id = options["pad_token_id"]
    if model.config.is_encoder_decoder:
        return _new_tokens(
            _decoded(model, to_model(padded_inputs(prompts, pad_id), model), options), 1, options
        )
    if balances_routers(model):  # The routers' loss can't be computed for one new token at a time.
        options = {**options, "output_router_logits": False}
    inputs = to_model(padded_inputs(prompts, pad_id, left=True), model)
    return _new_tokens(model.generate(**inputs, **options), inputs["input_ids"].shape[1], options)


def rollouts(
    model: Any, prompts: list[list[int]], n: int, options: dict[str, Any]
) -> tuple[list[list[int]], list[list[float]]]:
    """A decoder's new tokens for `n` answers to each prompt, and each token's log-probability."""
    recorder = _LogprobRecorder()
    options = options | {"stopping_criteria": [*options.get("stopping_criteria", ()), recorder]}
    if n > 1 and takes_packed(model) and min(map(len, prompts)) > 1 and options["use_cache"]:
        options[cache_keyword(model)] = _shared_prompt_cache(model, prompts, n, options["pad_token_id"])
    with model.register_forward_hook(recorder.note_logits):
        tokens = continuations(model, [prompt for prompt in prompts for _ in range(n)], options)
    return tokens, torch.cat(recorder.logprobs, 1).tolist()


def _new_tokens(sequences: Tensor, start: int, options: dict[str, Any]) -> list[list[int]]:
    if not options.get("stop_strings"):
        return sequences[:, start:].tolist()
    from transformers import StopStringCriteria

    # `generate` pads a row that has stopped, and nothing tells that padding from tokens that were picked.
    has_stopped: Any = StopStringCriteria(options["tokenizer"], options["stop_strings"])
    ends = torch.stack(
        [has_stopped(sequences[:, :end], None) for end in range(start + 1, sequences.shape[1] + 1)], 1
    )
    rows = zip(sequences[:, start:].tolist(), ends.tolist(), strict=True)
    return [[*row[: stops.index(True) + 1], IGNORE] if any(stops) else row for row, stops in rows]


def _decoded(model: Any, inputs: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
    from transformers.modeling_outputs import BaseModelOutput

    # `generate` would call the encoder by itself, but a sharded model gathers its weights at the root.
    start = torch.full_like(inputs["input_ids"][:, :1], options["pad_token_id"])
    encoded = model(**inputs, decoder_input_ids=start, use_cache=False).encoder_last_hidden_state
    outputs = BaseModelOutput(last_hidden_state=encoded)
    return model.generate(encoder_outputs=outputs, attention_mask=inputs["attention_mask"], **options)


def _shared_prompt_cache(model: Any, prompts: list[list[int]], n: int, pad_id: int) -> Any:
    """The keys and values of all but each prompt's last token, computed once and repeated `n` times."""
    inputs = to_model(padded_inputs([prompt[:-1] for prompt in prompts], pad_id, left=True), model)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    cache = model(**inputs, position_ids=positions, use_cache=True, logits_to_keep=1)[cache_keyword(model)]
    cache.batch_repeat_interleave(n)
    return cache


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
