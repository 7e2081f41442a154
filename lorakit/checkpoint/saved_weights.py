"""The weights that a run saved, and putting them into a model that is checked to be the same."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor, nn

from lorakit.checkpoint.run_checkpoint import Checkpoint
from lorakit.checkpoint.snapshots import rebuilt_average
from lorakit.ema.posthoc import PostHoc
from lorakit.errors import CheckpointError, ConfigError, some
from lorakit.lora.base_buffers import remember_buffers
from lorakit.lora.names import tensors_by_name
from lorakit.lora.peft_files import adapter_format, note_outside_reads
from lorakit.lora.peft_format import AdapterFormat
from lorakit.lora.stored import PREFIX
from lorakit.lora.updates import with_rank
from lorakit.parallel import shards
from lorakit.parallel.model_tensors import reshard, trainable

#: "live", "ema", "base", or a post-hoc average.
Weights = str | PostHoc
_NORM_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


@dataclass(frozen=True)
class SavedWeights:
    """One set of a checkpoint's weights: the live ones, or an average."""

    checkpoint: Checkpoint
    which: Weights = "live"
    #: To keep only so many of each update's singular values.
    rank: int | None = None

    def tensors(self) -> dict[str, Tensor]:
        """Whole, by name."""
        form, tensors = self.checkpoint.adapter_format, self._stored()
        return with_rank(form, tensors, self.rank, keep_shapes=True)[1] if form and self.rank else tensors

    def as_adapter(self) -> tuple[AdapterFormat, dict[str, Tensor]]:
        """What an adapter's files hold. This needs no model: the checkpoint knows PEFT's keys."""
        form, tensors = self.checkpoint.adapter_format, self._stored()
        assert form is not None
        if form.version == 1:  # Its adapter left out a batch norm's statistics.
            buffers = self.checkpoint.tensors("buffers")
            moved = {name: value for name, value in buffers.items() if name.endswith(_NORM_STATISTICS)}
            form = replace(form, keys={name: PREFIX + name for name in moved} | form.keys)
            tensors = moved | tensors
        return with_rank(form, tensors, self.rank) if self.rank else (form, tensors)

    def _stored(self) -> dict[str, Tensor]:
        checkpoint = self.checkpoint
        if isinstance(self.which, PostHoc):
            return checkpoint.weights() | rebuilt_average(checkpoint, self.which.sigma_rel)
        if self.which == "ema" and checkpoint.state["ema_steps"] is None:
            raise ConfigError("this run kept no EMA. Train with ema=0.99, or use weights='live'.")
        return checkpoint.weights(self.which)

    def load_into(self, model: nn.Module, base_digest: str) -> None:
        _require_same_model(model, self.checkpoint, base_digest)
        remember_buffers(model)
        _set_weights(model, self.checkpoint.tensors("buffers") | self.tensors())
        if form := self.checkpoint.adapter_format:
            note_outside_reads(model, form.read_elsewhere)


def _require_same_model(model: nn.Module, checkpoint: Checkpoint, base_digest: str) -> None:
    stored, current = checkpoint.weights(), trainable(model)
    if differing := sorted(current.keys() ^ set(checkpoint.state["trainable"])):
        raise ConfigError(
            f"the adapters have changed since {checkpoint.path}: only one side has {some(differing)}."
        )
    for name, parameter in current.items():
        if parameter.shape != stored[name].shape:
            raise ConfigError(
                f"the adapter's shape has changed: {name} is {tuple(stored[name].shape)} in "
                f"{checkpoint.path} and {tuple(parameter.shape)} now. Use the settings of that run."
            )
    if (form := checkpoint.adapter_format) is not None:
        config = adapter_format(model).config
        for option in ("lora_alpha", "alpha_pattern", "use_rslora"):
            if config[option] != form.config[option]:
                raise ConfigError(
                    f"the scale has changed: {option} is {form.config[option]} in {checkpoint.path} "
                    f"and {config[option]} now. Use the settings of that run."
                )
    if not base_digest.startswith(checkpoint.state["base"]):
        raise ConfigError(
            f"the base model has changed: its frozen weights aren't those that {checkpoint.path} was "
            "trained on. Use the model, revision and precision that run.json records, or start a new run."
        )


def _set_weights(model: nn.Module, wholes: Mapping[str, Tensor]) -> None:
    reshard(model)
    current = tensors_by_name(model)
    if unknown := [name for name in wholes if name not in current]:
        raise CheckpointError(f"the model has no place for the checkpoint's {some(unknown)}.")
    for name, whole in wholes.items():
        shards.fill(current[name], whole)
