"""A built model with a record of what it was built from, so that a later job can use it again."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lorakit.compat.tensors import local_tensor
from lorakit.ema.ema import EMA
from lorakit.engine.build import build_model, precision_of
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Objective
from lorakit.formats.peft_format import AdapterFormat
from lorakit.lora.inject import injection
from lorakit.models.sources import weight_files
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.parallel.model_tensors import ModelTensor, frozen
from lorakit.storage.checkpoints import SavedWeights
from lorakit.storage.digests import adapter_digests, base_digest


class StartWeights(EMA):
    """An average that is never updated, and so holds the trained weights and buffers as the run began."""

    def __init__(self, model: nn.Module, experiment: Experiment) -> None:
        super().__init__(model, decay=0, scope="all", offload=experiment.lora is None)

    def _track(self, tensors: list[ModelTensor]) -> None:
        super()._track([each for each in tensors if each.tensor.requires_grad or not each.is_parameter])


class BuiltModel:
    def __init__(
        self,
        experiment: Experiment,
        objective: Objective,
        made_for: AdapterFormat | None = None,
        base: dict[str, Tensor] | None = None,
    ) -> None:
        self.made_for = made_for
        self.model = build_model(experiment, objective.spec, base=base, made_for=made_for)
        self.base_digest = base_digest(self.model)
        self.base_key, self.model_key = _base_key(experiment), _model_key(experiment, objective)
        #: Which weights the model has: "start", those of a checkpoint, or None after a step.
        self.holds: Any = "start"
        # A starting adapter's files may change while the run goes on.
        self.start_weights = StartWeights(self.model, experiment) if experiment.adapter else None
        if objective.needs_start_weights:
            self.keep_start_weights(experiment)

    def keep_start_weights(self, experiment: Experiment) -> None:
        """Before the first step, copy the base weights that will train, so they needn't be loaded again."""
        is_possible = self.start_weights is None and self.holds == "start"
        if is_possible and not differs_from_base_only_by_adapters(self.model):
            self.start_weights = StartWeights(self.model, experiment)

    def load(self, weights: SavedWeights) -> None:
        wanted = (weights.checkpoint.manifest(), weights.which)
        if self.holds != wanted:
            weights.load_into(self.model, self.base_digest)
            self.holds = wanted

    def base_tensors(self) -> dict[str, Tensor]:
        """This rank's parts of the frozen weights, without those that a starting adapter has replaced."""
        injected = injection(self.model)
        replaced = injected.loaded if injected else ()
        return {name: local_tensor(each) for name, each in frozen(self.model).items() if name not in replaced}


def differs_from_base_only_by_adapters(model: nn.Module) -> bool:
    injected = injection(model)
    return injected is not None and not injected.whole and not injected.loaded & frozen(model).keys()


def model_for(
    experiment: Experiment,
    objective: Objective,
    weights: SavedWeights | str | None,
    made_for: AdapterFormat | None,
    take_cached: Callable[[], BuiltModel | None],
) -> BuiltModel:
    """A model to use with these `weights`, or with None one to train. Call it on every rank.

    The cached model serves as it is if it was built in the same way. Otherwise a new one takes over its
    frozen weights if the base is the same. The cache comes from a function so that the caller holds no
    reference to it: two bases may not fit in memory.
    """
    cached = take_cached()
    if cached is None:
        fits, base = False, {}
    else:
        same_base = cached.base_key is not None and cached.base_key == _base_key(experiment)
        can_hold = isinstance(weights, SavedWeights) or (weights is not None and cached.holds == "start")
        fits = same_base and can_hold and cached.model_key == _model_key(experiment, objective)
        base = cached.base_tensors() if same_base else {}
    if all(process.all_gather(fits)) and cached is not None:
        return cached
    if cached is not None:
        del cached
        process.return_freed_memory()
    return BuiltModel(experiment, objective, made_for, base)


def _base_key(experiment: Experiment) -> Any:
    """What decides the frozen weights and this rank's parts of them. It is None if they can't be reused."""
    pretrained, layout = experiment.pretrained, experiment.layout.resolved()
    if pretrained is None or experiment.weights is not None:
        return None
    slicing = (layout.shard, layout.tensor, layout.tensor_plan, layout.cpu_offload)
    # `model_text` returns the same object until a file in the model's folder changes.
    files = [file.resolve() for file in weight_files(pretrained)]
    return model_text(pretrained), files, precision_of(experiment), slicing


def _model_key(experiment: Experiment, objective: Objective) -> Any:
    adapter = experiment.adapter and adapter_digests(experiment.adapter)
    settings = (experiment.lora, experiment.layout, experiment.seed, experiment.compile)
    return settings, adapter, objective.spec, objective.needs_start_weights, dist.group.WORLD
