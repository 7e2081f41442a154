"""What the tasks that write text have in common: batched generation, the same on every rank."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.checks import require_choice, require_count
from lorakit.errors import ConfigError
from lorakit.tasks.text_task import INFERENCE_BATCH_SIZE, TextTask, in_batches

DEFAULT_NEW_TOKENS = 128
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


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

    def stop_ids(self) -> list[int]:
        return self.text.end_ids

    def generate(self, model: nn.Module, prompts: Sequence[Any], **options: Any) -> list[str]:
        batch_size = options.pop("batch_size", INFERENCE_BATCH_SIZE)
        require_count("batch_size", batch_size)
        hidden = self._hidden_tokens(options.pop("skip_special_tokens", None))
        options = self._with_defaults(options)
        stops = np.atleast_1d(options["eos_token_id"]).tolist()
        encoded = [self.encode_prompt(prompt) for prompt in prompts]
        answers, tokenizer = [""] * len(encoded), self.text.tokenizer
        for indices in in_batches(encoded, batch_size):
            try:
                with torch.no_grad():
                    new_tokens = self.continuations(model, [encoded[index] for index in indices], options)
            except ValueError as error:  # how transformers refuses an option
                raise ConfigError(f"can't generate: {error}") from error
            for index, tokens in zip(indices, new_tokens.tolist(), strict=True):
                end = next((at for at, token in enumerate(tokens) if token in stops), len(tokens))
                answers[index] = tokenizer.decode([token for token in tokens[:end] if token not in hidden])
        return answers

    def _hidden_tokens(self, skip_special_tokens: bool | None) -> set[int]:
        """By default an answer shows the special tokens that were trained or added, unless they frame it."""
        require_choice("skip_special_tokens", skip_special_tokens, (None, True, False))
        text = self.text
        if skip_special_tokens is not None:
            return text.special_ids if skip_special_tokens else set()
        around = {*text.start_ids, *self.stop_ids(), self.pad_id, text.tokenizer.unk_token_id}
        shown = {*self.trained_tokens, *self.model.added_token_ids(text.tokenizer)}
        return text.special_ids - (shown - around)

    def _with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("num_return_sequences", 1) != 1 or given.get("return_dict_in_generate"):
            raise ConfigError("generate gives one string a prompt. For several samples, repeat the prompt.")
        options = {
            # transformers would ignore a temperature without do_sample.
            "do_sample": given.get("temperature") != 0 and any(given.get(name) for name in _SAMPLING),
            "max_new_tokens": DEFAULT_NEW_TOKENS,
            "use_cache": True,
            "pad_token_id": self.pad_id,
            "eos_token_id": self.stop_ids() or None,
            **({"tokenizer": self.text.tokenizer} if given.get("stop_strings") else {}),
            **{name: value for name, value in given.items() if value is not None},
        }
        if "max_length" in options:
            raise ConfigError("max_length counts a batch's padding too. Use max_new_tokens.")
        require_count("max_new_tokens", options["max_new_tokens"])
        return options
