"""A user's own loss on any map-style dataset. There is no encoder: the dataset's items are the examples."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.data import default_collate

from lorakit.engine.objective import ModelSpec, Objective, Summed
from lorakit.errors import ConfigError, DataError


class CustomObjective(Objective):
    def __init__(self, collate: Callable[[list[Any]], Any] | None, auto_class: str) -> None:
        self.user_collate, self.spec = collate, ModelSpec(auto_class, keeps_generation_config=True)

    def collate(self, examples: list[Any]) -> Any:
        if self.user_collate is not None:
            return self.user_collate(examples)
        try:
            return default_collate(examples)
        except (TypeError, RuntimeError, KeyError) as error:
            raise DataError(
                f"can't stack these examples: {error}. Pass lk.Data(dataset, collate=fn)."
            ) from error

    def loss(self, model: nn.Module, batch: Any) -> Summed:
        """The user's loss replaces this, so it is reached only where that is missing."""
        raise ConfigError("this run has its own loss. Open it with lk.Run(path, experiment=).")
