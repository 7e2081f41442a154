"""Training on rewards: sampled responses, their log-probabilities, and losses on those."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.engine.batches import GlobalBatch, MicroBatch, load_batch, micro_batches
from lorakit.engine.engine import Engine, WeightChoice
from lorakit.engine.objective import Objective, Summed
from lorakit.errors import ConfigError, DataError
from lorakit.kernels.inference import (
    INFERENCE_BATCH_SIZE,
    batch_size_for_all,
    on_data_ranks,
)
from lorakit.kernels.padding import IGNORE, Batch
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.parallel.process import on_host, to_device
from lorakit.tasks.columns import as_python
from lorakit.tasks.encoder import Example
from lorakit.tasks.text.causal import DecoderObjective, token_logprobs
from lorakit.tasks.text.generating import GeneratingEncoder, Rollout
from lorakit.tasks.text.pictures import arrays_of

_WHOLE_DISTRIBUTION = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
_NOT_FOR_SAMPLING = {"num_beams": "n=", "num_return_sequences": "n="}
#: The options that are part of a prompt, which sampled rows keep in `prompt_options`.
PROMPT_OPTIONS = ("system", "tools", "image")
RowLoss = Callable[[Tensor, Mapping[str, Any]], Tensor]
#: As in PPO, a token gets no gradient once its probability has changed by this share since it was sampled.
CLIP = 0.2


def policy_gradient(logprobs: Tensor, row: Mapping[str, Any]) -> Tensor:
    """The clipped policy-gradient loss. A row with no `logprobs` counts as sampled from these weights."""
    sampled = logprobs.detach()
    if row.get("logprobs") is not None:
        sampled = to_device(np.array(row["logprobs"], np.float32), logprobs.device)
    ratio, advantage = (logprobs - sampled).exp(), float(row["advantage"])
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).sum()


def require_decoder(objective: Objective, what: str) -> DecoderObjective:
    if not isinstance(objective, DecoderObjective):
        raise ConfigError(f"{what} needs a decoder that trains on text, prompts, messages or preferences.")
    return objective


def sample(
    engine: Engine, inputs: Sequence[Any], n: int, seed: int, given: dict[str, Any], weights: WeightChoice
) -> list[Rollout]:
    """`n` answers to the first prompt, then to the second. Every rank calls it, and gets all."""
    objective = require_decoder(engine.objective, "sample")
    if refused := sorted(given.keys() & _NOT_FOR_SAMPLING):
        raise ConfigError(f"sample doesn't take {refused[0]}. Use {_NOT_FOR_SAMPLING[refused[0]]}.")
    given = {name: value for name, value in given.items() if value is not None}
    is_greedy = given.get("temperature") == 0 or given.get("do_sample") is False
    options = {"batch_size": 2 * INFERENCE_BATCH_SIZE} | ({} if is_greedy else _WHOLE_DISTRIBUTION) | given
    with engine.inference(weights, seed=seed) as model:
        return objective.rollouts(model, inputs, options, n, "sample")


def logprobs(engine: Engine, examples: list[Example], weights: WeightChoice) -> list[list[float]]:
    """The log-probabilities of each example's response. Every rank calls it, and gets all."""
    padder = _Responses(engine.objective, examples)

    def of_batch(indices: range) -> list[list[float]]:
        batch = load_batch(padder, range(len(examples)), indices)
        return [each.tolist() for each in _response_logprobs(model, batch["responses"])]

    with engine.inference(weights) as model:
        size = batch_size_for_all(
            model, len(examples), engine.experiment.micro_batch_size or INFERENCE_BATCH_SIZE
        )
        batches = [range(len(examples))[start : start + size] for start in range(0, len(examples), size)]
        return on_data_ranks(model, batches, of_batch)


def response_batch(
    engine: Engine, examples: list[Example], rows: Sequence[Mapping[str, Any]], row_loss: RowLoss, kl: float
) -> GlobalBatch:
    """A step whose loss is the sum of `row_loss` over these responses, and `kl` times their divergence."""
    usual_rows = math.ceil(engine.experiment.batch_size / engine.layout.data_size())
    max_rows = engine.experiment.micro_batch_size or max(usual_rows, INFERENCE_BATCH_SIZE)
    penalty = None
    if kl:
        engine.built.keep_start_weights(engine.experiment)
        penalty = _Penalty(kl, logprobs(engine, examples, "start"))
    objective, numbers = _Responses(engine.objective, examples, rows, row_loss, penalty), range(len(examples))
    parts = _grouped_micro_batches(examples, engine.layout, max_rows)
    return GlobalBatch(
        objective, numbers, list(numbers), parts, sum(len(each["input_ids"]) for each in examples)
    )


class _Penalty:
    """Estimates the KL divergence from the starting model, from tokens that the live one has sampled.

    With r as the ratio of a token's probability at the start to its probability now, the estimate is
    r - 1 - log r. It is never negative, and it is the one that GRPO uses (arXiv 2402.03300).
    """

    def __init__(self, weight: float, at_start: list[list[float]]) -> None:
        self._weight, self._at_start = weight, at_start
        #: By the row's number, so that a row which a dummy batch repeats counts once.
        self._sums: dict[int, Tensor] = {}

    def of_row(self, logprobs: Tensor, number: int) -> Tensor:
        log_ratio = to_device(np.array(self._at_start[number], np.float32), logprobs.device) - logprobs
        divergence = (log_ratio.expm1() - log_ratio).sum()
        self._sums[number] = divergence.detach()
        return self._weight * divergence

    def mean(self) -> float:
        """The estimate for a token, over all rows. Call it on every rank."""
        mine = dict(zip(self._sums, torch.stack(list(self._sums.values())).tolist(), strict=True))
        sums = {number: value for theirs in process.all_gather(mine) for number, value in theirs.items()}
        return math.fsum(sums.values()) / sum(map(len, self._at_start))


class _Responses(Objective):
    """Replaces the experiment's objective for one step. The engine gives it the rows' numbers as examples.

    An error in `row_loss` is held until the gradients are synced, and then raised on every rank. Otherwise
    the ranks without that row would wait for it in backward.
    """

    base_dropout = False

    def __init__(
        self,
        decoder: Any,
        examples: list[Example],
        rows: Sequence[Mapping[str, Any]] = (),
        row_loss: RowLoss = policy_gradient,
        penalty: _Penalty | None = None,
    ) -> None:
        self._decoder, self._examples, self._rows, self._row_loss = decoder, examples, rows, row_loss
        self._penalty = penalty
        self._failure: str | None = None
        #: By row, whether `row_loss` made a NaN or an infinity of finite log-probabilities. That is no
        #: overflow of the model, so an fp16 run must not switch to fp32 for it.
        self._is_broken: dict[int, Tensor] = {}

    def collate(self, examples: list[int]) -> Any:
        batch = DecoderObjective.collate(self._decoder, [self._examples[number] for number in examples])
        return {"responses": batch, "numbers": examples}

    def loss(self, model: nn.Module, batch: Any) -> Summed:
        by_row = _response_logprobs(model, batch["responses"])
        # The zeros keep every row in the graph, whatever its loss is.
        total: Any = sum(
            each.sum() * 0 + self._loss_of(each, n) for each, n in zip(by_row, batch["numbers"], strict=True)
        )
        if self._penalty:
            total = total + sum(map(self._penalty.of_row, by_row, batch["numbers"]))
        return total, sum(map(len, by_row))

    def after_backward(self) -> None:
        flags = torch.stack(list(self._is_broken.values())).tolist() if self._is_broken else []
        if broken := list(compress(self._is_broken, flags)):
            self._failure = f"the loss turned NaN or infinite for row {broken[0]}. Check that row's values."
        if failures := list(filter(None, process.all_gather(self._failure))):
            raise ConfigError(f"{failures[0]} The step wasn't taken.")

    def step_metrics(self) -> dict[str, float]:
        return {"kl": self._penalty.mean()} if self._penalty else {}

    def _loss_of(self, logprobs: Tensor, number: int) -> Tensor | float:
        try:
            loss = torch.as_tensor(self._row_loss(logprobs, self._rows[number]))
            if loss.numel() == 1:
                self._is_broken[number] = logprobs.isfinite().all() & ~loss.reshape(()).isfinite()
                return loss.reshape(())
            self._failure = (
                f"loss gave a tensor of shape {tuple(loss.shape)} for row {number}. Return its sum."
            )
        except Exception as error:
            self._failure = f"loss raised {error!r} for row {number}. Make it work for every row."
        return 0.0


def _response_logprobs(model: nn.Module, batch: Batch) -> Sequence[Tensor]:
    """For each row, the log-probabilities of its response's tokens."""
    is_response = on_host(batch["labels"]) != IGNORE
    is_response[:, 0] = False
    everywhere = token_logprobs(model, batch).flatten()
    places = to_device(np.flatnonzero(is_response), everywhere.device)
    return everywhere.index_select(0, places).split(is_response.sum(1).tolist())


def _grouped_micro_batches(examples: Sequence[Any], layout: Layout, max_rows: int) -> list[MicroBatch]:
    """Like `micro_batches`, but responses to one prompt stay together, so that it is computed once."""
    by_prompt: dict[bytes, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        by_prompt[example["input_ids"][: (example["labels"] != IGNORE).argmax()].tobytes()].append(index)
    size = min(max_rows, math.ceil(len(examples) / layout.data_size())) if len(by_prompt) == 1 else max_rows
    groups = [
        rows[start : start + size] for rows in by_prompt.values() for start in range(0, len(rows), size)
    ]
    sizes = [sum(len(examples[index]["input_ids"]) for index in group) for group in groups]
    parts = micro_batches(range(len(groups)), sizes, layout, max(max_rows // max(map(len, groups)), 1))
    return [part._replace(indices=[index for at in part.indices for index in groups[at]]) for part in parts]


def require_advantages(rows: Sequence[Any], examples: Sequence[Example]) -> None:
    for number, (row, example) in enumerate(zip(rows, examples, strict=True)):
        advantage, sampled = row.get("advantage"), row.get("logprobs")
        if advantage is None:
            raise DataError(
                f"row {number} has no advantage. Add a column named advantage, such as each answer's reward "
                "minus the mean of its group, or pass loss=."
            )
        if not isinstance(advantage, Real) or not math.isfinite(advantage):
            raise DataError(
                f"row {number} has the advantage {advantage!r}. Give each row a finite one, or pass loss=. "
                "Dividing by a group's deviation gives NaN if it has one answer, or only equal rewards."
            )
        if sampled is not None and np.shape(sampled) != (np.count_nonzero(example["labels"][1:] != IGNORE),):
            raise DataError(
                f"row {number} doesn't have one entry in logprobs for each token. Correct or drop them."
            )


def sampled_examples(encoder: GeneratingEncoder, rows: Sequence[Mapping[str, Any]]) -> list[Example]:
    """The sampled tokens are trained as they are: tokenising their text again could give others."""
    prompts: dict[tuple[int, int], list[int]] = {}
    examples, vocabulary, context = (
        [],
        encoder.text.vocabulary_size or math.inf,
        encoder.text.context or math.inf,
    )
    for number, row in enumerate(rows):
        options = as_python(row.get("prompt_options")) or {}
        # The answers to one prompt share its objects, and pictures are too large to compare.
        if (key := (id(row["prompt"]), id(row.get("prompt_options")))) not in prompts:
            prompts[key] = encoder.encode_prompts([row["prompt"]], dict(options))[0]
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
        labels = [IGNORE] * len(prompts[key]) + tokens
        example = {
            "input_ids": np.array(prompts[key] + tokens, np.int32),
            "labels": np.array(labels, np.int32),
        }
        examples.append(example | arrays_of(prompts[key]))
    return examples
