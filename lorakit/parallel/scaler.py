"""Loss scaling for fp16, on which all ranks agree."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lorakit.checks import require_count, require_number
from lorakit.compat.tensors import local_tensor
from lorakit.parallel import events
from lorakit.parallel.gradients import rescale, squared_norm, sum_over_ranks


class GradScaler:
    """Used as `torch.amp.GradScaler` is, but an overflow in one rank's shard skips the step on all ranks.

    The order is `scale(loss).backward()`, `lk.sync_gradients`, `unscale_(optimizer)`,
    `lk.clip_gradients`, `step(optimizer)`, `update()`. Update an EMA only if `step` returns True.
    """

    def __init__(
        self,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        require_number("init_scale", init_scale, 1e-30)
        require_number("growth_factor", growth_factor, 1)
        require_number("backoff_factor", backoff_factor, 1e-30, below=1)
        require_count("growth_interval", growth_interval)
        self.enabled = enabled
        self._scale = float(init_scale) if enabled else 1.0
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval
        self._clean_steps = 0
        self._overflowed: dict[Optimizer, bool] = {}

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self._scale if self.enabled else loss

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale, once a step, and find out whether any rank overflowed."""
        if not self.enabled or optimizer in self._overflowed:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        rescale(optimizer, parameters, 1 / self._scale)
        parts = [local_tensor(parameter.grad) for parameter in parameters if parameter.grad is not None]
        # In fp64 the norm is finite exactly if every value is.
        self._overflowed[optimizer] = not math.isfinite(sum_over_ranks(squared_norm(parts)))

    def step(self, optimizer: Optimizer) -> bool:
        """Step the optimizer unless the gradients overflowed. Returns whether it stepped."""
        self.unscale_(optimizer)
        if self._overflowed.get(optimizer):
            events.emit("skipped", optimizer)
            return False
        optimizer.step()
        return True

    def update(self) -> None:
        """Lower the scale after an overflow, and raise it after `growth_interval` steps with none."""
        if any(self._overflowed.values()):
            self._scale, self._clean_steps = self._scale * self._backoff, 0
        elif self.enabled:
            self._clean_steps += 1
            if self._clean_steps >= self._interval:
                self._scale, self._clean_steps = self._scale * self._growth, 0
        self._overflowed.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.enabled:
            self._scale, self._clean_steps = float(state["scale"]), int(state["clean_steps"])
