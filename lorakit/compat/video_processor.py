"""Lets a processor for pictures and video load without torchvision, by two patches that last for one block.

transformers' image processors can use PIL, but its video processors all need torchvision, and a processor
such as Qwen2-VL's can't be built without one. This can go once a processor's video part is optional.
"""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch


@contextmanager
def optional_video_processor() -> Iterator[None]:
    """If torchvision is missing, processors that are made in this block only store their video settings."""
    from transformers import ProcessorMixin
    from transformers.utils import is_torchvision_available

    if is_torchvision_available():
        yield
        return
    # As an attribute of its package, this module is a placeholder until something has imported it.
    video_processing_auto = import_module("transformers.models.auto.video_processing_auto")
    kind, check = stored_video_settings(), ProcessorMixin.check_argument_for_proper_class

    def check_other_parts(processor: Any, name: str, part: Any) -> Any:
        return kind if isinstance(part, kind) else check(processor, name, part)

    with (
        patch.object(video_processing_auto, "AutoVideoProcessor", kind),
        patch.object(ProcessorMixin, "check_argument_for_proper_class", check_other_parts),
    ):
        yield


@functools.cache
def stored_video_settings() -> Any:
    from transformers.video_processing_utils import BaseVideoProcessor

    class StoredVideoSettings(BaseVideoProcessor):
        """Saves exactly what it loaded, so that an export has the model's real video processor."""

        fps = num_frames = None  # SmolVLM reads these for every chat.

        def __init__(self, **settings: Any) -> None:
            self.__dict__.update(settings)

        def to_dict(self) -> dict[str, Any]:
            return copy.deepcopy(self.__dict__)

        def preprocess(self, *videos: Any, **options: Any) -> Any:
            raise ImportError("transformers needs torchvision to read videos: pip install torchvision")

    return StoredVideoSettings
