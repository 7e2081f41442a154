"""A transformers model by name: its config and tokenizer, with no weights yet."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakit.checks import Settings
from lorakit.compat.transformers_models import set_attention_name
from lorakit.errors import ConfigError
from lorakit.files import StrPath


@dataclass(frozen=True, init=False)
class Pretrained(Settings):
    """A hub model or a local folder, with more control than its bare name gives.

    `revision` is a branch, tag or commit. `tokenizer` names another source for the tokenizer.
    The model's own code runs only with `trust_remote_code=True`. Other keywords change its config.
    """

    name: str
    revision: str | None
    tokenizer: str | None
    trust_remote_code: bool
    config: dict[str, Any]

    def __init__(
        self,
        name: StrPath,
        *,
        revision: str | None = None,
        tokenizer: StrPath | None = None,
        trust_remote_code: bool = False,
        **config: Any,
    ) -> None:
        vars(self).update(
            name=os.path.expanduser(name),
            revision=revision,
            tokenizer=None if tokenizer is None else os.path.expanduser(tokenizer),
            trust_remote_code=trust_remote_code,
            config=config,
        )

    def load_config(self) -> Any:
        from transformers import AutoConfig

        with explaining(f"the model {self.name!r}"):
            config = AutoConfig.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code
            )
        for key, value in self.config.items():
            if not hasattr(config, key) and key != "attn_implementation":
                raise ConfigError(f"the config of {self.name!r} has no setting {key!r}. Check its spelling.")
            if key == "id2label":  # JSON and TOML turn its keys into strings.
                value = {int(number): label for number, label in value.items()}
            if key == "attn_implementation":
                set_attention_name(config, value)
            else:
                setattr(config, key, value)
        return config

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        source, revision = (self.tokenizer, None) if self.tokenizer else (self.name, self.revision)
        with explaining(f"a tokenizer from {source!r}"):
            tokenizer = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=self.trust_remote_code
            )
        # Given a folder with no tokenizer files, transformers makes an empty tokenizer.
        if Path(source).is_dir() and len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ConfigError(f"{source} has no tokenizer. Name one with lk.Pretrained(..., tokenizer=).")
        return tokenizer


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn the hub's many failures into one error."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            fix = "If you trust its code, use lk.Pretrained(name, trust_remote_code=True)."
        else:
            fix = (
                "Give a hub name such as 'HuggingFaceTB/SmolLM2-135M', a folder with a config.json, "
                "or lk.bundled('tiny-decoder')."
            )
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise ConfigError(f"can't load {what}: {reason}. {fix}") from error
