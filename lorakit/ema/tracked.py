"""The tensors that an average follows, found again when a model moves them."""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn

from lorakit.compat.fsdp1 import hides_parameters
from lorakit.compat.tensors import is_dtensor, local_tensor
from lorakit.errors import ConfigError, some
from lorakit.parallel import shards
from lorakit.parallel.model_tensors import ModelTensor, model_tensors


class TrackedTensors:
    """The tensors of `model` that `keep` chooses, by name in `tensors`.

    FSDP swaps a module's parameters around each forward, and `model.to` may replace them. So `parts` checks
    cheaply that each is still in its place, and `refresh` looks them all up again if one isn't.
    """

    def __init__(self, model: nn.Module, keep: Callable[[Tensor], bool]) -> None:
        self.model = model
        found = model_tensors(model)
        self._known = {each.name for each in found}
        if hides_parameters(self._known):
            raise ConfigError("FSDP1 hides this model's parameters. Wrap it with use_orig_params=True.")
        self._follow([each for each in found if keep(each.tensor)])
        self.is_everything = len(self.tensors) == len(found)

    def parts(self) -> list[Tensor]:
        """This rank's parts, sharing the model's memory. Cheap enough for every step."""
        parts = []
        for each, form in zip(self.tensors.values(), self._forms, strict=True):
            part = each.local
            if each.table.get(each.key) is not each.tensor or (part.shape, each.tensor.requires_grad) != form:
                self.refresh()
                return [each.local for each in self.tensors.values()]
            parts.append(part)
        return parts

    def refresh(self) -> None:
        """Find the tensors in the model again, and refuse one that is no longer laid out as it was."""
        now = {each.name: each for each in model_tensors(self.model)}
        changed = [name for name, before in self.tensors.items() if not _same_layout(before, now.get(name))]
        changed += [name for name in now if name not in self._known and now[name].tensor.requires_grad]
        if changed:
            raise ConfigError(
                f"the model's layout changed since its EMA was made ({some(changed)}). "
                "Make the EMA after inject and parallelize."
            )
        self._follow([now[name] for name in self.tensors])

    def laid_out(self, name: str, part: Tensor) -> Tensor:
        """`part` as a DTensor where the model's tensor is one. Under FSDP1 it is gathered whole."""
        tracked = self.tensors[name]
        if is_dtensor(tracked.tensor):
            return shards.like(tracked.tensor, part)
        return shards.gather([(tracked.shard, part)])[0].view(tracked.shard.shape).to(part.device)

    def full_tensors(self, parts: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Whole CPU tensors from every rank's `parts`. Every rank must run through all of them."""
        return shards.full_tensors({name: self.laid_out(name, part) for name, part in parts.items()})

    def cut(self, name: str, source: Tensor) -> Tensor:
        """This rank's part of `source`, a whole tensor or a DTensor on any layout."""
        tracked = self.tensors[name]
        if is_dtensor(source):
            if _placement(source) == _placement(tracked.tensor):
                return local_tensor(source)
            source = shards.full_tensor(source)
        return tracked.shard.cut(source)

    def _follow(self, tensors: list[ModelTensor]) -> None:
        self.tensors = {each.name: each for each in tensors}
        self._forms = [(each.local.shape, each.tensor.requires_grad) for each in tensors]


def _placement(tensor: Tensor) -> tuple[object, ...] | None:
    return (tensor.device_mesh, *tensor.placements) if is_dtensor(tensor) else None


def _same_layout(before: ModelTensor, now: ModelTensor | None) -> bool:
    return (
        now is not None and now.shard == before.shard and _placement(now.tensor) == _placement(before.tensor)
    )
