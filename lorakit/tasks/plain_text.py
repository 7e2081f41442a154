"""Rows as a decoder's tokens, with no chat template: plain text, or a prompt and its response."""

from typing import Any

from lorakit.errors import ConfigError
from lorakit.tasks.causal import CausalTask
from lorakit.tasks.cells import as_messages, as_text
from lorakit.tasks.task import IGNORE, Encoded


class LanguageModelling(CausalTask):
    """Loss on every token of a text, and on the end token after it."""

    kind = "text"
    takes = (("text",),)

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        text = self.text
        texts = [
            text.start_ids + ids + text.end_ids[:1] for ids in text.encode([row["text"] for row in rows])
        ]
        return [self.truncated(ids, ids) for ids in texts]

    def encode_prompt(self, prompt: Any) -> list[int]:
        # A string is the start of a text, so it goes through no template.
        start = as_text(prompt) if isinstance(prompt, str) else self.fill("text", prompt)
        return self.text.start_ids + self.text.encode([start])[0] or self.text.end_ids[:1]


class Instruction(CausalTask):
    """For a model with no chat template: prompt, newline, response, end token. Loss from the response on."""

    kind = "instruction"
    takes = (("prompt", "response"),)

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        # Encoded apart, so that a prompt has the same tokens here as when it is answered.
        prompts, end = self._prompts([row["prompt"] for row in rows]), self.text.end_ids[:1]
        responses = self.text.encode([row["response"] for row in rows])
        return [
            self.truncated(prompt + response + end, [IGNORE] * len(prompt) + response + end)
            for prompt, response in zip(prompts, responses, strict=True)
        ]

    def encode_prompt(self, prompt: Any) -> list[int]:
        if isinstance(prompt, list):
            messages = as_messages(prompt)
            if [message["role"] for message in messages] != ["user"]:
                raise ConfigError("this run trained on single prompts with no chat template. Give a string.")
            prompt = messages[0]["content"]
        return self._prompts([self.fill("prompt", prompt)])[0]

    def _prompts(self, prompts: list[str]) -> list[list[int]]:
        text = self.text
        return [text.start_ids + ids for ids in text.encode([prompt + "\n" for prompt in prompts])]
