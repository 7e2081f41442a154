"""A processor with a video part works for pictures, with or without torchvision."""

import json

import pytest
import torch
import transformers
from transformers.utils import is_torchvision_available
from vision_families import picture, save_family

import lorakit as lk
from lorakit.models.processor import load_processor, save_processor_settings


def test_processor_reads_pictures_and_saves_the_video_settings_that_it_loaded(tmp_path):
    theirs = save_family("qwen2_vl", tmp_path).processor
    settings = json.loads((tmp_path / "processor_config.json").read_text())
    video = {"video_processor_type": "Qwen2VLVideoProcessor", "max_frames": 7}
    (tmp_path / "processor_config.json").write_text(json.dumps(settings | {"video_processor": video}))
    model = lk.Pretrained(tmp_path, processor_options={"do_normalize": False})

    inputs = {"text": [theirs.image_token], "images": [picture(70, 40)], "return_tensors": "pt"}
    found, expected = load_processor(model)(**inputs), theirs(**inputs, do_normalize=False)
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
    (export := tmp_path / "export").mkdir()
    save_processor_settings(model, export)
    assert json.loads((export / "video_preprocessor_config.json").read_text()).items() >= video.items()
    if not is_torchvision_available():  # lorakit's patches have ended.
        with pytest.raises(ImportError):
            transformers.AutoProcessor.from_pretrained(tmp_path)
