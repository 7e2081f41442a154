"""Several sampled answers to each prompt, with the tokens and log-probabilities that training needs.

Losses on the log-probabilities of responses: a policy gradient, or the user's own.

The rows that a `Trainer` is given, as examples. The caller checks them, so a bad one costs nothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.checks import require_count
from lorakit.compat.transformers_internals import cache_keyword
from lorakit.data.prepare import by_role
from lorakit.data.settings import DataSettings
from lorakit.engine.objective import IGNORE, Examples, RowStatus, Task
from lorakit.errors import ConfigError, DataError
from lorakit.kernels.packing import takes_packed
from lorakit.kernels.sampler import batch_size_for_all, on_data_ranks
from lorakit.parallel import process
from lorakit.parallel.process import on_host, to_device
from lorakit.tasks.text.base import INFERENCE_BATCH_SIZE, Batch, TextTask, in_batches, to_model
from lorakit.tasks.text.causal import CausalTask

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


RowLoss = Callable[[Tensor, Mapping[str, Any]], Tensor]
#: PPO's: a token gets no gradient once it is this much likelier, or less likely, than when it was sampled.
CLIP = 0.2


def policy_gradient(logprobs: Tensor, row: Mapping[str, Any]) -> Tensor:
    """A row with no `logprobs` counts as just sampled."""
    sampled = logprobs.detach()
    if row.get("logprobs") is not None:
        sampled = to_device(np.array(row["logprobs"], np.float32), logprobs.device)
    ratio, advantage = (logprobs - sampled).exp(), float(row["advantage"])
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).sum()


class Responses(Task):
    """Stands in for the experiment's task in one step. An example has the `number` of its row in `rows`.

    An error in `row_loss` is held until the gradients are synced, and then raised on every rank. Otherwise
    the ranks without that row would wait for it in backward.
    """

    base_dropout = False

    def __init__(
        self, task: CausalTask, rows: Sequence[Mapping[str, Any]], row_loss: RowLoss = policy_gradient
    ) -> None:
        self._task, self._rows, self._row_loss = task, rows, row_loss
        self._failure: str | None = None

    def sizes(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        return self._task.sizes(examples, indices)

    def collate(self, examples: list[Any]) -> Any:
        return TextTask.collate(self._task, examples) | {
            "numbers": [example["number"] for example in examples]
        }

    def logprobs(self, model: nn.Module, batch: Batch) -> Sequence[Tensor]:
        """For each row, those of its response's tokens."""
        is_response = on_host(batch["labels"]) != IGNORE
        is_response[:, 0] = False
        everywhere = self._task.token_logprobs(model, batch).flatten()
        places = to_device(np.flatnonzero(is_response), everywhere.device)
        return everywhere.index_select(0, places).split(is_response.sum(1).tolist())

    def loss(self, model: nn.Module, batch: Any, rows: int) -> tuple[Tensor, float]:
        by_row = self.logprobs(model, batch)
        # The zeros keep every row in the graph, whatever its loss is.
        total = sum(
            each.sum() * 0 + self._loss_of(each, n) for each, n in zip(by_row, batch["numbers"], strict=True)
        )
        return total, sum(map(len, by_row))  # type: ignore[return-value]

    def after_backward(self) -> None:
        if failures := list(filter(None, process.all_gather(self._failure))):
            raise ConfigError(f"{failures[0]} The step wasn't taken.")

    def _loss_of(self, logprobs: Tensor, number: int) -> Tensor | float:
        try:
            loss = torch.as_tensor(self._row_loss(logprobs, self._rows[number]))
            if loss.numel() == 1:
                return loss.reshape(())
            self._failure = (
                f"loss gave a tensor of shape {tuple(loss.shape)} for row {number}. Return its sum."
            )
        except Exception as error:
            self._failure = f"loss raised {error!r} for row {number}. Make it work for every row."
        return 0.0


Example = dict[str, Any]


def listed_rows(rows: Any) -> list[Any]:
    if isinstance(rows, str | Mapping) or not hasattr(rows, "__len__"):
        raise ConfigError(f"rows must be a DataFrame or a list of dicts, not {rows!r:.80}.")
    listed = rows.to_dict("records") if hasattr(rows, "iterrows") else [rows[at] for at in range(len(rows))]
    if not listed:
        raise DataError("there are no rows. Give at least one.")
    return listed


def are_sampled(rows: Sequence[Any]) -> bool:
    return all(isinstance(row, Mapping) and "token_ids" in row and "prompt" in row for row in rows)


def require_decoder(task: Task, what: str) -> CausalTask:
    if not isinstance(task, CausalTask):
        raise ConfigError(f"{what} needs a decoder that trains on text, prompts, messages or preferences.")
    return task


def response_examples(task: Task, rows: Sequence[Any], what: str) -> list[Example]:
    """Each a prompt and its response, with the `number` of its row."""
    task = require_decoder(task, what)
    if are_sampled(rows):
        return _sampled_examples(task, rows)
    if task.kind == "preference":
        raise ConfigError(f"{what} takes one response to a row, and a pair has two. Give rows from sample().")
    return data_examples(task, rows)


def data_examples(task: Task, rows: Sequence[Any]) -> list[Any]:
    """From rows with the data's columns. One that training would leave out is refused."""
    if not isinstance(task, TextTask):
        return list(rows)
    source = DataSettings(rows, **task.roles).source(rows, "rows")  # type: ignore[arg-type]
    values = [by_role(task.roles)(row.cells) for row in source]
    if empty := [number for number, row in enumerate(values) if not (row and task.is_filled(row))]:
        raise DataError(f"row {empty[0]} is empty. Leave it out.")
    encoded = task.encode(values)
    if unlabelled := [number for number, row in enumerate(encoded) if row.status > RowStatus.CUT]:
        raise DataError(
            f"row {unlabelled[0]} has nothing to learn within {task.max_length} tokens. Leave it out."
        )
    if cut := sum(row.status == RowStatus.CUT for row in encoded):
        print(f"{cut:,} of {len(rows):,} rows were cut at max_length={task.max_length} tokens.")
    return [_example(row.inputs, row.labels, number) for number, row in enumerate(encoded)]


def require_advantages(rows: Sequence[Any], examples: Sequence[Example]) -> None:
    for number, (row, example) in enumerate(zip(rows, examples, strict=True)):
        advantage, sampled = row.get("advantage"), row.get("logprobs")
        if not isinstance(advantage, Real) or not math.isfinite(advantage):
            raise DataError(
                f"row {number} has the advantage {advantage!r}. Give each row a finite one, or pass loss=. "
                "Dividing by a group's deviation gives NaN where its rewards are all the same."
            )
        if sampled is not None and np.shape(sampled) != (np.count_nonzero(example["labels"][1:] != IGNORE),):
            raise DataError(f"row {number} hasn't one of its logprobs for each token. Correct or drop them.")


def _sampled_examples(task: CausalTask, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
    """The sampled tokens are trained as they are: their text could be tokenised otherwise."""
    prompts: dict[str, list[int]] = {}
    examples, vocabulary, context = [], task.text.vocabulary_size or math.inf, task.text.context or math.inf
    for number, row in enumerate(rows):
        if (key := repr(row["prompt"])) not in prompts:
            prompts[key] = task.encode_prompt(row["prompt"])
        tokens = np.atleast_1d(row["token_ids"]).tolist()
        if not tokens or not all(
            isinstance(token, Integral) and 0 <= int(token) < vocabulary for token in tokens
        ):
            raise DataError(
                f"row {number}'s token_ids must be a list of this model's tokens, as sample() gives."
            )
        if not prompts[key] or len(prompts[key]) + len(tokens) > context:
            raise DataError(
                f"row {number} has no prompt, or more than the model's {context} tokens. Leave it out."
            )
        examples.append(_example(prompts[key] + tokens, [IGNORE] * len(prompts[key]) + tokens, number))
    return examples


def _example(inputs: Sequence[int], labels: Sequence[int], number: int) -> Example:
    return {"input_ids": np.array(inputs, np.int64), "labels": np.array(labels, np.int64), "number": number}
