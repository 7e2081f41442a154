"""Next-token prediction with a decoder: on plain text, on a prompt's response, or on a chat."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from lorakit.errors import ConfigError
from lorakit.tasks.cross_entropy import (
    balances_routers,
    labelled_cross_entropy,
    loss_with_routers,
    summed_cross_entropy,
)
from lorakit.tasks.generating import GeneratingTask
from lorakit.tasks.packing import enable_packing, pack, takes_packed
from lorakit.tasks.task import IGNORE, Encoded, RowStatus
from lorakit.tasks.text_task import Batch, to_model
from lorakit.tasks.tokenizer import ModelText
from lorakit.weights.architecture import is_multimodal


class CausalTask(GeneratingTask):
    """Labels line up with the inputs, and each is predicted from the tokens before it."""

    auto_class = "AutoModelForCausalLM"

    @classmethod
    def check_model(cls, text: ModelText) -> None:
        name = text.model.name
        if text.config.is_encoder_decoder:
            raise ConfigError(f"{name} is an encoder-decoder model. Give it Data(prompt=, response=).")
        if text.model.model_class or is_multimodal(text.config):
            return
        # transformers builds BERT as a language model too, in which each token sees the one that it predicts.
        if text.offers("AutoModelForMaskedLM") and not getattr(text.config, "is_decoder", False):
            raise ConfigError(
                f"{name} is an encoder, and can't write text. Use Data(text=, label=), or a decoder."
            )
        if not text.offers(cls.auto_class):
            raise ConfigError(
                f"{name} isn't a language model. Pick one, or give a loss= and a dataset of your own."
            )

    def attach(self, model: nn.Module) -> None:
        enable_packing(model)

    def model_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
        if balances_routers(model):
            return loss_with_routers(model, batch, batch["labels"][:, 1:])
        if takes_packed(model):
            arguments, labels = pack(batch)
            return summed_cross_entropy(model(**arguments, use_cache=False).logits.squeeze(0), labels)
        output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
        return labelled_cross_entropy(output.logits[:, :-1], batch["labels"][:, 1:])

    def token_logprobs(self, model: nn.Module, batch: Batch) -> Tensor:
        """For a right-padded batch: each label's fp32 log-probability where the label is, and 0 elsewhere."""
        output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
        logits = output.logits[:, :-1].float().transpose(1, 2)
        losses = functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
        return functional.pad(-losses, (1, 0))

    def continuations(self, model: Any, prompts: list[list[int]], options: dict[str, Any]) -> Tensor:
        width, context = max(map(len, prompts)), self.text.context
        if context is not None:
            if width >= context:
                raise ConfigError(f"a prompt has {width} tokens, and the model takes {context}. Shorten it.")
            options = {**options, "max_new_tokens": min(options["max_new_tokens"], context - width)}
        if balances_routers(model):  # their loss can't be computed for one new token at a time
            options = {**options, "output_router_logits": False}
        return model.generate(**to_model(self.inputs(prompts, left=True), model), **options)[:, width:]

    def truncated(self, inputs: list[int], labels: list[int]) -> Encoded:
        """An example of at most `max_length` tokens, or none if no token that carries loss is left."""
        labels = labels[: self.max_length]
        if max(labels[1:], default=IGNORE) == IGNORE:
            return Encoded(status=RowStatus.UNLABELLED)
        return Encoded(
            inputs[: self.max_length], labels, RowStatus.CUT if len(inputs) > len(labels) else RowStatus.WHOLE
        )
