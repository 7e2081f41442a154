"""The rows that a `Trainer` is given, as examples. The caller checks them, so a bad one costs nothing."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from lorakit.data.encode import by_role
from lorakit.data.settings import DataSettings
from lorakit.errors import ConfigError, DataError
from lorakit.tasks.causal import CausalTask
from lorakit.tasks.task import IGNORE, RowStatus, Task
from lorakit.tasks.text_task import TextTask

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
