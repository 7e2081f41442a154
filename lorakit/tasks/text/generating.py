"""What the tasks that write text have in common: prompts, stop tokens, options and decoding."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lorakit.checks import require_choice, require_count
from lorakit.engine.evaluation import EvalPrompt
from lorakit.errors import ConfigError
from lorakit.kernels.inference import (
    INFERENCE_BATCH_SIZE,
    balanced_batches,
    batch_size_for_all,
    batches_by_length,
    on_data_ranks,
)
from lorakit.kernels.padding import IGNORE
from lorakit.kernels.sampler import continuations
from lorakit.models.pretrained import generation_config
from lorakit.tasks.encoder import Example
from lorakit.tasks.text.base import TextEncoder, TextObjective

DEFAULT_NEW_TOKENS = 128
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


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
            "do_sample": given.get("temperature") != 0 and any(given.get(name) for name in _SAMPLING),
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
        return options

    def decode_answer(
        self, tokens: list[int], options: Mapping[str, Any], hidden: set[int]
    ) -> tuple[str, int]:
        """The text up to the first stop token or past a stop string, and how many tokens that is."""
        stops = [IGNORE, *np.atleast_1d(options["eos_token_id"]).tolist()]
        end = next((at for at, token in enumerate(tokens) if token in stops), len(tokens))
        return self.text.tokenizer.decode([token for token in tokens[:end] if token not in hidden]), end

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
        encoder, batch_size = self.encoder, options.pop("batch_size", None)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        hidden = encoder.hidden_tokens(options.pop("skip_special_tokens", None))
        prompts = encoder.encode_prompts(inputs, options)
        options = encoder.generation_options(options)
        if options["do_sample"]:  # Samples depend on their batch, so that must be the same in every layout.
            batches = batches_by_length(prompts, batch_size or INFERENCE_BATCH_SIZE)
        elif batch_size:
            batches = batches_by_length(prompts, batch_size_for_all(model, len(prompts), batch_size))
        else:
            batches = balanced_batches(model, prompts, options["max_new_tokens"])

        def answer_batch(indices: list[int]) -> list[str]:
            batch = [prompts[index] for index in indices]
            with explaining_options("generate"):
                new_tokens = continuations(model, batch, self.within_context(batch[0], options))
            return [encoder.decode_answer(tokens, options, hidden)[0] for tokens in new_tokens]

        return on_data_ranks(model, self.split_by_room(batches, prompts, options), answer_batch)

    def split_by_room(
        self, batches: list[list[int]], prompts: list[list[int]], options: dict[str, Any]
    ) -> list[list[int]]:
        """A batch has one limit on new tokens, so a prompt that leaves less room is answered apart."""

        def room(index: int) -> int:
            return self.within_context(prompts[index], options)["max_new_tokens"]

        return [list(part) for batch in batches for _, part in groupby(batch, room)]

    def within_context(self, prompt: list[int], options: dict[str, Any]) -> dict[str, Any]:
        """The options, with no more new tokens than the model has room for after this prompt."""
        return options


@contextmanager
def explaining_options(verb: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # This is how transformers refuses an option.
        raise ConfigError(f"can't {verb}: {error}") from error
