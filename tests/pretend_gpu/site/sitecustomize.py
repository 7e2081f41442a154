"""Python imports this at start, so every process under `python tests/pretend_gpu` sees the GPUs."""

import os

if os.environ.get("PRETEND_GPUS") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    import pretend_cuda  # noqa: F401
