"""The account of a load: what fills each of the model's tensors, and what became of each stored one."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.transformers_loading import is_known_absent, is_known_spare
from lorakit.errors import CheckpointError, MissingKeyError, some
from lorakit.lora.inject import injection
from lorakit.lora.layers import factor_names
from lorakit.parallel.layer_weights import packed_weights
from lorakit.weights.bitsandbytes_files import StoredFourBit, TransposedFourBit
from lorakit.weights.conversion import Arrival, GrownTensor, Rename, arrivals


@dataclass
class LoadReport:
    #: The model's names that the source lacks. Adapters aren't expected there.
    missing: list[str] = field(default_factory=list)
    #: The source's names that the model has no place for, without those that its library knows to be spare.
    unexpected: list[str] = field(default_factory=list)
    #: The source's name for each of the model's. Of several that are fused, the first.
    source_names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadTerms:
    """What a load may do beyond copying, and what its errors can advise."""

    rename: Rename | None = None
    #: The names that may be absent, or have another shape, and then start anew. None: any may be absent.
    optional: Collection[str] | None = ()
    #: The names that have their values already.
    filled: Collection[str] = ()
    #: The size to which a vocabulary may grow.
    vocabulary: int | None = None
    #: What the caller can do about a missing tensor.
    advice: str = "Check that these weights belong to this model."


class LoadAccount:
    """One pass over a source. `match` pairs its tensors with the model's, and `close` checks the rest.

    Neither reads a value nor changes the model, so a pass with no copying is a rehearsal of the load.
    """

    def __init__(self, model: nn.Module, terms: LoadTerms) -> None:
        self.model, self.terms, self.report = model, terms, LoadReport()
        self.packed = packed_weights(model)
        state = {n: v for n, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
        #: The model's tensors. A packed weight is there as it is stored, and as a float tensor on meta.
        self.targets = state | {n: torch.empty(w.shape, device="meta") for n, w in self.packed.items()}
        injected = injection(model)
        self.filled = {*terms.filled, *(injected.loaded if injected else ())}
        self.filled |= {name for name in self.packed if self.filled.issuperset(self.parts(name))}
        self._twins = {name: group for group in (injected.untied if injected else ()) for name in group}
        self._buffers = {name for name, _ in model.named_buffers()}
        self._narrow: dict[str, torch.dtype] = {}

    def match(self, tensors: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        """Each of the model's names that a mapping or an iterator fills, with its value."""
        for arrival in arrivals(self.model, self.targets, tensors, self.terms.rename):
            if arrival.name not in self.targets:
                if not self._is_spare(arrival.name):
                    self.report.unexpected += arrival.keys
            elif (value := self._fitted(arrival)) is not None:
                twins = [n for n in self._twins.get(arrival.name, ()) if n not in self.report.source_names]
                for name in dict.fromkeys([arrival.name, *twins]):
                    self.report.source_names[name] = arrival.keys[0]
                    yield name, value
                del value
            del arrival  # Before an iterator makes its next tensor.

    def close(self) -> LoadReport:
        report, optional = self.report, self.terms.optional
        self._refuse_unread_quantisation()
        present = {self.targets[name] for name in report.source_names}
        parts = {part for name in self.packed for part in self.parts(name)}
        has_parts = {name for name in self.packed if report.source_names.keys() >= set(self.parts(name))}
        unneeded = factor_names(self.model) | self.filled | parts | has_parts
        report.missing = [
            n for n, tensor in self.targets.items() if tensor not in present and n not in unneeded
        ]
        needed = [] if optional is None else [name for name in report.missing if name not in optional]
        if absent := [name for name in needed if not is_known_absent(self.model, name)]:
            unused = f" They have unused {some(report.unexpected)}." if report.unexpected else ""
            raise MissingKeyError(f"the weights lack {some(absent)}.{unused} {self.terms.advice}")
        return report

    def parts(self, name: str) -> list[str]:
        """The names of the tensors that hold this one: itself, unless it is packed."""
        if (weight := self.packed.get(name)) is None:
            return [name]
        return [name.removesuffix(weight.name) + part for part in weight.names]

    def _is_spare(self, name: str) -> bool:
        prefix = f"{getattr(self.model, 'base_model_prefix', '')}."
        is_computed = not self._buffers.isdisjoint((name, prefix + name, name.removeprefix(prefix)))
        return is_computed or is_known_spare(self.model, name)

    def _fitted(self, arrival: Arrival) -> Any:
        """The value in the model's shape, or None if it is a head for other labels."""
        name, value, keys = arrival
        target = self.targets[name]
        if isinstance(value, StoredFourBit) and hasattr(
            self.model.get_submodule(name.rpartition(".")[0]), "nf"
        ):
            value = TransposedFourBit(value)
        if value.dtype.itemsize == 1 and target.is_floating_point() and name not in self._buffers:
            self._narrow[keys[0]] = value.dtype
        if value.shape == target.shape:
            return value
        if name in (self.terms.optional or ()):
            return None
        self._refuse_unread_quantisation()
        for dim, size in enumerate(value.shape):
            grown = torch.Size([*value.shape[:dim], self.terms.vocabulary or 0, *value.shape[dim + 1 :]])
            if grown == target.shape and size < grown[dim]:
                return GrownTensor(value, dim, grown)
        raise CheckpointError(
            f"{keys[0] if len(keys) == 1 else name} is {tuple(value.shape)} in the weights but "
            f"{tuple(target.shape)} in the model. Build it with the config that belongs to these weights."
        )

    def _refuse_unread_quantisation(self) -> None:
        """Eight bits are a weight's value only if they are a float, and no scale was stored beside them."""
        owners = {key.rpartition(".")[0]: key for key in self.report.unexpected}
        for key, dtype in self._narrow.items():
            scale = owners.get(key.rpartition(".")[0])
            if scale or not dtype.is_floating_point:
                kind = "FP8" if dtype.is_floating_point else "integer"
                raise CheckpointError(
                    f"{key} is stored as {dtype}{f', with {scale} beside it' if scale else ''}. "
                    f"lorakit doesn't read this {kind} quantisation. Use the checkpoint it was made from."
                )
