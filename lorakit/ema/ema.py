"""An exponential moving average of a model's weights. Each rank averages its own shards."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.checks import require_choice, require_number
from lorakit.compat.fsdp import hides_parameters
from lorakit.compat.tensors import foreach, is_dtensor, local_tensor
from lorakit.errors import CheckpointError, ConfigError, MissingKeyError, some
from lorakit.files import StrPath, read_json, read_tensors, require_format, write_json, write_tensors, writing
from lorakit.parallel import events, process, shards
from lorakit.parallel.model_tensors import ModelTensor, model_tensors, unwrap

FORMAT = 1
_OWN_FILE = "ema.safetensors"
_TRANSFORMERS_FILE = "model.safetensors"
_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
_FILES = (_OWN_FILE, _TRANSFORMERS_FILE, _DIFFUSERS_FILE)


class EMA:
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
        self.model, self.decay, self.scope, self.offload, self.warmup = model, decay, scope, offload, warmup
        self.steps = 0
        self._tracked = TrackedTensors(model, lambda tensor: scope == "all" or tensor.requires_grad)
        self.shadow = start_average(self._tracked, offload=offload)
        self._is_averaged = [
            each.is_parameter and each.tensor.is_floating_point() for each in self._tracked.tensors.values()
        ]
        self._stored: list[Tensor] | None = None
        self._applied = False

    def __repr__(self) -> str:
        return (
            f"EMA(decay={self.decay}, scope={self.scope!r}, tensors={len(self.shadow)}, steps={self.steps})"
        )

    @torch.no_grad()
    def update(self, decay: float | None = None) -> None:
        """Move the average towards the model's weights. `decay` overrides the usual one for this update."""
        if self._applied:
            raise ConfigError(
                "the model holds the average, not its live weights. Update after the apply block."
            )
        if decay is None:
            decay = min(self.decay, (self.steps + 2) / (self.steps + 11)) if self.warmup else self.decay
        require_number("decay", decay, 0, below=1)
        averaged = []
        for shadow, part, wanted in zip(
            self.shadow.values(), self._tracked.parts(), self._is_averaged, strict=True
        ):
            if wanted:
                averaged.append((shadow, part))
            else:
                shadow.copy_(part)
        blend(averaged, decay)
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

    def weights(self) -> dict[str, Tensor]:
        """The average as whole CPU tensors by name. Call it on every rank."""
        self._tracked.refresh()
        return dict(self._tracked.full_tensors(self.shadow))

    def state_dict(self) -> dict[str, Any]:
        """A dict of `shadow`, whose tensors are sharded like their parameters, and `steps`."""
        self._tracked.refresh()
        shadow = {name: self._tracked.laid_out(name, part) for name, part in self.shadow.items()}
        return {"shadow": shadow, "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the average from a `state_dict` of any layout, or from one with whole tensors."""
        if absent := [key for key in ("shadow", "steps") if key not in state]:
            raise MissingKeyError(f"this isn't an EMA's state_dict: it has no {some(absent)}.")
        steps = int(state["steps"])
        fill_average(self._tracked, self.shadow, state["shadow"])
        self.steps = steps

    def save(self, folder: StrPath) -> None:
        """Write the average as whole fp32 safetensors. Call it on every rank.

        If it covers a whole transformers or diffusers model, `from_pretrained` opens the folder.
        """
        path, weights = Path(folder).expanduser(), self.weights()

        def write() -> None:
            file = _save_config(unwrap(self.model), path) if self._tracked.is_everything else _OWN_FILE
            write_tensors(path / file, weights)
            write_json(path / "ema.json", {"lorakit_ema_format": FORMAT, "file": file, "steps": self.steps})

        process.on_first_rank(write)

    def load(self, folder: StrPath) -> bool:
        """Load the average that `save` wrote. Returns `False` if the folder has none."""
        path = Path(folder).expanduser()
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
        self._tracked.refresh()
        return [
            part.detach().to("cpu" if self.offload else part.device, copy=True)
            for part in self._tracked.parts()
        ]

    @torch.no_grad()
    def _write(self, values: Iterable[Tensor]) -> None:
        self._tracked.refresh()
        for part, value in zip(self._tracked.parts(), values, strict=True):
            part.copy_(value)


class TrackedTensors:
    """The tensors of `model` that `keep` selects, by name in `tensors`.

    FSDP swaps a module's parameters around each forward, and `model.to` may replace them. So `parts` cheaply
    checks that each tensor is still in the model, and calls `refresh` to look them up again if one isn't.
    """

    def __init__(self, model: nn.Module, keep: Callable[[Tensor], bool]) -> None:
        self.model = model
        found = model_tensors(model)
        self._known = {each.name for each in found}
        if hides_parameters(self._known):
            raise ConfigError("FSDP1 hides this model's parameters. Wrap it with use_orig_params=True.")
        self._track([each for each in found if keep(each.tensor)])
        self.is_everything = len(self.tensors) == len(found)

    def parts(self) -> list[Tensor]:
        """This rank's shards, which share the model's memory. This is fast enough to call at every step."""
        parts = []
        for each, form in zip(self.tensors.values(), self._forms, strict=True):
            part = each.local
            if each.table.get(each.key) is not each.tensor or (part.shape, each.tensor.requires_grad) != form:
                self.refresh()
                return [each.local for each in self.tensors.values()]
            parts.append(part)
        return parts

    def refresh(self) -> None:
        """Look up the tensors in the model again, and raise if the layout of any has changed."""
        now = {each.name: each for each in model_tensors(self.model)}
        changed = [name for name, before in self.tensors.items() if not _same_layout(before, now.get(name))]
        changed += [name for name in now if name not in self._known and now[name].tensor.requires_grad]
        if changed:
            raise ConfigError(
                f"the model's layout changed since its EMA was made ({some(changed)}). "
                "Make the EMA after inject and parallelize."
            )
        self._track([now[name] for name in self.tensors])

    def laid_out(self, name: str, part: Tensor) -> Tensor:
        """`part` as a DTensor if the model's tensor is one. Under FSDP1, the whole tensor is gathered."""
        tracked = self.tensors[name]
        if is_dtensor(tracked.tensor):
            return shards.like(tracked.tensor, part)
        return shards.gather([(tracked.shard, part)])[0].view(tracked.shard.shape).to(part.device)

    def full_tensors(self, parts: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Whole CPU tensors from all ranks' `parts`. Every rank must consume the whole iterator."""
        return shards.full_tensors({name: self.laid_out(name, part) for name, part in parts.items()})

    def cut(self, name: str, source: Tensor) -> Tensor:
        """This rank's part of `source`, which is a whole tensor or a DTensor in any layout."""
        tracked = self.tensors[name]
        if is_dtensor(source):
            if _placement(source) == _placement(tracked.tensor):
                return local_tensor(source)
            source = shards.full_tensor(source)
        return tracked.shard.cut(source)

    def _track(self, tensors: list[ModelTensor]) -> None:
        self.tensors = {each.name: each for each in tensors}
        self._forms = [(each.local.shape, each.tensor.requires_grad) for each in tensors]


def start_average(tracked: TrackedTensors, *, offload: bool = False) -> dict[str, Tensor]:
    """Copies of this rank's shards, with floats in fp32 or wider."""
    if not any(each.is_parameter for each in tracked.tensors.values()):
        raise ConfigError(
            'the model has no parameters to average. Inject adapters first, or pass scope="all".'
        )
    average = {}
    for name, part in zip(tracked.tensors, tracked.parts(), strict=True):
        if part.is_meta:
            raise ConfigError(f"{name} is still on meta. Make the EMA after load_weights or init_weights.")
        dtype = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
        average[name] = part.detach().to("cpu" if offload else part.device, dtype, copy=True)
    return average


@torch.no_grad()
def blend(pairs: Iterable[tuple[Tensor, Tensor]], decay: float) -> None:
    """For each (average, live) pair: average = decay * average + (1 - decay) * live."""
    averages, lives = [], []
    for average, live in pairs:
        if live.dtype == average.dtype and live.device == average.device:
            averages.append(average)
            lives.append(live)
        else:
            # Convert one tensor at a time. Converting all at once would need a second fp32 copy of the model.
            average.lerp_(live.to(average), 1 - decay)
    if averages:
        foreach("lerp_", averages, lives, 1 - decay)


def fill_average(tracked: TrackedTensors, average: dict[str, Tensor], source: Mapping[str, Tensor]) -> None:
    """Copy this rank's parts of `source` into `average`. If they don't match, raise before copying any."""
    tracked.refresh()
    if missing := [name for name in average if name not in source]:
        raise MissingKeyError(f"the saved average lacks {some(missing)}. Use the same adapters and scope.")
    for name in average:
        shape = tracked.tensors[name].shard.shape
        if source[name].shape != shape:
            raise CheckpointError(
                f"the saved average of {name} has shape {tuple(source[name].shape)}, "
                f"but the model's has {shape}. Build the model as it was saved."
            )
    for name, part in average.items():
        part.copy_(tracked.cut(name, source[name].detach()))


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
