"""Fast paths for language models. Each gives the same result as the plain code that it replaces."""

from torch import nn

from lorakit.kernels.adapters import fuse_adapters
from lorakit.kernels.head import enable_tiled_head
from lorakit.kernels.lean_blocks import make_lean
from lorakit.kernels.packing import enable_packing
from lorakit.kernels.sliced_mlp import slice_mlps


def enable_fast_paths(model: nn.Module) -> None:
    """Turn on the fast paths that suit a transformers decoder.

    This is a stage of the build. The model may be on meta, and is parallelized afterwards.
    """
    enable_packing(model)
    enable_tiled_head(model)
    make_lean(model)
    fuse_adapters(model)
    slice_mlps(model)
