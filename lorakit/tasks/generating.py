"""What the tasks that write text have in common: batched generation, the same on every rank."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.errors import ConfigError, require_count
from lorakit.tasks.text_task import INFERENCE_BATCH_SIZE, TextTask, in_batches

DEFAULT_NEW_TOKENS = 128


class GeneratingTask(TextTask):
    """A task whose model answers a prompt."""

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
        if options.get("num_return_sequences", 1) != 1 or options.get("return_dict_in_generate"):
            raise ConfigError("generate gives one string a prompt. For several samples, repeat the prompt.")
        tokenizer = self.text.tokenizer
        defaults = {"do_sample": False, "use_cache": True, "pad_token_id": self.pad_id}
        options = {**defaults, "eos_token_id": self.stop_ids() or None, **options}
        if "stop_strings" in options:
            options["tokenizer"] = tokenizer
        if options.get("max_new_tokens") is None:
            options["max_new_tokens"] = DEFAULT_NEW_TOKENS
        require_count("max_new_tokens", options["max_new_tokens"])
        stops = np.atleast_1d(options["eos_token_id"]).tolist()
        encoded = [self.encode_prompt(prompt) for prompt in prompts]
        answers = [""] * len(encoded)
        for indices in in_batches(encoded, batch_size):
            with torch.no_grad():
                new_tokens = self.continuations(model, [encoded[index] for index in indices], options)
            for index, tokens in zip(indices, new_tokens.tolist(), strict=True):
                end = next((at for at, token in enumerate(tokens) if token in stops), len(tokens))
                answers[index] = tokenizer.decode(tokens[:end], skip_special_tokens=True)
        return answers
