"""Python imports this at start, so every process under `python tests/pretend_gpu` sees the GPUs."""

import os
import sys

if os.environ.get("PRETEND_GPUS") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    import pretend_cuda  # noqa: F401

    # diffusers imports bitsandbytes if it finds it, and that needs real CUDA.
    sys.modules["bitsandbytes"] = None
