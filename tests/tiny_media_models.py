"""Tiny random models of pictures and of speech, with their processors, and files for them to read."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

COLOURS = {"blue": (30, 60, 220), "green": (30, 200, 60), "red": (220, 40, 30)}
SIDE = 32
_VIT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": SIDE,
    "patch_size": 8,
}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
#: By family, the class that a checkpoint is saved from, and its settings.
VISION = {
    "vit": ("ViTForImageClassification", _VIT),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 8, **_STAGES}),
    "dinov2": ("Dinov2Model", _VIT),
    "swin": (
        "SwinForImageClassification",
        {"image_size": SIDE, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"num_stages": 2, "layer_scale_init_value": 1.0, **_STAGES},
    ),
    "deit": ("DeiTForImageClassificationWithTeacher", _VIT),
    "beit": ("BeitForImageClassification", _VIT),
    "regnet": ("RegNetForImageClassification", {"embedding_size": 8, "groups_width": 4, **_STAGES}),
    "clip": ("CLIPModel", {"vision_config": _VIT, "text_config": {**_VIT, "vocab_size": 8}}),
}


def tiny_vision_model(family: str, folder: Path, **settings) -> Path:
    import transformers

    class_name, usual = VISION[family]
    config = transformers.AutoConfig.for_model(family, **{"num_labels": 10, **usual, **settings})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        getattr(transformers, class_name)(config).save_pretrained(folder)
    # The real ViT's file doesn't name its class.
    kind = {} if family == "vit" else {"image_processor_type": "ViTImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(kind | {"size": SIDE}))
    return folder


def write_colours(folder: Path, each: int, seed: int = 0) -> Path:
    """A subfolder of noisy pictures for each colour, in many sizes."""
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            values = random.normal(colour, 20, (*random.integers(20, 60, 2), 3))
            Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


_WHISPER_TOKENS = "endoftext startoftranscript en fr de translate transcribe startofprev notimestamps"
#: The pitch in Hz at which each word is "spoken".
PITCHES = {"a": 300, "b": 900, "(c)": 2500}
#: The most that a tiny Whisper hears, and the most tokens that its decoder reads.
SECONDS, POSITIONS = 1, 24


def tiny_whisper(folder: Path, *, multilingual: bool = True, **settings) -> Path:
    """Its tokens are bytes. As in the real one, brackets are suppressed, and the end token also pads."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    special = [f"<|{name}|>" for name in _WHISPER_TOKENS.split()]
    ids = {token: number for number, token in enumerate(sorted(ByteLevel.alphabet()) + special)}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], pad_token=special[0])
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=SECONDS)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids[special[0]])
    tokens |= {"decoder_start_token_id": ids[special[1]], "begin_suppress_tokens": [ids[special[0]]]}
    stack = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=len(ids),
        num_mel_bins=16,
        d_model=32,
        max_source_positions=50 * SECONDS,
        max_target_positions=POSITIONS,
        init_std=0.2,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()},
        **tokens | settings,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.WhisperForConditionalGeneration(config)
        # The pad token's row starts at zero, and with that row the model could never learn to stop.
        torch.nn.init.normal_(model.proj_out.weight[config.pad_token_id], std=config.init_std)
    model.save_pretrained(folder)
    languages = {
        "lang_to_id": {token: ids[token] for token in special[2:5]},
        "task_to_id": {name: ids[f"<|{name}|>"] for name in ("translate", "transcribe")},
    }
    transformers.GenerationConfig(
        **tokens,
        **(languages if multilingual else {}),
        is_multilingual=multilingual,
        no_timestamps_token_id=ids["<|notimestamps|>"],
        suppress_tokens=[ids[bracket] for bracket in "()[]"],
        max_length=POSITIONS,
    ).save_pretrained(folder)
    return folder


def tones(text: str, rate: int = 16_000, seconds: float = 0.2) -> np.ndarray:
    """A tone for each word."""
    times = np.arange(round(rate * seconds)) / rate
    waves = [0.5 * np.sin(2 * np.pi * PITCHES[word] * times) for word in text.split()]
    return np.concatenate(waves).astype(np.float32)


def write_sound(file: Path, samples: np.ndarray, rate: int = 16_000, codec: str | None = None) -> Path:
    """`samples` are (channels, time), or one channel."""
    import av

    channels = np.atleast_2d(samples)
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(channels)]
    frame = av.AudioFrame.from_ndarray(channels.T.reshape(1, -1).copy(), format="flt", layout=layout)
    frame.sample_rate = rate
    with av.open(file, "w") as container:
        stream = container.add_stream(codec or container.default_audio_codec, rate=rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file
