"""Several sampled answers to each prompt, with the tokens and log-probabilities that training needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.checks import require_count
from lorakit.compat.transformers_models import cache_keyword
from lorakit.errors import ConfigError
from lorakit.tasks.causal import CausalTask
from lorakit.tasks.dealing import batch_size_for_all, on_data_ranks
from lorakit.tasks.packing import takes_packed
from lorakit.tasks.text_task import INFERENCE_BATCH_SIZE, in_batches, to_model

_WHOLE_DISTRIBUTION = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
_NOT_FOR_SAMPLING = {"num_beams": "n=", "num_return_sequences": "n=", "stop_strings": "eos_token_id="}


class Rollout(NamedTuple):
    response: str
    #: With the stop token, if it `finished`.
    token_ids: list[int]
    logprobs: list[float]
    finished: bool


def sample(
    model: nn.Module, task: CausalTask, prompts: Sequence[Any], n: int, given: dict[str, Any]
) -> list[Rollout]:
    """`n` answers to the first prompt, then to the second. Every rank calls it, and gets all."""
    if refused := sorted(given.keys() & _NOT_FOR_SAMPLING):
        raise ConfigError(f"sample doesn't take {refused[0]}. Use {_NOT_FOR_SAMPLING[refused[0]]}.")
    given = {name: value for name, value in given.items() if value is not None}
    require_count("batch_size", batch_size := given.pop("batch_size", 2 * INFERENCE_BATCH_SIZE))
    hidden = task.hidden_tokens(given.pop("skip_special_tokens", None))
    is_greedy = given.get("temperature") == 0 or given.get("do_sample") is False
    options = task.with_defaults(given if is_greedy else _WHOLE_DISTRIBUTION | given)
    stops = np.atleast_1d(options["eos_token_id"]).tolist()
    encoded = [task.encode_prompt(prompt) for prompt in prompts]

    def rollout(tokens: list[int], logprobs: list[float]) -> Rollout:
        end = next((at for at, token in enumerate(tokens) if token in stops), len(tokens))
        text = task.text.tokenizer.decode([token for token in tokens[:end] if token not in hidden])
        return Rollout(text, tokens[: end + 1], logprobs[: end + 1], end < len(tokens))

    def answer(indices: list[int]) -> dict[int, list[Rollout]]:
        try:
            tokens, logprobs = _sample_batch(model, task, [encoded[index] for index in indices], n, options)
        except ValueError as error:  # how transformers refuses an option
            raise ConfigError(f"can't sample: {error}") from error
        found = list(map(rollout, tokens.tolist(), logprobs.tolist()))
        return {index: found[at * n : (at + 1) * n] for at, index in enumerate(indices)}

    batches = in_batches(encoded, batch_size_for_all(model, len(encoded), max(batch_size // n, 1)))
    groups = {
        index: group for found in on_data_ranks(model, batches, answer) for index, group in found.items()
    }
    return [each for index in range(len(encoded)) for each in groups[index]]


def _sample_batch(
    model: Any, task: CausalTask, prompts: list[list[int]], n: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    recorder = _LogprobRecorder()
    options = options | {"stopping_criteria": [*options.get("stopping_criteria", ()), recorder]}
    width = max(map(len, prompts))
    fits = task.text.context is None or width < task.text.context
    if n > 1 and takes_packed(model) and min(map(len, prompts)) > 1 and fits and options["use_cache"]:
        options[cache_keyword(model)] = _read_once(model, task, prompts, n)
    with model.register_forward_hook(recorder.note_logits):
        tokens = task.continuations(model, [prompt for prompt in prompts for _ in range(n)], options)
    return tokens, torch.cat(recorder.logprobs, 1)[:, : tokens.shape[1]]


def _read_once(model: Any, task: CausalTask, prompts: list[list[int]], n: int) -> Any:
    """The keys and values of all but each prompt's last token, repeated for its answers."""
    inputs = to_model(task.inputs([prompt[:-1] for prompt in prompts], left=True), model)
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
