"""The models that an observed loop turns out to train: their names for tensors, and how they are split."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.fsdp1 import fsdp1_pieces
from lorakit.compat.tensors import is_dtensor, local_tensor
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.model_tensors import fsdp_modules, model_tensors, named_tensors
from lorakit.parallel.shards import LocalShard
from lorakit.parallel.state import parallel_state
from lorakit.verify.sketch import Sketches, hand_split, shard_within, sketch, squares
from lorakit.verify.trace import Guide

NUDGE = 0.01


class Models:
    """The outermost modules that ran. The one-process run `leads`: it writes the ranks' guide."""

    def __init__(self, guide: Guide | None) -> None:
        self.leads, self.guide = guide is None, guide or Guide()
        self.roots: list[nn.Module] = []
        self._seen: set[nn.Module] = set()
        self._loose: dict[Tensor, str] = {}
        self._nudged: set[Tensor] = set()

    def notice(self, module: nn.Module) -> bool:
        """Take note of a module that is about to run. Returns whether it is an outermost one with weights."""
        if module not in self._seen:
            inside = set(module.modules())
            self._seen |= inside
            if next(module.parameters(), None) is not None:
                self.roots = [root for root in self.roots if root not in inside] + [module]
                self._nudge(module)
        return module in self.roots

    def sketches(self, parameters: Sequence[Tensor], pick: Callable[[Tensor], Any]) -> Sketches:
        """What `pick` takes from each parameter, by the parameter's name."""
        found = self._shards(parameters)
        return {name: sketch(pick(parameter), shard) for parameter, (name, shard) in found.items()}

    def named(self, parameters: Sequence[Tensor]) -> dict[Tensor, str]:
        return {parameter: name for parameter, (name, _) in self._shards(parameters).items()}

    def find(self, names: Collection[str]) -> list[Tensor]:
        return [tensor for tensor, name in self._names().items() if name in names]

    def frozen(self) -> Sketches:
        parameters = [p for p in self._names() if isinstance(p, nn.Parameter) and not p.requires_grad]
        found = self._shards([p for p in parameters if p.is_floating_point() and not p.is_meta])
        return {name: squares(parameter, shard) for parameter, (name, shard) in found.items()}

    def tensor_ranks(self) -> int:
        """How many ranks work on the same examples."""
        sizes = [1]
        for root in self.roots:
            sizes += [
                state.layout.sizes()[2] for module in root.modules() if (state := parallel_state(module))
            ]
        fsdp = {p for root in self.roots for module in fsdp_modules(root) for p in module.parameters()}
        for tensor, name in (self._loose | self._names()).items():
            if is_dtensor(tensor):
                cuts = [
                    tensor.device_mesh.size(i) for i, p in enumerate(tensor.placements) if hasattr(p, "dim")
                ]
                sizes.append(math.prod(cuts[1:] if tensor in fsdp else cuts))  # FSDP2's own cut comes first.
            elif split := hand_split(tuple(tensor.shape), self.guide.shapes.get(name, ())):
                is_fsdp1 = any(id(tensor) in fsdp1_pieces(root) for root in self.roots)
                sizes.append(1 if is_fsdp1 else split[1])
        return max(sizes)

    def depth(self) -> int:
        return max((len(find_blocks(root)) for root in self.roots), default=0)

    def _names(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {}
        for number, root in enumerate(self.roots, start=1):
            taken = set(names.values())
            for name, tensor in named_tensors(root).items():
                names.setdefault(tensor, f"{name} (model {number})" if name in taken else name)
        if self.leads:
            self.guide.shapes |= {name: tuple(tensor.shape) for tensor, name in names.items()}
        return names

    def _shards(self, parameters: Sequence[Tensor]) -> dict[Tensor, tuple[str, LocalShard]]:
        names, found = self._names(), {}
        known = {each.tensor: each.shard for root in self.roots for each in model_tensors(root)}
        for parameter in parameters:
            name = names.get(parameter) or self._loose.setdefault(
                parameter, f"parameter {len(self._loose) + 1}"
            )
            if self.leads:
                self.guide.shapes[name] = tuple(parameter.shape)
            found[parameter] = (
                name,
                shard_within(parameter, known.get(parameter), self.guide.shapes.get(name)),
            )
        return found

    def _nudge(self, model: nn.Module) -> None:
        """While lora_B is zero lora_A has no gradient, and whatever is wrong with that stays hidden."""
        trainable = [t for t in named_tensors(model).values() if t.requires_grad and not t.is_meta]
        for parameter, (name, shard) in self._shards(trainable).items():
            part = local_tensor(parameter)
            if self.leads or name not in self.guide.shapes:
                wanted = len(shard.shape) > 1 and not part.any() and (self.leads or bool(self.guide.nudged))
            else:
                wanted = name in self.guide.nudged
            if wanted and parameter not in self._nudged:
                noise = torch.Generator().manual_seed(0)
                values = torch.randn(shard.shape, generator=noise, dtype=torch.float32, device="cpu") * NUDGE
                part += shard.cut(values).to(part)
                self._nudged.add(parameter)
                self.guide.nudged.add(name)
