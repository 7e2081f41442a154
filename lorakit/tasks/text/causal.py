"""Next-token prediction with a decoder: the objective, and the encoder for plain text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from lorakit.engine.objective import ModelSpec, Summed
from lorakit.errors import ConfigError
from lorakit.kernels import enable_fast_paths
from lorakit.kernels.attention import PackedRows
from lorakit.kernels.head import balances_routers, call_with_deferred_logits, label_logprobs
from lorakit.kernels.packing import draws_noise, packed_arguments, packs_pictures, takes_packed
from lorakit.kernels.padding import IGNORE, Batch, pad
from lorakit.models.pretrained import attends_to_future, is_multimodal
from lorakit.parallel.process import on_host, to_device
from lorakit.tasks.columns import as_text
from lorakit.tasks.encoder import Encoded, Example, RowStatus, Token
from lorakit.tasks.text.generating import GeneratingEncoder, GeneratingObjective
from lorakit.tasks.text.pictures import arrays_of, picture_inputs, why_no_pictures


class DecoderObjective(GeneratingObjective):
    """Labels line up with the inputs, and each is predicted from the tokens before it."""

    spec = ModelSpec("AutoModelForCausalLM", decoder_only=True, fast_paths=enable_fast_paths)
    #: Molmo 2 refuses to train without a type for each token, also on text alone.
    _needs_token_types = False

    def __init__(self, encoder: GeneratingEncoder) -> None:
        super().__init__(encoder)
        self._needs_token_types = encoder.text.config.model_type == "molmo2"

    def pads(self, model: nn.Module) -> bool:
        return self.user.loss is not None or not takes_packed(model) or balances_routers(model)

    def collate(self, examples: list[Example]) -> Batch:
        batch = super().collate(examples)
        if self._needs_token_types:
            batch["mm_token_type_ids"] = batch["input_ids"] * 0
        return batch | picture_inputs(self.encoder.model, examples, batch)

    def prompt_batch(self, prompts: list[list[int]]) -> Batch:
        batch = super().prompt_batch(prompts)
        return batch | picture_inputs(self.encoder.model, list(map(arrays_of, prompts)), batch)

    def loss(self, model: nn.Module, batch: Batch) -> Summed:
        count = float((on_host(batch["labels"])[:, 1:] != IGNORE).sum())
        if balances_routers(model):
            return _loss_with_routers(model, batch) * count, count
        return -token_logprobs(model, batch).sum(), count

    def within_context(self, prompt: list[int], options: dict[str, Any]) -> dict[str, Any]:
        width, context = len(prompt), self.encoder.text.context
        if context is None:
            return options
        if width >= context:
            raise ConfigError(f"a prompt has {width} tokens, and the model takes {context}. Shorten it.")
        return options | {"max_new_tokens": min(options["max_new_tokens"], context - width)}


class DecoderEncoder(GeneratingEncoder):
    """Its examples are `input_ids` and as many `labels`, which are `IGNORE` where there is no loss."""

    def objective(self) -> DecoderObjective:
        return DecoderObjective(self)

    def check_model(self) -> None:
        text, name = self.text, self.model.name
        if text.config.is_encoder_decoder:
            raise ConfigError(f"{name} is an encoder-decoder model. Give it Data(prompt=, response=).")
        if attends_to_future(text.config):
            raise ConfigError(
                f"in {name} a token sees those that follow it, so it can't learn to predict them. "
                "Pick another model, or give a loss= and a dataset of your own."
            )
        if text.model.model_class or is_multimodal(text.config) or not why_no_pictures(text):
            return
        # transformers builds BERT as a language model too, in which each token sees the one that it predicts.
        is_decoder = any(getattr(text.config, word, False) for word in ("is_decoder", "causal"))
        if text.supports("AutoModelForMaskedLM") and not is_decoder:
            raise ConfigError(
                f"{name} is an encoder, and can't write text. Use Data(text=, label=), or a decoder."
            )
        if not text.supports(DecoderObjective.spec.auto_class):
            raise ConfigError(
                f"{name} isn't a language model. Pick one, or give a loss= and a dataset of your own."
            )

    def show(self, example: Example) -> list[Token]:
        labels, pieces = example["labels"], self.pieces(example["input_ids"])
        # The first token has nothing before it to be predicted from.
        return [Token(piece.text, bool(at and labels[at] != IGNORE)) for at, piece in enumerate(pieces)]

    def truncated(self, inputs: list[int], labels: list[int]) -> Encoded:
        """An example of at most `max_length` tokens, or none if no token that carries loss is left."""
        labels = labels[: self.max_length]
        if max(labels[1:], default=IGNORE) == IGNORE:
            return Encoded([], RowStatus.UNLABELLED)
        is_cut = len(inputs) > len(labels)
        return self.example(inputs[: self.max_length], cut=is_cut, labels=np.array(labels, np.int32))


class LanguageModelling(DecoderEncoder):
    """Loss on every token of a text, and on the end token after it. A long text gives several examples."""

    kind = "text"
    takes = (("text",),)
    #: False for a stored run that cut its long texts.
    windows = True

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"windows": self.windows}

    def restore(self, description: Mapping[str, Any]) -> None:
        super().restore(description)
        self.windows = description.get("windows", False)

    def notes(self) -> list[str]:
        return self.text.end_notes()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        text, texts = self.text, [row["text"] for row in rows]
        framed = (
            text.with_start(ids) + text.missing_end(each)
            for each, ids in zip(texts, text.encode(texts), strict=True)
        )
        start = text.start_ids[: self.max_length - 2]
        return [self._in_windows(ids, start) for ids in framed]

    def _in_windows(self, ids: list[int], start: list[int]) -> Encoded:
        """Each token is a target once. A later window opens with `start` and the previous window's end."""
        length = self.max_length
        if len(ids) <= length or not self.windows:
            return self.truncated(ids, ids)
        windows, context = [self.truncated(ids[:length], ids[:length])], len(start) + 1
        for at in range(length, len(ids), length - context):
            targets = ids[at : at + length - context]
            windows.append(self.truncated([*start, ids[at - 1], *targets], [IGNORE] * context + targets))
        remark = f"the text is over max_length={length} tokens, and is split into windows"
        return Encoded([window.examples[0] for window in windows], remarks=(remark,))

    def encode_prompt(self, prompt: Any) -> list[int]:
        # A string is the start of a text, so it goes through no template.
        start = as_text(prompt) if isinstance(prompt, str) else self.fill("text", prompt)
        return self.text.with_start(self.text.encode([start])[0]) or self.text.end_ids[:1]


def token_logprobs(model: nn.Module, batch: Batch) -> Tensor:
    """For a right-padded batch: each label's fp32 log-probability where the label is, and 0 elsewhere."""
    labels, device = on_host(batch["labels"]), batch["labels"].device
    rows, columns = np.nonzero(labels[:, 1:] != IGNORE)
    pictures = {name: batch[name] for name in batch.keys() - {"input_ids", "attention_mask", "labels"}}
    if takes_packed(model) and not balances_routers(model) and (not pictures or packs_pictures(model)):
        # Equal tokens may stand for different pictures, which the model takes in the order of the rows.
        share = not (pictures or draws_noise(model))
        tokens = _needed_tokens(batch, rows, columns)
        packed = PackedRows(tokens, device, share=share, in_order=bool(pictures))
        arguments = packed_arguments(packed)
        places = pad(packed.places, 0).numpy()[rows, columns]
    else:
        arguments = {name: batch[name] for name in ("input_ids", "attention_mask")}
        places = rows * labels.shape[1] + columns
    # Labels inside a shared prefix are the same prediction for all its rows.
    pairs, inverse = np.unique([places, labels[rows, columns + 1]], axis=1, return_inverse=True)
    logprobs = call_with_deferred_logits(
        model,
        {**pictures, **arguments, "use_cache": False},
        lambda output: label_logprobs(output.logits, *pairs),
    )
    sources = np.zeros(labels.shape, np.int64)
    sources[rows, columns + 1] = 1 + inverse.ravel()
    after_zero = functional.pad(logprobs, (1, 0))
    return after_zero.index_select(0, to_device(sources.ravel(), logprobs.device)).view(labels.shape)


def _needed_tokens(batch: Batch, rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Each row's tokens, up to the last one that predicts a label."""
    lengths = on_host(batch["attention_mask"]).sum(1)
    needed = np.zeros_like(lengths)
    np.maximum.at(needed, rows, columns + 1)
    # Some rotary embeddings follow the longest row's length.
    needed[lengths.argmax()] = lengths.max()
    return [row[:length] for row, length in zip(on_host(batch["input_ids"]), needed, strict=True)]


def _loss_with_routers(model: Any, batch: Batch) -> Tensor:
    """The mean loss with the routers' added by the model itself, since each family weighs them in its way."""
    labels = on_host(batch["labels"])
    rows, columns = np.nonzero(labels[:, 1:] != IGNORE)

    def mean_loss(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        logprobs = label_logprobs(logits, rows * labels.shape[1] + columns, labels[rows, columns + 1])
        return -logprobs.sum() / max(len(rows), 1)

    stock, model.loss_function = model.loss_function, mean_loss
    try:
        return call_with_deferred_logits(model, {**batch, "use_cache": False}, lambda output: output.loss)
    finally:
        model.loss_function = stock
