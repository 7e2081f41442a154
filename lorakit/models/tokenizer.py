"""A pretrained model's config and tokenizer, loaded once in each process, with helpers for encoding text."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

from lorakit.models.pretrained import ModelFiles, Pretrained, generation_config

Loaded = TypeVar("Loaded")

_CACHE_SIZE = 12
_cache: dict[tuple[object, str], Any] = {}
_checked: ContextVar[dict[tuple[object, str], Any]] = ContextVar("checked")


class ModelText:
    """A pretrained model's config and tokenizer. Both are shared between callers, so don't change them."""

    def __init__(self, model: Pretrained) -> None:
        self.model = model
        self.config = model.load_config()

    @cached_property
    def tokenizer(self) -> Any:
        return self.model.load_tokenizer()

    @cached_property
    def digest(self) -> str:
        """A hash of everything about the model that affects how rows are encoded."""
        tokenizer, backend = self.tokenizer, getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is not None:  # It keeps the last call's options, which would change the hash.
            backend.no_truncation()
            backend.no_padding()
        rules = backend.to_str() if backend is not None else sorted(tokenizer.get_vocab().items())
        settings = (tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.truncation_side)
        model = (self.config.id2label, self.end_ids, self.vocabulary_size)
        return hashlib.sha256(repr((type(tokenizer).__name__, rules, settings, model)).encode()).hexdigest()

    @property
    def vocabulary_size(self) -> int | None:
        return getattr(self.config.get_text_config(), "vocab_size", None)

    @cached_property
    def context(self) -> int | None:
        """The model's maximum sequence length, if it has one."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if positions and self.config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet"):
            return int(positions) - 2  # These models' positions start after the pad token's id.
        return positions if positions and positions > 0 else None

    @cached_property
    def default_length(self) -> int:
        trained_on = self.tokenizer.model_max_length  # This is huge if it is unknown.
        return self.context or (trained_on if trained_on < 1e6 else 2048)

    @cached_property
    def end_ids(self) -> list[int]:
        """Every token that ends a text, starting with the tokenizer's own."""
        in_config = getattr(self.config.get_text_config(), "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(in_config if isinstance(in_config, list) else [in_config])]
        return [token for token in dict.fromkeys(ids) if token is not None]

    @cached_property
    def stop_ids(self) -> list[int]:
        """Those, and the tokens at which the generation config stops an answer."""
        named = getattr(generation_config(self.model), "eos_token_id", None)
        ids = [*self.end_ids, *(named if isinstance(named, list) else [named])]
        return [token for token in dict.fromkeys(ids) if token is not None]

    @property
    def end_id(self) -> int | None:
        return self.end_ids[0] if self.end_ids else None

    @cached_property
    def pad_id(self) -> int:
        """Padding is masked, so a tokenizer with no pad token can use any other."""
        choices = (self.tokenizer.pad_token_id, self.end_id, self.tokenizer.unk_token_id, 0)
        return next(token for token in choices if token is not None and token < (self.vocabulary_size or 1e9))

    @cached_property
    def start_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        return self._special_affixes[0]

    def with_start(self, ids: list[int]) -> list[int]:
        """Put the start tokens before `ids`, unless they are already there."""
        start = self.start_ids
        return ids if ids[: len(start)] == start else start + ids

    def missing_end(self, text: str) -> list[int]:
        """The end token to append to a text, or nothing if the text already ends with one."""
        return [] if text.rstrip().endswith(self._end_texts) else self.end_ids[:1]

    def end_notes(self) -> list[str]:
        note = (
            f"{self.model.name} has no end token, so it can't learn to stop. "
            "Name one with lk.Pretrained(..., eos_token_id=)."
        )
        return [] if self.end_ids else [note]

    @cached_property
    def _end_texts(self) -> tuple[str, ...]:
        return tuple(self.tokenizer.decode([token]) for token in self.end_ids if token in self.special_ids)

    @cached_property
    def _special_affixes(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        full, bare = self.encode(["a"], special=True)[0], self.encode(["a"])[0]
        start = full.index(bare[0]) if bare and bare[0] in full else 0
        return full[:start], full[start + len(bare) :]

    @cached_property
    def special_ids(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {*self.tokenizer.all_special_ids, *(token for token in added if added[token].special)}

    def supports(self, auto_class: str) -> bool:
        """Whether this auto class can build the model, with transformers' code or the model's own."""
        from transformers.models.auto import modeling_auto

        task = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", auto_class.removeprefix("Auto")).upper()
        families = getattr(modeling_auto, f"{task}_MAPPING_NAMES")
        return self.config.model_type in families or auto_class in getattr(self.config, "auto_map", {})

    def encode(self, texts: list[str], *, special: bool = False, **options: Any) -> list[list[int]]:
        if not texts:
            return []
        if not special and not options and self.tokenizer.is_fast:
            return [each.ids for each in self._backend().encode_batch_fast(texts, add_special_tokens=False)]
        options |= {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        return self.tokenizer(texts, add_special_tokens=special, **options)["input_ids"]

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Each text's token ids, and each token's start and end in the text."""
        encodings = self._backend().encode_batch(texts, add_special_tokens=False)
        return [(each.ids, each.offsets) for each in encodings]

    def encode_within(self, texts: list[str], max_length: int) -> list[tuple[list[int], bool]]:
        """Encode with special tokens, which truncation keeps. Also returns whether each was truncated."""
        before, after = map(self.tokenizer.decode, self._special_affixes)
        texts = [_without_affixes(text, before, after) for text in texts]
        return [
            (ids, False)
            if len(ids) <= max_length
            else (self.encode([text], special=True, truncation=True, max_length=max_length)[0], True)
            for text, ids in zip(texts, self.encode(texts, special=True), strict=True)
        ]

    def _backend(self) -> Any:
        """The Rust tokenizer, used directly because transformers' wrapper doubles the time to encode."""
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return backend


def model_text(model: Pretrained) -> ModelText:
    return cached(ModelText, model)


@contextmanager
def checking_files_once() -> Iterator[None]:
    """Inside the block, `cached` looks at a model's files only once, so it is quick for each row."""
    token = _checked.set({})
    try:
        yield
    finally:
        _checked.reset(token)


def cached(load: Callable[[Pretrained], Loaded], model: Pretrained) -> Loaded:
    """The last result of `load(model)`. It is loaded again if a file in the model's folder has changed."""
    checked, key = _checked.get({}), (load, repr(model))
    if key not in checked:
        checked[key] = _current(load, model)
    return checked[key]


def _current(load: Callable[[Pretrained], Loaded], model: Pretrained) -> Loaded:
    sources = [ModelFiles(source) for source in (model, model.tokenizer_source)]
    folders = dict.fromkeys(source.root.absolute() for source in sources if not source.is_on_hub)
    commits = [source.root for source in sources if source.is_on_hub]
    files = [
        file
        for folder in folders
        for pattern in ("*", "transformer/*", "unet/*")
        for file in sorted(folder.glob(pattern))
        if file.is_file()
    ]
    key = (
        load,
        repr((model, commits, [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files])),
    )
    _cache[key] = _cache.pop(key) if key in _cache else load(model)
    if len(_cache) > _CACHE_SIZE:
        del _cache[next(iter(_cache))]
    return _cache[key]


def _without_affixes(text: str, before: str, after: str) -> str:
    text = text.removeprefix(before)
    return text.rstrip().removesuffix(after) if after and text.rstrip().endswith(after) else text
