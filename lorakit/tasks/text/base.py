"""What the tasks on a pretrained model and columns of text have in common."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lorakit.engine.objective import Examples, Objective
from lorakit.errors import ConfigError
from lorakit.formats.input_files import copy_sentencepiece_file
from lorakit.kernels.padding import IGNORE, Batch, pad, padded_inputs
from lorakit.models.pipelines import pipeline_index
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import ModelText, model_text
from lorakit.tasks.columns import Template, as_text, find_column
from lorakit.tasks.encoder import Encoded, Encoder, Example, RowStatus, Token, token_count


class TextEncoder(Encoder):
    """An encoder that uses the model's tokenizer. Examples are cut at `max_length` tokens."""

    model: Pretrained
    max_length: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        text = self.text
        self._vocabulary = text.vocabulary_size or math.inf
        self.max_length = min(self.max_length or text.default_length, text.context or 10**9)

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        return model is not None and pipeline_index(model) is None

    @property
    def text(self) -> ModelText:
        # Looked up and not kept, since the encoder is sent to ranks that may never need a tokenizer.
        return model_text(self.model)

    @cached_property
    def _may_overflow(self) -> bool:
        """Only a tokenizer that is larger than its model can give a token that the model lacks."""
        return max(self.text.tokenizer.get_vocab().values()) >= self._vocabulary

    def cache_key(self) -> str:
        return self.text.digest

    def notes(self) -> list[str]:
        if self.template_options.keys() - {"tools"} and not self.text.tokenizer.chat_template:
            return [f"template_options go unused, since {self.model.name} has no chat template."]
        return []

    def export(self, folder: Path, *, whole_model: bool) -> None:
        """An adapter gets a tokenizer only if that isn't the base's."""
        base, tokenizer = self.model, self.exported_tokenizer()
        is_changed = (
            base.add_tokens or base.chat_template or base.tokenizer or tokenizer is not self.text.tokenizer
        )
        if whole_model or is_changed:
            tokenizer.save_pretrained(folder)
            copy_sentencepiece_file(base, folder)

    def exported_tokenizer(self) -> Any:
        return self.text.tokenizer

    def example(self, input_ids: Sequence[int], *, cut: bool = False, **others: np.ndarray) -> Encoded:
        """A row that gives one example."""
        if self._may_overflow and (largest := max(input_ids, default=0)) >= self._vocabulary:
            raise ConfigError(
                f"it has token {largest}, and the model knows only {self._vocabulary}. "
                "Use the tokenizer that the model was trained with."
            )
        example = {"input_ids": np.array(input_ids, np.int32), **others}
        return Encoded([example], RowStatus.CUT if cut else RowStatus.WHOLE)

    def pieces(self, ids: np.ndarray, *, loss: bool = False) -> list[Token]:
        return [Token(text, loss) for text in _pieces(self.text.tokenizer, ids.tolist())]

    def fill(self, role: str, given: Any) -> str:
        """A caller's text, or dict of columns, put through the template that training used."""
        template = Template(self.roles[role])
        if isinstance(given, str):
            return (
                template.fill({template.columns[0]: as_text(given)}) if len(template.columns) == 1 else given
            )
        if not hasattr(given, "keys"):
            raise ConfigError(
                f"a {role} must be a string or a dict of columns, not a {type(given).__name__}."
            )
        found = {name: find_column(name, given.keys(), f"the {role}") for name in template.columns}
        return template.fill({name: as_text(given[key]) for name, key in found.items()})


class TextObjective(Objective):
    """Batches are `input_ids`, `attention_mask` and `labels` as in transformers, padded on the right."""

    varies_in_length = True

    def __init__(self, encoder: Any) -> None:
        self.encoder, self.pad_id = encoder, encoder.text.pad_id

    def sizes(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        return [token_count(examples[index]) for index in indices]

    def collate(self, examples: list[Example]) -> Batch:
        inputs = padded_inputs([example["input_ids"] for example in examples], self.pad_id)
        return inputs | {"labels": self.collate_labels(examples)}

    def collate_labels(self, examples: list[Example]) -> Tensor:
        return pad([example["labels"] for example in examples], IGNORE)


def _pieces(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. Decoded alone, a token may lose its space or be half a character."""
    pieces, previous, pending = [], 0, 0
    for end in range(1, len(ids) + 1):
        before, after = (
            tokenizer.decode(ids[previous:stop], clean_up_tokenization_spaces=False)
            for stop in (pending, end)
        )
        if after.endswith("\ufffd") and end - pending < 4 and end < len(ids):
            pieces.append("")
        else:
            pieces.append(after[len(before) :])
            previous, pending = pending, end
    return pieces
