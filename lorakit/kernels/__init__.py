"""Fast paths for language models. Each gives the same result as the plain code that it replaces."""

from typing import Any

from lorakit.kernels.adapters import fuse_adapters
from lorakit.kernels.head import enable_tiled_head
from lorakit.kernels.lean_blocks import make_lean
from lorakit.kernels.packing import enable_packing
from lorakit.kernels.sliced_mlp import slice_mlps
from lorakit.parallel.blocks import find_blocks

#: Below this product of width and depth, lean blocks would save under 40 KB a token. They and fused adapters
#: would then add more time in Python than they take off elsewhere.
_SMALLEST_MODEL = 1024


def enable_fast_paths(model: Any) -> None:
    """Turn on the fast paths that suit a transformers decoder.

    This is a stage of the build. The model may be on meta, and is parallelized afterwards.
    """
    enable_packing(model)
    enable_tiled_head(model)
    width = getattr(model.config.get_text_config(), "hidden_size", _SMALLEST_MODEL)
    if width * len(find_blocks(model)) >= _SMALLEST_MODEL:
        make_lean(model)
        fuse_adapters(model)
    slice_mlps(model)
