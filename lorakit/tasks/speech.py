"""Speech recognition with Whisper, and its word error rate."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn

from lorakit.checks import require_count
from lorakit.engine.engine import Engine
from lorakit.engine.evaluation import EvalPrompt
from lorakit.engine.objective import Examples, ModelSpec, Summed
from lorakit.errors import ConfigError, DataError, nearest
from lorakit.kernels.head import labelled_cross_entropy
from lorakit.kernels.inference import on_data_ranks, to_model
from lorakit.kernels.padding import IGNORE, Batch, pad
from lorakit.models.pretrained import Pretrained, generation_config
from lorakit.models.processor import load_processor, processor_digest
from lorakit.models.tokenizer import model_text
from lorakit.tasks import media
from lorakit.tasks.columns import as_text, plain
from lorakit.tasks.encoder import Encoded, Example, RowStatus, Token
from lorakit.tasks.text.base import TextEncoder, TextObjective
from lorakit.tasks.text.generating import explaining_options

#: Stands in an example for the token of a language that the row doesn't give.
UNKNOWN = -1
#: A rank that skipped a layer at random would leave the others waiting for its shard of that layer.
_NO_LAYERDROP = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
#: A transcript can depend on its batch by rounding, so the batches are the same in every layout.
_CLIPS_AT_ONCE = 8
_SAMPLING = ("do_sample", "top_k", "top_p", "min_p")
_NOT_STRINGS = ("return_dict_in_generate", "return_segments", "return_token_timestamps")


class Clip(NamedTuple):
    file: media.MediaFile
    #: The token of its language.
    language: int = UNKNOWN


class Speech(TextEncoder):
    """An example refers to its clip, and has the `transcript` and the decoder's `input_ids`.

    Those are the start token, then for a multilingual model the language and the task, the token for no
    timestamps, the transcript, and the end token.
    """

    kind = "speech"
    takes = (("audio", "text"),)
    optional = ("language",)
    readers: ClassVar = {"audio": media.as_sound}
    answers = "generate"
    #: The tokens of the training rows' languages.
    languages: frozenset[int] = frozenset()
    #: The tokens in their transcripts that Whisper is set never to write, such as brackets.
    unsuppressed: frozenset[int] = frozenset()

    def __init__(self, model: Pretrained, *args: Any, **kwargs: Any) -> None:
        config = model_text(model).config
        if config.model_type != "whisper":
            raise ConfigError(
                f"{model.name} is a {config.model_type} model, and audio= with text= trains only Whisper. "
                "Pick one such as 'openai/whisper-tiny', or pass loss= and collate= of your own."
            )
        super().__init__(model, *args, **kwargs)
        self.max_length = min(self.max_length, config.max_target_positions)

    def check_model(self) -> None:
        media.extra_package("av", "speech recognition needs PyAV", "audio")
        media.extra_package("jiwer", "speech recognition needs jiwer", "audio")
        config, extractor = self.text.config, self.extractor
        if self.model.add_tokens:
            raise ConfigError("Whisper takes every token past its own for a timestamp. Leave add_tokens out.")
        made = (extractor.feature_size, extractor.nb_max_frames)
        if made != (read := (config.num_mel_bins, 2 * config.max_source_positions)):
            raise ConfigError(
                f"the processor of {self.model.name} makes spectrograms of shape {made}, and the model reads "
                f"{read}. Leave out any processor_options that change their shape."
            )
        if self.max_length < len(self._prefix(UNKNOWN)):
            raise ConfigError(f"max_length={self.max_length} leaves no room for a transcript. Raise it.")

    @property
    def extractor(self) -> Any:
        processor = load_processor(self.model)
        return getattr(processor, "feature_extractor", processor)

    @cached_property
    def published(self) -> Any:
        """The checkpoint's generation config, which names Whisper's special tokens."""
        settings = generation_config(self.model)
        if not hasattr(settings, "no_timestamps_token_id"):
            raise ConfigError(
                f"{self.model.name} has no generation_config.json that names Whisper's special tokens. "
                "Copy that file from the Whisper model that this one was made from."
            )
        return settings

    @cached_property
    def language_tokens(self) -> dict[str, int]:
        """By their text, such as "<|fr|>". A model for English alone has none."""
        is_multilingual = getattr(self.published, "is_multilingual", True)
        return getattr(self.published, "lang_to_id", {}) if is_multilingual else {}

    @property
    def only_language(self) -> int:
        """If all training rows name one language, any other clip is taken to be in it."""
        return next(iter(self.languages)) if len(self.languages) == 1 else UNKNOWN

    def language_token(self, language: str) -> int:
        """From a name or a code, with or without a region: "French", "fr" or "fr-CA"."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if not (name := language.strip().strip("<|>").lower()):
            return UNKNOWN
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if not self.language_tokens and code != "en":
            raise ConfigError(
                f"{self.model.name} knows only English, not {language!r}. Pick a multilingual Whisper."
            )
        if self.language_tokens and f"<|{code}|>" not in self.language_tokens:
            raise ConfigError(
                f"{language!r} is neither a language of {self.model.name} nor a column. "
                f"Nearest: {nearest(name, TO_LANGUAGE_CODE)}."
            )
        return self.language_tokens.get(f"<|{code}|>", UNKNOWN)

    def given_language(self, example: Example) -> int:
        return int(example["input_ids"][1]) if self.language_tokens else UNKNOWN

    def cache_key(self) -> Any:
        return super().cache_key(), processor_digest(self.model), self.published.to_json_string()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        texts = [" ".join(row["text"].split()) for row in rows]
        return list(map(self._encode_row, rows, texts, self.text.encode(texts)))

    def observe(self, example: Example) -> None:
        self.languages |= {self.given_language(example)}
        transcript = set(example["input_ids"][len(self._prefix(UNKNOWN)) :].tolist())
        self.unsuppressed |= transcript.intersection(self.published.suppress_tokens or ())

    def describe(self) -> dict[str, Any]:
        learnt = {"languages": sorted(self.languages), "unsuppressed": sorted(self.unsuppressed)}
        return super().describe() | learnt

    def restore(self, description: Mapping[str, Any]) -> None:
        self.languages = frozenset(description["languages"])
        self.unsuppressed = frozenset(description["unsuppressed"])

    def notes(self) -> list[str]:
        notes = []
        if self.language_tokens and UNKNOWN in self.languages:
            notes.append(
                "Whisper detects the language of each clip that has none. To name it, pass language=."
            )
        if any(getattr(self.text.config, name) for name in _NO_LAYERDROP):
            notes.append("LayerDrop is switched off, since all ranks have to run the same layers.")
        return notes

    def show(self, example: Example) -> list[Token]:
        file, (start, *ids) = media.MediaFile.of(example), example["input_ids"]
        seconds = len(self.samples(file)) / self.extractor.sampling_rate
        heard = [Token(f"[{file.name}: {seconds:.1f} s] → ", False), *self.pieces(np.array([start]))]
        detected = [Token("<|the detected language|>", True)] if ids[0] == UNKNOWN else []
        return [*heard, *detected, *self.pieces(np.array(ids[len(detected) :]), loss=True)]

    def is_one_input(self, given: Any) -> bool:
        return media.is_one_cell(given, (1, 2))

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt:
        clip = Clip(row["audio"], self.language_token(row.get("language", "")))
        return EvalPrompt(clip, clip.file.name, " ".join(row["text"].split()))

    def objective(self) -> "SpeechObjective":
        return SpeechObjective(self)

    def finish_model(self, model: Any) -> None:
        model.generation_config = self.generation_settings()

    def export(self, folder: Path, *, whole_model: bool) -> None:
        super().export(folder, whole_model=whole_model)
        self.generation_settings().to_json_file(folder / "generation_config.json", use_diff=True)

    def generation_settings(self) -> Any:
        """The published settings, changed so that the model decodes as it was trained to."""
        settings = copy.deepcopy(self.published)
        settings.suppress_tokens = sorted(set(settings.suppress_tokens or ()) - self.unsuppressed)
        # transformers' pipeline would search with five beams if the settings named no number.
        settings.num_beams, settings.return_timestamps = 1, False
        settings.max_length = self.text.config.max_target_positions
        if self.language_tokens:
            names = {token: name.strip("<|>") for name, token in self.language_tokens.items()}
            settings.task, settings.language = "transcribe", names.get(self.only_language)
            settings.forced_decoder_ids = None
        return settings

    def clip_of(self, given: Any, language: str | None = None) -> Clip:
        """An input of `generate`. The `language` wins over that of a row."""
        if not isinstance(given, Clip):
            file = media.as_sound(media.cell_of(given, self.roles["audio"]))
            if not isinstance(file, media.MediaFile):
                raise DataError("a clip is missing. Give a path, or an array of samples.")
            cells = {plain(name): cell for name, cell in given.items()} if isinstance(given, Mapping) else {}
            own = cells.get(plain(self.roles.get("language") or "language"))
            given = Clip(file, self.language_token(as_text(own)))
        return given._replace(language=self.language_token(language)) if language else given

    def samples(self, file: media.MediaFile) -> np.ndarray:
        extractor = self.extractor
        samples = media.read_sound(file.path, extractor.sampling_rate, extractor.n_samples)
        if len(samples) > extractor.n_samples:
            raise _TooLong(
                f"the clip {file.name} is longer than the {extractor.chunk_length} seconds that Whisper "
                "hears at once. Cut it into shorter ones."
            )
        return samples

    def _prefix(self, language: int) -> list[int]:
        settings = self.published
        asked = [language, settings.task_to_id["transcribe"]] if self.language_tokens else []
        return [self.text.config.decoder_start_token_id, *asked, settings.no_timestamps_token_id]

    def _encode_row(self, row: Mapping[str, Any], text: str, tokens: list[int]) -> Encoded:
        prefix = self._prefix(self.language_token(row.get("language", "")))
        try:
            self.samples(row["audio"])
        except _TooLong:  # The model would learn to make up the words that it doesn't hear.
            remark = f"the clip is longer than {self.extractor.chunk_length} seconds"
            return Encoded([], RowStatus.TOO_LONG, (remark,))
        # A transcript that is cut has no end token, since the speech goes on.
        ids, most = [*prefix, *tokens, *self.text.end_ids[:1]], self.max_length + 1
        others = row["audio"].reference() | {"transcript": np.frombuffer(text.encode(), np.uint8)}
        return self.example(ids[:most], cut=len(ids) > most, **others)


class SpeechObjective(TextObjective):
    """Batches are `input_features` with their `attention_mask`, `decoder_input_ids` and `labels`.

    A clip with no language trains in the one that the starting model detects, so that training and
    transcribing put the same tokens before its words.
    """

    spec = ModelSpec("AutoModelForSpeechSeq2Seq", _NO_LAYERDROP)
    has_meta_forward = True
    encoder: Speech

    def __init__(self, encoder: Speech) -> None:
        super().__init__(encoder)
        self.needs_start_weights = bool(encoder.language_tokens) and encoder.only_language == UNKNOWN
        #: The language that was detected in each clip, by the clip's digest.
        self._detected: dict[bytes, int] = {}

    def precompute(self, sides: Any, prompts: Sequence[Any], *args: Any) -> None:
        for prompt in prompts:  # A bad clip in `samples` would otherwise end the run at its first evaluation.
            self.encoder.samples(self.encoder.clip_of(prompt).file)

    def prepare(self, engine: Engine, examples: Examples, indices: Sequence[int], *, training: bool) -> None:
        if not self.needs_start_weights:
            return
        new = {
            example["sha256"].tobytes(): self._clip(example)
            for example in map(examples.__getitem__, indices)
            if self._language_of(example) == UNKNOWN
        }
        if not (clips := list(new.values())):
            return
        with engine.inference("start") as model:

            def detect(some: range) -> list[int]:
                return self._listen(model, [clips[index] for index in some])[1]

            self._detected |= zip(new, on_data_ranks(model, _batches(len(clips)), detect), strict=True)

    def collate(self, examples: list[Example]) -> Batch:
        tokens = [example["input_ids"].copy() for example in examples]
        for ids, example in zip(tokens, examples, strict=True):
            ids[ids == UNKNOWN] = self._language_of(example)
        return self._features([media.MediaFile.of(example) for example in examples]) | {
            "decoder_input_ids": pad([ids[:-1] for ids in tokens], self.pad_id),
            "labels": pad([ids[1:] for ids in tokens], IGNORE),
        }

    def loss(self, model: nn.Module, batch: Batch) -> Summed:
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        return labelled_cross_entropy(model(**inputs, use_cache=False).logits, batch["labels"])

    def answer_metrics(self, model: nn.Module, examples: Examples) -> dict[str, float]:
        jiwer = media.extra_package("jiwer", "the word error rate needs jiwer", "audio")
        held_out = [examples[index] for index in range(len(examples))]
        expected = [example["transcript"].tobytes().decode() for example in held_out]
        return {"wer": float(jiwer.wer(expected, self.answer(model, list(map(self._clip, held_out)))))}

    def answer(self, model: Any, inputs: Sequence[Any], **options: Any) -> list[str]:
        encoder, size = self.encoder, options.pop("batch_size", _CLIPS_AT_ONCE)
        require_count("batch_size", size)
        language = as_text(options.pop("language", None))
        if options.get("num_return_sequences", 1) != 1 or any(map(options.get, _NOT_STRINGS)):
            raise ConfigError("generate gives one string a clip. For more, call generate on run.model().")
        if any(map(options.get, _SAMPLING)):  # Whisper samples only if it is given a temperature.
            options.setdefault("temperature", 1.0)
        encoder.finish_model(model)
        if options.get("max_new_tokens"):
            model.generation_config.max_length = None
        names = {token: name for name, token in encoder.language_tokens.items()}

        def transcribe(indices: range) -> list[str]:
            heard, languages = self._listen(model, [encoder.clip_of(inputs[at], language) for at in indices])
            asked = {"language": [names[token] for token in languages]} if names else {}
            with explaining_options("generate"):
                tokens = model.generate(**heard, **asked, force_unique_generate_call=True, **options)
            texts = encoder.text.tokenizer.batch_decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            return [" ".join(text.split()) for text in texts]

        return on_data_ranks(model, _batches(len(inputs), size), transcribe)

    def meta_forward(self, model: nn.Module) -> Any:
        return speech_forward(self.encoder.max_length, model)

    def _clip(self, example: Example) -> Clip:
        return Clip(media.MediaFile.of(example), self.encoder.given_language(example))

    def _language_of(self, example: Example) -> int:
        if (given := self.encoder.given_language(example)) != UNKNOWN:
            return given
        return self._detected.get(example["sha256"].tobytes(), self.encoder.only_language)

    def _features(self, files: list[media.MediaFile]) -> Batch:
        extractor, clips = self.encoder.extractor, list(map(self.encoder.samples, files))
        # With the mask, SpecAugment hides parts of the speech and not of the padding.
        options = {"sampling_rate": extractor.sampling_rate, "return_attention_mask": True}
        return dict(extractor(clips, return_tensors="pt", **options))

    def _listen(self, model: Any, clips: list[Clip]) -> tuple[dict[str, Any], list[int]]:
        """The inputs of `generate`, and each clip's language: its own, the run's, or else the likeliest."""
        from transformers.modeling_outputs import BaseModelOutput

        # `generate` would call the encoder by itself, but a sharded model gathers its weights at the root.
        start = torch.full((len(clips), 1), model.config.decoder_start_token_id)
        inputs = to_model(self._features([clip.file for clip in clips]) | {"decoder_input_ids": start}, model)
        output = model(**inputs, use_cache=False)
        tokens = list(self.encoder.language_tokens.values())
        likeliest = [tokens[at] for at in output.logits[:, 0, tokens].argmax(-1).tolist()] if tokens else []
        languages = [
            next(each for each in (clip.language, self.encoder.only_language, found) if each != UNKNOWN)
            for clip, found in zip(clips, likeliest, strict=False)
        ]
        encoded = BaseModelOutput(last_hidden_state=output.encoder_last_hidden_state)
        return {"encoder_outputs": encoded, "attention_mask": inputs["attention_mask"]}, languages


def speech_forward(length: int | None, model: Any) -> Any:
    """Call Whisper on meta with one clip and this many tokens, by default the most that it reads."""
    config, most = model.config, model.config.max_target_positions
    features = torch.empty(1, config.num_mel_bins, 2 * config.max_source_positions, device="meta")
    tokens = torch.zeros(1, min(length or most, most), dtype=torch.long, device="meta")
    return model(input_features=features, decoder_input_ids=tokens)


class _TooLong(DataError):
    pass


def _batches(count: int, size: int = _CLIPS_AT_ONCE) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
