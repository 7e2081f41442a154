"""The parts of `from_pretrained` that streaming needs. Nothing is replaced.

`from_pretrained` loads a whole model into one process, and doesn't export the rules that it goes by. These
stay until it can hand over one converted tensor at a time.
"""

from pathlib import Path
from typing import Any

from torch import nn


def download_if_present(model: str, name: str, revision: str | None) -> Path | None:
    """A hub model's file on this machine, or None if the model has no such file."""
    from transformers.utils import cached_file

    file = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(file) if file else None


def renamings(model: nn.Module) -> list[Any]:
    """transformers' own table of the names that older checkpoints use."""
    if not hasattr(model, "base_model_prefix"):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    return [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]


def forget_tie(model: nn.Module, name: str) -> None:
    """Keep `tie_weights` and `save_pretrained` from tying this parameter again."""
    getattr(model, "all_tied_weights_keys", {}).pop(name, None)
