"""What the tasks that write text have in common: batched generation, shared by the data ranks."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lorakit.checks import require_choice, require_count
from lorakit.errors import ConfigError
from lorakit.kernels.sampler import balanced_batches, batch_size_for_all, on_data_ranks
from lorakit.tasks.text.base import INFERENCE_BATCH_SIZE, TextTask, in_batches

DEFAULT_NEW_TOKENS = 128
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class Asked(NamedTuple):
    """A row with its answer taken off."""

    #: What `generate` takes, and the same for a reader.
    prompt: Any
    prompt_text: str
    expected: str


class GeneratingTask(TextTask):
    """A task whose model answers a prompt."""

    #: The special tokens that carry loss in the training data.
    trained_tokens: Sequence[int] = ()

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "trained_tokens": list(self.trained_tokens)}

    def adopt(self, description: Mapping[str, Any]) -> None:
        self.trained_tokens = description.get("trained_tokens", ())

    @abstractmethod
    def encode_prompt(self, prompt: Any) -> list[int]:
        """The tokens that came before an answer in training."""

    @abstractmethod
    def continuations(self, model: Any, prompts: list[list[int]], options: dict[str, Any]) -> Tensor:
        """The new tokens for a batch of prompts."""

    def asked(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> Asked:
        """From a row's values by role, and its cells by column."""
        prompt, response = (
            each if isinstance(each, str) else each[0]["content"] for each in (row["prompt"], row["response"])
        )
        return Asked(dict(cells) if isinstance(row["prompt"], str) else prompt, prompt, response)

    def stop_ids(self) -> list[int]:
        return self.text.end_ids

    def add_stops(self, generation_config: Any) -> bool:
        """Make these settings stop wherever `generate` does. Returns whether they had to change."""
        own = np.atleast_1d(generation_config.eos_token_id).tolist()
        missing = [token for token in self.stop_ids() if token not in own]
        if missing:
            generation_config.eos_token_id = [token for token in own if token is not None] + missing
        return bool(missing)

    def generate(self, model: nn.Module, prompts: Sequence[Any], **options: Any) -> list[str]:
        batch_size = options.pop("batch_size", None)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        hidden = self.hidden_tokens(options.pop("skip_special_tokens", None))
        options = self.with_defaults(options)
        stops = np.atleast_1d(options["eos_token_id"]).tolist()
        encoded = [self.encode_prompt(prompt) for prompt in prompts]
        if options["do_sample"]:  # Samples follow their batch, which must then be the same in any layout.
            batches = in_batches(encoded, batch_size or INFERENCE_BATCH_SIZE)
        elif batch_size:
            batches = in_batches(encoded, batch_size_for_all(model, len(encoded), batch_size))
        else:
            batches = balanced_batches(model, encoded, options["max_new_tokens"])

        def answer(indices: list[int]) -> dict[int, str]:
            try:
                new_tokens = self.continuations(model, [encoded[index] for index in indices], options)
            except ValueError as error:  # how transformers refuses an option
                raise ConfigError(f"can't generate: {error}") from error
            found = {}
            for index, tokens in zip(indices, new_tokens.tolist(), strict=True):
                end = next((at for at, token in enumerate(tokens) if token in stops), len(tokens))
                found[index] = self.text.tokenizer.decode([t for t in tokens[:end] if t not in hidden])
            return found

        by_batch = on_data_ranks(model, batches, answer)
        answers = {index: text for found in by_batch for index, text in found.items()}
        return [answers[index] for index in range(len(encoded))]

    def hidden_tokens(self, skip_special_tokens: bool | None) -> set[int]:
        """By default an answer shows the special tokens that were trained or added, unless they frame it."""
        require_choice("skip_special_tokens", skip_special_tokens, (None, True, False))
        text = self.text
        if skip_special_tokens is not None:
            return text.special_ids if skip_special_tokens else set()
        around = {*text.start_ids, *self.stop_ids(), self.pad_id, text.tokenizer.unk_token_id}
        shown = {*self.trained_tokens, *self.model.added_token_ids(text.tokenizer)}
        return text.special_ids - (shown - around)

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("num_return_sequences", 1) != 1 or given.get("return_dict_in_generate"):
            raise ConfigError("generate gives one string a prompt. For several samples, repeat the prompt.")
        options = {
            # transformers would ignore a temperature without do_sample.
            "do_sample": given.get("temperature") != 0 and any(given.get(name) for name in _SAMPLING),
            "max_new_tokens": DEFAULT_NEW_TOKENS,
            "use_cache": True,
            "synced_gpus": False,  # `on_data_ranks` keeps the ranks in step where they have to be.
            "pad_token_id": self.pad_id,
            "eos_token_id": self.stop_ids() or None,
            **({"tokenizer": self.text.tokenizer} if given.get("stop_strings") else {}),
            **{name: value for name, value in given.items() if value is not None},
        }
        if "max_length" in options:
            raise ConfigError("max_length counts a batch's padding too. Use max_new_tokens.")
        require_count("max_new_tokens", options["max_new_tokens"])
        return options
