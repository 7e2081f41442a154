"""`lk.shards`: the shard view of a live model."""

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.record import shard_sizes

if TYPE_CHECKING:
    from lorakit.views.view import View


def shards(model: nn.Module, *, optimizer: Optimizer | None = None, ema: Any = None) -> "View":
    """What each rank holds of `model` now, as `Run.shards` shows it. Call it on every rank.

    Gradients are shown if there are any, and so is the state of an `optimizer` or an `ema` that is given.
    As the last line of a `%%ranks` cell, it is shown once, in the notebook.
    """
    from lorakit.views.shards import Shards

    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"shards takes an nn.Module, not {type(model).__name__}. For a run, use run.shards()."
        )
    parameters = shard_sizes.held_parameters(model)
    states = {
        "weights": shard_sizes.weights_held(parameters),
        "gradients": shard_sizes.gradients_held(parameters),
        "optimizer": shard_sizes.optimizer_held(parameters, optimizer) if optimizer else {},
        "ema": shard_sizes.ema_held(parameters, ema),
    }
    return Shards(shard_sizes.shard_record(parameters, shard_sizes.mesh_sizes(model), process.gather(states)))
