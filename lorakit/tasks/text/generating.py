"""What the tasks that write text have in common: prompts, stop tokens, options and decoding."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lorakit.checks import require_choice, require_count, require_number, require_optional_counts
from lorakit.engine.evaluation import EvalPrompt
from lorakit.errors import ConfigError
from lorakit.kernels.generate import generate_batch, searches_beams
from lorakit.kernels.inference import (
    INFERENCE_BATCH_SIZE,
    balanced_batches,
    batch_size_for_all,
    batches_by_length,
    even_shares,
    on_data_ranks,
    require_tokens,
    to_model,
)
from lorakit.kernels.padding import IGNORE, Batch, padded_inputs
from lorakit.kernels.picking import Answer, stop_tokens
from lorakit.kernels.sampler import can_sample, sample_answers, slots_that_fit
from lorakit.kernels.weight_copies import weight_copies
from lorakit.lora.layers import seed_for
from lorakit.models.pretrained import generation_config
from lorakit.tasks.encoder import Example
from lorakit.tasks.text.base import TextEncoder, TextObjective
from lorakit.tasks.text.pictures import arrays_of

DEFAULT_NEW_TOKENS = 128
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_RANGES = {"temperature": (0, inf), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (1e-6, inf)}


class Rollout(NamedTuple):
    response: str
    #: They include the stop token, if the response `finished`.
    token_ids: list[int]
    logprobs: list[float]
    finished: bool


class GeneratingEncoder(TextEncoder):
    """It also writes a caller's prompts as training wrote them, and reads the model's answers."""

    answers = "generate"
    #: The special tokens that carry loss in the training data.
    trained_tokens: frozenset[int] = frozenset()
    #: Those of them whose rows train, since the base never trained them. None until the base is inspected.
    untrained_tokens: Sequence[int] | None = None

    @abstractmethod
    def encode_prompt(self, prompt: Any) -> list[int]:
        """The tokens that came before an answer in training."""

    def encode_prompts(self, prompts: Sequence[Any], options: dict[str, Any]) -> list[list[int]]:
        """A subclass takes the options that belong to the prompts out of `options`."""
        return [self.encode_prompt(prompt) for prompt in prompts]

    def observe(self, example: Example) -> None:
        self.trained_tokens |= self._special_ids.intersection(example["labels"].tolist())

    @cached_property
    def _special_ids(self) -> set[int]:
        return self.text.special_ids

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "trained_tokens": sorted(self.trained_tokens),
            "untrained_tokens": self.untrained_tokens,
        }

    def restore(self, description: Mapping[str, Any]) -> None:
        self.trained_tokens = frozenset(description.get("trained_tokens", ()))
        self.untrained_tokens = description.get("untrained_tokens", [])

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt | None:
        if "prompt" not in row:
            return None
        prompt, response = (
            each if isinstance(each, str) else each[0]["content"] for each in (row["prompt"], row["response"])
        )
        return EvalPrompt(dict(cells) if isinstance(row["prompt"], str) else prompt, prompt, response)

    def eval_options(self, examples: list[Example]) -> dict[str, Any]:
        """An answer may be half as long again as the longest expected one."""
        lengths = (int((example["labels"] != IGNORE).sum()) for example in examples)
        return {"max_new_tokens": max(DEFAULT_NEW_TOKENS, max(lengths, default=0) * 3 // 2)}

    def stop_ids(self) -> list[int]:
        return self.text.stop_ids

    def finish_model(self, model: Any) -> None:
        self._add_stops(model.generation_config)

    def export(self, folder: Path, *, whole_model: bool) -> None:
        """An adapter gets a generation config only if the base's would miss a stop token."""
        from transformers import GenerationConfig

        super().export(folder, whole_model=whole_model)
        settings = generation_config(self.model) or GenerationConfig.from_model_config(self.text.config)
        if not whole_model and self._add_stops(settings):
            settings.to_json_file(folder / "generation_config.json", use_diff=True)

    def hidden_tokens(self, skip_special_tokens: bool | None) -> set[int]:
        """By default an answer shows trained and added special tokens, but not start, stop or padding."""
        require_choice("skip_special_tokens", skip_special_tokens, (None, True, False))
        text = self.text
        if skip_special_tokens is not None:
            return text.special_ids if skip_special_tokens else set()
        around = {*text.start_ids, *self.stop_ids(), text.pad_id, text.tokenizer.unk_token_id}
        shown = {*self.trained_tokens, *self.model.added_token_ids(text.tokenizer)}
        return text.special_ids - (shown - around)

    def generation_options(self, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("num_return_sequences", 1) != 1 or given.get("return_dict_in_generate"):
            raise ConfigError("generate gives one string a prompt. For several samples, repeat the prompt.")
        options = {
            # transformers would ignore a temperature without do_sample.
            "do_sample": any(given.get(name) for name in _SAMPLING),
            "max_new_tokens": DEFAULT_NEW_TOKENS,
            "use_cache": True,
            "synced_gpus": False,  # `on_data_ranks` keeps the ranks in step where they have to be.
            "pad_token_id": self.text.pad_id,
            "eos_token_id": self.stop_ids() or None,
            **({"tokenizer": self.text.tokenizer} if given.get("stop_strings") else {}),
            **{name: value for name, value in given.items() if value is not None},
        }
        if "max_length" in options:
            raise ConfigError("max_length counts a batch's padding too. Use max_new_tokens.")
        require_count("max_new_tokens", options["max_new_tokens"])
        for name in options.keys() & ("top_k", "min_new_tokens"):
            require_count(name, options[name], 0)
        for name in options.keys() & _RANGES:
            require_number(name, options[name], _RANGES[name][0])
            if options[name] > _RANGES[name][1]:
                raise ConfigError(f"{name} is a probability, so it can't be {options[name]}. Use 0 to 1.")
            options[name] = float(options[name])  # transformers refuses whole numbers.
        if options.get("temperature") == 0:  # transformers would warn of settings that it doesn't use.
            return {name: options[name] for name in options.keys() - _SAMPLING} | {"do_sample": False}
        return options

    def decode_answer(self, answer: Answer, options: Mapping[str, Any], hidden: set[int]) -> str:
        """The answer's text, with its stop string but without its stop token."""
        unseen = hidden.union(stop_tokens(options))
        return self.text.tokenizer.decode([token for token in answer.tokens if token not in unseen])

    def _add_stops(self, settings: Any) -> bool:
        """Make a generation config stop wherever `generate` does. Returns whether it had to change."""
        own = np.atleast_1d(settings.eos_token_id).tolist()
        missing = [token for token in self.stop_ids() if token not in own]
        if missing:
            settings.eos_token_id = [token for token in own if token is not None] + missing
        return bool(missing)


class GeneratingObjective(TextObjective):
    encoder: GeneratingEncoder

    def __init__(self, encoder: GeneratingEncoder) -> None:
        super().__init__(encoder)
        self.spec = replace(self.spec, untrained_tokens=tuple(encoder.untrained_tokens or ()))

    def answer(self, model: nn.Module, inputs: Sequence[Any], **options: Any) -> list[str]:
        return [rollout.response for rollout in self.rollouts(model, inputs, options)]

    def rollouts(
        self,
        model: nn.Module,
        inputs: Sequence[Any],
        given: dict[str, Any],
        n: int = 1,
        verb: str = "generate",
    ) -> list[Rollout]:
        """`n` answers to the first prompt, then to the second. Every rank calls it, and gets all."""
        encoder, batch_size = self.encoder, given.pop("batch_size", None)
        require_optional_counts(batch_size=batch_size)
        hidden = encoder.hidden_tokens(given.pop("skip_special_tokens", None))
        prompts = encoder.encode_prompts(inputs, given)
        require_tokens(prompts)
        options = encoder.generation_options(given)
        answers = self._blank_answers(prompts, n, options)
        is_text = not any(map(_other_arrays, prompts))
        placeholder = getattr(encoder.text.config, "image_token_id", None)
        if not is_text and options["do_sample"] and placeholder is not None:
            # A step on an answer with that token would look for one picture too many.
            options.setdefault("suppress_tokens", [placeholder])
        uses_sampler = is_text and can_sample(model, answers, options)
        slots = batch_size or INFERENCE_BATCH_SIZE

        def write(indices: list[int]) -> list[Rollout]:
            batch = [answers[index] for index in indices]
            with explaining_options(verb):
                if uses_sampler:
                    sample_answers(model, batch, options, slots)
                else:
                    inputs = to_model(self.prompt_batch([answer.prompt for answer in batch]), model)
                    generate_batch(model, inputs, batch, options)
            return [
                Rollout(
                    encoder.decode_answer(each, options, hidden), each.tokens, each.logprobs, each.finished
                )
                for each in batch
            ]

        if uses_sampler:
            batches = even_shares(model, [answer.prompt for answer in answers])
        else:
            batches = _padded_batches(model, answers, options, batch_size)
        with weight_copies(model):
            if uses_sampler:
                slots = slots_that_fit(model, answers, slots)
            return on_data_ranks(model, batches, write)

    def prompt_batch(self, prompts: list[list[int]]) -> Batch:
        """The model's inputs for transformers' `generate`."""
        return padded_inputs(prompts, self.pad_id, left=not self.encoder.text.config.is_encoder_decoder)

    def within_context(self, prompt: list[int], options: dict[str, Any]) -> dict[str, Any]:
        """The options, with no more new tokens than the model has room for after this prompt."""
        return options

    def _blank_answers(self, prompts: list[list[int]], n: int, options: dict[str, Any]) -> list[Answer]:
        """An answer's seed follows torch's seed, its prompt, and how many answers to that came before it."""
        answers, earlier = [], Counter[int]()
        for prompt in prompts:
            room = self.within_context(prompt, options)["max_new_tokens"]
            seed = seed_for(torch.initial_seed(), list(prompt), _other_arrays(prompt))
            answers += [Answer(prompt, room, seed_for(seed, earlier[seed] + number)) for number in range(n)]
            earlier[seed] += n
        return answers


def _other_arrays(prompt: list[int]) -> list[bytes]:
    """What a prompt has beside its tokens, such as pictures."""
    return [each.tobytes() for name, each in arrays_of(prompt).items() if not name.startswith("_")]


def _padded_batches(
    model: nn.Module, answers: list[Answer], options: dict[str, Any], batch_size: int | None
) -> list[list[int]]:
    """The answers' indices, in batches for `generate`."""
    prompts = [answer.prompt for answer in answers]
    if options["do_sample"] and searches_beams(options):
        batch_size = 1
    if batch_size:
        batches = batches_by_length(prompts, batch_size_for_all(model, len(prompts), batch_size))
    else:
        batches = balanced_batches(model, prompts, options["max_new_tokens"])
    # A batch has one limit on new tokens, so a prompt that leaves less room is answered apart.
    return [list(part) for batch in batches for _, part in groupby(batch, lambda index: answers[index].room)]


@contextmanager
def explaining_options(verb: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # This is how transformers refuses an option.
        raise ConfigError(f"can't {verb}: {error}") from error
