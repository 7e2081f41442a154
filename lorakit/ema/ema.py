"""An exponential moving average of a model's weights. Each rank averages its own shards."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.checks import require_choice, require_number
from lorakit.compat.fsdp import hides_parameters
from lorakit.compat.tensors import foreach, is_dtensor, local_tensor
from lorakit.errors import CheckpointError, ConfigError, MissingKeyError, some
from lorakit.files import (
    StrPath,
    place_to_read,
    place_to_write,
    read_json,
    read_tensors,
    require_format,
    write_json,
    write_tensors,
    writing,
)
from lorakit.parallel import events, process, shards
from lorakit.parallel.model_tensors import ModelTensor, model_tensors, unwrap

FORMAT = 1
_OWN_FILE = "ema.safetensors"
_TRANSFORMERS_FILE = "model.safetensors"
_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
_FILES = (_OWN_FILE, _TRANSFORMERS_FILE, _DIFFUSERS_FILE)


class Average:
    """Copies of this rank's shards, with floats in fp32 or wider, that `blend` moves towards the model's.

    FSDP swaps a module's parameters around each forward, and `model.to` may replace them. So `_parts` cheaply
    checks that each tensor is still in the model, and calls `_refresh` to look them up again if one isn't.
    """

    def __init__(self, model: nn.Module, *, scope: str = "trainable", offload: bool = False) -> None:
        self.model, self.scope, self.offload = model, scope, offload
        found = model_tensors(model)
        self._known = {each.name for each in found}
        if hides_parameters(self._known):
            raise ConfigError("FSDP1 hides this model's parameters. Wrap it with use_orig_params=True.")
        self._track([each for each in found if scope == "all" or each.tensor.requires_grad])
        parameters = {name for name, each in self._tensors.items() if each.is_parameter}
        if not parameters:
            raise ConfigError(
                'the model has no parameters to average. Inject adapters first, or pass scope="all".'
            )
        if empty := next((name for name, each in self._tensors.items() if each.tensor.is_meta), None):
            raise ConfigError(f"{empty} is still on meta. Make the EMA after load_weights or init_weights.")
        self._averaged = {name for name in parameters if self._tensors[name].tensor.is_floating_point()}
        self.shadow: dict[str, Tensor] = {}
        for name, part in zip(self._tensors, self._parts(), strict=True):
            dtype = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
            self.shadow[name] = part.to("cpu" if offload else part.device, dtype, copy=True)

    def weights(self) -> dict[str, Tensor]:
        """The average as whole CPU tensors by name. Call it on every rank."""
        return dict(shards.full_tensors(self._laid_out()))

    @torch.no_grad()
    def blend(self, decay: float) -> None:
        """Set average = decay * average + (1 - decay) * live. Buffers and integer parameters are copied."""
        averages, lives = [], []
        for (name, average), live in zip(self.shadow.items(), self._parts(), strict=True):
            if name not in self._averaged:
                average.copy_(live)
            elif live.dtype == average.dtype and live.device == average.device:
                averages.append(average)
                lives.append(live)
            else:  # Converting all tensors at once would need a second fp32 copy of the model.
                average.lerp_(live.to(average), 1 - decay)
        if averages:
            foreach("lerp_", averages, lives, 1 - decay)

    def fill(self, source: Mapping[str, Tensor]) -> None:
        """Copy this rank's parts of whole tensors, or of DTensors in any layout. A misfit changes nothing."""
        self._refresh()
        if missing := [name for name in self.shadow if name not in source]:
            raise MissingKeyError(
                f"the saved average lacks {some(missing)}. Use the same adapters and scope."
            )
        for name, each in self._tensors.items():
            if source[name].shape != each.shard.shape:
                raise CheckpointError(
                    f"the saved average of {name} has shape {tuple(source[name].shape)}, "
                    f"but the model's has {each.shard.shape}. Build the model as it was saved."
                )
        for name, each in self._tensors.items():
            self.shadow[name].copy_(_local_part(source[name].detach(), each))

    def _parts(self) -> list[Tensor]:
        """This rank's shards, which share the model's memory. This is fast enough to call at every step."""
        parts = []
        for each, form in zip(self._tensors.values(), self._forms, strict=True):
            part = each.local
            if each.table.get(each.key) is not each.tensor or (part.shape, each.tensor.requires_grad) != form:
                return self._refresh()
            parts.append(part)
        return parts

    def _refresh(self) -> list[Tensor]:
        """Look up the tensors in the model again, and return their shards. Raise if a layout has changed."""
        now = {each.name: each for each in model_tensors(self.model)}
        changed = [name for name, before in self._tensors.items() if not _same_layout(before, now.get(name))]
        changed += [name for name in now if name not in self._known and now[name].tensor.requires_grad]
        if changed:
            raise ConfigError(
                f"the model's layout changed since its EMA was made ({some(changed)}). "
                "Make the EMA after inject and parallelize."
            )
        self._track([now[name] for name in self._tensors])
        return [each.local for each in self._tensors.values()]

    def _track(self, tensors: list[ModelTensor]) -> None:
        self._tensors = {each.name: each for each in tensors}
        self._forms = [(each.local.shape, each.tensor.requires_grad) for each in tensors]

    def _laid_out(self) -> dict[str, Tensor]:
        """The averages, as DTensors where the model has those. Under FSDP1, whole tensors are gathered."""
        self._refresh()
        return {name: _in_layout(self.shadow[name], each) for name, each in self._tensors.items()}


class EMA(Average):
    """A moving average of a model's weights that starts at their current values.

    Each rank averages its own shards in fp32, so an update sends nothing. Make it after `inject`,
    `parallelize` and `load_weights`, and call `update` once per optimizer step.

    `scope="trainable"` averages the parameters that need gradients. `scope="all"` averages every float
    parameter, and copies integer ones and buffers. `offload=True` keeps the average on the CPU.
    `warmup=True` caps the decay of update n at (1 + n) / (10 + n), so the initial weights fade sooner.

    `.shadow` maps names to this rank's part of each average, and `.steps` counts the updates.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float,
        *,
        scope: str = "trainable",
        offload: bool = False,
        warmup: bool = False,
    ) -> None:
        require_number("decay", decay, 0, below=1)
        require_choice("scope", scope, ("trainable", "all"))
        super().__init__(model, scope=scope, offload=offload)
        self.decay, self.warmup, self.steps = decay, warmup, 0
        self._stored: list[Tensor] | None = None
        self._applied = False

    def __repr__(self) -> str:
        return (
            f"EMA(decay={self.decay}, scope={self.scope!r}, tensors={len(self.shadow)}, steps={self.steps})"
        )

    def update(self, decay: float | None = None) -> None:
        """Move the average towards the model's weights. `decay` overrides the usual one for this update."""
        if self._applied:
            raise ConfigError(
                "the model holds the average, not its live weights. Update after the apply block."
            )
        if decay is None:
            decay = min(self.decay, (self.steps + 2) / (self.steps + 11)) if self.warmup else self.decay
        require_number("decay", decay, 0, below=1)
        self.blend(decay)
        self.steps += 1
        events.emit("ema_updated", self, decay)

    @contextmanager
    def apply(self) -> Iterator[nn.Module]:
        """Inside the block the model holds the average and is in eval mode. Both are restored afterwards."""
        modes = {module: module.training for module in self.model.modules()}
        live, was_applied = self._copy_live(), self._applied
        try:
            self._applied = True
            self.copy_to()
            yield self.model.eval()
        finally:
            self._applied = was_applied
            self._write(live)
            for module, training in modes.items():
                module.training = training

    def store(self) -> None:
        """Keep a copy of the model's weights, for `restore`."""
        self._stored = self._copy_live()

    def copy_to(self) -> None:
        """Overwrite the model's weights with the average."""
        self._write(self.shadow.values())

    def restore(self) -> None:
        """Put back the weights that `store` copied, and drop the copy."""
        if self._stored is None:
            raise ConfigError("there are no stored weights to restore. Call store() before restore().")
        self._write(self._stored)
        self._stored = None

    def state_dict(self) -> dict[str, Any]:
        """A dict of `shadow`, whose tensors are sharded like their parameters, and `steps`."""
        return {"shadow": self._laid_out(), "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the average from a `state_dict` of any layout, or from one with whole tensors."""
        if absent := [key for key in ("shadow", "steps") if key not in state]:
            raise MissingKeyError(f"this isn't an EMA's state_dict: it has no {some(absent)}.")
        steps = int(state["steps"])
        self.fill(state["shadow"])
        self.steps = steps

    def save(self, folder: StrPath) -> None:
        """Write the average as whole fp32 safetensors. Call it on every rank.

        If it covers a whole transformers or diffusers model, `from_pretrained` opens the folder.
        """
        path, weights = place_to_write(folder), self.weights()

        def write() -> None:
            file = _save_config(unwrap(self.model), path) if weights.keys() == self._known else _OWN_FILE
            write_tensors(path / file, weights)
            write_json(path / "ema.json", {"lorakit_ema_format": FORMAT, "file": file, "steps": self.steps})

        process.on_first_rank(write)

    def load(self, folder: StrPath) -> bool:
        """Load the average that `save` wrote. Returns `False` if the folder has none."""
        path = place_to_read(folder)
        if not (path / "ema.json").exists():
            return False
        info = read_json(path / "ema.json")
        require_format(path, "EMA", info.get("lorakit_ema_format", FORMAT), FORMAT)
        if info.get("file") not in _FILES or not isinstance(info.get("steps"), int):
            raise CheckpointError(
                f"{path / 'ema.json'} is damaged: it names no weights file or no step count."
            )
        self.load_state_dict({"shadow": read_tensors(path / info["file"]), "steps": info["steps"]})
        return True

    def _copy_live(self) -> list[Tensor]:
        return [part.to("cpu" if self.offload else part.device, copy=True) for part in self._refresh()]

    @torch.no_grad()
    def _write(self, values: Iterable[Tensor]) -> None:
        for part, value in zip(self._refresh(), values, strict=True):
            part.copy_(value)


def _in_layout(part: Tensor, like: ModelTensor) -> Tensor:
    if is_dtensor(like.tensor):
        return shards.like(like.tensor, part)
    return shards.gather([(like.shard, part)])[0].view(like.shard.shape).to(part.device)


def _local_part(source: Tensor, like: ModelTensor) -> Tensor:
    if is_dtensor(source) and _placement(source) == _placement(like.tensor):
        return local_tensor(source)
    return like.shard.cut(shards.full_tensor(source) if is_dtensor(source) else source)


def _placement(tensor: Tensor) -> tuple[object, ...] | None:
    return (tensor.device_mesh, *tensor.placements) if is_dtensor(tensor) else None


def _same_layout(before: ModelTensor, now: ModelTensor | None) -> bool:
    return (
        now is not None and now.shard == before.shard and _placement(now.tensor) == _placement(before.tensor)
    )


def _save_config(model: Any, folder: Path) -> str:
    """Write the model's config if it has one. Returns the file name that its library expects weights in."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if hasattr(model, "save_config"):
            model.save_config(folder)
            return _DIFFUSERS_FILE
        if not hasattr(getattr(model, "config", None), "save_pretrained"):
            return _OWN_FILE
        config = copy.deepcopy(model.config)
        config.dtype = torch.float32
        # FSDP2 gives the model a subclass, whose name transformers doesn't know.
        known = (kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))
        config.architectures = config.architectures or [next(known, type(model).__name__)]
        config.save_pretrained(folder)
        return _TRANSFORMERS_FILE
